"""The kernels that read pictures on the CPU. Pictures are contiguous uint8 [N, H, W, 3]."""

import numpy as np
import torch
from torch import Tensor

from ppmn_fast._C.library import compute_dtype, empty, launch, maps


def normalise(pictures: Tensor, scale: Tensor, shift: Tensor, dtype: torch.dtype) -> Tensor:
    """pictures * scale + shift, for float32 [3] twice."""
    out = empty(pictures, *pictures.shape, dtype=compute_dtype(dtype))
    launch("normalise", out.dtype, maps(pictures), scale.data_ptr(), shift.data_ptr(), maps(out))
    return out.to(dtype)


def measure(pictures: Tensor) -> Tensor:
    """`ops.pixels.measures` of 160x80 pictures."""
    out = empty(pictures, len(pictures), 5, dtype=torch.float32)
    launch("measure", torch.float32, maps(pictures), out.data_ptr())
    return out


def crop(frame: Tensor, boxes: np.ndarray, bgr: bool, out: Tensor) -> None:
    """Resizes int64 boxes [N, 4], which lie inside a frame of packed rows, into RGB pictures."""
    layout = frame.data_ptr(), *frame.shape, *frame.stride()[:2]
    launch("crop", torch.float32, layout, boxes.ctypes.data, bgr, out.shape[2], maps(out), tables=boxes)
