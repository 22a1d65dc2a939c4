"""Tracing with torch.fx while other threads run their own modules."""

import threading
from collections.abc import Callable
from typing import Any

from torch import fx, nn

_TRACING = threading.Lock()


class _Tracer(fx.Tracer):
    """While it traces, fx sends every module call in the process here. Other threads' calls go straight through."""

    # Unpickling a traced network makes a tracer with no arguments.
    def __init__(self, is_leaf: Callable[[nn.Module], bool] = lambda _: True) -> None:
        super().__init__(autowrap_modules=())  # type: ignore[arg-type]
        self.thread, self.is_leaf = threading.get_ident(), is_leaf

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self.thread:
            return forward(*args, **kwargs)
        return super().call_module(m, forward, args, kwargs)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        if threading.get_ident() != self.thread:
            return attr_val
        return super().getattr(attr, attr_val, parameter_proxy_cache)

    def is_leaf_module(self, m: nn.Module, name: str) -> bool:
        return self.is_leaf(m) or super().is_leaf_module(m, name)


def trace(net: nn.Module, is_leaf: Callable[[nn.Module], bool]) -> fx.Graph:
    """PyTorch's own layers are leaves too. This runs the network's Python, so give it a copy."""
    with _TRACING:
        return _Tracer(is_leaf).trace(net)
