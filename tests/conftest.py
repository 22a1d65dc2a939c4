import os
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

from ppmn_fast import load, open_dataset, train
from ppmn_fast._C import library
from ppmn_fast.data.synthetic import write_people
from ppmn_fast.ops import blueprint, dispatch
from ppmn_fast.ops.known_routes import forget_routes

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if INTERPRETED:
    from triton.runtime.interpreter import interpreter_builder

    # Half of the interpreter's time goes to checks for overflow, whose results it reads only when debugging.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=6 if INTERPRETED else 25,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
settings.load_profile("quick")


class Kernel(NamedTuple):
    backend: str
    device: str
    build: str = ""


def pytest_generate_tests(metafunc):
    """`kernel` is each back end of the products that runs here, and `histogram_kernel` each of the histograms."""
    cpu = [] if INTERPRETED else [Kernel("cpp", "cpu", build) for build in library.instruction_sets()]
    gpu = torch.cuda.is_available() and not INTERPRETED
    choices = {
        "kernel": cpu + [Kernel("triton", "cuda")] * gpu + [Kernel("triton", "cpu")] * INTERPRETED,
        "cpu_kernel": cpu,
        "histogram_kernel": [Kernel("reference", "cpu"), *cpu] + [Kernel("cupy", "cuda")] * gpu,
    }
    for name in choices.keys() & set(metafunc.fixturenames):
        metafunc.parametrize(name, choices[name], indirect=True, ids=lambda one: "-".join(filter(None, one)))


@pytest.fixture
def kernel(request, monkeypatch):
    """Selects the build, and fills every new buffer with NaN so that a value left unwritten shows."""
    if request.param.build:
        monkeypatch.setattr(library, "instruction_set", lambda: request.param.build)
    if request.param.build == "portable":
        monkeypatch.setattr(library, "multiplies_bfloat16", lambda: True)
    new_empty = torch.Tensor.new_empty

    def poisoned(*arguments, **options):
        out = new_empty(*arguments, **options)
        return out.fill_(torch.nan) if out.is_floating_point() and type(out) is torch.Tensor else out

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    conv = torch.backends.cudnn.conv
    before, conv.fp32_precision = conv.fp32_precision, "ieee"
    yield request.param
    conv.fp32_precision = before


histogram_kernel = cpu_kernel = kernel


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request):
    if INTERPRETED and request.param == torch.bfloat16:
        pytest.skip("Triton's interpreter has no bfloat16")
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    forget_routes()  # a test may change the rules
    for cached in (dispatch._decide, blueprint.product_dtype, blueprint.by_algorithm):
        cached.cache_clear()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["PPMN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def people(tmp_path_factory):
    folder = tmp_path_factory.mktemp("people")
    write_people(folder, range(60))
    return folder


@pytest.fixture(scope="session")
def dataset(people):
    return open_dataset("folder", people)


@pytest.fixture(scope="session")
def run(dataset, tmp_path_factory):
    """The folder of a short run that has learnt something."""
    folder = tmp_path_factory.mktemp("run")
    train(dataset, folder, streams="ctm", steps=40, people=8, device="cpu")
    return folder


@pytest.fixture(scope="session")
def trained(run):
    return load(run)
