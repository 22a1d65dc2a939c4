"""Cutting a detector's boxes out of a video frame."""

import warnings
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ppmn_fast.data.pictures import as_rgb
from ppmn_fast.ops.pixels import crops


def _as_frame(frame: Any) -> Tensor:
    if isinstance(frame, Image.Image):
        frame = np.asarray(as_rgb(frame))
    if isinstance(frame, np.ndarray) and frame.dtype == np.uint8:
        with warnings.catch_warnings(action="ignore"):  # of a read-only array, which is only read
            frame = torch.from_numpy(frame if min(frame.strides, default=0) >= 0 else frame.copy())
    if not isinstance(frame, Tensor) or frame.dtype != torch.uint8 or frame.shape[2:] != (3,) or not frame.numel():
        found = f"{frame.dtype} {list(frame.shape)}" if hasattr(frame, "shape") else type(frame).__name__
        raise ValueError(f"a frame must be a uint8 array or tensor [H, W, 3], not {found}")
    return frame


def _whole_boxes(boxes: Any, height: int, width: int) -> np.ndarray:
    corners = np.asarray(boxes.detach().cpu().double() if isinstance(boxes, Tensor) else boxes, np.float64)
    if corners.size == 0:
        return np.zeros((0, 4), np.int64)
    if corners.shape[1:] != (4,) or not np.isfinite(corners).all():
        raise ValueError(
            f"boxes must be finite numbers [N, 4], as x1, y1, x2, y2; their shape is {list(corners.shape)}"
        )
    if (backwards := np.flatnonzero((corners[:, 2:] < corners[:, :2]).any(1))).size:
        box = corners[backwards[0]].tolist()
        raise ValueError(f"the box {box} ends before it starts; pass x1, y1, x2, y2 and not a width and height")
    if 0 <= corners.min() <= corners.max() <= 1 < min(height, width) and (corners % 1).any():
        raise ValueError("the boxes all lie between 0 and 1; pass them in pixels")
    # A tracker's box may drift out of the frame. It keeps one pixel, so that each box has a row in the result.
    starts = corners[:, :2].round().clip(0, (width - 1, height - 1))
    ends = corners[:, 2:].round().clip(starts + 1, (width, height))
    return np.ascontiguousarray(np.hstack([starts, ends]), np.int64)


def crop(frame: Any, boxes: Any, bgr: bool = False, backend: str = "auto") -> Tensor:
    """The boxes of a frame as a model's input, uint8 RGB [N, 3, 160, 80], on the frame's device.

    frame: uint8 [H, W, 3]; pass bgr=True for one from OpenCV.
    boxes: [N, 4] as x1, y1, x2, y2 in pixels. They are rounded, and clipped to the frame.

    >>> crop(np.zeros((720, 1280, 3), np.uint8), [[100, 50, 180, 260]]).shape
    torch.Size([1, 3, 160, 80])
    """
    pixels = _as_frame(frame)
    return crops(pixels, _whole_boxes(boxes, pixels.shape[0], pixels.shape[1]), bool(bgr), backend)
