"""Whole jobs from pixels. The peers run the same model on `backend="reference"`, with the fastest plain histograms."""

import copy

import pytest
import torch

from benchmarks import peers
from benchmarks.cases import DTYPE, DTYPES, FAST_MODEL, GPU, calls, model, pictures
from benchmarks.conftest import DEVICE
from benchmarks.test_fuse_pairs import peak_bytes
from ppmn_fast.models.encoding import SIDES
from ppmn_fast.training.augmentation import NOISE
from ppmn_fast.training.fast import Objective, optimizers_for
from ppmn_fast.training.settings import FastSettings

pytestmark = pytest.mark.long
HISTOGRAMS = peers.histograms_by_comparison if GPU else peers.histograms_by_bincount


def plain_model(**config):
    net = model(**config, backend="reference")
    if "ctm" in net.streams:
        net.streams["ctm"].trunk.inputs = lambda images, dtype: HISTOGRAMS(images).to(dtype)
    return net


@pytest.mark.parametrize("count", [1, 256])
@pytest.mark.parametrize("name", ["fast", "paper"])
@torch.no_grad()
def test_encode(race, variants, name, count):
    config, images = FAST_MODEL if name == "fast" else {}, pictures(count)
    ours, plain = model(**config).freeze(DTYPE), plain_model(**config)
    frozen, batches = plain.freeze(DTYPE), images.split(256 if GPU else 64)
    forms = [
        lambda form=form: [form(batch) for batch in batches]
        for form in variants(lambda x: frozen.encode_batch(x, SIDES).tensors())
    ]
    written = copy.deepcopy(plain).to(memory_format=torch.contiguous_format)
    case = f"{count} pictures, the {name} recipe's model, {DTYPES[0]}"
    race(
        "`encode`, frozen",
        case,
        lambda: ours.encode(images),
        tuned=forms,
        as_written=calls([written.encode], images.contiguous()),
    )


@pytest.mark.parametrize(("streams", "head"), [("ctm", "light"), ("sc,ctm", "light"), ("ctm", "paper")])
def test_fast_step(race, variants, note, streams, head):
    config, settings = FAST_MODEL | {"streams": streams.split(","), "head": head}, FastSettings(muon_rate=0.01)
    batch = (
        pictures(2 * settings.people),
        torch.rand(2 * settings.people, NOISE, device=DEVICE),
        torch.arange(settings.people, device=DEVICE),
    )

    def steps(net, forms):
        objective = Objective(net, torch.nn.Linear(512, 1160, bias=False, device=DEVICE), settings).train()
        optimizers = optimizers_for(objective, settings, DTYPE)

        def step(form):
            with torch.autocast(DEVICE.type, DTYPE, torch.float32 != DTYPE):
                loss = form(*batch)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

        return [lambda form=form: step(form) for form in forms(objective)]

    ours, tuned, case = (
        steps(model(**config), lambda x: [x]),
        steps(plain_model(**config), variants),
        f"{streams}, {head} head, {DTYPES[0]}",
    )
    race("A step of the fast recipe", case, ours, graphs=False, tuned=tuned)
    note(
        f"Peak memory of a step: {case}",
        f"{peak_bytes(ours[0]) >> 20} MB; tuned PyTorch {min(map(peak_bytes, tuned)) >> 20} MB",
    )
