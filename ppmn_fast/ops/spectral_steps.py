"""The steps of the spectral algorithm that are the same on every back end. See kernels/fourier.py."""

import torch
from torch import Tensor

from ppmn_fast.batching import spans
from ppmn_fast.kernels.fourier import Transform, Transforms
from ppmn_fast.ops.backend import ProductKernels


def chunks(kernels: ProductKernels, images: int, steps: Transforms, channels: int, dtype: torch.dtype) -> list[slice]:
    """Equal parts of a batch whose spectra, of `channels` in all, fit the budget."""
    return spans(images, kernels.CHUNK_BYTES // (steps.input.rows * channels * dtype.itemsize))


def transformed(kernels: ProductKernels, matrix: Transform, x: Tensor) -> Tensor:
    out = kernels.empty(x, len(x), matrix.rows, x.shape[2])
    kernels.transform(matrix, x, out)
    return out


def multiplied(kernels: ProductKernels, x: Tensor, weights: object, columns: int) -> Tensor:
    """`weights` is whatever the back end's `weight_spectrum` returned."""
    out = kernels.empty(x, *x.shape[:2], columns)
    kernels.multiply(x, weights, out)
    return out
