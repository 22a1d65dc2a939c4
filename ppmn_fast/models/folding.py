"""A trunk's network for inference: batch norm folded into the convolutions, and their weights packed once."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ppmn_fast.nn.layers import Conv2d, folded
from ppmn_fast.ops.pyramid_conv2d import FrozenPyramid

FEW_PICTURES = 8


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, name: str) -> bool:
        return isinstance(m, nn.Conv2d | nn.BatchNorm2d) or super().is_leaf_module(m, name)


class _Packed(nn.Module):
    def __init__(self, conv: Conv2d, relu: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.pyramid = FrozenPyramid([conv.weight], [conv.bias], [conv.dilation[0]], relu, dtype, conv.backend)

    def forward(self, x: Tensor) -> Tensor:
        return self.pyramid(x)


class _Pooled(nn.Module):
    """A convolution and its max-pool. A CPU takes a few pictures at a time, so the large map stays in cache."""

    def __init__(self, conv: nn.Module, pool: nn.Module, relu: bool) -> None:
        super().__init__()
        self.conv, self.pool, self.relu = conv, pool, relu

    def forward(self, x: Tensor) -> Tensor:
        parts = [x] if x.is_cuda or torch.compiler.is_compiling() else x.split(FEW_PICTURES)
        pooled = [self.pool(self.conv(part)) for part in parts]
        out = torch.cat(pooled) if len(pooled) > 1 else pooled[0]
        return out.relu_() if self.relu else out


def _absorb(node: fx.Node) -> None:
    """Removes the one node that reads this one."""
    (reader,) = node.users
    reader.replace_all_uses_with(node)
    node.graph.erase_node(reader)


@torch.no_grad()
def folded_network(net: nn.Module, dtype: torch.dtype) -> nn.Module:
    net = copy.deepcopy(net).eval().requires_grad_(False)
    try:
        traced = fx.GraphModule(net, _Tracer().trace(net))
    except Exception:  # control flow that fx cannot follow; the copy gives the same result, more slowly
        return net.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def layer(node: fx.Node) -> object:
        return traced.get_submodule(str(node.target)) if node.op == "call_module" else node.target

    def reader(node: fx.Node) -> object:
        return layer(next(iter(node.users))) if len(node.users) == 1 else None

    def take_relu(node: fx.Node) -> bool:
        if found := reader(node) is F.relu or type(reader(node)) is nn.ReLU:
            _absorb(node)
        return found

    calls = [node.target for node in traced.graph.nodes]
    for node in [node for node in traced.graph.nodes if calls.count(node.target) == 1]:
        conv = layer(node)
        if not isinstance(conv, nn.Conv2d) or type(conv) not in (nn.Conv2d, Conv2d):
            continue
        while type(norm := reader(node)) in (nn.BatchNorm2d, nn.Identity):
            assert isinstance(norm, nn.Module)
            weight, bias = folded(conv.weight, conv.bias, norm)
            conv.weight, conv.bias = nn.Parameter(weight, False), bias if bias is None else nn.Parameter(bias, False)
            _absorb(node)
        relu, pool = take_relu(node), None
        if type(reader(node)) is nn.MaxPool2d:
            pool = reader(node)
            _absorb(node)
            relu = take_relu(node) or relu
        inner = relu and pool is None  # ReLU and the pool commute, and the pooled map is the smaller
        if isinstance(conv, Conv2d):
            fused: nn.Module = _Packed(conv, inner, dtype)
        else:
            fused = nn.Sequential(conv, nn.ReLU(inplace=True)) if inner else conv
        traced.add_submodule(str(node.target), _Pooled(fused, pool, relu) if isinstance(pool, nn.Module) else fused)
    traced.recompile()
    return traced.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
