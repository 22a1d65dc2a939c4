"""The direct convolution and its gradients on the CPU. Maps are contiguous [N, H, W, C]."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ppmn_fast._C.products import PANEL, Job, Packed, Plan, Term, Walk, pack_batch, packed_words, panels, words
from ppmn_fast.kernels.geometry import Branch, strided

Branches = tuple[Branch, ...]


def _map_job(shape: torch.Size, stride: int, depth: int, outputs: int, channels: slice, terms: list[Term]) -> Job:
    """Fills some of the `outputs` channels at each position, from maps of `depth` words at each of theirs."""
    images, height, width, _ = shape
    rows, columns = strided(height, stride), strided(width, stride)
    position_bytes = 4 * depth
    source = Walk(0, height * width * position_bytes, stride * width * position_bytes, stride * position_bytes)
    target = Walk(channels.start, rows * columns * outputs, columns * outputs, outputs)
    count = channels.stop - channels.start
    return Job(images * rows * columns, count, source, target, terms, rows, columns, channels.start)


@lru_cache(maxsize=256)
def _forward_plan(shape: torch.Size, sources: int, branches: Branches, outputs: int, dtype: torch.dtype) -> Plan:
    _, height, width, channels = shape
    depth, first, jobs = words(channels, dtype), 0, []
    for branch in branches:
        tap_words = packed_words(sources * channels, branch.width, dtype)
        terms = [
            Term(
                source,
                (tap.dy * width + tap.dx) * depth,
                depth,
                first + tap.number * tap_words + source * depth * PANEL,
                sources * depth * PANEL,
                tap.reach(height, width, branch.stride),
            )
            for tap in branch.taps()
            for source in range(sources)
        ]
        jobs.append(_map_job(shape, branch.stride, depth, outputs, branch.channels, terms))
        first += branch.size**2 * tap_words
    return Plan(jobs)


@lru_cache(maxsize=256)
def _input_grad_plan(shape: torch.Size, branches: Branches, channels: int, dtype: torch.dtype) -> Plan:
    _, height, width, outputs = shape
    position_words, end, terms = words(outputs, dtype), 0, []
    for branch in branches:
        depth, tap_words = words(branch.width, dtype), packed_words(branch.width, channels, dtype)
        end += branch.size**2 * tap_words
        for tap in branch.taps():
            offset = (tap.dy * width + tap.dx) * position_words + words(branch.start, dtype)
            opposite = end - (tap.number + 1) * tap_words
            terms.append(Term(0, offset, depth, opposite, depth * PANEL, tap.reach(height, width)))
    return Plan([_map_job(shape, 1, position_words, channels, slice(0, channels), terms)])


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
            jobs.append(Job(branch.width, channels, Walk(0, 4 * panel_words, column=4), target, terms, width=PANEL))
    return Plan(jobs, step=PANEL)


def convolve(
    sources: Sequence[Tensor],
    packed: Tensor,
    branches: Branches,
    out: Tensor,
    bias: Tensor | None,
    relu: bool,
    addend: Tensor | None,
) -> None:
    plan = _forward_plan(sources[0].shape, len(sources), branches, out.shape[3], packed.dtype)
    plan.run(sources, Packed(packed), out, bias, relu, addend)


def input_grad(grad: Tensor, packed: Tensor, branches: Branches, out: Tensor) -> None:
    _input_grad_plan(grad.shape, branches, out.shape[3], grad.dtype).run([grad], Packed(packed), out)


def weight_grad(grad: Tensor, sources: Sequence[Tensor], branches: Branches, out: Tensor) -> None:
    """Fills the branches' rows of `out`, [outputs, taps, channels]."""
    packed = Packed(pack_batch([source.flatten(1, 2) for source in sources]))
    for branch in branches:
        plan = _weight_grad_plan(sources[0].shape, len(sources), branch, grad.dtype)
        plan.run([pack_batch([grad.flatten(1, 2)[..., branch.channels]])], packed, out[branch.channels])
