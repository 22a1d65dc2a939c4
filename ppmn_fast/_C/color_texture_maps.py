"""The histogram kernel on the CPU."""

import torch
from torch import Tensor

from ppmn_fast._C.library import empty, launch

__all__ = ["color_texture_maps", "empty"]

# The kernel's `Output`, by dtype and whether it takes the root.
OUTPUTS = {
    (torch.float32, False): 0,
    (torch.float16, False): 1,
    (torch.bfloat16, False): 2,
    (torch.float32, True): 3,
    (torch.bfloat16, True): 4,
}


def color_texture_maps(images: Tensor, radius: int, root: bool, out: Tensor) -> None:
    count, _, height, width = images.shape
    layout = images.data_ptr(), count, height, width, *images.stride()
    takes_root = root and out.dtype != torch.float16
    launch("color_texture_maps", torch.float32, layout, radius, out.data_ptr(), OUTPUTS[out.dtype, takes_root])
    if root and not takes_root:
        out.sqrt_()
