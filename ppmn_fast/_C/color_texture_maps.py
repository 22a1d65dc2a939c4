"""The histogram kernel on the CPU."""

import torch
from torch import Tensor

from ppmn_fast._C.library import native, threads


def color_texture_maps(images: Tensor, radius: int, out: Tensor) -> None:
    count, _, height, width = images.shape
    layout = images.data_ptr(), count, height, width, *images.stride()
    output = (torch.float32, torch.float16, torch.bfloat16).index(out.dtype)
    native().color_texture_maps(layout, radius, out.data_ptr(), output, threads())
