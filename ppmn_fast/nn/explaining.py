"""Asking which back end ran for each layer, and why."""

from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from torch import nn

from ppmn_fast.ops.dispatch import Route, listening


class Choice(NamedTuple):
    layer: str
    op: str
    backend: str
    reason: str

    def __str__(self) -> str:
        return f"{self.layer or 'the module'}: {self.op} on {self.backend}, because {self.reason}"


def has_users_hooks(hooks: Sized) -> bool:
    """Of a layer's forward hooks, or its forward pre-hooks. `explain` adds one of each."""
    return len(hooks) > 1 or (len(hooks) == 1 and not listening.listener)


@contextmanager
def explain(module: nn.Module) -> Iterator[list[Choice]]:
    """Yields a list that gains a Choice for each op that this thread runs.

    >>> import torch
    >>> from ppmn_fast import PyramidConv2d
    >>> pyramid = PyramidConv2d(8, (4, 4), (1, 2))
    >>> with explain(pyramid) as choices:
    ...     _ = pyramid(torch.zeros(1, 8, 10, 5))
    >>> print(choices[0])
    the module: pyramid_conv2d on reference, because the layer is too narrow to fill the kernel's blocks
    """
    choices: list[Choice] = []
    running = [""]

    def note(op: str, route: Route) -> None:
        choices.append(Choice(running[-1], op, route.backend, route.reason))

    def enter(name: str, *_: object) -> None:
        if listening.listener is note:
            running.append(name)

    def leave(*_: object) -> None:
        if listening.listener is note:
            running.pop()

    with ExitStack() as stack:
        for name, layer in module.named_modules():
            stack.enter_context(layer.register_forward_pre_hook(partial(enter, name)))
            stack.enter_context(layer.register_forward_hook(leave, always_call=True))
        stack.callback(setattr, listening, "listener", listening.listener)
        listening.listener = note
        yield choices
