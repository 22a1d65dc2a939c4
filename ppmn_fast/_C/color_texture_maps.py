"""The histogram kernel on the CPU."""

import torch
from torch import Tensor

from ppmn_fast._C.library import native, threads

OUTPUTS = [(torch.float32, False), (torch.float16, False), (torch.bfloat16, False), (torch.float32, True)]


def color_texture_maps(images: Tensor, radius: int, root: bool, out: Tensor) -> None:
    count, _, height, width = images.shape
    layout = images.data_ptr(), count, height, width, *images.stride()
    # PyTorch's float32 root is five times slower on zeros, which most counts are.
    fused = root and out.dtype == torch.float32
    native().color_texture_maps(layout, radius, out.data_ptr(), OUTPUTS.index((out.dtype, fused)), threads())
    if root and not fused:
        out.sqrt_()
