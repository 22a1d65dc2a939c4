"""The CPU kernels that only the trunks and the embedding use."""

import pytest
import torch

from benchmarks.cases import DTYPES, GPU, calls, maps, with_backward
from ppmn_fast.ops.max_pool import Window, frozen_max_pool
from ppmn_fast.ops.norm_peaks import norm_peaks
from ppmn_fast.ops.norm_pool import Norm, norm_pool

pytestmark = pytest.mark.skipif(GPU, reason="a GPU runs PyTorch's pools")


@pytest.mark.parametrize(("images", "channels", "size"), [(64, 128, (40, 20)), (26, 256, (20, 10)), (5, 72, (13, 9))])
def test_norm_pool(race, variants, images, channels, size):
    x = maps(images, channels, DTYPES[0], size).requires_grad_()
    gain, shift = (torch.rand(channels, requires_grad=True) for _ in range(2))
    arguments = x, Norm(torch.zeros(channels), torch.ones(channels), gain, shift, 0.1, 1e-5), 3
    forms = calls([norm_pool], *arguments, "auto") + calls(variants(norm_pool), *arguments, "reference")
    ours, *tuned = (with_backward(form, [x, gain, shift]) for form in forms)
    case = f"batch norm, pool and ReLU on {images} of {channels}x{size[0]}x{size[1]}, {DTYPES[0]}, forward and backward"
    race("Pools", case, ours, DTYPES[0], tuned=tuned, reference=tuned[0])


@pytest.mark.parametrize(("images", "channels"), [(64, 512), (64, 256), (45, 320)])
def test_norm_peaks(race, variants, images, channels):
    x = maps(images, channels, DTYPES[0]).requires_grad_()
    weight = (torch.randn(1024, channels, 1, 1) / channels**0.5).to(x.dtype).requires_grad_()
    gain, shift = (torch.rand(1024, requires_grad=True) for _ in range(2))
    arguments = x, weight, Norm(torch.zeros(1024), torch.ones(1024), gain, shift, 0.1, 1e-5), 10
    forms = calls([norm_peaks], *arguments, "auto") + calls(variants(norm_peaks), *arguments, "reference")
    ours, *tuned = (with_backward(form, [x, weight, gain, shift]) for form in forms)
    case = f"1,024 features' peaks on {images} of {channels}x10x5, {DTYPES[0]}, forward and backward"
    race("Pools", case, ours, DTYPES[0], tuned=tuned, reference=tuned[0])


@pytest.mark.parametrize(
    ("images", "channels", "size", "stride"), [(8, 64, (80, 40), 2), (128, 512, (10, 5), 1), (1, 192, (20, 10), 1)]
)
@torch.no_grad()
def test_max_pool(race, variants, images, channels, size, stride):
    arguments = maps(images, channels, DTYPES[0], size), Window(3, stride, 1, False), True
    case = f"pool of stride {stride} and ReLU on {images} of {channels}x{size[0]}x{size[1]}, {DTYPES[0]}, forward"
    tuned = calls(variants(frozen_max_pool), *arguments, "reference")
    race("Pools", case, calls([frozen_max_pool], *arguments, "cpp"), DTYPES[0], tuned=tuned, reference=tuned[0])
