"""The two streams' trunks: uint8 [N, 3, 160, 80] -> [N, channels, 10, 5]."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from ppmn_fast.files import PathLike
from ppmn_fast.models import backbones
from ppmn_fast.models.config import Config
from ppmn_fast.nn.accelerating import accelerate
from ppmn_fast.nn.layers import CeilPool, Layers, OnKernels, initialise_for_relu, same_conv
from ppmn_fast.ops.color_texture_maps import CHANNELS, histograms
from ppmn_fast.ops.conventions import working_dtype
from ppmn_fast.ops.pixels import normalised

Net = Callable[[Tensor], Tensor | list[Tensor]]


class Trunk(OnKernels):
    """A fixed step from pixels to floats, then a network.

    With `mirror`, evaluation mode gives the mean of a picture's map and its mirror image's.
    """

    channels: int
    channel_axis = 1
    net: nn.Module
    dtype: torch.dtype | None = None  # of the maps, once frozen

    def __init__(self, mirror: bool) -> None:
        super().__init__()
        self.mirror = mirror

    def inputs(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Tensor, net: Net | None = None) -> Tensor:
        """`net` stands in for our own network."""
        mirrors, count = self.mirror and not self.training, images.shape[0]
        if mirrors:
            pixels = images.permute(0, 2, 3, 1)
            images = torch.cat([pixels, pixels.flip(2)]).permute(0, 3, 1, 2)
        dtype = self.dtype or working_dtype(next(self.net.parameters()))
        maps = last_map((self.net if net is None else net)(self.inputs(images, dtype))).movedim(self.channel_axis, 1)
        return (maps[:count] + maps[count:]) / 2 if mirrors else maps


def last_map(out: Tensor | list[Tensor]) -> Tensor:
    return out if isinstance(out, Tensor) else out[-1]


class SemanticTrunk(Trunk):
    """The SC stream's: an ImageNet backbone."""

    scale: Tensor
    shift: Tensor

    def __init__(self, config: Config, pretrained: bool | PathLike) -> None:
        super().__init__(config.mirror)
        net, self.channels, mean, std, self.channel_axis = backbones.build(config.backbone, pretrained, config.shallow)
        self.net = accelerate(net)
        self.register_buffer("scale", (1 / (255 * torch.tensor(std))).view(3, 1, 1))
        self.register_buffer("shift", (-torch.tensor(mean) / torch.tensor(std)).view(3, 1, 1))

    def inputs(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        return normalised(images, self.scale, self.shift, dtype, self.backend_for("pixels"))


class ColorTextureTrunk(Trunk):
    """The CTM stream's: three convolutions over the colour-texture maps."""

    channels = 512

    def __init__(self, config: Config) -> None:
        super().__init__(config.mirror)
        self.radius, self.root = config.radius, bool(config.refined)
        layers: list[nn.Module] = []
        for channels, width in pairwise((CHANNELS, 128, 256, self.channels)):
            layers.append(same_conv(channels, width, bias=not config.norm))
            layers.append(nn.BatchNorm2d(width) if config.norm else nn.Identity())
            if width < self.channels:  # ReLU and the pool commute, and this order gives ReLU a quarter of the work
                layers.append(CeilPool(3))
            layers.append(nn.ReLU(inplace=True))
        if not config.norm:
            initialise_for_relu(layers)
        self.net = accelerate(Layers(*layers))

    def inputs(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        return histograms(images, self.radius, self.root, dtype, self.backend_for("color_texture_maps"))
