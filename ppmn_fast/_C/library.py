"""Loads the build of csrc/ that suits this processor, and describes tensors to it."""

import importlib
import math
import os
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ppmn_fast.kernels.geometry import Pairs

HUGE_PAGE = 2 << 20
_PROCESS = os.getpid()


@cache
def build(name: str) -> ModuleType:
    return importlib.import_module(f"ppmn_fast._C.{name}")


@cache
def cpu_features() -> frozenset[str]:
    try:
        return frozenset(build("portable").cpu_features())
    except ImportError:  # `missing` gives the remedy, and the reference still runs
        return frozenset()


def instruction_sets() -> list[str]:
    """The builds that run here, fastest first."""
    return [name for name in ("avx512", "avx2") if name in cpu_features()] + ["portable"]


@cache
def instruction_set() -> str:
    return instruction_sets()[0]


def native() -> ModuleType:
    return build(instruction_set())


def compute_dtype(dtype: torch.dtype, *depths: int) -> torch.dtype:
    """bfloat16 needs the processor's dot product, which takes channels in twos; all else is widened to float32."""
    paired = instruction_set() == "avx512" and "bfloat16" in cpu_features() and all(n % 2 == 0 for n in depths)
    return dtype if dtype == torch.bfloat16 and paired else torch.float32


def threads() -> int:
    # OpenMP's pool does not survive a fork, and would hang.
    return torch.get_num_threads() if os.getpid() == _PROCESS else 1


def launch(kernel: str, dtype: torch.dtype, *arguments: Any) -> None:
    getattr(native(), kernel)(*arguments, dtype == torch.bfloat16, threads())


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    out = like.new_empty(shape, dtype=dtype)
    if out.nbytes >= 2 * HUGE_PAGE:
        native().prefer_huge_pages(out.data_ptr(), out.nbytes)
    return out


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def maps(tensor: Tensor | None) -> tuple[int, ...]:
    """The C++ `Maps` of [images, positions, channels] or [images, H, W, channels], with adjacent channels."""
    if tensor is None:
        return (0,) * 6
    (images, *sides, channels), strides = tensor.shape, tensor.stride()
    positions = math.prod(sides)
    # The stride of an axis of length 1 means nothing.
    return tensor.data_ptr(), images, positions, channels, strides[0], strides[-2 if sides[-1] > 1 else 1]


def described(pairs: Pairs) -> tuple[int, ...]:
    return (*maps(pairs.a), *maps(pairs.b), pairs.probes.data_ptr(), pairs.gallery.data_ptr(), pairs.total)
