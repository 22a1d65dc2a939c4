import torch
from torch import Tensor

from ppmn_fast.nn.layers import OnKernels
from ppmn_fast.ops.backend import check_module_backend
from ppmn_fast.ops.color_texture_maps import NAME, color_texture_maps


class ColorTextureMaps(OnKernels):
    """uint8 RGB [N, 3, H, W] -> histograms [N, 64, H // 4, W // 4]. It has no weights.

    >>> ColorTextureMaps()(torch.zeros(2, 3, 160, 80, dtype=torch.uint8)).shape
    torch.Size([2, 64, 40, 20])
    """

    def __init__(self, radius: int = 3, dtype: torch.dtype = torch.float32, backend: str = "auto") -> None:
        super().__init__()
        self.radius, self.dtype, self.backend = radius, dtype, check_module_backend(backend, [NAME])

    def forward(self, images: Tensor) -> Tensor:
        return color_texture_maps(images, radius=self.radius, dtype=self.dtype, backend=self.backend_for(NAME))

    def extra_repr(self) -> str:
        return f"radius={self.radius}, dtype={self.dtype}, backend={self.backend!r}"
