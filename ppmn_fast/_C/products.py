"""Packing, and the tables that drive csrc/sum_products.h. Depths and terms' offsets count 32-bit words."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ppmn_fast._C.library import address, empty, largest_int8_weight, launch
from ppmn_fast.kernels.geometry import Region

PANEL = 64


class Packed(NamedTuple):
    """Weights as csrc/product.h reads them. In int8 each panel also has its columns' steps and sums."""

    values: Tensor
    scales: Tensor | None = None


class Walk(NamedTuple):
    """Row (i, y, x) of a job starts at offset + i * image + y * row + x * column: bytes of a source, or outputs."""

    offset: int
    image: int
    row: int = 0
    column: int = 0


class Term(NamedTuple):
    """`depth` words of a source's rows within `reach`, from `offset` on, times the packed matrix at `weights`."""

    source: int
    offset: int
    depth: int
    weights: int
    panel_words: int
    reach: Region = Region(0, 0, 1 << 30, 1 << 30)


class Job(NamedTuple):
    """A [rows, columns] sum of terms, of which one reaches every row. Rows sweep `height` x `width` in each image."""

    rows: int
    columns: int
    source: Walk
    target: Walk
    terms: list[Term]
    height: int = 1
    width: int = 1
    bias: int = 0


class Plan:
    """Jobs as the arrays that C++ reads, longest first. `step` is the distance between a row's words."""

    def __init__(self, jobs: Iterable[Job], step: int = 1) -> None:
        table: list[tuple[int, ...]] = []
        terms: list[tuple[int, ...]] = []
        for job in sorted(jobs, key=lambda job: -job.rows * sum(term.depth for term in job.terms)):
            real = [term for term in job.terms if term.depth and term.reach.area]
            span = len(terms), len(terms) + len(real)
            table.append((job.rows, job.height, job.width, job.columns, job.bias, *span, *job.source, *job.target))
            widest_first = sorted(real, key=lambda term: (-term.reach.area, term.reach))
            terms += [(*term[:-1], *term.reach) for term in widest_first]
        self.jobs, self.terms, self.step = np.array(table, np.int64), np.array(terms, np.int64), step
        self.tables = self.jobs.ctypes.data, len(self.jobs), self.terms.ctypes.data

    def run(
        self,
        sources: Sequence[Tensor],
        packed: Packed,
        out: Tensor,
        bias: Tensor | None = None,
        relu: bool = False,
        addend: Tensor | None = None,
        image_scales: Tensor | None = None,
    ) -> None:
        operands = [source.data_ptr() for source in sources], self.step, packed.values.data_ptr()
        scales = address(image_scales), address(packed.scales)
        result = address(bias), relu, address(addend), out.data_ptr(), out.dtype == torch.float32
        launch("sum_products", packed.values.dtype, *self.tables, *operands, *scales, *result, tables=self)


def words(count: int, dtype: torch.dtype) -> int:
    return -(-count * dtype.itemsize // 4)


def panels(columns: int) -> int:
    return -(-columns // PANEL)


def packed_words(depth: int, columns: int, dtype: torch.dtype) -> int:
    return panels(columns) * words(depth, dtype) * PANEL


def pack_into(out: Tensor, matrices: Tensor, matrix_words: int, panel_words: int) -> None:
    """Packs [count, depth, columns] in out's dtype."""
    if matrices.dtype != out.dtype:
        matrices = matrices.float()
    matrix_stride, depth_stride, column_stride = matrices.stride()
    if not (column_stride == 1 or depth_stride == 1 or (matrix_stride == 1 and depth_stride == len(matrices))):
        matrices = torch.empty_like(matrices, memory_format=torch.contiguous_format).copy_(matrices)
    layout = matrices.data_ptr(), *matrices.shape, *matrices.stride()
    launch("pack", out.dtype, layout, matrices.dtype == torch.float32, out.data_ptr(), matrix_words, panel_words)


def _rounded(matrices: Tensor) -> Tensor:
    """Whole numbers whose columns nearly keep their sums, because the inputs' mean multiplies a sum's error.

    Each column moves its halfway point a little, so that the values nearest to it go the other way.
    """
    codes, wanted = matrices.round(), matrices.sum(1, keepdim=True)
    shift = torch.zeros_like(wanted)
    for share in (1, 0.7, 0.4):
        shift += share * (wanted - codes.sum(1, keepdim=True)) / matrices.shape[1]
        torch.add(matrices, shift.clamp_(-0.25, 0.25), out=codes).round_()
    return codes


def _pack_int8(matrices: Tensor) -> Packed:
    count, depth, columns = matrices.shape
    padded = F.pad(matrices.float(), (0, -columns % PANEL, 0, -depth % 4))
    steps = padded.abs().amax(1, keepdim=True) / largest_int8_weight() + 1e-30
    codes = _rounded(padded.div_(steps))
    scales = torch.cat([steps, codes.sum(1, keepdim=True)], 1).unflatten(2, (-1, PANEL)).transpose(1, 2)
    values = codes.to(torch.int8).reshape(count, -1, 4, panels(columns), PANEL).permute(0, 3, 1, 4, 2)
    return Packed(values.contiguous(), scales.contiguous())


def pack_matrices(matrices: Tensor, dtype: torch.dtype) -> Packed:
    """[count, depth, columns] as [matrix][panel][depth][PANEL]. In int8 each column has a step of its own."""
    if dtype == torch.int8:
        return _pack_int8(matrices)
    count, depth, columns = matrices.shape
    size = packed_words(depth, columns, dtype)
    packed = empty(matrices, count * size * 4 // dtype.itemsize, dtype=dtype)
    pack_into(packed, matrices, size, words(depth, dtype) * PANEL)
    return Packed(packed)


def pack_weights(weights: Sequence[Tensor], dtype: torch.dtype, transposed: bool = False) -> Tensor:
    """nn.Conv2d weights as [weight][tap][panel][depth][PANEL]; `transposed` swaps inputs and outputs."""
    stacks = [weight.flatten(2).permute((2, 0, 1) if transposed else (2, 1, 0)) for weight in weights]
    tap_words = [packed_words(stack.shape[1], stack.shape[2], dtype) for stack in stacks]
    sizes = [len(stack) * size * 4 // dtype.itemsize for stack, size in zip(stacks, tap_words)]
    packed = empty(weights[0], sum(sizes), dtype=dtype)
    for part, stack, size in zip(packed.split(sizes), stacks, tap_words):
        pack_into(part, stack, size, words(stack.shape[1], dtype) * PANEL)
    return packed


def pack_batch(maps: Sequence[Tensor]) -> Tensor:
    """Each [images, positions, channels] as [panel][position][images][PANEL], for sums over the images."""
    images, positions, channels = maps[0].shape
    lines = words(images, maps[0].dtype) * PANEL
    packed = empty(maps[0], len(maps), panels(channels) * positions * lines * 4 // maps[0].itemsize)
    for part, x in zip(packed, maps):
        pack_into(part, x.transpose(0, 1), lines, positions * lines)
    return packed
