"""A convolution of rate r is a plain one on each of a map's r x r phases. Maps are [N, H, W, C]."""

from collections.abc import Iterator
from itertools import product

from torch import Tensor

from ppmn_fast.kernels.geometry import strided


def _blocks(maps: Tensor, phases: Tensor, rate: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each rate x rate block of the maps, and the position in every phase that it fills."""
    grid = phases.unflatten(0, (len(maps), rate, rate))
    for row, column in product(range(phases.shape[1]), range(phases.shape[2])):
        block = maps[:, row * rate : (row + 1) * rate, column * rate : (column + 1) * rate]
        yield block, grid[:, : block.shape[1], : block.shape[2], row, column]


def split(maps: Tensor, rate: int) -> Tensor:
    """The phases as a batch of small maps. Zeros make the shorter ones as long as the others."""
    images, height, width, channels = maps.shape
    phases = maps.new_zeros(images * rate**2, strided(height, rate), strided(width, rate), channels)
    for block, place in _blocks(maps, phases, rate):
        place.copy_(block)
    return phases


def join(phases: Tensor, rate: int, maps: Tensor, *, adds: bool = False) -> None:
    """The inverse of `split`, written or added to `maps`."""
    for block, place in _blocks(maps, phases, rate):
        if adds:
            block.add_(place)
        else:
            block.copy_(place)
