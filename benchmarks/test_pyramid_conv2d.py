import pytest
import torch

from benchmarks import peers
from benchmarks.cases import DTYPES, GPU, calls, long, maps, placed, with_backward
from ppmn_fast import PyramidConv2d
from ppmn_fast.kernels import fourier
from ppmn_fast.ops.backend import product_kernels
from ppmn_fast.ops.pyramid_conv2d import convolve

PAPER = (512, 256, 256), (1, 2, 3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("pairs", "channels"), [(100, 1024), (800, 512) if GPU else long(20, 512)])
def test_pyramid_forward_and_backward(race, variants, pairs, channels, dtype):
    pyramid = placed(PyramidConv2d(2 * channels, *PAPER), dtype)
    sides = [maps(pairs, channels, dtype).requires_grad_() for _ in range(2)]
    arguments, inputs = pyramid.branches.arguments(), [*sides, *pyramid.parameters()]
    plain = variants(lambda a, b, conv: peers.pyramid(torch.cat([a, b], 1), *arguments, conv).relu())
    forms = [form for conv in peers.CONVS for form in calls(plain, *sides, conv)]
    ours = with_backward(lambda: convolve(sides, *arguments, relu=True), inputs)
    case = f"{pairs} pairs of 2x{channels}, {dtype}"
    race("Pyramid, forward and backward", case, ours, dtype, tuned=[with_backward(form, inputs) for form in forms])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("images", "channels", "size", "widths", "rates"),
    [
        (1, 2048, (10, 5), *PAPER),
        (7, 1024, (10, 5), *PAPER),
        (1, 8, (10, 5), (8, 8), (1, 2)),
        (3, 100, (13, 7), (72, 50), (1, 4)),
        (48, 200, (7, 7), (96, 96, 96), (1, 2, 3)),
        (16, 256, (16, 16), (128, 128, 128), (2, 4, 6)),
        (2, 64, (56, 56), (64, 64), (1, 2)),
        (5, 96, (30, 27), (160,), (1,)),
        (2, 640, (14, 14), (640,), (1,)),
    ],
)
@pytest.mark.parametrize("passes", ["forward", "forward and backward"])
def test_auto_on_other_shapes(race, images, channels, size, widths, rates, dtype, passes):
    auto = placed(PyramidConv2d(channels, widths, rates), dtype)
    plain, x = (
        PyramidConv2d.from_convs(auto.branches, "reference"),
        maps(images, channels, dtype, size).requires_grad_(),
    )
    case, inputs = f"{images} of {channels}x{size[0]}x{size[1]}, widths {widths}, {dtype}", [x, *auto.parameters()]
    wrap = torch.no_grad() if passes == "forward" else lambda work: with_backward(work, inputs)
    ours, reference = (wrap(form) for form in calls([auto, plain], x))
    race("`PyramidConv2d` on other shapes", f"{case}, {passes}", ours, dtype, reference=reference)


@pytest.mark.skipif(GPU, reason="the GPU's products are cuBLAS's")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [100])
def test_products(race, rows, dtype):
    """Why the CPU's product is written by hand."""
    kernels, matrix = product_kernels("cpp"), fourier.transforms(10, 5, 1).weight
    x, weights = (torch.randn(98, size, 1024).to(kernels.compute_dtype(getattr(torch, dtype))) for size in (rows, 1024))
    packed, by_row = (
        kernels.weight_spectrum(matrix, torch.randn(1024, 1024, 3, 3), x.dtype),
        x.transpose(0, 1).contiguous(),
    )
    ours, theirs = torch.empty_like(by_row), torch.empty_like(x)
    case = f"98 of {rows}x1024x1024 against `torch.bmm`, {dtype}"
    race(
        "Products",
        case,
        lambda: kernels.multiply(by_row, packed, ours),
        None,  # the two have different weights
        tuned=lambda: torch.bmm(x, weights, out=theirs),
    )
