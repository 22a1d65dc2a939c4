"""What the Triton launchers share."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ppmn_fast.kernels.errors import LaunchError

INTERPRETED: bool = triton.knobs.runtime.interpret

# On sm_90, ptxas before 13.3 can overwrite the registers of a pipelined product (Triton's issue 9433).
# So a product whose operand is computed, and not just loaded, takes this many stages.
UNPIPELINED = 1


class Blocks(NamedTuple):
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


# The shapes that ops/chooser.py races, by number. None depends on the batch, so a new size compiles nothing.
HALF_BLOCKS = Blocks(128, 128, 64, 8, 3), Blocks(128, 64, 64, 4, 3), Blocks(64, 64, 64, 4, 4)
FLOAT_BLOCKS = Blocks(64, 64, 32, 4, 3), Blocks(128, 64, 32, 8, 3), Blocks(64, 32, 32, 4, 3)


def product_blocks(dtype: torch.dtype, number: int) -> Blocks:
    return (FLOAT_BLOCKS if dtype == torch.float32 else HALF_BLOCKS)[number]


@triton.jit
def _nearest_tf32(x):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)


@triton.jit
def multiply_add(a, b, total, PRECISION: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN201
    """total + a @ b. The tensor cores would truncate to TF32, which biases a sum, so this rounds first."""
    if PRECISION == "tf32":
        a, b = _nearest_tf32(a), _nearest_tf32(b)
    return tl.dot(a, b, total, input_precision=PRECISION)


def precision(dtype: torch.dtype) -> str:
    """float32 products are TF32 exactly when cuDNN's are. The interpreter stands in for a CPU's, which are exact."""
    backends: Any = torch.backends
    is_rounded = dtype == torch.float32 and backends.cudnn.conv.fp32_precision == "tf32" and not INTERPRETED
    return "tf32" if is_rounded else "ieee"


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Runs on the first argument's device, whichever device is current."""
    if constants.get("PRECISION") == "tf32":
        constants["num_stages"] = UNPIPELINED  # rounding puts an operand in registers
    with torch.cuda.device_of(arguments[0]):
        try:
            kernel[grid](*arguments, **constants, enable_fp_fusion=True)
        except Exception as error:  # Triton's compiler, the C compiler and the driver each raise their own
            raise LaunchError(error) from error


def _on_side_stream() -> bool:
    return torch.cuda.current_stream() != torch.cuda.default_stream()


def table(rows: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """Callers cache these for good, since a CUDA graph keeps their addresses.

    torch.compile warms up on a side stream, sends that thread's allocations to its graphs' own pool, and refuses an op
    that keeps one. So there another thread makes the copy.
    """
    if not torch.cuda.is_available() or not _on_side_stream():
        with torch.inference_mode(False):
            return torch.tensor(rows, dtype=dtype).to(device)
    made: list[Tensor] = []
    thread = threading.Thread(target=lambda: made.append(torch.tensor(rows, dtype=dtype).to(device)))
    thread.start()
    thread.join()
    return made[0]


def ceil_div(count: int, size: int) -> int:
    """triton.cdiv costs as much Python as a launch."""
    return -(-count // size)


def padded(size: int) -> int:
    """The smallest side that tl.dot takes."""
    return max(1 << (size - 1).bit_length(), 16)


def compute_dtype(dtype: torch.dtype, *depths: int) -> torch.dtype:
    return dtype


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty(shape, dtype=dtype)
