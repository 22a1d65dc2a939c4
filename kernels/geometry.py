"""Which taps of a convolution are real, which positions a pool reads, and which maps make a pair."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import NamedTuple

from torch import Tensor


def strided(length: int, stride: int) -> int:
    """How many of 0, stride, 2 * stride... are below `length`."""
    return -(-length // stride)


class Region(NamedTuple):
    """A rectangle of map positions."""

    top: int
    left: int
    height: int
    width: int

    @property
    def area(self) -> int:
        return self.height * self.width


class Tap(NamedTuple):
    number: int
    dy: int
    dx: int

    def reach(self, height: int, width: int, stride: int = 1) -> Region:
        """The outputs from which this tap lands inside the map."""
        top, left = (strided(max(-shift, 0), stride) for shift in (self.dy, self.dx))
        bottom, right = (strided(n - max(shift, 0), stride) for n, shift in ((height, self.dy), (width, self.dx)))
        return Region(top, left, max(bottom - top, 0), max(right - left, 0))


class Branch(NamedTuple):
    """A `size` x `size` convolution that fills output channels `start` to `start + width`."""

    rate: int
    size: int
    start: int
    width: int
    stride: int = 1  # above 1 only in the CPU's forward pass

    @property
    def channels(self) -> slice:
        return slice(self.start, self.start + self.width)

    @property
    def reach(self) -> int:
        """The padding that keeps a map's size."""
        return self.rate * (self.size // 2)

    def taps(self) -> list[Tap]:
        steps = [self.rate * (step - self.size // 2) for step in range(self.size)]
        return [Tap(number, dy, dx) for number, (dy, dx) in enumerate(product(steps, steps))]

    def taps_inside(self, region: Region, height: int, width: int) -> list[Tap]:
        return [tap for tap in self.taps() if 0 <= region.top + tap.dy < height and 0 <= region.left + tap.dx < width]

    def real_taps(self, height: int, width: int) -> int:
        """Products for each map, padding left out: 364 of 450 for rate 1 on 10x5."""
        rows = columns = 0
        for step in range(-self.reach, self.reach + 1, self.rate):
            rows, columns = rows + max(height - abs(step), 0), columns + max(width - abs(step), 0)
        return rows * columns


def branches_of(weights: Sequence[Tensor], rates: Sequence[int], stride: int = 1) -> tuple[Branch, ...]:
    branches, start = [], 0
    for weight, rate in zip(weights, rates):
        width, _, size, _ = weight.shape
        branches.append(Branch(rate, size, start, width, stride))
        start += width
    return tuple(branches)


def regions(branches: Sequence[Branch], height: int, width: int) -> Iterator[Region]:
    """Cuts the map so that each tap is real for a whole region or for none of it."""
    shifts = {abs(tap.dx) for branch in branches for tap in branch.taps()}

    def runs(length: int) -> list[tuple[int, int]]:
        return list(pairwise(sorted({cut for shift in shifts if shift < length for cut in (shift, length - shift)})))

    for (top, bottom), (left, right) in product(runs(height), runs(width)):
        yield Region(top, left, bottom - top, right - left)


class Pooling(NamedTuple):
    """Max-pooling with stride 2 in ceil mode, from `height` x `width` to `rows` x `columns`."""

    height: int
    width: int
    size: int
    rows: int
    columns: int

    @classmethod
    def of(cls, height: int, width: int, size: int) -> "Pooling":
        rows, columns = (min((max(n - size, 0) + 1) // 2, (n - 1) // 2) + 1 for n in (height, width))
        return cls(height, width, size, rows, columns)

    @property
    def cells(self) -> int:
        return self.rows * self.columns

    def as_maps(self, cells: Tensor) -> Tensor:
        """[N, cells, C] as [N, C, rows, columns]."""
        return cells.view(cells.shape[0], self.rows, self.columns, cells.shape[2]).permute(0, 3, 1, 2)


class Pairs(NamedTuple):
    """Pair n's hidden map is relu(a[probes[n]] + b[gallery[n]]), or if `symmetric` their absolute difference.

    Maps are contiguous [images, positions, channels].
    """

    a: Tensor
    b: Tensor
    probes: Tensor
    gallery: Tensor
    symmetric: bool = False

    @property
    def total(self) -> int:
        return len(self.probes)

    def part(self, which: slice) -> "Pairs":
        return self._replace(probes=self.probes[which], gallery=self.gallery[which])


class PairGrads(NamedTuple):
    """The float32 gradients that a fusion layer's kernels add to. The weight's is [outputs, taps, channels]."""

    a: Tensor
    b: Tensor | None
    weight: Tensor
