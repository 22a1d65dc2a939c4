"""A kernel as a PyTorch op. Plain eager calls go round torch.library, which costs more than a small launch."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ppmn_fast.ops.conventions import are_plain

CONSTANTS = {bool, int, float, str, list, type(None)}  # asking whether a value is no tensor is slow


def _tensors(arguments: Sequence[Any]) -> tuple[list[Tensor], list[int]]:
    """The tensors among some arguments, in lists too, and the place of each argument that holds any."""
    tensors, places = [], []
    for place, argument in enumerate(arguments):
        if type(argument) is list and isinstance(argument[0], Tensor):
            tensors += argument
        elif type(argument) not in CONSTANTS:
            tensors.append(argument)
        else:
            continue
        places.append(place)
    return tensors, places


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise RuntimeError("this ppmn_fast kernel has no second derivative; pass backend='reference'")


class Kernel:
    """`compute` has the annotations that torch.library asks for. `fake` gives empty tensors like its results.

    `save` and `backward` are as in `register_autograd`, but for the first result alone. A kernel without them is a
    gradient, and has none itself.
    """

    def __init__(
        self,
        name: str,
        compute: Callable[..., Any],
        fake: Callable[..., Any],
        save: Callable[..., None] | None = None,
        backward: Callable[..., Any] = _refuse_second_derivative,
    ) -> None:
        self.compute, self.save, self._backward = compute, save, backward
        self.op = torch.library.custom_op(f"ppmn_fast::{name}", compute, mutates_args=())
        self.op.register_fake(fake)
        self.op.register_autograd(self.backward, setup_context=save)

    def backward(self, ctx: Any, grad: Tensor | None, *_: Tensor | None) -> Any:
        """Only the first result has a gradient, and autograd may leave even that one out."""
        if grad is None:
            return (None,) * len(inspect.signature(self.compute).parameters)
        return self._backward(ctx, grad)

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
            return self.op(*arguments)
        tensors, places = _tensors(arguments)
        if not are_plain(tensors):
            return self.op(*arguments)
        if not torch.is_grad_enabled() or not any(x.requires_grad for x in tensors):
            return self.compute(*arguments)
        return _Eager.apply((self, arguments, places), *tensors) if self.save else self.op(*arguments)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Kernel, tuple[Any, ...], list[int]], *_: Tensor) -> Any:
        ctx.kernel, arguments, ctx.places = call  # the arguments are not kept, so saved-tensor hooks own the tensors
        output = ctx.kernel.compute(*arguments)
        ctx.kernel.save(ctx, arguments, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        results, flat = ctx.kernel.backward(ctx, *grads), [None]
        for place in ctx.places:
            flat += results[place] if isinstance(results[place], list) else [results[place]]
        return tuple(flat)
