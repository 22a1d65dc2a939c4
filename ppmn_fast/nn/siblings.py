"""Dilated convolutions that read one input, as in an ASPP block, run as one pyramid and stay separate layers."""

import copy
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, fx, nn

from ppmn_fast.nn.explaining import has_users_hooks
from ppmn_fast.nn.tracing import trace
from ppmn_fast.ops.conventions import working_dtype
from ppmn_fast.ops.dispatch import is_transformed
from ppmn_fast.ops.pyramid_conv2d import convolve


class _Waiting(threading.local):
    """What the first sibling has worked out for the others, and the input that it is for."""

    def __init__(self) -> None:
        self.outputs: dict[nn.Conv2d, Tensor] = {}
        self.input: weakref.ref[Tensor] | None = None
        self.state: object = None


_waiting = _Waiting()


class Siblings:
    """The first of them to be called computes all their outputs. Each of the others then only collects its own."""

    def __init__(self, convs: Sequence[nn.Conv2d]) -> None:
        self.convs = list(convs)

    def output(self, conv: nn.Conv2d, x: Tensor, backend: str) -> Tensor | None:
        """None if the layer has to work alone."""
        if not self._may_join(conv):
            return None
        weights, biases = [one.weight for one in self.convs], [one.bias for one in self.convs]
        inputs = [x, *weights, *(bias for bias in biases if bias is not None)]
        if any(one.is_inference() for one in inputs):  # which has no version to show a change
            return None
        state = [(id(one), one._version) for one in inputs], torch.is_grad_enabled(), working_dtype(x)
        if conv is self.convs[0]:
            joined = convolve([x], weights, biases, [one.dilation[0] for one in self.convs], backend=backend)
            _waiting.outputs = dict(zip(self.convs, joined.split([len(weight) for weight in weights], 1)))
            _waiting.input, _waiting.state = weakref.ref(x), state
        own = _waiting.outputs.pop(conv, None)
        if own is None or _waiting.input is None or _waiting.input() is not x or _waiting.state != state:
            return None
        return own.clone()  # a view could not be changed in place

    def _may_join(self, conv: nn.Conv2d) -> bool:
        if torch.compiler.is_compiling() or is_transformed():
            return False
        # Checkpointing runs a layer again alone, and a hook may give a layer its weight only when it is called.
        is_checkpointed = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        first = self.convs[0].weight
        are_ready = all(
            not has_users_hooks(one._forward_pre_hooks)
            and (one.weight.dtype, one.weight.device) == (first.dtype, first.device)
            for one in self.convs
        )
        return conv in self.convs and are_ready and not is_checkpointed


def _dilated(block: nn.Module) -> list[nn.Conv2d]:
    return [conv for conv in block.modules() if isinstance(conv, nn.Conv2d) and max(conv.dilation) > 1]


def _is_leaf(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d) or not _dilated(layer)


def _stand_in(block: nn.Module) -> nn.Module:
    """A copy whose `forward` can keep and count what it likes. It shares the weights, and leaves out the hooks."""
    shared: dict[int, object] = {id(weight): weight for weight in block.parameters()}
    for layer in block.modules():
        for name, value in vars(layer).items():
            if name.startswith("_") and name.endswith("_hooks"):
                shared[id(value)] = {}
            elif isinstance(value, Tensor):  # one that an earlier call has left may hold a graph, and refuse a copy
                shared[id(value)] = value.detach().clone()
    return copy.deepcopy(block, shared)


def _groups_in(block: nn.Module) -> Iterator[list[nn.Conv2d]]:
    graph = trace(_stand_in(block), _is_leaf)
    if not isinstance(graph.output_node().args[0], fx.Node):  # several results may each have a backward pass
        return
    for node in graph.nodes:
        by_kernel = defaultdict(list)
        for user in node.users:
            conv = block.get_submodule(user.target) if user.op == "call_module" else None
            if isinstance(conv, nn.Conv2d):
                by_kernel[conv.kernel_size].append(conv)
        yield from by_kernel.values()


def groups_in(net: nn.Module, movable: set[nn.Conv2d]) -> Iterator[list[nn.Conv2d]]:
    """Those of `movable` that read one input, in the order of their calls. Only blocks with dilations are traced."""
    left = set(movable)
    for block in reversed(list(net.modules())):  # the smallest blocks first
        rates = {conv.dilation for conv in _dilated(block) if conv in left}
        if len(rates) < 2 or type(block).forward is nn.Module.forward:
            continue
        try:
            found = [[conv for conv in group if conv in left] for group in _groups_in(block)]
        except Exception:  # a block that branches on its input cannot be traced, and its layers then work alone
            continue
        for group in found:
            if len({conv.dilation for conv in group}) > 1 and len(set(group)) == len(group):
                left -= set(group)
                yield group
