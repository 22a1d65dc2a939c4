"""What the Triton kernels on pairs share: the hidden map, pooling and its gradient, and each picture's pairs."""

# ruff: noqa: ANN001, ANN201, ANN202  (Triton reads annotations as its own types)
# mypy: disable-error-code="no-untyped-def"
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from ppmn_fast.kernels.geometry import PairGrads, Pairs, Pooling
from ppmn_fast.kernels.launching import ceil_div, launch

DEAD = tl.constexpr(255)  # the winner of a window whose ReLU is shut


def pool_constants(pooling: Pooling) -> dict[str, int]:
    return {
        "H": pooling.height,
        "W": pooling.width,
        "POOL": pooling.size,
        "ROWS": pooling.rows,
        "COLUMNS": pooling.columns,
    }


@triton.jit
def relu(x):
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL).to(x.dtype)


@triton.jit
def hidden(a, b, mask, SYMMETRIC: tl.constexpr):
    x, y = tl.load(a, mask, 0.0), tl.load(b, mask, 0.0)
    return tl.abs(x - y) if SYMMETRIC else relu(x + y)


@triton.jit
def through_hidden(grad, mine, other, SYMMETRIC: tl.constexpr):
    """The hidden map's gradient, as that of one of its two maps."""
    if SYMMETRIC:
        passed = tl.where(mine == other, 0.0, tl.where(mine < other, -grad, grad))
    else:
        passed = tl.where(mine + other <= 0, 0.0, grad)
    return passed


@triton.jit
def compete(best, winner, value, place):
    wins = (value > best) | (value != value)
    return tl.where(wins, value, best), tl.where(wins, place, winner)


@triton.jit
def store_pooled(out, winners, at, best, winner, mask):
    tl.store(out + at, relu(best), mask)
    if winners is not None:
        tl.store(winners + at, tl.where(best <= 0, DEAD, winner).to(tl.uint8), mask)


@triton.jit
def unpooled(
    grad, winners, pair, positions, outputs,
    OUT: tl.constexpr, H: tl.constexpr, W: tl.constexpr, POOL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A pair's gradient before the pool, [positions, outputs], from each window that covers a position."""
    y, x = positions // W, positions % W
    total = tl.zeros((positions.shape[0], outputs.shape[0]), tl.float32)
    for up in tl.static_range((POOL + 1) // 2):
        for back in tl.static_range((POOL + 1) // 2):
            row, column, dy, dx = y // 2 - up, x // 2 - back, y % 2 + 2 * up, x % 2 + 2 * back
            covers = (
                (y < H) & (row >= 0) & (row < ROWS) & (column >= 0) & (column < COLUMNS) & (dy < POOL) & (dx < POOL)
            )
            at = (
                tl.cast(pair, tl.int64) * (ROWS * COLUMNS * OUT)
                + ((row * COLUMNS + column) * OUT)[:, None]
                + outputs[None, :]
            )
            mask = covers[:, None] & (outputs < OUT)[None, :]
            won = tl.load(winners + at, mask, DEAD).to(tl.int32) == (dy * POOL + dx)[:, None]
            total += tl.where(won, tl.load(grad + at, mask, 0.0), 0.0)
    return total.to(grad.dtype.element_ty)


def each_side(pairs: Pairs, sums: PairGrads) -> Iterator[tuple[Tensor, ...]]:
    """(maps, the other side's maps, the other side's indices, order, starts, gradient) for a, then for b if wanted.

    Picture n's pairs are order[starts[n]:starts[n + 1]]. One program sums them all, so there are no atomics.
    """
    sides = (pairs.a, pairs.probes, sums.a), (pairs.b, pairs.gallery, sums.b)
    for (own, indices, out), (other, partners, _) in zip(sides, reversed(sides)):
        if out is not None:
            ranked, order = indices.sort(stable=True)
            starts = torch.searchsorted(ranked, torch.arange(len(own) + 1, device=own.device))
            yield own, other, partners, order, starts, out


@triton.jit(do_not_specialize_on_alignment=["partners"])
def _add_pair_grads(
    own, other, partners, order, starts, out, grad, SIZE: tl.constexpr, SYMMETRIC: tl.constexpr, BLOCK: tl.constexpr
):
    BLOCKS: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    picture, at = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    mine, total = tl.load(own + picture * SIZE + at, at < SIZE), tl.load(out + picture * SIZE + at, at < SIZE)
    for k in range(tl.load(starts + picture), tl.load(starts + picture + 1)):
        pair = tl.load(order + k)
        theirs = tl.load(other + tl.load(partners + pair) * SIZE + at, at < SIZE)
        total += through_hidden(tl.load(grad + pair * SIZE + at, at < SIZE).to(tl.float32), mine, theirs, SYMMETRIC)
    tl.store(out + picture * SIZE + at, total, at < SIZE)


def add_pair_grads(pairs: Pairs, grad: Tensor, sums: PairGrads) -> None:
    """Adds the gradient of each pair's hidden map to those of its two maps."""
    size = grad[0].numel()
    for side in each_side(pairs, sums):
        grid = len(side[0]) * ceil_div(size, 1024)
        launch(_add_pair_grads, (grid,), *side, grad, SIZE=size, SYMMETRIC=pairs.symmetric, BLOCK=1024)
