"""Whole jobs from pixels. The peers run the same model on `backend="reference"`, with the fastest plain histograms."""

import copy
from functools import partial

import pytest
import torch

from benchmarks import peers
from benchmarks.cases import DTYPE, DTYPES, FAST_MODEL, GPU, THREADS, calls, long, model, peak_bytes, pictures
from benchmarks.conftest import DEVICE
from ppmn_fast.models.encoding import SIDES
from ppmn_fast.training import fast, paper
from ppmn_fast.training.augmentation import NOISE
from ppmn_fast.training.settings import FastSettings
from ppmn_fast.training.stage import Descent

VIPER = 316
autocast = torch.autocast(DEVICE.type, DTYPE, torch.float32 != DTYPE)


def plain_model(**config):
    net = model(**config, backend="reference")
    if "ctm" in net.streams:
        finish = torch.sqrt if config.get("refined") else lambda x: x
        net.streams["ctm"].trunk.inputs = lambda images, dtype: finish(peers.histograms_in_a_model(images)).to(dtype)
    return net


def as_written(net):
    return copy.deepcopy(net).to(memory_format=torch.contiguous_format)


@pytest.mark.parametrize(
    ("name", "count", "threads"),
    [
        *((name, count, None) for name in ("fast", "paper") for count in (1, 256)),
        *(long("fast", 23, threads) for threads in THREADS),
    ],
    indirect=["threads"],
)
@torch.no_grad()
def test_encode(race, variants, name, count, threads):
    config, images = FAST_MODEL if name == "fast" else {}, pictures(count)
    ours, plain = model(**config).freeze(DTYPE), plain_model(**config)
    frozen, batches = plain.freeze(DTYPE), images.split(256 if GPU else 32)
    part = batches[:2]  # the peers' time is linear in the batches
    encoders = variants(lambda x: frozen.encode_batch(x, SIDES).tensors()) + variants(peers.Encoder(plain, DTYPE))[1:]
    forms = [lambda form=form: [form(batch) for batch in part] for form in peers.with_each_conv(encoders)]
    written = calls([as_written(plain).encode], torch.cat(part).contiguous())
    case = f"a batch of {count}, the {name} recipe's model, {DTYPES[0]}{threads}"
    share = dict.fromkeys(("tuned", "as_written"), len(part) / len(batches))
    race("`encode`, frozen", case, lambda: ours.encode(images), share, tuned=forms, as_written=written)


def descents(objective, optimizers, forms, batch):
    """Steps on one batch, at a rate of 0: a model that fitted it would have subnormal gradients, which slow a CPU.

    On a GPU each replays as a graph, so they are run until it is captured.
    """
    steps = [
        partial(Descent(form, optimizers, lambda _: batch, lambda _: 0, DTYPE), 0, None) for form in forms(objective)
    ]
    for step in steps * 4 * GPU:
        assert step().isfinite() and not step.func.step.waits
    return steps


def backward_on_pairs(net, count):
    a, b = (pictures(count).contiguous() for _ in range(2))
    return lambda: autocast(net)(a, b).sum().backward()


@pytest.mark.parametrize(
    ("streams", "head", "people", "rivals", "threads"),
    [
        ("ctm", "light", 32, 7, None),
        ("sc,ctm", "light", 32, 7, None),
        long("ctm", "paper", 32, 7, None),
        long("ctm", "light", 32, 31, None),
        long("ctm", "paper", 32, 31, None),
        *(long("ctm", "light", 13, 7, threads) for threads in THREADS),
    ],
    indirect=["threads"],
)
def test_fast_step(race, variants, note, streams, head, people, rivals, threads):
    config = FAST_MODEL | {"streams": streams.split(","), "head": head}
    settings, pairs = FastSettings(muon_rate=0.01, rivals=rivals), people * (1 + rivals)
    batch = pictures(2 * people), torch.rand(2 * people, NOISE, device=DEVICE), torch.arange(people, device=DEVICE)
    net, plain, identities = model(**config), plain_model(**config), torch.nn.Linear(512, 1160, False, DEVICE)
    plain.load_state_dict(net.state_dict())

    def steps(net, forms):
        objective = fast.Objective(net, identities, settings, DTYPE, matching=True).train()
        return descents(objective, fast.optimizers_for(objective, settings, DTYPE), forms, batch)

    case, part = f"{streams}, {head} head, {people} people, {pairs} pairs, {DTYPES[0]}{threads}", pairs if GPU else 16
    written = backward_on_pairs(as_written(plain).train(), part)
    ours, tuned = steps(net, lambda x: [x]), steps(plain, lambda x: peers.with_each_conv(variants(x)))
    assert ours[0]().item() == pytest.approx(tuned[0]().item(), rel=1e-4 if torch.float32 == DTYPE else 1e-2)
    share = {"as_written": part / pairs}
    race("A step of the fast recipe, with the matcher", case, ours, share, False, tuned=tuned, as_written=written)
    if not threads:
        ours, tuned = (min(peak_bytes(partial(step.func.descend, *batch)) for step in side) for side in (ours, tuned))
        note(f"Peak memory of a step: {case}", f"{ours >> 20} MB; tuned PyTorch {tuned >> 20} MB")


@pytest.mark.parametrize(("stream", "pairs"), [("ctm", 800), ("sc", 100)] if GPU else [long("ctm", 48), long("sc", 24)])
def test_paper_step(race, variants, stream, pairs):
    offsets, same = torch.randint(-4, 5, (2 * pairs, 2), device=DEVICE), torch.randint(2, (pairs,), device=DEVICE)

    def steps(net, forms):
        optimizer = torch.optim.SGD(net.parameters(), 1e-4, 0.9, fused=True)
        return descents(paper.Objective(net).train(), [optimizer], forms, (pictures(2 * pairs), offsets, same))

    plain, case = plain_model(streams=stream), f"{stream}, {pairs} pairs, {DTYPES[0]}"
    others = {
        "as_written": backward_on_pairs(as_written(plain).train(), pairs),
        "tuned": steps(plain, lambda x: peers.with_each_conv(variants(x))),
    }
    race("A step of the paper's recipe", case, steps(model(streams=stream), lambda x: [x]), graphs=False, **others)


@pytest.mark.parametrize("side", [VIPER if GPU else long(VIPER)])
@torch.no_grad()
def test_viper_from_pixels(race, variants, side):
    """A peer's part is a few probes and as many gallery pictures to encode, and those probes' rows of scores."""
    net, plain, images, part = model(), plain_model(), pictures(2 * side), side if GPU else 2
    frozen, gallery = plain.freeze(DTYPE), net.freeze(DTYPE).encode(images[side:], "gallery").gallery

    def tuned(encode, matcher):
        encode(images[side : side + part], ("gallery",))
        return peers.in_tiles(matcher, encode(images[:part], ("probe",)), gallery, 16384 if GPU else side)

    def encode(some, sides):
        return getattr(frozen.encode_batch(some, sides), sides[0])

    matchers = [form for conv in peers.CONVS for form in variants(peers.Matcher(plain, DTYPE, conv))]
    encoder, pairs = variants(encode)[-1] if GPU else encode, 1024 if GPU else 32
    race(
        "`score` from pixels",
        f"the paper's model, {side} x {side}, {DTYPES[0]}",
        lambda: autocast(net.score)(images[:side], images[side:]),
        {"tuned": part / side, "as_written": pairs / side**2},
        graphs=False,
        tuned=[partial(tuned, encoder, matcher) for matcher in matchers],
        as_written=calls([autocast(as_written(plain))], *pictures(2 * pairs).contiguous().chunk(2)),
    )
