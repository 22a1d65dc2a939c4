"""A trunk's network for inference: each convolution takes in the layers that follow it, and packs its weights once."""

import copy
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ppmn_fast.nn.layers import Conv2d, folded, is_same_conv
from ppmn_fast.ops.backends import share
from ppmn_fast.ops.max_pool import Window, frozen_max_pool
from ppmn_fast.ops.pyramid_conv2d import FrozenPyramid, joined_biases

FEW_PICTURES = 8


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, name: str) -> bool:
        return isinstance(m, nn.Conv2d | nn.BatchNorm2d) or super().is_leaf_module(m, name)


class _Conv(nn.Module):
    """A convolution, then a shortcut's sum if there is one, then ReLU on request."""

    def __init__(self, conv: nn.Conv2d, relu: bool, dtype: torch.dtype, backend: str) -> None:
        super().__init__()
        # A kernel's name covers what it covers in training. That spares it a stem, whose three channels fill no tile.
        backend = conv.backend if isinstance(conv, Conv2d) else "reference" if backend == "reference" else "auto"
        self.pyramid = FrozenPyramid(
            [conv.weight], [conv.bias], conv.dilation[:1], relu, dtype, backend, conv.stride[0]
        )

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        return self.pyramid(x, shortcut)


class _Pool(nn.Module):
    """A max-pool. After a convolution, a CPU takes a few pictures at a time, so the large map is never whole."""

    def __init__(self, window: Window, relu: bool, backend: str, conv: nn.Module | None = None) -> None:
        super().__init__()
        self.window, self.relu, self.backend, self.conv = window, relu, share(backend, "max_pool"), conv

    def forward(self, x: Tensor) -> Tensor:
        if self.conv is None or x.is_cuda or torch.compiler.is_compiling() or len(x) <= FEW_PICTURES:
            return frozen_max_pool(self.conv(x) if self.conv else x, self.window, self.relu, self.backend)
        return torch.cat([self.forward(part) for part in x.split(FEW_PICTURES)])


def _window(layer: object) -> Window | None:
    if type(layer) is not nn.MaxPool2d or layer.dilation != 1 or layer.return_indices:
        return None
    match layer.kernel_size, layer.stride, layer.padding:
        case int(size), int(stride), int(padding):
            return Window(size, stride, padding, layer.ceil_mode)
    return None


def _joined(convs: Sequence[nn.Conv2d]) -> nn.Conv2d:
    conv, weights = copy.deepcopy(convs[0]), [one.weight for one in convs]
    _set_weights(conv, torch.cat(weights), joined_biases([one.bias for one in convs], weights))
    return conv


def _set_weights(conv: nn.Conv2d, weight: Tensor, bias: Tensor | None) -> None:
    conv.weight, conv.bias = nn.Parameter(weight, False), None if bias is None else nn.Parameter(bias, False)


class _Folding:
    """The rewrites of a traced network."""

    def __init__(self, traced: fx.GraphModule, dtype: torch.dtype, backend: str) -> None:
        self.traced, self.graph, self.dtype, self.backend = traced, traced.graph, dtype, backend

    def layer(self, node: fx.Node) -> Any:
        return self.traced.get_submodule(str(node.target)) if node.op == "call_module" else node.target

    def reader(self, node: fx.Node) -> Any:
        return self.layer(next(iter(node.users))) if len(node.users) == 1 else None

    def absorb(self, node: fx.Node) -> None:
        """Removes the one node that reads this one."""
        (reader,) = node.users
        reader.replace_all_uses_with(node)
        self.graph.erase_node(reader)

    def become(self, node: fx.Node, layer: nn.Module) -> None:
        self.traced.add_submodule(name := f"{node.name}_folded", layer)
        node.target = name

    def take_norms(self, node: fx.Node, conv: nn.Conv2d) -> None:
        while type(norm := self.reader(node)) in (nn.BatchNorm2d, nn.Identity):
            _set_weights(conv, *folded(conv.weight, conv.bias, norm))
            self.absorb(node)

    def take_relu(self, node: fx.Node) -> bool:
        if found := self.reader(node) is F.relu or type(self.reader(node)) is nn.ReLU:
            self.absorb(node)
        return found

    def take_pool(self, node: fx.Node) -> Window | None:
        if window := _window(self.reader(node)):
            self.absorb(node)
        return window

    def take_shortcut(self, node: fx.Node) -> bool:
        """Takes a sum that comes straight after, so that its other term is ready."""
        if self.reader(node) is not operator.add or node.next not in node.users:
            return False
        others = [term for term in node.next.all_input_nodes if term is not node]
        if others:
            self.absorb(node)
            node.args = (*node.args, *others)
        return bool(others)

    def is_only_read(self, node: fx.Node) -> bool:
        return all(type(self.layer(user)) in (nn.Conv2d, Conv2d, nn.MaxPool2d, _Conv, _Pool) for user in node.users)

    def fuse_convs(self) -> None:
        siblings: dict[fx.Node, dict[fx.Node, nn.Conv2d]] = defaultdict(dict)
        for node in [node for node in self.graph.nodes if type(self.layer(node)) in (nn.Conv2d, Conv2d)]:
            conv, (source,) = copy.deepcopy(self.layer(node)), node.all_input_nodes  # a layer may be called twice
            self.take_norms(node, conv)
            if not is_same_conv(conv, conv.stride[0]):
                self.become(node, conv)
                continue
            summed, relu = self.take_shortcut(node), self.take_relu(node)
            if not summed and (window := self.take_pool(node)):
                # ReLU and the pool commute, and the pooled map is the smaller.
                packed = _Conv(conv, False, self.dtype, self.backend)
                self.become(node, _Pool(window, self.take_relu(node) or relu, self.backend, packed))
            elif not summed and relu and conv.kernel_size == conv.stride == (1, 1) and self.is_only_read(source):
                siblings[source][node] = conv
            else:
                self.become(node, _Conv(conv, relu, self.dtype, self.backend))
        for group in siblings.values():
            self.merge(list(group), list(group.values()))

    def merge(self, nodes: Sequence[fx.Node], convs: Sequence[nn.Conv2d]) -> None:
        """1x1 convolutions of one input, as in an inception block, become one product."""
        self.become(nodes[0], _Conv(_joined(convs), True, self.dtype, self.backend))
        if len(nodes) == 1:
            return
        with self.graph.inserting_before(nodes[0]):
            whole = self.graph.node_copy(nodes[0])
            parts = self.graph.call_method("split_with_sizes", (whole, [len(conv.weight) for conv in convs], 1))
        for number, node in enumerate(nodes):
            node.op, node.target, node.args = "call_function", operator.getitem, (parts, number)

    def replace_pools(self) -> None:
        for node in self.graph.nodes:
            if window := _window(self.layer(node)):
                self.become(node, _Pool(window, False, self.backend))


@torch.no_grad()
def folded_network(net: nn.Module, dtype: torch.dtype, backend: str) -> nn.Module:
    net = copy.deepcopy(net).eval().requires_grad_(False)
    try:
        traced = fx.GraphModule(net, _Tracer().trace(net))
    except Exception:  # control flow that fx cannot follow; the copy gives the same result, more slowly
        return net.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    folding = _Folding(traced, dtype, backend)
    folding.fuse_convs()
    folding.replace_pools()
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
