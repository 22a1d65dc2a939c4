"""A call's checks and its route depend only on shapes and types, and cost more Python than a small launch does."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from ppmn_fast.ops.conventions import are_plain, working_dtype
from ppmn_fast.ops.dispatch import Route, is_transformed

UNMEASURED = Route("reference", "this shape has not been measured yet")
MOST_ROUTES = 4096
_routes: dict[Hashable, Route] = {}


def forget_routes() -> None:
    _routes.clear()


def remembered(tensors: Sequence[Tensor], options: Hashable, checked_route: Callable[[], Route]) -> Route:
    """Calls `checked_route` once for these options and for tensors like these."""
    if torch.compiler.is_compiling() or is_transformed() or not are_plain(tensors):
        return checked_route()
    kinds = [(x.shape, x.dtype, x.device, x.requires_grad) for x in tensors]
    key = options, tensors[0].stride(), working_dtype(tensors[0]), torch.is_grad_enabled(), *kinds
    route = _routes.get(key)
    if route is None:
        route = checked_route()
        if len(_routes) >= MOST_ROUTES:
            forget_routes()
        if route != UNMEASURED:
            _routes[key] = route
    return route
