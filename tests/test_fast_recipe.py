"""The parts of the fast recipe. test_training.py runs it whole."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppmn_fast import PPMN
from ppmn_fast.training.augmentation import NOISE, distort, shift
from ppmn_fast.training.front import with_frozen_front
from ppmn_fast.training.losses import hardest_pairs, pair_loss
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
    same, flipped, erased = distort(images, noise, jitter=0.05, erase=0.25)
    assert torch.equal(images, original)
    assert torch.equal(same, images[0])
    assert torch.equal(flipped, images[1].flip(2))
    original[2, :, 60:100, 22:58] = 114
    assert torch.equal(erased, original[2])


@given(people=st.integers(2, 8), rivals=st.integers(1, 5))
def test_each_picture_is_paired_with_its_partner_and_then_its_likest_strangers(people, rivals):
    labels, likeness = torch.arange(people).repeat(2), torch.randn(2 * people, 2 * people)
    probes, gallery = (x.view(2 * people, -1) for x in hardest_pairs(likeness, labels, rivals))
    for picture, (partner, *strangers) in enumerate(gallery.tolist()):
        by_likeness = [k for k in likeness[picture].argsort(descending=True).tolist() if labels[k] != labels[picture]]
        assert (partner, strangers) == ((picture + people) % (2 * people), by_likeness[:rivals])
        assert (probes[picture] == picture).all()


def test_a_stranger_from_a_pictures_own_camera_is_a_rival():
    labels, apart = torch.tensor([0, 1, 0, 1]), torch.eye(2)[[0, 1, 0, 1]][None]
    by_camera = torch.eye(2)[[0, 0, 1, 1]][None]
    partly_by_camera = torch.nn.functional.normalize(torch.cat([apart, by_camera], 2), dim=2)
    good, bad = (pair_loss(x, x, labels[:, None] != labels, 14, 0) for x in (apart, partly_by_camera))
    assert good < 0.01 < 0.6 < bad


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1e-9, 1e3])
def test_an_update_becomes_nearly_orthogonal(precision, size):
    x = size * torch.logspace(0, -1, 32)[:, None] * torch.randn(2, 32, 300)
    values = torch.linalg.svdvals(orthogonalised([x.to(precision)])[0].float())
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
    with_frozen_front(trunk, stride, torch.float32)
    early = {weight for weight in trunk.parameters() if not weight.requires_grad}
    assert early == {weight for name, weight in trunk.net.named_parameters() if name.split(".")[0] in layers}


@pytest.mark.parametrize("backbone", ["resnet18", "googlenet", "mobilenetv3_small_050", "convnext_atto"])
def test_a_frozen_front_gives_the_same_maps_and_the_rest_learns(backbone):
    trunk, images = (
        PPMN("sc", backbone, "light", pretrained=False, shallow=True).streams["sc"].trunk.eval(),
        pictures(10),
    )
    keys, maps = list(trunk.state_dict()), trunk(images, with_frozen_front(trunk, 4, torch.float32))
    assert (maps - trunk(images)).norm() < 1e-4 * maps.norm()
    maps.sum().backward()
    assert {(weight.grad is None, weight.requires_grad) for weight in trunk.parameters()} == {
        (True, False),
        (False, True),
    }
    assert list(trunk.state_dict()) == keys
