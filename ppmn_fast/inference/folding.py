"""Any convolutional network for inference: each convolution takes in the layers that follow it, and is packed."""

import copy
import operator
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ppmn_fast.nn.layers import CeilPool, Conv2d, channels_last, unlike_same_conv, with_norm, with_weights
from ppmn_fast.nn.packed import PackedPool, PackedPyramid
from ppmn_fast.nn.tracing import trace
from ppmn_fast.ops.backend import first_line
from ppmn_fast.ops.conventions import maps_dtype
from ppmn_fast.ops.max_pool import Window
from ppmn_fast.ops.pyramid_conv2d import joined_biases

CONVS = (nn.Conv2d, Conv2d)


def _is_leaf(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d | nn.BatchNorm2d | CeilPool | PackedPyramid | PackedPool)


def _window(layer: object) -> Window | None:
    if isinstance(layer, CeilPool):
        return Window(layer.size)
    if type(layer) is not nn.MaxPool2d or layer.dilation != 1 or layer.return_indices:
        return None
    match layer.kernel_size, layer.stride, layer.padding:
        case int(size), int(stride), int(padding):
            return Window(size, stride, padding, layer.ceil_mode)
    return None


class _Folding:
    """The rewrites of a traced network."""

    def __init__(self, traced: fx.GraphModule, dtype: torch.dtype) -> None:
        self.traced, self.graph, self.dtype = traced, traced.graph, dtype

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
        node.target = f"{node.name}_folded"
        self.traced.add_submodule(node.target, layer)

    def packed(self, conv: nn.Conv2d, relu: bool) -> PackedPyramid:
        return PackedPyramid([conv.weight], [conv.bias], conv.dilation[:1], self.dtype, relu, conv.stride[0])

    def take_norms(self, node: fx.Node, conv: nn.Conv2d) -> None:
        while type(norm := self.reader(node)) is nn.Identity or (
            type(norm) is nn.BatchNorm2d and norm.track_running_stats
        ):
            with_weights(conv, *with_norm(conv.weight, conv.bias, norm))
            self.absorb(node)

    def take_relu(self, node: fx.Node) -> bool:
        found = self.reader(node) is F.relu or type(self.reader(node)) is nn.ReLU
        if found:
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
        return all(type(self.layer(user)) in (*CONVS, nn.MaxPool2d, PackedPyramid, PackedPool) for user in node.users)

    def fold_convs(self) -> None:
        siblings: dict[fx.Node, dict[fx.Node, nn.Conv2d]] = defaultdict(dict)
        for node in [node for node in self.graph.nodes if type(self.layer(node)) in CONVS]:
            conv, (source,) = copy.deepcopy(self.layer(node)), node.all_input_nodes  # a layer may be called twice
            self.take_norms(node, conv)
            if unlike_same_conv(conv, conv.stride[0]):
                self.become(node, conv)
                continue
            summed, relu = self.take_shortcut(node), self.take_relu(node)
            if not summed and (window := self.take_pool(node)):
                # ReLU and the pool commute, and the pooled map is the smaller.
                self.become(node, PackedPool(window, self.take_relu(node) or relu, self.packed(conv, relu=False)))
            elif not summed and relu and conv.kernel_size == conv.stride == (1, 1) and self.is_only_read(source):
                siblings[source][node] = conv
            else:
                self.become(node, self.packed(conv, relu))
        for group in siblings.values():
            self.merge(list(group), list(group.values()))

    def merge(self, nodes: Sequence[fx.Node], convs: Sequence[nn.Conv2d]) -> None:
        """1x1 convolutions of one input, as in an inception block, become one product."""
        weights: list[Tensor] = [conv.weight for conv in convs]
        bias = joined_biases([conv.bias for conv in convs], weights)
        self.become(nodes[0], PackedPyramid([torch.cat(weights)], [bias], [1], self.dtype, relu=True))
        if len(nodes) == 1:
            return
        with self.graph.inserting_before(nodes[0]):
            whole = self.graph.node_copy(nodes[0])
            parts = self.graph.call_method("split_with_sizes", (whole, [len(weight) for weight in weights], 1))
        for number, node in enumerate(nodes):
            node.op, node.target, node.args = "call_function", operator.getitem, (parts, number)

    def replace_pools(self) -> None:
        for node in self.graph.nodes:
            if window := _window(self.layer(node)):
                self.become(node, PackedPool(window, relu=False))


@torch.no_grad()
def folded_network(net: nn.Module, dtype: torch.dtype) -> nn.Module:
    """A copy of `net` in evaluation mode, whose maps have the dtype that goes with `dtype`."""
    folded = copy.deepcopy(net).eval().requires_grad_(False)
    try:
        graph = trace(folded, _is_leaf)
        if not list(graph.nodes)[-1].all_input_nodes:
            raise ValueError("it collects its maps through hooks")
        folded = fx.GraphModule(folded, graph)
    except Exception as error:  # control flow that fx cannot follow
        message = f"this backbone cannot be folded, so it runs more slowly as it is ({first_line(error)})"
        warnings.warn(message, stacklevel=2)
    if isinstance(folded, fx.GraphModule):
        folding = _Folding(folded, dtype)
        folding.fold_convs()
        folding.replace_pools()
        folded.delete_all_unused_submodules()
        folded.recompile()
    return channels_last(folded.to(maps_dtype(dtype)))
