"""Batch norm with a max-pool on the CPU. Maps are contiguous [images, positions, channels]."""

import torch
from torch import Tensor

from ppmn_fast._C.library import empty, launch, maps
from ppmn_fast.kernels.geometry import Pooling


def norm_pool_forward(x: Tensor, gains: Tensor, pooling: Pooling, extremes: Tensor, winners: Tensor) -> Tensor:
    """Fills each window's extreme and its place, and returns each channel's mean and variance, [2, channels]."""
    sums = empty(x, len(x), 2, x.shape[2], dtype=torch.float32)
    launch("norm_pool_forward", x.dtype, maps(x), gains.data_ptr(), pooling, maps(extremes), maps(winners), maps(sums))
    mean, square = sums.double().mean(0) / x.shape[1]
    return torch.stack([mean + x[0, 0], (square - mean**2).clamp(min=0)]).float()


def norm_pool_backward(x: Tensor, line: Tensor, pooling: Pooling, grad: Tensor, winners: Tensor, out: Tensor) -> None:
    """out = (x - line[0]) * line[1] + line[2], plus `grad` at the winners."""
    launch("norm_pool_backward", x.dtype, maps(x), maps(line[None]), pooling, maps(grad), maps(winners), maps(out))
