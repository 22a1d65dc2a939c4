"""Which back end runs a call, and a note of why."""

import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch.autograd import forward_ad

from ppmn_fast.ops import policy
from ppmn_fast.ops.backend import KERNELS, BackendError, check_name, missing, obstacle

BY_NAME = "it was asked for by name"


class Route(NamedTuple):
    """How a call runs. `variant` numbers a shape of Triton's blocks, or on a CPU may be ON_LIBRARY."""

    backend: str
    reason: str = ""
    algorithm: str = "auto"
    variant: int = 0

    @property
    def is_reference(self) -> bool:
        return self.backend == "reference"


class _Listening(threading.local):
    listener: Callable[[str, Route], None] | None = None


listening = _Listening()
_last_used: dict[str, str] = {}


def last_backends() -> dict[str, str]:
    """The back end that each op was last given. Compiled code chooses when it is traced.

    Example: last_backends()["pyramid_conv2d"] == "cpp"
    """
    return dict(_last_used)


@torch.compiler.assume_constant_result  # so that compiled code has no guard on the dictionary
def _note(op: str, backend: str, reason: str) -> None:
    _last_used[op] = backend
    if listening.listener:
        listening.listener(op, Route(backend, reason))


def noted(op: str, route: Route) -> Route:
    _note(op, route.backend, route.reason)
    return route


@cache
def _warn_of_missing_kernels() -> None:
    warnings.warn(f"ppmn_fast runs on PyTorch's own ops, without its C++ back end: {missing('cpp')}", stacklevel=2)


@cache
def _decide(op: str, backend: str, device: torch.device, dtype: torch.dtype, objection: str | None) -> tuple[str, str]:
    check_name(backend)
    if backend != "auto":
        if backend != "reference" and (reason := obstacle(op, backend, device, dtype)):
            raise BackendError(f"{op} cannot run on the {backend} back end: {reason}")
        return backend, BY_NAME
    name = next((name for name, one in KERNELS.items() if one.device == device.type and op in one.ops), None)
    if name is None:
        return "reference", f"there is no kernel for {device.type}"
    if name == "cpp" and missing(name):
        _warn_of_missing_kernels()
    reason = objection or obstacle(op, name, device, dtype) or policy.against_processor(op, name, dtype)
    return ("reference", reason) if reason else (name, "the kernel pays at this size")


def is_transformed() -> bool:
    """Whether a tool is following the call that cannot see into a kernel."""
    has_wrapped_values = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return has_wrapped_values or torch.jit.is_tracing() or torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def _choose(op: str, backend: str, device: torch.device, dtype: torch.dtype, objection: str | None) -> tuple[str, str]:
    if is_transformed():
        return "reference", "the call is being exported or transformed"
    return _decide(op, backend, device, dtype, objection)


def choose(op: str, backend: str, device: torch.device, dtype: torch.dtype, objection: str | None = None) -> Route:
    """The route of a call. `objection` is the policy's reason why no kernel pays, which holds under "auto"."""
    return Route(*_choose(op, backend, device, dtype, objection))


def choose_for_inference(
    op: str, backend: str, x: torch.Tensor, dtype: torch.dtype, objection: str | None = None
) -> Route:
    """The same for a kernel that is no registered op, and so has neither a gradient nor a place in a compiled graph."""
    if torch.compiler.is_compiling() or (x.requires_grad and torch.is_grad_enabled()):
        return Route("reference", "the kernel is only for eager inference")
    return choose(op, backend, x.device, dtype, objection)
