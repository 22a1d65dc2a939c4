"""A kernel as a PyTorch op. Plain eager calls go round torch.library, which costs more than a small launch."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ppmn_fast.ops.conventions import are_plain


def _tensors(arguments: Sequence[Any], values: Sequence[Any]) -> Iterator[Any]:
    """Those of `values` that stand where `arguments` has a tensor, in lists too."""
    for argument, value in zip(arguments, values):
        if isinstance(argument, Tensor):
            yield value
        elif isinstance(argument, list) and isinstance(argument[0], Tensor):
            yield from value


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
        tensors = list(_tensors(arguments, arguments))
        if not are_plain(tensors):
            return self.op(*arguments)
        if not torch.is_grad_enabled() or not any(x.requires_grad for x in tensors):
            return self.compute(*arguments)
        return _Eager.apply(self, arguments, *tensors) if self.save else self.op(*arguments)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, arguments: tuple[Any, ...], *_: Tensor) -> Any:
        assert kernel.save
        output = kernel.compute(*arguments)
        kernel.save(ctx, arguments, output)
        # Only the pattern of the arguments is kept, so that saved-tensor hooks still own the tensors.
        ctx.kernel, ctx.pattern = kernel, [_placeholder(argument) for argument in arguments]
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_tensors(ctx.pattern, ctx.kernel.backward(ctx, *grads))


_NOTHING = torch.empty(0, device="cpu")


def _placeholder(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_placeholder(argument[0])]
    return _NOTHING if isinstance(argument, Tensor) else None
