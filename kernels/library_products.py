"""The products of a spectral convolution on PyTorch's `bmm`: cuBLAS on a GPU, and oneDNN's AMX kernels on a CPU."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ppmn_fast.kernels.fourier import Transform


class LibraryProducts:
    """`transform` is the back end's own."""

    def __init__(self, transform: Callable[..., None]) -> None:
        self.transform = transform

    def weight_spectrum(
        self, matrix: Transform, weight: Tensor, dtype: torch.dtype, transposed: bool = False, images: float = math.inf
    ) -> Tensor:
        """[frequencies, inputs, outputs], as a view that the library reads in place, for any number of `images`."""
        taps = weight.to(dtype).permute(0, 2, 3, 1).contiguous().flatten(1, 2)
        out = taps.new_empty(len(taps), matrix.rows, taps.shape[2])
        self.transform(matrix, taps, out)
        return out.permute((1, 0, 2) if transposed else (1, 2, 0))

    def multiply(self, spectrum: Tensor, weights: Tensor, out: Tensor) -> None:
        """out[:, f] = spectrum[:, f] @ weights[f]"""
        torch.bmm(spectrum.transpose(0, 1), weights, out=out.transpose(0, 1))

    def add_weight_grad(self, matrix: Transform, grad: Tensor, spectrum: Tensor, out: Tensor) -> None:
        """Adds the transform of grad[:, f].T @ spectrum[:, f] to `out`, float32 [outputs, 9, channels]."""
        product = spectrum.new_empty(grad.shape[2], *spectrum.shape[1:])
        torch.bmm(grad.permute(1, 2, 0), spectrum.transpose(0, 1), out=product.transpose(0, 1))
        self.transform(matrix, product, out, addend=out)
