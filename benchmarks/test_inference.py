"""A frozen model against tuned PyTorch and against the runtimes. Each peer takes its best batch size."""

from collections import defaultdict
from functools import cache, partial

import pytest
import torch

from benchmarks import peers
from benchmarks.cases import DEFAULT, DTYPE, DTYPES, GPU, PRECISIONS, long, model, pictures, plain_model
from benchmarks.runtimes import RUNTIMES
from ppmn_fast import Gallery, crop
from ppmn_fast.inference.encoding import SIDES
from ppmn_fast.inference.export import export_onnx

MODELS = {"default": DEFAULT, "paper": {"streams": "ctm"}}
PEER_BATCHES = (256,) if GPU else (8, 32)
pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return cache(lambda name: export_onnx(model(**MODELS[name]), tmp_path_factory.mktemp(name)))


def runtime_peers(precision):
    """Each runtime's side, function and precision. int8 also meets the faster of them in the default float."""
    if GPU:
        return []
    alike = [(side, runtime, precision) for side, runtime in RUNTIMES.items()]
    in_float = [("float_runtime", runtime, DTYPES[0]) for runtime in RUNTIMES.values()]
    return alike + in_float if precision == "int8" else alike


def embeddings_in_batches(encode, images, batch):
    return torch.cat([encode(part)[-1] for part in images.split(batch)])


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("count", [1, 6, 32, long(256)])
def test_encode(race, variants, exported, count, precision):
    """Every side makes the maps and the embedding. The embedding is what is compared."""
    dtype, images = getattr(torch, precision), pictures(count)
    ours, part = model(**DEFAULT).freeze(dtype), images[: max(PEER_BATCHES) * 2]
    batches, sides = {min(batch, count) for batch in PEER_BATCHES}, defaultdict(list)
    if precision != "int8":
        encoders = peers.with_each_conv([peers.Encoder(plain_model(**DEFAULT).freeze(dtype))])
        encoders += variants(encoders[0])[1:]
        sides["tuned"] = [partial(embeddings_in_batches, one, part, batch) for one in encoders for batch in batches]
    for name, runtime, theirs in runtime_peers(precision):
        planar = part.contiguous()
        encoders = {batch: runtime(exported("default")[0], [planar[:batch]], theirs) for batch in batches}
        sides[name] += [partial(embeddings_in_batches, one, planar, batch) for batch, one in encoders.items()]
    race(
        "Encoding with the default model",
        f"{count} at once, {precision}",
        lambda: ours.encode(images).embedding,
        precision,
        dict.fromkeys(sides, len(part) / count),
        **sides,
    )


def in_parts(score, probes, gallery, rows, columns):
    """Scores of lists of tensors, `rows` x `columns` pairs at a time."""
    by_row, by_column = (list(zip(*(x.split(n) for x in side))) for side, n in ((probes, rows), (gallery, columns)))
    return torch.cat([torch.cat([score(a, b) for b in by_column], 1) for a in by_row])


def runtime_scores(runtime, path, precision, probes, gallery, rows, columns):
    def interleaved(a, b):
        return [x for pair in zip(a, b) for x in pair]

    function = runtime(path, interleaved([x[:rows] for x in probes], [x[:columns] for x in gallery]), precision)
    return partial(in_parts, lambda a, b: function(*interleaved(a, b))[0], probes, gallery, rows, columns)


@pytest.mark.parametrize(
    ("name", "probes", "gallery", "precision"),
    [
        *(("default", *size, one) for size in [(1, 20), (1, 100), (316, 316)] for one in PRECISIONS),
        ("paper", 1, 100, DTYPES[0]),
        long("paper", 32, 64, DTYPES[0]),
    ],
)
def test_score(race, variants, exported, name, probes, gallery, precision):
    net, dtype, images = model(**MODELS[name]), getattr(torch, precision), pictures(probes + gallery)
    ours = net.freeze(dtype)
    a, b = ours.encode(images[:probes], "probe"), ours.encode(images[probes:], "gallery")
    # A peer's time is linear in the probes, so on a CPU it scores a few.
    part = probes if GPU else min(probes, 16 if name == "default" else 4)
    shapes = [(1, gallery)] if probes == 1 else [(part // 4, gallery), (part, gallery // 4)]
    sides = defaultdict(list)
    if precision != "int8":
        plain = plain_model(**MODELS[name]).freeze(dtype)
        matchers = {"tuned": peers.with_each_conv([peers.Matcher(plain, a[:1], b[:1])])}
        matchers["tuned"] += variants(matchers["tuned"][0])[1:]
        if name == "paper":
            matchers["our_algorithm"] = [peers.SpectralMatcher(net, dtype)]
        inputs = a[:part].tensors(), b.tensors()
        for side, forms in matchers.items():
            sides[side] = [partial(in_parts, form, *inputs, *shape) for form in forms for shape in shapes]
    if not GPU:
        inputs = [peers.as_exported(x, side) for x, side in zip((a[:part], b), SIDES)]
        for side, runtime, theirs in runtime_peers(precision):
            sides[side] += [runtime_scores(runtime, exported(name)[1], theirs, *inputs, *shape) for shape in shapes]
    table = "Scoring with the default model" if name == "default" else "Scoring with the paper's head on one stream"
    share = dict.fromkeys(sides, part / probes)
    race(table, f"{probes} x {gallery}, {precision}", lambda: ours.score(a, b), precision, share, **sides)


@pytest.mark.parametrize(("height", "width"), [(720, 1280), (2160, 3840)])
def test_a_frames_boxes(race, height, width):
    frozen, frame = model(**DEFAULT).freeze(DTYPE), torch.randint(256, (height, width, 3), dtype=torch.uint8).numpy()
    boxes = [[k * width / 7, height / 3, k * width / 7 + height / 8, 2 * height / 3] for k in range(6)]
    ready, case = crop(frame, boxes), f"`embed` of 6 boxes, each a third as high as a {height}p frame, {DTYPES[0]}"
    race(
        "Beside encoding alone",
        case,
        lambda: frozen.embed(frame, boxes),
        DTYPES[0],
        graphs=False,
        encoding=lambda: frozen.embed(ready),
    )


def test_identify(race):
    gallery, images = Gallery(model(**DEFAULT), DTYPE), pictures(6)
    records = gallery._pictures.format.packed(gallery.model.encode(pictures(500), "gallery"))
    for start in range(0, 10_000, 500):
        records.embeddings["values"] = torch.nn.functional.normalize(torch.randn(500, 512)).numpy()
        gallery._append([str(start + number) for number in range(500)], records)
    case = f"`Gallery.identify` of 6 pictures among 10,000 people, {DTYPES[0]}"
    race(
        "Beside encoding alone",
        case,
        lambda: gallery.identify(images),
        None,
        graphs=False,
        encoding=lambda: gallery.model.encode(images, "probe"),
    )
