"""The direct convolution and its gradients in Triton, every rate in one launch. Maps are contiguous [N, H, W, C].

A block's rows come from one region of the map, across the batch, so a tap is real for all of them or for none.
Packed weights are [outputs, taps, channels].
"""

# ruff: noqa: ANN001, ANN202  (Triton reads annotations as its own types)
# mypy: disable-error-code="no-untyped-def"
import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ppmn_fast.kernels.geometry import Branch, Region, regions
from ppmn_fast.kernels.launching import Blocks, ceil_div, launch, multiply_add, precision, product_blocks, table

Branches = tuple[Branch, ...]


@triton.jit
def _region(at):
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)


@triton.jit
def _branch(branches, number, ALIGN: tl.constexpr):
    """Rate, first output channel, width and first packed row. The factor tells the compiler their alignment."""
    rate, start, width, row = _region(branches + 4 * number)
    return rate, start * ALIGN, width * ALIGN, row * ALIGN


@triton.jit
def _real_taps(at, rate, length, SIZE: tl.constexpr):
    """The first step along an axis that stays inside the map, and how many do."""
    before = tl.minimum(at // rate, SIZE // 2)
    return -before, before + 1 + tl.minimum((length - 1 - at) // rate, SIZE // 2)


@triton.jit(do_not_specialize=["images"])
def _convolve(
    first, second, weights, bias, addend, out, jobs, branches, images,
    H: tl.constexpr, W: tl.constexpr, IN: tl.constexpr, OUT: tl.constexpr, SIZE: tl.constexpr, SOURCES: tl.constexpr,
    JOBS: tl.constexpr, ALIGN: tl.constexpr, BACKWARD: tl.constexpr, RELU: tl.constexpr, PRECISION: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """The forward pass, or with BACKWARD the input's gradient: the same sum with the taps mirrored."""
    every = jobs + 8 * tl.arange(0, JOBS)
    images = images.to(tl.int64)
    counts = tl.cdiv(images * tl.load(every + 2) * tl.load(every + 3), BM) * tl.load(every + 6)
    passed = tl.cumsum(counts, 0) <= tl.program_id(0)
    job, block = jobs + 8 * tl.sum(passed.to(tl.int32)), tl.program_id(0) - tl.sum(tl.where(passed, counts, 0))
    top, left, height, width = _region(job)
    first_branch, last_branch, column_blocks, _ = _region(job + 4)

    rows = block // column_blocks * BM + tl.arange(0, BM)
    real = rows < images * height * width
    rows = tl.where(real, rows, 0)  # spare rows repeat a real one, so loads need no mask for them
    positions = ((rows // (height * width) * H + top + rows // width % height) * W + left + rows % width)[:, None]
    columns, lanes = (block % column_blocks).to(tl.int32) * BN + tl.arange(0, BN)[None, :], tl.arange(0, BK)

    total = tl.zeros((BM, BN), tl.float32)
    for number in range(first_branch, last_branch):
        rate, start, size, row = _branch(branches, number, ALIGN)
        dy, tall = _real_taps(top, rate, H, SIZE)
        dx, wide = _real_taps(left, rate, W, SIZE)
        depth = size if BACKWARD else IN
        steps = tl.cdiv(depth, BK)
        for source in tl.static_range(SOURCES):
            maps = (second if source else first) + positions * IN + lanes[None, :]
            for step in range(tall * wide * steps):
                y, x, k = dy + step // steps // wide, dx + step // steps % wide, step % steps * BK
                shift, inside = (y * W + x).to(tl.int64) * rate * IN, k + lanes < depth
                if BACKWARD:
                    a = tl.load(maps + shift + start + k, inside[None, :], 0.0)
                    at = ((row + k + lanes[:, None]) * SIZE * SIZE + SIZE * SIZE // 2 - y * SIZE - x) * OUT + columns
                    b = tl.load(weights + at, inside[:, None] & (columns < OUT), 0.0)
                else:
                    a = tl.load(maps + shift + k, inside[None, :], 0.0)
                    tap = (row + columns) * SIZE * SIZE + SIZE * SIZE // 2 + y * SIZE + x
                    b = tl.load(
                        weights + (tap * SOURCES + source) * IN + k + lanes[:, None],
                        inside[:, None] & (columns < size),
                        0.0,
                    )
                total = multiply_add(a, b, total, PRECISION)

    if BACKWARD:
        wanted = columns < OUT
    else:
        _, start, size, _ = _branch(branches, first_branch, ALIGN)
        wanted = columns < size
        columns += start
    if bias is not None:
        total += tl.load(bias + columns, wanted, 0.0)
    if addend is not None:
        total += tl.load(addend + positions * OUT + columns, wanted, 0.0)
    if RELU:
        total = tl.maximum(total, 0.0, propagate_nan=tl.PropagateNan.ALL)
    tl.store(out + positions * OUT + columns, total, real[:, None] & wanted)


@triton.jit(do_not_specialize=["images"])
def _weight_grad(
    grad, first, second, out, jobs, branches, images,
    H: tl.constexpr, W: tl.constexpr, IN: tl.constexpr, OUT: tl.constexpr, SIZE: tl.constexpr, SOURCES: tl.constexpr,
    ALIGN: tl.constexpr, PRECISION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """One block of one tap's gradient, summed over the positions from which the tap is real."""
    ACROSS: tl.constexpr = (IN + BN - 1) // BN
    job, source = jobs + 8 * (tl.program_id(0) // (SOURCES * ACROSS)), tl.program_id(0) // ACROSS % SOURCES
    top, left, height, width = _region(job)
    number, tap, shift, row_block = _region(job + 4)
    _, start, size, _ = _branch(branches, number, ALIGN)
    outputs, channels = row_block * BM + tl.arange(0, BM), tl.program_id(0) % ACROSS * BN + tl.arange(0, BN)
    maps = first if source == 0 else second
    steps = tl.cdiv(images.to(tl.int64) * height * width, BK).to(tl.int32)
    height, width = tl.maximum(height, 1), tl.maximum(width, 1)

    # Rows advance by carries, which keeps division out of the loop.
    lanes = tl.arange(0, BK)
    n, y, x = lanes // (height * width), lanes // width % height, lanes % width
    total = tl.zeros((BM, BN), tl.float32)
    for _step in range(steps):
        positions, real = ((n.to(tl.int64) * H + top + y) * W + left + x)[:, None], (n < images)[:, None]
        a = tl.load(grad + positions * OUT + start + outputs[None, :], real & (outputs < size)[None, :], 0.0)
        b = tl.load(maps + (positions + shift) * IN + channels[None, :], real & (channels < IN)[None, :], 0.0)
        total = multiply_add(tl.trans(a), b, total, PRECISION)
        x += BK % width
        y += BK // width % height + (x >= width).to(tl.int32)
        n += BK // (height * width) + (y >= height).to(tl.int32)
        x, y = tl.where(x >= width, x - width, x), tl.where(y >= height, y - height, y)
    at = (((start + outputs[:, None]) * SIZE * SIZE + tap) * SOURCES + source) * IN + channels[None, :]
    tl.store(out + at, total, (outputs < size)[:, None] & (channels < IN)[None, :])


@cache
def _branch_table(branches: Branches, device: torch.device) -> tuple[Tensor, int]:
    align = math.gcd(16, *(n for branch in branches for n in (branch.start, branch.width)))
    rows = [
        (
            min(b.rate, 2**31 - 1),
            b.start // align,
            b.width // align,
            sum(one.width for one in branches[:number]) // align,
        )
        for number, b in enumerate(branches)
    ]
    return table(rows, device), align


class _Job(NamedTuple):
    region: Region
    first_branch: int
    last_branch: int
    column_blocks: int


@cache
def _convolve_jobs(
    branches: Branches, height: int, width: int, block: int, channels: int | None, device: torch.device
) -> tuple[Tensor, list[_Job]]:
    """Longest first. The input's gradient, of `channels`, sums every branch in each job."""
    if channels is None:
        jobs = [
            _Job(region, number, number + 1, ceil_div(branch.width, block))
            for number, branch in enumerate(branches)
            for region in regions([branch], height, width)
        ]
    else:
        jobs = [
            _Job(region, 0, len(branches), ceil_div(channels, block)) for region in regions(branches, height, width)
        ]
    jobs.sort(
        key=lambda j: (
            -sum(len(b.taps_inside(j.region, height, width)) for b in branches[j.first_branch : j.last_branch])
        )
    )
    rows = [(*job.region, *job[1:], 0) for job in jobs]
    return table(rows + [(0,) * 8] * (triton.next_power_of_2(len(jobs)) - len(jobs)), device), jobs


@cache
def _weight_grad_jobs(branches: Branches, height: int, width: int, block: int, device: torch.device) -> Tensor:
    jobs = [
        (*reach, number, tap.number, tap.dy * width + tap.dx, row_block)
        if reach.area
        else (0, 0, 0, 0, number, tap.number, 0, row_block)
        for number, branch in enumerate(branches)
        for tap in branch.taps()
        for reach in [tap.reach(height, width)]
        for row_block in range(ceil_div(branch.width, block))
    ]
    return table(sorted(jobs, key=lambda job: -job[2] * job[3]), device)


def pack_weights(weights: Sequence[Tensor], dtype: torch.dtype, transposed: bool = False) -> Tensor:
    """Both directions read one layout, which is that of a channels-last weight."""
    joined = torch.cat(list(weights)) if len(weights) > 1 else weights[0]
    if joined.dtype != dtype:
        joined = joined.to(dtype, memory_format=torch.channels_last)
    return joined.contiguous(memory_format=torch.channels_last)


@lru_cache(maxsize=1024)
def _convolve_plan(
    shape: torch.Size, outputs: int, branches: Branches, blocks: Blocks, backward: bool, device: torch.device
) -> tuple[int, tuple[Tensor, Tensor], dict[str, int]]:
    """The number of blocks, the tables and the constants."""
    images, height, width, channels = shape
    job_table, jobs = _convolve_jobs(branches, height, width, blocks.columns, outputs if backward else None, device)
    branch_table, align = _branch_table(branches, device)
    grid = sum(ceil_div(images * job.region.area, blocks.rows) * job.column_blocks for job in jobs)
    sizes = {"H": height, "W": width, "IN": channels, "OUT": outputs, "SIZE": branches[0].size}
    constants = sizes | {"JOBS": len(job_table), "ALIGN": align, "BACKWARD": backward} | blocks.options()
    return grid, (job_table, branch_table), constants


def convolve(
    sources: Sequence[Tensor],
    packed: Tensor,
    branches: Branches,
    out: Tensor,
    bias: Tensor | None,
    relu: bool,
    addend: Tensor | None,
    blocks: int,
    backward: bool = False,
) -> None:
    shape, dtype = sources[0].shape, out.dtype
    grid, tables, constants = _convolve_plan(
        shape, out.shape[3], branches, product_blocks(dtype, blocks), backward, out.device
    )
    launch(
        _convolve, (grid,), sources[0], sources[-1], packed, bias, addend, out, *tables, shape[0],
        SOURCES=len(sources), RELU=relu, PRECISION=precision(dtype), **constants,
    )  # fmt: skip


def input_grad(grad: Tensor, packed: Tensor, branches: Branches, out: Tensor, blocks: int) -> None:
    convolve([grad], packed, branches, out, None, False, None, blocks, backward=True)


def weight_grad(grad: Tensor, sources: Sequence[Tensor], branches: Branches, out: Tensor, blocks: int) -> None:
    """Fills the branches' rows of `out`, [outputs, taps, channels]."""
    images, height, width, channels = sources[0].shape
    shape = product_blocks(grad.dtype, blocks)
    jobs, (branch_table, align) = (
        _weight_grad_jobs(branches, height, width, shape.rows, grad.device),
        _branch_table(branches, grad.device),
    )
    launch(
        _weight_grad, (len(jobs) * len(sources) * ceil_div(channels, shape.columns),),
        grad, sources[0], sources[-1], out, jobs, branch_table, images,
        H=height, W=width, IN=channels, OUT=grad.shape[3], SIZE=branches[0].size, SOURCES=len(sources),
        ALIGN=align, PRECISION=precision(grad.dtype), **shape.options(),
    )  # fmt: skip
