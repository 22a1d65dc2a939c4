"""The Triton kernels with no GPU: run in the interpreter, and compiled for each generation of card."""

import os
import re
import subprocess
from contextlib import nullcontext
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from ppmn_fast import PPMN
from ppmn_fast.kernels.errors import LaunchError
from ppmn_fast.ops import chooser, fuse_pairs, policy, pyramid_conv2d
from ppmn_fast.ops.dispatch import Route
from ppmn_fast.ops.known_routes import forget_routes
from ppmn_fast.training.augmentation import NOISE
from ppmn_fast.training.fast import Identities, Objective
from ppmn_fast.training.settings import FastSettings
from tests.checks import DEFAULT, FAST, python
from tests.hazards import hazards

triton = pytest.importorskip("triton")
launching = pytest.importorskip("ppmn_fast.kernels.launching")
SMALLEST_SHARED_MEMORY = 99 << 10  # of any card since Ampere
ROUTES = chooser.routes_to_race("triton", spectral=True)
# CI leaves these out, for the same kernels run on smaller maps or in float16.
SLOW_IN_THE_INTERPRETER = "(float32 and (paper or light or deep)) or size0 or thread_count or never_stale"


@pytest.mark.parametrize("name", ["pyramid_conv2d", "fuse_pairs", "pyramid_matching"])
def test_kernels_pass_their_tests_in_the_interpreter(name):
    environment = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    chosen = "triton" if os.environ.get("PPMN_ALL_BUILDS") else f"triton and not ({SLOW_IN_THE_INTERPRETER})"
    result = python("-m", "pytest", "-q", "-x", "-k", chosen, f"tests/test_{name}.py", env=environment)
    assert result.returncode == 0, result.stdout[-4000:]


def test_a_kernel_that_cannot_start_raises_what_the_chooser_catches():
    maps = torch.zeros(1)
    with pytest.raises(LaunchError):
        launching.launch(launching.multiply_add, (1,), maps)


HAZARD = """
.L_x_1:
    /*0010*/ LDSM.16.M88.4 R8, [R2] ;
    /*0020*/ HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0 ;
    /*0030*/ WARPGROUP.DEPBAR.LE gsb0, 0x1 ;
    /*0040*/ @P0 BRA `(.L_x_1) ;
"""


def test_the_search_for_hazards_finds_one():
    assert hazards(HAZARD) == ["LDSM.16.M88.4 R8, [R2]"]
    assert hazards(HAZARD.replace("0x1 ", "0x0 ")) == []


def default_work(dtype, people, options=DEFAULT):
    """A step of training, then a search, on tensors that hold no values."""
    model, images = PPMN(**options, pretrained=False).to("meta", dtype), torch.empty(2 * people, 3, 160, 80).byte()
    objective = Objective(model, Identities(people).to("meta"), FastSettings(), dtype, matching=True)
    with torch.device("meta"):
        objective(images.to("meta"), torch.empty(2 * people, NOISE), torch.arange(people)).backward()
    with torch.no_grad():
        model.eval().match(*model.project(model.maps(images.to("meta")), [0, 1]))


def other_heads(dtype, people):
    for options in ({"streams": "ctm", **FAST}, {"streams": "ctm"}):
        model, images = PPMN(**options).to("meta", dtype), torch.empty(people, 3, 160, 80, device="meta").byte()
        model(images, images).sum().backward()


def launches(monkeypatch, work, dtype, route, people=32):
    """Every launch that some work makes if the chooser picks this route, as sources that Triton can compile."""
    found = {}

    def note(kernel, *arguments, grid, warmup, enable_fp_fusion, num_warps=4, num_stages=3, **constants):
        values = dict(zip(kernel.arg_names, arguments)) | constants
        constants |= {name: None for name, value in values.items() if value is None}
        types = {
            n: "constexpr" if n in constants else triton.runtime.jit.mangle_type(values[n]) for n in kernel.arg_names
        }
        loose = [p.name for p in kernel.params if p.do_not_specialize or p.do_not_specialize_on_alignment]
        assert all(name in loose for name, kind in types.items() if kind == "i32"), "a new value would recompile"
        hints = {(k,): [["tt.divisibility", 16]] for k, n in enumerate(types) if types[n][0] == "*" and n not in loose}
        source = triton.compiler.ASTSource(kernel, types, constants, hints)
        options = {"num_warps": num_warps, "num_stages": num_stages, "enable_fp_fusion": enable_fp_fusion}
        found[source.hash()] = source, options

    def choose(op, backend, device, dtype, objection=None):
        return Route("reference" if objection else "triton")

    def against_convolution(sources, weights, rates):
        return against([SimpleNamespace(shape=sources[0].shape, is_cuda=True)], weights, rates)

    against = policy.against_convolution
    with monkeypatch.context() as patch:
        patch.setattr(triton.runtime.jit.JITFunction, "run", note)
        patch.setattr(policy, "against_convolution", against_convolution)
        patch.setattr(chooser, "measured", lambda problem, routes: route if route in routes else routes[0])
        patch.setattr("ppmn_fast.training.fast.with_frozen_front", lambda *_: None)
        patch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
        for op in (pyramid_conv2d, fuse_pairs):
            patch.setattr(op, "choose", choose)
        forget_routes()
        work(dtype, people)
    return found


def test_a_new_batch_size_compiles_nothing(monkeypatch):
    few, many = (launches(monkeypatch, default_work, torch.bfloat16, ROUTES[0], people) for people in (2, 71))
    assert few.keys() == many.keys()


def flaws(source, options, architecture, folder):
    compiled = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", architecture, 32), options)
    (cubin := folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    tools = triton.knobs.nvidia
    report = subprocess.check_output([tools.cuobjdump.path, "-res-usage", cubin], text=True)
    if (spilled := int(re.search(r"STACK:(\d+)", report)[1])) > (0 if architecture == 90 else 64):
        yield f"it spills {spilled} bytes"
    if compiled.metadata.shared > SMALLEST_SHARED_MEMORY:
        yield f"it takes {compiled.metadata.shared} bytes of shared memory"
    if "tt.dot" in compiled.asm["ttir"] and not re.search(r"wgmma|mma\.sync", compiled.asm["ptx"]):
        yield "it does without tensor cores"
    if architecture == 90:
        yield from hazards(subprocess.check_output([tools.nvdisasm.path, "-c", cubin], text=True))


def builds():
    """CI compiles all that the default model can launch on Hopper, and samples the rest. PPMN_ALL_BUILDS=1 does all."""
    for work, architecture, dtype, route in product(
        (default_work, other_heads), (80, 89, 90, 120), (torch.bfloat16, torch.float32), ROUTES
    ):
        is_default = (work, architecture, dtype) == (default_work, 90, torch.bfloat16)
        is_sample = (work, architecture, dtype, route) in [
            (default_work, 80, torch.float32, ROUTES[2]),
            (other_heads, 90, torch.bfloat16, ROUTES[0]),
        ]
        if is_default or is_sample or os.environ.get("PPMN_ALL_BUILDS"):
            name = f"{work.__name__}-sm_{architecture}-{dtype}-{route.algorithm}-{route.variant}"
            yield pytest.param(work, architecture, dtype, route, id=name)


@pytest.mark.parametrize(("work", "architecture", "precision", "route"), list(builds()))
def test_compiles_for_tensor_cores_without_spills_or_hazards(
    monkeypatch, tmp_path, work, architecture, precision, route
):
    found = launches(monkeypatch, work, precision, route).values()
    assert {"_forward", "_map_grad"} <= {source.name for source, _ in found}
    assert [
        (source.name, flaw) for source, options in found for flaw in flaws(source, options, architecture, tmp_path)
    ] == []
