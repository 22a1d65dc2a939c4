"""Max-pools. The kernel is for inference, where PyTorch's own still finds each maximum's index."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ppmn_fast._C import library
from ppmn_fast._C import max_pool as cpp
from ppmn_fast.kernels.geometry import Pooling
from ppmn_fast.ops.conventions import to_nhwc
from ppmn_fast.ops.dispatch import choose_for_inference, noted

__all__ = ["Pooling", "Window", "frozen_max_pool", "max_pool"]
NAME = "max_pool"


class Window(NamedTuple):
    """A square one, in nn.MaxPool2d's terms. It may be larger than the map."""

    size: int
    stride: int = 2
    padding: int = 0
    ceil_mode: bool = True

    def cells(self, length: int) -> int:
        spare = max(length + 2 * self.padding - self.size, 0)
        last = -(-spare // self.stride) if self.ceil_mode else spare // self.stride
        return min(last, (length + self.padding - 1) // self.stride) + 1

    def reference(self, x: Tensor) -> Tensor:
        size = [min(self.size, int(length) + 2 * self.padding) for length in x.shape[2:]]
        return F.max_pool2d(x, size, self.stride, self.padding, ceil_mode=self.ceil_mode)


def max_pool(x: Tensor, size: int) -> Tensor:
    """The pool that `Pooling` describes, in PyTorch."""
    return Window(size).reference(x)


def frozen_max_pool(x: Tensor, window: Window, relu: bool, backend: str) -> Tensor:
    if noted(NAME, choose_for_inference(NAME, backend, x, x.dtype)).is_reference:
        out = window.reference(x)
        return out.relu() if relu else out
    images, channels, height, width = x.shape
    maps = to_nhwc(x, library.compute_dtype(x.dtype))
    out = library.empty(maps, images, window.cells(height), window.cells(width), channels)
    if out.numel():
        cpp.max_pool(maps, window.size, window.stride, window.padding, relu, out)
    return out.to(x.dtype).permute(0, 3, 1, 2)
