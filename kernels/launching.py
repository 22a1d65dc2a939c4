"""What the Triton launchers share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret


class Tiles(NamedTuple):
    """A block of `rows` x `columns` outputs, summed `depth` at a time. Every one fits 99 KB of shared memory."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        return {
            "BM": self.rows,
            "BN": self.columns,
            "BK": self.depth,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


def product_tiles(dtype: torch.dtype, columns: int) -> Tiles:
    """Never a matter of the batch size, so that a new one compiles nothing."""
    if dtype == torch.float32:
        return Tiles(64, 64, 32, 4, 3)
    return Tiles(128, 128, 64, 8, 3) if columns > 64 else Tiles(128, 64, 64, 4, 3)


def precision(dtype: torch.dtype) -> str:
    """float32 products are TF32 exactly when cuDNN's are."""
    backends: Any = torch.backends
    return "tf32" if dtype == torch.float32 and backends.cudnn.conv.fp32_precision == "tf32" else "ieee"


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Runs on the first argument's device, whichever device is current."""
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **constants)


def table(rows: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """Callers cache these for good, since a CUDA graph keeps their addresses."""
    with torch.inference_mode(False):
        return torch.tensor(rows, dtype=dtype).to(device)


def padded(size: int) -> int:
    """The smallest side that tl.dot takes."""
    return max(triton.next_power_of_2(size), 16)


def compute_dtype(dtype: torch.dtype, *depths: int) -> torch.dtype:
    return dtype


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty(shape, dtype=dtype)
