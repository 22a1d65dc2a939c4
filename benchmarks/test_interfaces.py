"""The public functions and modules that the other benchmarks do not call."""

import timeit
from itertools import product

import pytest
import torch

from benchmarks.cases import DEFAULT, DTYPE, DTYPES, HEADS, calls, maps, model, on_each_backend, pictures, placed
from benchmarks.conftest import DEVICE
from ppmn_fast import ColorTextureMaps, PyramidMatching, metrics

BACKENDS = "auto", "reference"
TABLE = "Other interfaces"
pytestmark = pytest.mark.usefixtures("inference")


@pytest.fixture
def inference():
    with torch.no_grad(), torch.autocast(DEVICE.type, DTYPE, torch.float32 != DTYPE):
        yield


@pytest.mark.parametrize("shape", [(1, 3, 37, 53), (3, 3, 1080, 1920)])
def test_histogram_module(race, shape):
    images = torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)
    ours, plain = calls([ColorTextureMaps(backend=backend) for backend in BACKENDS], images)
    race(TABLE, f"`ColorTextureMaps`, {shape[0]} of {shape[2]}x{shape[3]}", ours, "float32", reference=plain)


@pytest.mark.parametrize(("kind", "count"), [("light", 9), ("light", 700), ("paper", 9), ("paper", 150)])
def test_chosen_pairs(race, kind, count):
    heads = on_each_backend(placed(PyramidMatching(320, **HEADS[kind]), DTYPES[0]))
    arguments = *maps(22, 320, DTYPES[0], (8, 6)).chunk(2), *torch.randint(11, (2, count), device=DEVICE)
    ours, plain = calls([head.pairs for head in heads], *arguments)
    race(TABLE, f"`head.pairs`, {kind} head, {count} pairs of 320x8x6, {DTYPES[0]}", ours, DTYPES[0], reference=plain)


@pytest.mark.parametrize(
    ("call", "count"), list(product(["model(a, b)", "model.encode", "model.score_pairs"], [1, 45]))
)
def test_a_model_that_is_not_frozen(race, call, count):
    a, b, each = *pictures(2 * count).chunk(2), torch.arange(count)
    work = {
        "model(a, b)": lambda net: net(a, b),
        "model.encode": lambda net: net.encode(a).embedding,
        "model.score_pairs": lambda net: net.score_pairs(a, b, each, each),
    }[call]
    nets = on_each_backend(model(**DEFAULT))
    others = {"reference": lambda: work(nets[1])}
    if call != "model(a, b)":
        others["frozen"] = calls([work], nets[0].freeze())
    case = f"`{call}`, the default model, a batch of {count}, {DTYPES[0]}"
    race(TABLE, case, lambda: work(nets[0]), DTYPES[0], graphs=False, **others)


@pytest.mark.parametrize(("queries", "gallery"), [(316, 316), (3368, 19732)])
def test_metrics(note, queries, gallery):
    labels = [torch.arange(count) % kinds for kinds in (300, 7) for count in (queries, gallery)]
    labels[2] += 1
    scores = torch.randn(queries, gallery)
    seconds = min(timeit.repeat(lambda: metrics.evaluate(scores, *labels), number=1, repeat=2))
    note(f"`metrics.evaluate`, {queries:,} x {gallery:,}", f"{1e3 * seconds:,.0f} ms")
