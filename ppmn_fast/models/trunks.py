"""The two streams' trunks: uint8 [N, 3, 160, 80] -> [N, channels, 10, 5]."""

import copy
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from ppmn_fast.files import PathLike
from ppmn_fast.models import backbones
from ppmn_fast.nn.layers import adopt_convs, initialise_for_relu, normed_and_pooled, same_conv
from ppmn_fast.ops.backends import share
from ppmn_fast.ops.color_texture_maps import CHANNELS, color_texture_maps
from ppmn_fast.ops.conventions import working_dtype
from ppmn_fast.picture_size import HEIGHT, WIDTH

POOL = 3


class Trunk(nn.Module):
    """A fixed step from pixels to floats, then a network."""

    channels: int
    net: nn.Module

    def inputs(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        return last_map(self.net(self.inputs(images, working_dtype(next(self.net.parameters())))))


def last_map(out: Tensor | list[Tensor]) -> Tensor:
    return out if isinstance(out, Tensor) else out[-1]


class SemanticTrunk(Trunk):
    scale: Tensor
    shift: Tensor

    def __init__(self, backbone: str, pretrained: bool | PathLike, backend: str) -> None:
        super().__init__()
        self.net, self.channels, mean, std = backbones.build(backbone, pretrained)
        self.register_buffer("scale", (1 / (255 * torch.tensor(std))).view(3, 1, 1))
        self.register_buffer("shift", (-torch.tensor(mean) / torch.tensor(std)).view(3, 1, 1))
        adopt_convs(self.net, share(backend, "pyramid_conv2d"))

    def inputs(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.addcmul(self.shift, images.to(self.scale.dtype), self.scale).to(
            dtype, memory_format=torch.channels_last
        )

    def early_weights(self, stride: int) -> list[nn.Parameter]:
        """Those of the layers whose maps have at most this stride."""
        net, names = copy.deepcopy(self.net).eval(), set[str]()

        def note(name: str, layer: nn.Module, _: object, out: object) -> None:
            if (
                isinstance(out, Tensor)
                and out.dim() == 4
                and out.shape[2] * stride >= HEIGHT
                and out.shape[3] * stride >= WIDTH
            ):
                names.update(key for key, _ in layer.named_parameters(name, recurse=False))

        for name, layer in net.named_modules():
            layer.register_forward_hook(partial(note, name))
        net(self.scale.new_zeros(1, 3, HEIGHT, WIDTH))
        return [weight for name, weight in self.net.named_parameters() if name in names]


class ColorTextureTrunk(Trunk):
    channels = 512

    def __init__(self, radius: int, norm: bool, backend: str) -> None:
        super().__init__()
        self.radius, self.backend, self.pool_backend = (
            radius,
            share(backend, "color_texture_maps"),
            share(backend, "norm_pool"),
        )
        layers: list[nn.Module] = []
        for channels, width in pairwise((CHANNELS, 128, 256, self.channels)):
            layers += [same_conv(channels, width, bias=not norm), nn.BatchNorm2d(width) if norm else nn.Identity()]
            # ReLU and the pool commute, and this order gives ReLU a quarter of the work.
            layers += [nn.MaxPool2d(POOL, 2, ceil_mode=True)] * (width < self.channels) + [nn.ReLU(inplace=True)]
        self.net = nn.Sequential(*layers)
        if not norm:
            initialise_for_relu(layers)
        adopt_convs(self.net, share(backend, "pyramid_conv2d"))

    def inputs(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        return color_texture_maps(images, radius=self.radius, dtype=dtype, backend=self.backend)

    def forward(self, images: Tensor) -> Tensor:
        layers = list(self.net.children())
        x = self.inputs(images, working_dtype(next(self.net.parameters())))
        for conv, norm in (layers[0:2], layers[4:6]):
            x = normed_and_pooled(conv(x), norm, POOL, self.pool_backend)
        conv, norm, relu = layers[8:]
        return relu(norm(conv(x)))
