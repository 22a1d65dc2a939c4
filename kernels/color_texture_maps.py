"""The `cupy` back end: launches color_texture_maps.cu on torch's stream, into torch's memory."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ppmn_fast.kernels.errors import LaunchError

ROWS, COLUMNS, THREADS = 10, 20, 256  # a block is a quarter of a 160x80 picture


def source(radius: int, dtype: torch.dtype) -> str:
    output = (torch.float32, torch.float16, torch.bfloat16).index(dtype)
    values = {"RADIUS": radius, "ROWS": ROWS, "COLUMNS": COLUMNS, "THREADS": THREADS, "OUTPUT": output}
    constants = "".join(f"constexpr int {name} = {value};\n" for name, value in values.items())
    return constants + Path(__file__).with_suffix(".cu").read_text()


def grid_and_arguments(images: Tensor, out: Tensor) -> tuple[int, tuple[int, ...]]:
    """CuPy passes each Python int as 64 bits, which is what every parameter is."""
    count, rows, columns, _ = out.shape
    blocks = count * -(-rows // ROWS) * -(-columns // COLUMNS)
    return blocks, (images.data_ptr(), out.data_ptr(), *images.shape[2:], *images.stride())


@cache
def _kernel(radius: int, dtype: torch.dtype) -> Any:
    import cupy  # optional, and slow to import

    return cupy.RawKernel(source(radius, dtype), "color_texture_maps", options=("--std=c++17",))


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def color_texture_maps(images: Tensor, radius: int, root: bool, out: Tensor) -> None:
    import cupy

    blocks, arguments = grid_and_arguments(images, out)
    with (
        cupy.cuda.Device(images.device.index),
        cupy.cuda.Stream.from_external(torch.cuda.current_stream(images.device)),
    ):
        try:
            _kernel(radius, out.dtype)((blocks,), (THREADS,), arguments)
        except Exception as error:  # NVRTC and the driver each raise their own
            raise LaunchError(error) from error
    if root:
        out.sqrt_()
