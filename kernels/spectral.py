"""The steps of a spectral convolution in Triton. Maps and spectra are [images, positions, channels].

A transform is one small dense product on the tensor cores, so these kernels are bound by memory. The products
between them are in library_products.py.
"""

# ruff: noqa: ANN001, ANN202  (Triton reads annotations as its own types)
# mypy: disable-error-code="no-untyped-def"
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ppmn_fast.kernels.fourier import Transform
from ppmn_fast.kernels.geometry import Pairs, Pooling
from ppmn_fast.kernels.launching import ceil_div, launch, padded, table
from ppmn_fast.kernels.pairs import compete, hidden, pool_constants, relu, store_pooled, unpooled

CHUNK_BYTES = 256 << 20  # for a chunk's input and output spectra together
RUN = tl.constexpr(8)  # images that share one load of the matrix
WIDEST = 128  # side of a matrix that leaves registers for a full block of channels


@triton.jit
def _block(count, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's first and last image, and its channels."""
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    first = (tl.program_id(0) // BLOCKS).to(tl.int64) * RUN
    return first, tl.minimum(first + RUN, count), tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _matrix(matrix, M: tl.constexpr, K: tl.constexpr):
    return tl.load(matrix + tl.arange(0, M)[:, None] * K + tl.arange(0, K)[None, :])


@triton.jit
def _grid(channels, STRIDE: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, CHANNELS: tl.constexpr):
    """Offsets and mask of [positions, channels] within one image."""
    positions = tl.arange(0, PADDED)[:, None]
    return positions * STRIDE + channels[None, :], (positions < SIZE) & (channels < CHANNELS)[None, :]


@triton.jit(do_not_specialize=["count"])
def _transform(
    x, out, bias, addend, matrix, count,
    X_IMAGE: tl.constexpr, X_POSITION: tl.constexpr, OUT_IMAGE: tl.constexpr, OUT_POSITION: tl.constexpr,
    RELU: tl.constexpr,
    CHANNELS: tl.constexpr, FROM: tl.constexpr, TO: tl.constexpr, M: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    first, last, channels = _block(count, CHANNELS, BLOCK)
    reads, readable = _grid(channels, X_POSITION, FROM, K, CHANNELS)
    writes, writable = _grid(channels, OUT_POSITION, TO, M, CHANNELS)
    matrix = _matrix(matrix, M, K)
    for image in range(first, last):
        y = tl.dot(matrix, tl.load(x + image * X_IMAGE + reads, readable, 0.0), input_precision="ieee")
        if bias is not None:
            y += tl.load(bias + channels, channels < CHANNELS, 0.0)[None, :]
        if addend is not None:
            y += tl.load(addend + image * OUT_IMAGE + writes, writable, 0.0)
        tl.store(out + image * OUT_IMAGE + writes, relu(y) if RELU else y, writable)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["probes", "gallery"])
def _transform_pairs(
    a, b, probes, gallery, out, matrix, count, SYMMETRIC: tl.constexpr,
    CHANNELS: tl.constexpr, FROM: tl.constexpr, TO: tl.constexpr, M: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    first, last, channels = _block(count, CHANNELS, BLOCK)
    reads, readable = _grid(channels, CHANNELS, FROM, K, CHANNELS)
    writes, writable = _grid(channels, CHANNELS, TO, M, CHANNELS)
    matrix = _matrix(matrix, M, K)
    for pair in range(first, last):
        i, j = tl.load(probes + pair) * (FROM * CHANNELS), tl.load(gallery + pair) * (FROM * CHANNELS)
        y = tl.dot(matrix, hidden(a + i + reads, b + j + reads, readable, SYMMETRIC), input_precision="ieee")
        tl.store(out + pair * (TO * CHANNELS) + writes, y, writable)


@triton.jit(do_not_specialize=["count"])
def _transform_pool(
    x, bias, out, winners, matrix, count, PLACES: tl.constexpr,
    CHANNELS: tl.constexpr, FROM: tl.constexpr, TO: tl.constexpr, M: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`matrix` is [PLACES, cells, frequencies]: the rows for one place of every window, so the pool is elementwise."""
    first, last, channels = _block(count, CHANNELS, BLOCK)
    reads, readable = _grid(channels, CHANNELS, FROM, K, CHANNELS)
    writes, writable = _grid(channels, CHANNELS, TO, M, CHANNELS)
    shift = tl.load(bias + channels, channels < CHANNELS, 0.0)[None, :]
    for pair in range(first, last):
        spectrum = tl.load(x + pair * (FROM * CHANNELS) + reads, readable, 0.0)
        best, winner = tl.full((M, BLOCK), float("-inf"), tl.float32), tl.zeros((M, BLOCK), tl.int32)
        for place in range(PLACES):
            y = tl.dot(_matrix(matrix + place * M * K, M, K), spectrum, input_precision="ieee")
            best, winner = compete(best, winner, y, place)
        store_pooled(out, winners, pair * (TO * CHANNELS) + writes, best + shift, winner, writable)


@triton.jit(do_not_specialize=["count"])
def _transform_unpool(
    grad, winners, out, matrix, count,
    H: tl.constexpr, W: tl.constexpr, POOL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    CHANNELS: tl.constexpr, FROM: tl.constexpr, TO: tl.constexpr, M: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    first, last, channels = _block(count, CHANNELS, BLOCK)
    writes, writable = _grid(channels, CHANNELS, TO, M, CHANNELS)
    matrix = _matrix(matrix, M, K)
    for pair in range(first, last):
        x = unpooled(grad, winners, pair, tl.arange(0, K), channels, CHANNELS, H, W, POOL, ROWS, COLUMNS)
        tl.store(out + pair * (TO * CHANNELS) + writes, tl.dot(matrix, x, input_precision="ieee"), writable)


@cache
def _dense(matrix: Transform, pooling: Pooling | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The matrix, padded for tl.dot. With `pooling`, its rows for each place; a window repeats the map's edge."""
    dense = matrix.dense()
    if pooling is not None:
        height, width, size, rows, columns = pooling
        dy, dx, row, column = np.indices((size, size, rows, columns)).reshape(4, size * size, -1)
        dense = dense[np.minimum(2 * row + dy, height - 1) * width + np.minimum(2 * column + dx, width - 1)]
    margins = [(0, 0)] * (dense.ndim - 2) + [(0, padded(side) - side) for side in dense.shape[-2:]]
    return table(np.pad(dense, margins).tolist(), device, dtype)


def _launch(kernel: Any, matrix: Tensor, positions: int, out: Tensor, *tensors: Any, **constants: Any) -> None:
    count, rows, channels = out.shape
    m, k = matrix.shape[-2:]
    block = min(padded(channels), 128 if matrix.itemsize == 2 and max(m, k) <= WIDEST else 16)
    grid = ceil_div(count, RUN.value) * ceil_div(channels, block)
    sizes = {"CHANNELS": channels, "FROM": positions, "TO": rows, "M": m, "K": k, "BLOCK": block}
    launch(kernel, (grid,), *tensors, matrix, count, **{"num_warps": 8, "num_stages": 2, **sizes, **constants})


def transform(
    matrix: Transform,
    x: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    relu: bool = False,
    addend: Tensor | None = None,
) -> None:
    strides = dict(zip(("X_IMAGE", "X_POSITION", "OUT_IMAGE", "OUT_POSITION"), (*x.stride()[:2], *out.stride()[:2])))
    dense = _dense(matrix, None, x.dtype, x.device)
    _launch(_transform, dense, x.shape[1], out, x, out, bias, addend, **strides, RELU=relu)


def transform_pairs(matrix: Transform, pairs: Pairs, out: Tensor) -> None:
    dense = _dense(matrix, None, out.dtype, out.device)
    _launch(_transform_pairs, dense, pairs.a.shape[1], out, *pairs[:4], out, SYMMETRIC=pairs.symmetric)


def transform_pool(
    matrix: Transform, x: Tensor, bias: Tensor, pooling: Pooling, out: Tensor, winners: Tensor | None
) -> None:
    dense = _dense(matrix, pooling, x.dtype, x.device)
    _launch(_transform_pool, dense, x.shape[1], out, x, bias, out, winners, PLACES=len(dense))


def transform_unpool(matrix: Transform, grad: Tensor, winners: Tensor, pooling: Pooling, out: Tensor) -> None:
    dense, positions = _dense(matrix, None, out.dtype, out.device), pooling.height * pooling.width
    # Staging its eight loads ahead would not fit in shared memory.
    _launch(_transform_unpool, dense, positions, out, grad, winners, out, **pool_constants(pooling), num_stages=1)
