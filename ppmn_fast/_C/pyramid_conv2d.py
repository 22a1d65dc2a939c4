"""The direct convolution and its gradients on the CPU. Maps are contiguous [N, H, W, C]."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ppmn_fast._C.products import PANEL, Job, Plan, Term, Walk, pack_batch, packed_words, panels, words
from ppmn_fast.kernels.geometry import Branch, Region, regions

Branches = tuple[Branch, ...]


def _region_job(
    region: Region, shape: torch.Size, source_words: int, outputs: int, start: int, columns: int, terms: list[Term]
) -> Job:
    images, height, width, _ = shape

    def walk(size: int, offset: int) -> Walk:
        return Walk((region.top * width + region.left) * size + offset, height * width * size, width * size, size)

    source, target = walk(source_words, 0), walk(outputs, start)
    return Job(images * region.area, columns, source, target, terms, region.height, region.width, start)


@lru_cache(maxsize=256)
def _forward_plan(shape: torch.Size, sources: int, branches: Branches, outputs: int, dtype: torch.dtype) -> Plan:
    _, height, width, channels = shape
    depth, first, jobs = words(channels, dtype), 0, []
    for branch in branches:
        tap_words = packed_words(sources * channels, branch.width, dtype)
        for region in regions([branch], height, width):
            terms = [
                Term(
                    source,
                    (tap.dy * width + tap.dx) * depth,
                    depth,
                    first + tap.number * tap_words + source * depth * PANEL,
                    sources * depth * PANEL,
                )
                for tap in branch.taps_inside(region, height, width)
                for source in range(sources)
            ]
            jobs.append(_region_job(region, shape, depth, outputs, branch.start, branch.width, terms))
        first += branch.size**2 * tap_words
    return Plan(jobs)


@lru_cache(maxsize=256)
def _input_grad_plan(shape: torch.Size, branches: Branches, channels: int, dtype: torch.dtype) -> Plan:
    _, height, width, outputs = shape
    position_words = words(outputs, dtype)

    def terms(region: Region) -> Iterator[Term]:
        end = 0
        for branch in branches:
            depth, tap_words = words(branch.width, dtype), packed_words(branch.width, channels, dtype)
            end += branch.size**2 * tap_words
            for tap in branch.taps_inside(region, height, width):
                offset = (tap.dy * width + tap.dx) * position_words + words(branch.start, dtype)
                yield Term(0, offset, depth, end - (tap.number + 1) * tap_words, depth * PANEL)  # the opposite tap

    cuts = regions(branches, height, width)
    return Plan(_region_job(region, shape, position_words, channels, 0, channels, [*terms(region)]) for region in cuts)


@lru_cache(maxsize=256)
def _weight_grad_plan(shape: torch.Size, sources: int, branch: Branch, dtype: torch.dtype) -> Plan:
    images, height, width, channels = shape
    depth = words(images, dtype)
    position_words = depth * PANEL
    panel_words, row_size = height * width * position_words, branch.size**2 * sources * channels
    jobs = []
    for tap in branch.taps():
        reach = tap.reach(height, width)
        starts = [(y * width + reach.left) * position_words for y in range(reach.top, reach.top + reach.height)]
        for source in range(sources):
            shift = (tap.dy * width + tap.dx) * position_words + source * panels(channels) * panel_words
            terms = [Term(0, start, reach.width * depth, start + shift, panel_words) for start in starts]
            target = Walk((tap.number * sources + source) * channels, PANEL * row_size, column=row_size)
            jobs.append(Job(branch.width, channels, Walk(0, panel_words, column=1), target, terms, width=PANEL))
    return Plan(jobs, step=PANEL)


def convolve(
    sources: Sequence[Tensor], packed: Tensor, branches: Branches, bias: Tensor | None, relu: bool, out: Tensor
) -> None:
    plan = _forward_plan(sources[0].shape, len(sources), branches, out.shape[3], packed.dtype)
    plan.run(sources, packed, out, bias, relu)


def input_grad(grad: Tensor, packed: Tensor, branches: Branches, out: Tensor) -> None:
    _input_grad_plan(grad.shape, branches, out.shape[3], grad.dtype).run([grad], packed, out)


def weight_grad(grad: Tensor, sources: Sequence[Tensor], branches: Branches, out: Tensor) -> None:
    """Fills the branches' rows of `out`, [outputs, taps, channels]."""
    packed = pack_batch([source.flatten(1, 2) for source in sources])
    for branch in branches:
        plan = _weight_grad_plan(sources[0].shape, len(sources), branch, grad.dtype)
        plan.run([pack_batch([grad.flatten(1, 2)[..., branch.channels]])], packed, out[branch.channels])
