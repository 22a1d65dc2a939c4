"""The modules inside a network that knows nothing of MC-PPMN."""

import torch
from torch import Tensor, nn

from ppmn_fast import ColorTextureMaps, PyramidConv2d, PyramidMatching, last_backends


class Context(nn.Module):
    """Someone's own block of dilated convolutions."""

    def __init__(self) -> None:
        super().__init__()
        self.convs = [nn.Conv2d(64, 64, 3, padding=rate, dilation=rate) for rate in (1, 2, 4)]

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([conv(x) for conv in self.convs], 1)


pictures = torch.randint(256, (16, 3, 48, 32), dtype=torch.uint8)
maps = ColorTextureMaps()(pictures)

theirs = Context()
ours = PyramidConv2d.from_convs(theirs.convs)  # the same parameters, not copies
print("the same result:", torch.allclose(ours(maps), theirs(maps), atol=1e-5))

head = PyramidMatching(192, widths=(64, 64), rates=(1, 2), fused_channels=64, fusion_kernel=1, pool=2)
features = ours(maps)
scores = head.all_pairs(features[:8], features[8:]).mean((2, 3, 4))
nn.functional.cross_entropy(scores, torch.arange(8)).backward()
print("scores", list(scores.shape), "ran on", last_backends())
