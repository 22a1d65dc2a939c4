"""Max-pools. The kernel is for inference, where PyTorch's own still finds each maximum's index."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ppmn_fast.ops.backends import OPS, Op, choose, kernels_of, record
from ppmn_fast.ops.conventions import to_nhwc

NAME = "max_pool"


def max_pool(x: Tensor, size: int) -> Tensor:
    """The pool that `Pooling` describes, in PyTorch."""
    return F.max_pool2d(x, (min(size, x.shape[2]), min(size, x.shape[3])), 2, ceil_mode=True)


class Window(NamedTuple):
    """A square one, in nn.MaxPool2d's terms."""

    size: int
    stride: int
    padding: int
    ceil_mode: bool

    def cells(self, length: int) -> int:
        last = (length + 2 * self.padding - self.size + (self.stride - 1) * self.ceil_mode) // self.stride
        return min(last, (length + self.padding - 1) // self.stride) + 1


def frozen_max_pool(x: Tensor, window: Window, relu: bool, backend: str) -> Tensor:
    """The kernel has no gradient, and torch.compile cannot trace it."""
    backend = choose(NAME, backend, x.device, x.dtype)
    record(NAME, backend)
    if backend == "reference":
        out = F.max_pool2d(x, *window[:3], ceil_mode=window.ceil_mode)
        return out.relu_() if relu else out
    kernels, (images, channels, height, width) = kernels_of(backend), x.shape
    maps = to_nhwc(x, kernels.compute_dtype(x.dtype))
    out = kernels.empty(maps, images, window.cells(height), window.cells(width), channels)
    if out.numel():
        kernels.max_pool(maps, *window[:3], relu, out)
    return out.to(x.dtype).permute(0, 3, 1, 2)


def _trial(backend: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    x = torch.randn(2, 40, 10, 5, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    return [frozen_max_pool(x, Window(3, 2, 1, True), True, backend)]


OPS[NAME] = Op(("cpp",), _trial)
