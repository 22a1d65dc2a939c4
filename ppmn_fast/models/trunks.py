"""The two streams' trunks: uint8 [N, 3, 160, 80] -> [N, channels, 10, 5]."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import pairwise, takewhile

import torch
from torch import Tensor, nn

from ppmn_fast.files import PathLike
from ppmn_fast.models import backbones
from ppmn_fast.models.folding import folded_network
from ppmn_fast.nn.layers import adopt_convs, initialise_for_relu, normed_and_pooled, same_conv
from ppmn_fast.ops.backends import share
from ppmn_fast.ops.color_texture_maps import CHANNELS, color_texture_maps
from ppmn_fast.ops.conventions import working_dtype
from ppmn_fast.picture_size import HEIGHT, WIDTH

POOL = 3


class Trunk(nn.Module):
    """A fixed step from pixels to floats, then a network.

    With `mirror`, evaluation mode gives the mean of a picture's map and its mirror image's.
    """

    channels: int
    net: nn.Module

    def __init__(self, mirror: bool, backend: str) -> None:
        super().__init__()
        self.mirror, self.backend = mirror, backend

    def inputs(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def through(self, net: Callable[[Tensor], Tensor | list[Tensor]], images: Tensor, dtype: torch.dtype) -> Tensor:
        """The maps, by our network or a folded copy of it."""
        if self.training or not self.mirror:
            return last_map(net(self.inputs(images, dtype)))
        pixels, count = images.permute(0, 2, 3, 1), images.shape[0]
        maps = last_map(net(self.inputs(torch.cat([pixels, pixels.flip(2)]).permute(0, 3, 1, 2), dtype)))
        return (maps[:count] + maps[count:]) / 2

    def forward(self, images: Tensor) -> Tensor:
        return self.through(self.net, images, working_dtype(next(self.net.parameters())))


def last_map(out: Tensor | list[Tensor]) -> Tensor:
    return out if isinstance(out, Tensor) else out[-1]


class SemanticTrunk(Trunk):
    scale: Tensor
    shift: Tensor

    def __init__(self, backbone: str, pretrained: bool | PathLike, shallow: bool, mirror: bool, backend: str) -> None:
        super().__init__(mirror, backend)
        self.net, self.channels, mean, std = backbones.build(backbone, pretrained, shallow)
        self.register_buffer("scale", (1 / (255 * torch.tensor(std))).view(3, 1, 1))
        self.register_buffer("shift", (-torch.tensor(mean) / torch.tensor(std)).view(3, 1, 1))
        adopt_convs(self.net, share(backend, "pyramid_conv2d"))

    def inputs(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.addcmul(self.shift, images.to(self.scale.dtype), self.scale).to(
            dtype, memory_format=torch.channels_last
        )

    def idle_weights(self, stride: int) -> list[nn.Parameter]:
        """Those of the layers whose maps have at most this stride, and those that timm keeps past the cut."""
        net, names = copy.deepcopy(self.net).eval().requires_grad_(), set[str]()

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
        last_map(net(self.scale.new_zeros(1, 3, HEIGHT, WIDTH))).sum().backward()
        names.update(name for name, weight in net.named_parameters() if weight.grad is None)
        return [weight for name, weight in self.net.named_parameters() if name in names]

    def with_frozen_front(self, stride: int, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """Stops the early layers from learning, and returns a forward pass that runs them as inference does."""
        for weight in self.idle_weights(stride):
            weight.requires_grad_(False)
        net = copy.copy(self.net)
        # Only these two are known to call their layers in order; timm's feature networks are the second.
        layers = list(net.named_children()) if isinstance(net, nn.Sequential | nn.ModuleDict) else []
        front = dict(takewhile(lambda named: not any(w.requires_grad for w in named[1].parameters()), layers))
        net._modules = dict(net._modules)  # the copy's own list of the shared layers
        for number, name in enumerate(front):
            net.add_module(
                name, nn.Identity() if number else folded_network(nn.Sequential(*front.values()), dtype, self.backend)
            )
        return partial(self.through, net, dtype=dtype)


class _Layers(nn.Sequential):
    """In training, a batch norm runs as one op with the pool and the ReLU that follow it."""

    backend: str

    def forward(self, x: Tensor) -> Tensor:
        layers = list(self)
        while layers:
            if self.training and len(layers) > 2 and isinstance(layers[1], nn.MaxPool2d):
                x, layers = normed_and_pooled(x, layers[0], POOL, self.backend), layers[3:]
            else:
                x, layers = layers[0](x), layers[1:]
        return x


class ColorTextureTrunk(Trunk):
    channels = 512

    def __init__(self, radius: int, norm: bool, root: bool, mirror: bool, backend: str) -> None:
        super().__init__(mirror, backend)
        self.radius, self.root = radius, root
        layers: list[nn.Module] = []
        for channels, width in pairwise((CHANNELS, 128, 256, self.channels)):
            layers += [same_conv(channels, width, bias=not norm), nn.BatchNorm2d(width) if norm else nn.Identity()]
            # ReLU and the pool commute, and this order gives ReLU a quarter of the work.
            layers += [nn.MaxPool2d(POOL, 2, ceil_mode=True)] * (width < self.channels) + [nn.ReLU(inplace=True)]
        self.net = _Layers(*layers)
        self.net.backend = share(backend, "norm_pool")
        if not norm:
            initialise_for_relu(layers)
        adopt_convs(self.net, share(backend, "pyramid_conv2d"))

    def inputs(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        backend = share(self.backend, "color_texture_maps")
        return color_texture_maps(images, radius=self.radius, root=self.root, dtype=dtype, backend=backend)
