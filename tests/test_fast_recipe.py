"""The parts of the fast recipe. test_training.py runs it whole."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppmn_fast import PPMN
from ppmn_fast.training.augmentation import NOISE, distort, shift
from ppmn_fast.training.fast import hardest_pairs
from ppmn_fast.training.muon import Muon, orthogonalised
from tests.checks import pictures


@given(rows=st.integers(-9, 9), columns=st.integers(-9, 9))
def test_a_shift_repeats_the_edge(rows, columns):
    images = torch.randint(256, (2, 3, 7, 5), dtype=torch.uint8)
    y, x = (torch.arange(7) + rows).clamp(0, 6), (torch.arange(5) + columns).clamp(0, 4)
    moved = shift(images, torch.tensor([[0, 0], [rows, columns]]))
    assert torch.equal(moved, torch.stack([images[0], images[1][:, y][:, :, x]]))


def test_distortions_one_at_a_time():
    images, noise = pictures(3), torch.full((3, NOISE), 0.5)
    original, noise[1, 1], noise[2, 4] = images.clone(), 0, 0
    same, flipped, erased = distort(images, noise, erase=0.25)
    assert torch.equal(images, original)
    assert torch.equal(same, images[0])
    assert torch.equal(flipped, images[1].flip(2))
    original[2, :, 60:100, 22:58] = 114
    assert torch.equal(erased, original[2])


@given(count=st.integers(3, 12), rivals=st.integers(2, 5))
def test_the_chosen_pairs_hold_the_true_ones_and_each_pictures_best_rival(count, rivals):
    cosines = torch.randn(count, count, generator=torch.Generator().manual_seed(count)).fill_diagonal_(-9)
    chosen = set(zip(*(x.tolist() for x in hardest_pairs(cosines, rivals))))
    assert len(chosen) == min(count * (1 + rivals), count**2)
    for k in range(count):
        assert {(k, k), (k, cosines[k].argmax().item()), (cosines[:, k].argmax().item(), k)} <= chosen


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1e-9, 1e3])
def test_an_update_becomes_nearly_orthogonal(precision, size):
    x = size * torch.logspace(0, -1, 32)[:, None] * torch.randn(2, 32, 300)
    values = torch.linalg.svdvals(orthogonalised(x.to(precision)).float())
    assert 0.5 < values.min() < values.max() < 1.3


@pytest.mark.parametrize("shape", [(260, 8, 3, 3), (16, 1, 3, 3), (6, 40)])
def test_a_step_goes_downhill_by_its_share_and_keeps_the_norm(shape):
    weight, grad = torch.nn.Parameter(torch.randn(shape)), torch.randn(shape)
    before, weight.grad = weight.detach().clone(), grad.clone()
    Muon([{"params": [weight], "lr": 0.02}], torch.float32).step()
    step = weight.detach() - before
    assert (weight.norm() / before.norm()).item() == pytest.approx(1, abs=1e-5)
    assert (step.norm() / before.norm()).item() == pytest.approx(0.02, rel=0.05)
    assert torch.cosine_similarity(step.flatten(), grad.flatten(), 0) < -0.7


@pytest.mark.parametrize(("stride", "layers"), [(0, set()), (4, {"conv1", "bn1", "layer1"})])
def test_the_early_layers_of_a_backbone(stride, layers):
    trunk = PPMN("sc", "resnet18", "light", pretrained=False).streams["sc"].trunk
    early = set(trunk.idle_weights(stride))
    assert early == {weight for name, weight in trunk.net.named_parameters() if name.split(".")[0] in layers}


@pytest.mark.parametrize("backbone", ["resnet18", "googlenet", "mobilenetv3_small_050", "convnext_atto"])
def test_a_frozen_front_gives_the_same_maps_and_the_rest_learns(backbone):
    trunk, images = (
        PPMN("sc", backbone, "light", pretrained=False, shallow=True).streams["sc"].trunk.eval(),
        pictures(10),
    )
    keys, maps = list(trunk.state_dict()), trunk.with_frozen_front(4, torch.float32)(images)
    assert (maps - trunk(images)).norm() < 1e-4 * maps.norm()
    maps.sum().backward()
    assert {weight for weight in trunk.parameters() if weight.grad is None} == set(trunk.idle_weights(4))
    assert list(trunk.state_dict()) == keys
