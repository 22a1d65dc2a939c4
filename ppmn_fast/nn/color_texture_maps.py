import torch
from torch import Tensor, nn

from ppmn_fast.ops.backends import check_module_backend
from ppmn_fast.ops.color_texture_maps import color_texture_maps


class ColorTextureMaps(nn.Module):
    """uint8 RGB [N, 3, H, W] -> histograms [N, 64, H // 4, W // 4]. It has no weights."""

    def __init__(self, radius: int = 3, dtype: torch.dtype = torch.float32, backend: str = "auto") -> None:
        super().__init__()
        self.radius, self.dtype = radius, dtype
        self.backend = check_module_backend(backend, ["color_texture_maps"])

    def forward(self, images: Tensor) -> Tensor:
        return color_texture_maps(images, radius=self.radius, dtype=self.dtype, backend=self.backend)

    def extra_repr(self) -> str:
        return f"radius={self.radius}, dtype={self.dtype}, backend={self.backend!r}"
