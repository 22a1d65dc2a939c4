"""The backbone's early layers, which keep their ImageNet weights and so can run as they do in inference."""

import copy
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor, nn

from ppmn_fast.inference.folding import folded_network
from ppmn_fast.models.trunks import Net, SemanticTrunk, last_map
from ppmn_fast.nn.layers import set_backend
from ppmn_fast.picture_size import HEIGHT, WIDTH


def _idle_weights(trunk: SemanticTrunk, stride: int) -> list[nn.Parameter]:
    """Those of the layers whose maps have at most this stride, and those that timm keeps past the cut."""
    net, names = copy.deepcopy(trunk.net).eval().requires_grad_(), set[str]()

    def note(name: str, layer: nn.Module, _: object, out: object) -> None:
        if isinstance(out, Tensor) and out.dim() == 4:
            height, width = out.movedim(trunk.channel_axis, 1).shape[2:]
            if height * stride >= HEIGHT and width * stride >= WIDTH:
                names.update(key for key, _ in layer.named_parameters(name, recurse=False))

    for name, layer in net.named_modules():
        layer.register_forward_hook(partial(note, name))
    last_map(net(trunk.scale.new_zeros(1, 3, HEIGHT, WIDTH))).sum().backward()
    names.update(name for name, weight in net.named_parameters() if weight.grad is None)
    return [weight for name, weight in trunk.net.named_parameters() if name in names]


def _calls_its_layers_in_order(net: nn.Module) -> bool:
    from timm.models import FeatureListNet

    return isinstance(net, nn.Sequential) or (type(net) is FeatureListNet and not net.concat)


def with_frozen_front(trunk: SemanticTrunk, stride: int, dtype: torch.dtype) -> Net:
    """Stops the early layers from learning, and returns a stand-in for `trunk.net` in which they are folded."""
    for weight in _idle_weights(trunk, stride):
        weight.requires_grad_(False)
    layers = list(trunk.net.children())
    front = list(takewhile(lambda layer: not any(weight.requires_grad for weight in layer.parameters()), layers))
    if not front or not _calls_its_layers_in_order(trunk.net):
        return trunk.net
    folded = set_backend(folded_network(nn.Sequential(*front), dtype), trunk.backend)
    return nn.Sequential(folded, *layers[len(front) :])
