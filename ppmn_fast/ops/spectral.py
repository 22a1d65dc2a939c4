"""The steps of a spectral convolution that are the same on every back end. See kernels/spectrum.py."""

from types import ModuleType

import torch
from torch import Tensor

from ppmn_fast.kernels import spectrum
from ppmn_fast.kernels.geometry import Branch, spans
from ppmn_fast.kernels.spectrum import Transform


def pays(
    kernels: ModuleType,
    branch: Branch,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    algorithm: str,
    reused: bool = False,
) -> bool:
    """Whether a branch takes the spectral form on [N, H, W, C]; `reused` if its weights are transformed already."""
    if (branch.size, branch.stride) != (3, 1):
        return False
    if algorithm != "auto":
        return algorithm == "spectral"
    images, height, width, channels = shape
    cost = kernels.spectral_cost(
        images, height, width, branch.rate, (channels, branch.width), dtype.itemsize == 2, reused
    )
    return cost < 0.85 * branch.real_taps(height, width)


def tried(device: torch.device, dtype: torch.dtype) -> str:
    """The algorithm for a trial. A GPU never takes the spectral form in float32, so it must not fail for that."""
    return "direct" if device.type == "cuda" and dtype == torch.float32 else "spectral"


def tiles(kernels: ModuleType, images: int, form: spectrum.Form, channels: int, dtype: torch.dtype) -> list[slice]:
    """Equal parts of a batch whose spectra, of `channels` in all, fit the budget."""
    return spans(images, kernels.TILE_BYTES // (form.input.rows * channels * dtype.itemsize))


def transformed(kernels: ModuleType, matrix: Transform, x: Tensor) -> Tensor:
    out = kernels.empty(x, len(x), matrix.rows, x.shape[2])
    kernels.transform(matrix, x, out)
    return out


def multiplied(kernels: ModuleType, x: Tensor, weights: object, columns: int) -> Tensor:
    """`weights` is whatever the back end's `weight_spectrum` returned."""
    out = kernels.empty(x, *x.shape[:2], columns)
    kernels.multiply(x, weights, out)
    return out
