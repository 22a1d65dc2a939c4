"""The steps that read pictures, uint8 [N, 3, H, W]: normalising them, measuring them, and cutting them from a frame."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ppmn_fast._C import pixels as cpp
from ppmn_fast.ops.dispatch import choose_for_inference, noted
from ppmn_fast.picture_size import HEIGHT, WIDTH

NAME = "pixels"
BLOCK = 8  # pixels on a side, over which noise averages out
LIT = 52  # the level that a lit block passes in some channel


def _takes_kernel(x: Tensor, dtype: torch.dtype, backend: str) -> bool:
    return not noted(NAME, choose_for_inference(NAME, backend, x, dtype)).is_reference


def normalised(images: Tensor, scale: Tensor, shift: Tensor, dtype: torch.dtype, backend: str) -> Tensor:
    """images * scale + shift in channels-last memory format, for [3, 1, 1] twice."""
    if scale.dtype == torch.float32 and _takes_kernel(images, dtype, backend):
        return cpp.normalise(images.permute(0, 2, 3, 1).contiguous(), scale, shift, dtype).permute(0, 3, 1, 2)
    return torch.addcmul(shift, images.to(scale.dtype), scale).to(dtype, memory_format=torch.channels_last)


def measures(images: Tensor, backend: str) -> Tensor:
    """[N, 5], from the means of 8x8 blocks of 160x80 pictures.

    Contrast is the spread that a block shares with the one above, and coherence is its share of the whole spread.
    Noise has little of either. The next two are the mean bend along a row and down a column, of which a gradient or
    a bar lacks one. The last is the share of blocks that are lit, which a lamp in the dark hardly raises.
    """
    if _takes_kernel(images, torch.float32, backend):
        return cpp.measure(images.permute(0, 2, 3, 1).contiguous())
    blocks, whole = F.avg_pool2d(images.float(), BLOCK), (1, 2, 3)
    centred = blocks - blocks.mean((2, 3), keepdim=True)
    shared = (centred[:, :, 1:] * centred[:, :, :-1]).mean(whole).relu()
    coherence = shared / (centred.square().mean(whole) + 1)
    across, down = ((x[..., 2:] + x[..., :-2] - 2 * x[..., 1:-1]).abs().mean(whole) for x in (blocks, blocks.mT))
    lit = (blocks.amax(1) > LIT).float().mean((1, 2))
    return torch.stack([shared.sqrt(), coherence, across, down, lit], 1)


def crops(frame: Tensor, boxes: np.ndarray, bgr: bool, backend: str) -> Tensor:
    """RGB [N, 3, 160, 80] from a frame [H, W, 3], for int64 boxes inside it. It resizes as Pillow's bilinear filter."""
    out = frame.new_empty(len(boxes), HEIGHT, WIDTH, 3)
    if frame.stride()[1:] == (3, 1) and _takes_kernel(frame, torch.float32, backend):
        cpp.crop(frame, boxes, bgr, out)
        return out.permute(0, 3, 1, 2)
    for target, (left, top, right, bottom) in zip(out, boxes.tolist()):
        part = frame[top:bottom, left:right].permute(2, 0, 1)[None].float()
        resized = F.interpolate(part, (HEIGHT, WIDTH), mode="bilinear", antialias=True)[0]
        target.copy_(resized.round_().permute(1, 2, 0))
    return (out.flip(3) if bgr else out).permute(0, 3, 1, 2)
