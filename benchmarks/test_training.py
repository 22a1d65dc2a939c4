"""Training steps. The peers run the same model on `backend="reference"`, with the fastest plain histograms."""

import time
from functools import partial

import pytest
import torch
from torchvision.models import resnet18

from benchmarks import peers
from benchmarks.cases import DEFAULT, DTYPES, GPU, long, model, peak_bytes, pictures, plain_model
from benchmarks.conftest import DEVICE, cudnn
from ppmn_fast import open_dataset, train
from ppmn_fast.data.synthetic import write_people
from ppmn_fast.training import fast, paper
from ppmn_fast.training.augmentation import NOISE
from ppmn_fast.training.settings import FastSettings
from ppmn_fast.training.stage import Descent


def descents(objectives, optimizers, batch, dtype):
    """Steps on one batch, at a rate of 0: a model that fitted it would have subnormal gradients, which slow a CPU.

    On a GPU each replays as a graph, as it does in `ppmn train`, so they are run until it is captured.
    """
    steps = [partial(Descent(one, optimizers, lambda _: batch, lambda _: 0, dtype), 0, None) for one in objectives]
    for step in steps[::-1] * (4 if GPU else 1):  # the optimisers read the last one's rates, so that sets them first
        step()
    return steps


def both_sides(steps, variants, **config):
    """Ours and the peers', from steps(net, forms). The peers get cuDNN's search, and ours runs as `train` does."""
    with cudnn(benchmark=True):
        plain = steps(plain_model(**config), lambda x: [*peers.with_each_conv([x]), *variants(x)[1:]])
    with cudnn(deterministic=True):
        return steps(model(**config), lambda x: [x]), plain


@pytest.mark.parametrize("precision", [one for one in DTYPES if one != "float16"])
@pytest.mark.parametrize("stage", ["embedding", "matcher"])
def test_default_step(race, variants, note, stage, precision):
    settings, dtype = FastSettings(muon_rate=0.01), getattr(torch, precision)
    people = settings.people
    batch = pictures(2 * people), torch.rand(2 * people, NOISE, device=DEVICE), torch.arange(people, device=DEVICE)

    def steps(net, forms):
        torch.manual_seed(0)
        objective = fast.Objective(net, fast.Identities(700).to(DEVICE), settings, dtype, stage == "matcher").train()
        return descents(forms(objective), fast.optimizers_for(objective, settings, dtype), batch, dtype)

    ours, plain = both_sides(steps, variants, **DEFAULT)
    case = f"the {stage} stage, {precision}"
    race("A training step of the default model", case, ours, precision, graphs=False, tuned=plain)
    ours, plain = (min(peak_bytes(partial(step.func.descend, *batch)) for step in side) for side in (ours, plain))
    note(f"Peak memory of a step in {case}", f"{ours >> 20} MB, against {plain >> 20} MB in tuned PyTorch")


@pytest.mark.parametrize(("stream", "pairs"), [("ctm", 800), ("sc", 100)] if GPU else [long("ctm", 48)])
def test_paper_step(race, variants, stream, pairs):
    images, each = pictures(2 * (pairs // 3) + 2), torch.arange(pairs // 3 * 3, device=DEVICE)
    offsets = torch.randint(-4, 5, (len(images), 2), device=DEVICE)
    batch, dtype = (images, offsets, each // 3 + each % 3, (each % 3 == 0).float()), getattr(torch, DTYPES[0])

    def steps(net, forms):
        optimizer = torch.optim.SGD(net.parameters(), 1e-4, 0.9, fused=True)
        return descents(forms(paper.Objective(net).train()), [optimizer], batch, dtype)

    ours, plain = both_sides(steps, variants, streams=stream, dropout=0)
    race(
        "A step of the paper's recipe",
        f"{stream}, {pairs} pairs, {DTYPES[0]}",
        ours,
        DTYPES[0],
        graphs=False,
        tuned=plain,
    )


@pytest.mark.long
def test_a_whole_run(note, tmp_path, monkeypatch):
    """Each side runs once, for a run is long."""
    monkeypatch.setenv("PPMN_CACHE", str(tmp_path / "cache"))
    write_people(tmp_path / "people", range(200))
    dataset, weights = open_dataset("folder", tmp_path / "people"), tmp_path / "backbone.pt"
    torch.save(resnet18().state_dict(), weights)
    steps, seconds = 3000 if GPU else 30, {}
    for backend in ("reference", "auto"):
        start = time.perf_counter()
        train(
            dataset, tmp_path / backend, backend=backend, steps=steps, backbone_weights=weights, checkpoint_seconds=10
        )
        seconds[backend] = time.perf_counter() - start
    note(
        f"A default `train` of {steps} steps, with validation and a checkpoint every 10 s, {DTYPES[0]}",
        f'{seconds["auto"]:.0f} s, against {seconds["reference"]:.0f} s on `backend="reference"`',
    )
