"""A fusion layer with a 1x1 weight in Triton. No pair's hidden map reaches memory, in either direction."""

# ruff: noqa: ANN001, ANN202  (Triton reads annotations as its own types)
# mypy: disable-error-code="no-untyped-def"
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ppmn_fast.kernels.geometry import PairGrads, Pairs, Pooling
from ppmn_fast.kernels.launching import UNPIPELINED, Blocks, ceil_div, launch, multiply_add, padded, precision
from ppmn_fast.kernels.pairs import compete, each_side, hidden, pool_constants, store_pooled, through_hidden, unpooled
from ppmn_fast.kernels.pyramid_conv2d import pack_weights

SPLITS = 32  # partial sums of the weight's gradient; a fixed count keeps the bits the same from call to call


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["probes", "gallery"])
def _forward(
    a, b, probes, gallery, weights, bias, out, winners, count,
    IN: tl.constexpr, OUT: tl.constexpr, H: tl.constexpr, W: tl.constexpr, POOL: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, SYMMETRIC: tl.constexpr, PRECISION: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """One window of a block of pairs."""
    ACROSS: tl.constexpr = (OUT + BN - 1) // BN
    outputs, lanes = tl.program_id(0) % ACROSS * BN + tl.arange(0, BN)[None, :], tl.arange(0, BK)
    cell = tl.program_id(0) // ACROSS % (ROWS * COLUMNS)
    pairs = (tl.program_id(0) // (ACROSS * ROWS * COLUMNS)).to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    a += tl.load(probes + pairs, pairs < count, 0) * (H * W * IN) + lanes[None, :]
    b += tl.load(gallery + pairs, pairs < count, 0) * (H * W * IN) + lanes[None, :]
    top, left = cell // COLUMNS * 2, cell % COLUMNS * 2
    wide = tl.minimum(W - left, POOL)

    best, winner = tl.full((BM, BN), float("-inf"), tl.float32), tl.zeros((BM, BN), tl.int32)
    for step in range(tl.minimum(H - top, POOL) * wide):
        at = ((top + step // wide) * W + left + step % wide) * IN
        total = tl.zeros((BM, BN), tl.float32)
        for k in range(0, IN, BK):
            w = tl.load(weights + outputs * IN + k + lanes[:, None], (k + lanes < IN)[:, None] & (outputs < OUT), 0.0)
            x = hidden(a + at + k, b + at + k, (k + lanes < IN)[None, :], SYMMETRIC)
            total = multiply_add(x, w, total, PRECISION)
        best, winner = compete(best, winner, total, step // wide * POOL + step % wide)
    best += tl.load(bias + outputs, outputs < OUT, 0.0)
    store_pooled(
        out, winners, (pairs * (ROWS * COLUMNS) + cell) * OUT + outputs, best, winner, (pairs < count) & (outputs < OUT)
    )


@triton.jit(do_not_specialize_on_alignment=["partners"])
def _map_grad(
    own, other, partners, order, starts, out, grad, winners, weights,
    IN: tl.constexpr, OUT: tl.constexpr, H: tl.constexpr, W: tl.constexpr, POOL: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, SYMMETRIC: tl.constexpr, PRECISION: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """A block of one picture's gradient, [positions, channels], summed over its pairs."""
    ACROSS: tl.constexpr = (IN + BN - 1) // BN
    BLOCKS: tl.constexpr = (H * W + BM - 1) // BM
    channels = tl.program_id(0) % ACROSS * BN + tl.arange(0, BN)[None, :]
    positions = tl.program_id(0) // ACROSS % BLOCKS * BM + tl.arange(0, BM)
    picture = (tl.program_id(0) // (ACROSS * BLOCKS)).to(tl.int64)
    at, mask = positions[:, None] * IN + channels, (positions < H * W)[:, None] & (channels < IN)
    mine, total = tl.load(own + picture * (H * W * IN) + at, mask), tl.load(out + picture * (H * W * IN) + at, mask)
    for k in range(tl.load(starts + picture), tl.load(starts + picture + 1)):
        pair = tl.load(order + k)
        part = tl.zeros((BM, BN), tl.float32)
        for first in range(0, OUT, BK):
            outputs = first + tl.arange(0, BK)
            w = tl.load(weights + outputs[:, None] * IN + channels, (outputs < OUT)[:, None] & (channels < IN), 0.0)
            spread = unpooled(grad, winners, pair, positions, outputs, OUT, H, W, POOL, ROWS, COLUMNS)
            part = multiply_add(spread, w, part, PRECISION)
        theirs = tl.load(other + tl.load(partners + pair) * (H * W * IN) + at, mask)
        total += through_hidden(part, mine, theirs, SYMMETRIC)
    tl.store(out + picture * (H * W * IN) + at, total, mask)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["probes", "gallery"])
def _weight_grad(
    a, b, probes, gallery, grad, winners, out, count,
    IN: tl.constexpr, OUT: tl.constexpr, H: tl.constexpr, W: tl.constexpr, POOL: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, SYMMETRIC: tl.constexpr, PRECISION: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """A block of the weight's gradient, summed over one split of the pairs."""
    BLOCKS: tl.constexpr = (H * W + BK - 1) // BK
    outputs, channels = tl.program_id(1) * BM + tl.arange(0, BM), tl.program_id(2) * BN + tl.arange(0, BN)[None, :]
    share = tl.cdiv(count, tl.num_programs(0))
    first = tl.program_id(0) * share
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.minimum(share, count - first) * BLOCKS):
        pair, positions = first + step // BLOCKS, step % BLOCKS * BK + tl.arange(0, BK)
        at, mask = positions[:, None] * IN + channels, (positions < H * W)[:, None] & (channels < IN)
        i, j = tl.load(probes + pair) * (H * W * IN), tl.load(gallery + pair) * (H * W * IN)
        x = hidden(a + i + at, b + j + at, mask, SYMMETRIC)
        spread = unpooled(grad, winners, pair, positions, outputs, OUT, H, W, POOL, ROWS, COLUMNS)
        total = multiply_add(tl.trans(spread), x, total, PRECISION)
    tl.store(
        out + (tl.program_id(0) * OUT + outputs[:, None]) * IN + channels,
        total,
        (outputs < OUT)[:, None] & (channels < IN),
    )


def _constants(pairs: Pairs, outputs: int, pooling: Pooling, blocks: Blocks) -> dict[str, Any]:
    if pairs.a.dtype == torch.float32:
        blocks = Blocks(64, 32, 16, 4, UNPIPELINED)
    sizes = {"IN": pairs.a.shape[2], "OUT": outputs, **pool_constants(pooling), **blocks.options()}
    return {**sizes, "SYMMETRIC": pairs.symmetric, "PRECISION": precision(pairs.a.dtype)}


def pointwise_weights(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return pack_weights([weight], dtype)


def pointwise_forward(
    pairs: Pairs, packed: Tensor, bias: Tensor, pooling: Pooling, out: Tensor, winners: Tensor | None, blocks: int
) -> None:
    outputs, (rows, warps) = len(packed), ((128, 8), (64, 4), (32, 4))[blocks]
    # Keeping the winners takes as many registers again as the maxima.
    columns = min(padded(outputs), 128 if winners is None else 64)
    constants = _constants(pairs, outputs, pooling, Blocks(rows, columns, 32, warps, UNPIPELINED))
    grid = ceil_div(pairs.total, constants["BM"]) * pooling.cells * ceil_div(outputs, constants["BN"])
    launch(_forward, (grid,), *pairs[:4], packed, bias, out, winners, pairs.total, **constants)


def pointwise_backward(
    pairs: Pairs, weight: Tensor, pooling: Pooling, grad: Tensor, winners: Tensor, sums: PairGrads, blocks: int
) -> None:
    (outputs, channels, _, _), packed = weight.shape, pointwise_weights(weight, grad.dtype)
    columns = min(padded(channels), (128, 64, 32)[blocks])
    constants = _constants(pairs, outputs, pooling, Blocks(64, columns, 64, 8 if columns > 64 else 4, UNPIPELINED))
    down, across = ceil_div(outputs, constants["BM"]), ceil_div(channels, constants["BN"])
    for side in each_side(pairs, sums):
        grid = len(side[0]) * ceil_div(pairs.a.shape[1], constants["BM"]) * across
        launch(_map_grad, (grid,), *side, grad, winners, packed, **constants)
    parts = sums.weight.new_empty(min(SPLITS, pairs.total), *sums.weight.shape)
    launch(_weight_grad, (len(parts), down, across), *pairs[:4], grad, winners, parts, pairs.total, **constants)
    sums.weight.add_(parts.sum(0))
