"""A convolution that reads a padded copy of its maps, for inference on the CPU.

int8 needs the copy anyway. A stem gains from it too: a row of taps over three channels is one run of memory.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ppmn_fast._C.library import empty, launch, maps
from ppmn_fast._C.products import PANEL, Job, Packed, Plan, Term, Walk, pack_matrices, words
from ppmn_fast.kernels.geometry import Branch, strided


def _taps_in_a_run(branch: Branch) -> int:
    return branch.size if branch.rate == 1 else 1


def weights(weight: Tensor, branch: Branch, dtype: torch.dtype) -> Packed:
    """One matrix, in which each run of taps fills whole words."""
    length = _taps_in_a_run(branch) * weight.shape[1]
    runs = weight.permute(2, 3, 1, 0).reshape(-1, length, branch.width)
    spare = -length % (4 // dtype.itemsize)
    return pack_matrices(F.pad(runs, (0, 0, 0, spare)).flatten(0, 1)[None], dtype)


def _pitch(width: int, channels: int, border: int, dtype: torch.dtype) -> int:
    """Words in a row of the copy. The last run of a row may read part of one more."""
    return words((width + 2 * border) * channels, dtype) + (channels * dtype.itemsize % 4 > 0)


@lru_cache(maxsize=256)
def _plan(shape: torch.Size, branch: Branch, border: int, outputs: int, dtype: torch.dtype) -> Plan:
    images, height, width, channels = shape
    pitch, position_bytes = _pitch(width, channels, border, dtype), channels * dtype.itemsize
    depth = words(_taps_in_a_run(branch) * channels, dtype)
    starts = [
        branch.rate * (y * pitch + x * position_bytes // 4)
        for y in range(branch.size)
        for x in range(0, branch.size, _taps_in_a_run(branch))
    ]
    terms = [Term(0, start, depth, k * depth * PANEL, len(starts) * depth * PANEL) for k, start in enumerate(starts)]

    corner, stride = border - branch.reach, branch.stride
    row_bytes = 4 * pitch
    image_bytes = (height + 2 * border) * row_bytes
    source = Walk(corner * (row_bytes + position_bytes), image_bytes, stride * row_bytes, stride * position_bytes)
    rows, columns = strided(height, stride), strided(width, stride)
    target = Walk(branch.start, rows * columns * outputs, columns * outputs, outputs)
    return Plan([Job(images * rows * columns, branch.width, source, target, terms, rows, columns, branch.start)])


def convolve(
    x: Tensor,
    packed: Sequence[Packed],
    branches: Sequence[Branch],
    out: Tensor,
    bias: Tensor | None,
    relu: bool,
    addend: Tensor | None,
) -> None:
    """A dilated branch needs positions that fill whole words."""
    images, height, width, channels = x.shape
    dtype, border = packed[0].values.dtype, max(branch.reach for branch in branches)
    pitch = _pitch(width, channels, border, dtype)
    copy = empty(x, images, height + 2 * border, pitch, dtype=torch.int32)
    image_scales = empty(x, images, 2, dtype=torch.float32)
    launch("pad", dtype, maps(x), (width, border, 4 * pitch), copy.data_ptr(), image_scales.data_ptr())
    for branch, own in zip(branches, packed):
        _plan(x.shape, branch, border, out.shape[3], dtype).run([copy], own, out, bias, relu, addend, image_scales)
