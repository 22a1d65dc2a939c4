"""Loads the build of csrc/ that suits this processor, and describes tensors to it."""

import ctypes
import importlib
import math
import os
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ppmn_fast._C.recording import active
from ppmn_fast.kernels.geometry import Pairs

HUGE_PAGE = 2 << 20
PRECISIONS = {torch.float32: 0, torch.bfloat16: 1, torch.int8: 2}
_PROCESS = os.getpid()


@cache
def cpu_features() -> frozenset[str]:
    """What the processor offers. PPMN_CPU_FEATURES, such as "avx2", keeps the kernels to some of it."""
    try:
        found = frozenset(importlib.import_module("ppmn_fast._C.portable").cpu_features())
    except ImportError:  # `missing` gives the remedy, and the reference still runs
        return frozenset()
    allowed = os.environ.get("PPMN_CPU_FEATURES")
    return found if allowed is None else found.intersection(allowed.split(","))


@cache
def has_vnni(name: str) -> bool:
    return f"{name}-vnni" in cpu_features()


@cache
def build(name: str) -> ModuleType:
    module = importlib.import_module(f"ppmn_fast._C.{name}")
    # The kernels borrow PyTorch's OpenMP threads, so they need no runtime of their own.
    run_on_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    module.configure(ctypes.cast(run_on_team, ctypes.c_void_p).value if run_on_team else 0, has_vnni(name))
    return module


def instruction_sets() -> list[str]:
    """The builds that run here, fastest first."""
    return [name for name in ("avx512", "avx2") if name in cpu_features()] + ["portable"]


@cache
def instruction_set() -> str:
    return instruction_sets()[0]


def native() -> ModuleType:
    return build(instruction_set())


def multiplies_bfloat16() -> bool:
    """The portable build can too, but slowly. That is for tests on a processor without the instructions."""
    return instruction_set() == "avx512" and "bfloat16" in cpu_features()


def largest_int8_weight() -> int:
    """Without VNNI, x86 adds two products in 16 bits."""
    return 127 if has_vnni(instruction_set()) or instruction_set() == "portable" else 63


def compute_dtype(dtype: torch.dtype, *depths: int) -> torch.dtype:
    """bfloat16 needs the processor's dot product, which takes channels in twos; other floats are widened."""
    if dtype == torch.bfloat16 and multiplies_bfloat16():
        return dtype if all(depth % 2 == 0 for depth in depths) else torch.float32
    return dtype if dtype == torch.int8 else torch.float32


def threads() -> int:
    # OpenMP's pool does not survive a fork, and would hang.
    return torch.get_num_threads() if os.getpid() == _PROCESS else 1


def launch(kernel: str, dtype: torch.dtype, *arguments: Any, tables: object = None) -> None:
    """Runs a kernel. `tables` owns whatever the arguments point to beside tensors, for a recording to keep."""
    call = getattr(native(), kernel)(*arguments, PRECISIONS[dtype], threads())
    call()
    if active.recording:
        active.recording.add_launch(call, tables)


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    if active.recording and 0 not in shape:
        return active.recording.empty(shape, dtype or like.dtype)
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
    indices = pairs.probes.data_ptr(), pairs.gallery.data_ptr()
    return (*maps(pairs.a), *maps(pairs.b), *indices, pairs.total, pairs.symmetric)
