"""The fusion layer on pairs of projected maps: max_pool(relu(conv(a pair's hidden map))).

A pair's hidden map is relu(a[i] + b[j]), or in a symmetric head |a[i] - b[j]|.
"""

from collections.abc import Callable
from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppmn_fast.kernels.geometry import Pooling
from ppmn_fast.ops import chooser, policy
from ppmn_fast.ops.conventions import common_dtype, dense, to_nhwc, working_dtype
from ppmn_fast.ops.dispatch import Route, choose, choose_for_inference
from ppmn_fast.ops.known_routes import remembered
from ppmn_fast.ops.max_pool import max_pool
from ppmn_fast.ops.pair_indices import all_pair_indices
from ppmn_fast.ops.prepared_fusion import PreparedFusion
from ppmn_fast.ops.pyramid_conv2d import FrozenPyramid, convolve, reference
from ppmn_fast.ops.registration import Kernel

NAME = "fuse_pairs"
LARGEST_POOL = 15  # a place in the window must fit a byte
FEW_PAIRS = "so few pairs are faster as a convolution of their hidden maps"
Chosen = tuple[Tensor, Tensor] | None  # int64 indices of probes and gallery, in range; None is all pairs


def row_means(maps: Tensor) -> Tensor:
    """[N, C, H, W] -> [N, C, H, 1], with its channels adjacent."""
    return maps.permute(0, 2, 3, 1).mean(2, keepdim=True).permute(0, 3, 1, 2)


class Pairing(NamedTuple):
    """Which maps make a pair, and what follows the convolution: a pool, and on request the mean of each row."""

    chosen: Chosen
    pool: int
    symmetric: bool = False
    averages_rows: bool = False

    def total(self, a: Tensor, b: Tensor) -> int:
        return a.shape[0] * b.shape[0] if self.chosen is None else self.chosen[0].shape[0]

    def indices(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return all_pair_indices(a, b) if self.chosen is None else self.chosen

    def reference(self, a: Tensor, b: Tensor, conv: Callable[[Tensor], Tensor]) -> Tensor:
        a, b = a.permute(0, 2, 3, 1), b.permute(0, 2, 3, 1)
        if self.chosen is None:
            a = a[:, None]
        else:
            a, b = a.index_select(0, self.chosen[0]), b.index_select(0, self.chosen[1])
        hidden = (a - b).abs() if self.symmetric else (a + b).relu()
        return self.finished(max_pool(conv(hidden.flatten(0, -4).permute(0, 3, 1, 2)), self.pool).relu())

    def finished(self, pooled: Tensor) -> Tensor:
        return row_means(pooled) if self.averages_rows else pooled


def _compute(
    a: Tensor,
    b: Tensor,
    probes: Tensor,
    gallery: Tensor,
    weight: Tensor,
    bias: Tensor,
    training: bool,
    pool: int,
    symmetric: bool,
    backend: str,
    variant: int,
) -> tuple[Tensor, Tensor]:
    """[pairs, cells, outputs] from [N, H, W, C] maps, and when `training` each cell's winning place."""
    pooling = Pooling.of(a.shape[1], a.shape[2], pool)
    fusion = PreparedFusion(Route(backend, variant=variant), weight, pooling, a.dtype, len(probes))
    winners = a.new_empty(len(probes) if training else 0, pooling.cells, fusion.outputs, dtype=torch.uint8)
    pairs = fusion.pairs(a, b, probes, gallery, symmetric)
    return dense(fusion.forward(pairs, dense(bias, torch.float32), winners if training else None), a.dtype), winners


def _fake(a: Tensor, b: Tensor, probes: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    _, weight, _, training, pool, *_ = others
    count, shape = probes.shape[0], (Pooling.of(a.shape[1], a.shape[2], pool).cells, weight.shape[0])
    return a.new_empty(count, *shape), a.new_empty(count if training else 0, *shape, dtype=torch.uint8)


def _compute_grads(
    a: Tensor,
    b: Tensor,
    probes: Tensor,
    gallery: Tensor,
    weight: Tensor,
    for_b: bool,
    grad: Tensor,
    winners: Tensor,
    pool: int,
    symmetric: bool,
    backend: str,
    variant: int,
) -> tuple[Tensor, Tensor, Tensor]:
    pooling = Pooling.of(a.shape[1], a.shape[2], pool)
    fusion = PreparedFusion(Route(backend, variant=variant), weight, pooling, a.dtype, len(probes))
    pairs = fusion.pairs(a, b, probes, gallery, symmetric)
    sums = fusion.backward(pairs, grad.to(fusion.dtype).contiguous(), winners.contiguous(), for_b)
    return sums.a.view(a.shape), sums.a.new_empty(0) if sums.b is None else sums.b.view(b.shape), sums.weight


def _fake_grads(a: Tensor, b: Tensor, *others: Any) -> tuple[Tensor, ...]:
    _, _, weight, for_b, *_ = others
    shapes = a.shape, b.shape if for_b else (0,), (weight.shape[0], weight.shape[2] ** 2, weight.shape[1])
    return tuple(a.new_empty(shape, dtype=torch.float32) for shape in shapes)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    a, b, probes, gallery, weight, _, _, *ctx.constants = inputs
    ctx.for_b = b.requires_grad
    ctx.save_for_backward(*output, a, b, probes, gallery, weight)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    out, winners, *inputs = ctx.saved_tensors
    bias_grad = torch.ops.aten.threshold_backward(grad, out, 0).sum((0, 1))
    a_grad, b_grad, w_grad = _grads(*inputs, ctx.for_b, grad, winners, *ctx.constants)
    w_grad = w_grad.transpose(1, 2).unflatten(2, inputs[-1].shape[2:])
    return a_grad, b_grad if ctx.for_b else None, None, None, w_grad, bias_grad, *[None] * 5


_kernel = Kernel(NAME, _compute, _fake, _save, _backward)
_grads = Kernel(f"{NAME}_backward", _compute_grads, _fake_grads)


def _on_kernel(route: Route, pairing: Pairing, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    training = torch.is_grad_enabled() and any(x.requires_grad for x in (a, b, weight, bias))
    maps = to_nhwc(a, working_dtype(a)), to_nhwc(b, working_dtype(b))
    constants = training, pairing.pool, pairing.symmetric, route.backend, route.variant
    out, _ = _kernel(*maps, *pairing.indices(a, b), weight, bias, *constants)
    return pairing.finished(Pooling.of(a.shape[2], a.shape[3], pairing.pool).as_maps(out))


def _on_prepared(fusion: PreparedFusion, pairing: Pairing, a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    maps = a.permute(0, 2, 3, 1), b.permute(0, 2, 3, 1)
    pairs = fusion.pairs(*maps, *pairing.indices(a, b), pairing.symmetric)
    if pairing.averages_rows and fusion.can_average_rows:
        return fusion.row_means(pairs, bias).to(a.dtype)
    return pairing.finished(fusion.pooling.as_maps(fusion.forward(pairs, bias, None).to(a.dtype)))


def problem(
    pairing: Pairing, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor, frozen: bool = False
) -> chooser.Problem:
    """If `frozen`, a kernel packs its weight only on its first call, which is not timed."""
    prepared: dict[Route, PreparedFusion] = {}
    inputs, total = [a, b, weight, bias], pairing.total(a, b)
    shapes = f"{index(a.shape[2])}x{index(a.shape[3])}", [index(size) for size in weight.shape]
    name = chooser.describe(NAME, working_dtype(a), inputs, *shapes, pairing.pool, pairing.symmetric, frozen=frozen)

    def function(route: Route, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        probes, gallery = pairing.indices(a, b)
        some = probes[: chooser.bucket(total)], gallery[: chooser.bucket(total)]  # the reference needs their maps
        fewer = pairing._replace(chosen=some)
        if route.is_reference:
            return fewer.reference(a, b, lambda hidden: reference([hidden], [weight], [bias], [1]))
        if not frozen:
            return _on_kernel(route, fewer, a, b, weight, bias)
        if route not in prepared:
            prepared[route] = PreparedFusion(route, weight, Pooling.of(a.shape[2], a.shape[3], pairing.pool), a.dtype)
        return _on_prepared(prepared[route], fewer, a, b, bias.float())

    return chooser.Problem(name, total, function, inputs)


def _for_these_pairs(
    route: Route, auto: bool, pairing: Pairing, inputs: list[Tensor], dtype: torch.dtype, frozen: bool
) -> Route:
    """The route once the number of pairs is known."""
    a, b, weight, bias = inputs
    if route.is_reference:
        return route
    # Compiled code may hold sizes as symbols, and `index` makes them constants.
    sizes = tuple(index(size) for size in weight.shape), index(a.shape[2]), index(a.shape[3])
    fewest = policy.fewest_fused_pairs(route.backend, *sizes, dtype, frozen)
    if fewest < float("inf") and auto and policy.is_measured(route.backend, dtype):
        routes = chooser.routes_to_race(route.backend, *policy.fusion_races(route.backend, sizes[0][2], dtype))
        return chooser.measured(problem(pairing, a, b, weight, bias, frozen), routes)
    if fewest > 1 and pairing.total(a, b) < fewest:
        return Route("reference", FEW_PAIRS)
    return route


def fuse_pairs(
    a: Tensor, b: Tensor, pairing: Pairing, weight: Tensor, bias: Tensor, *, backend: str = "auto", always: bool = False
) -> Tensor:
    """[pairs, outputs, rows, columns] from a, [Q, C, H, W], and b, [G, C, H, W]. All pairs come probe by probe.

    With `always`, a back end that is named runs its fused kernels however few the pairs.
    """
    inputs = [a, b, weight, bias]

    def checked_route() -> Route:
        if weight.shape[1:] != (a.shape[1], *[weight.shape[-1]] * 2) or bias.shape != weight.shape[:1]:
            raise ValueError(
                f"the fusion conv needs a weight [outputs, {a.shape[1]}, k, k] and a bias [outputs], "
                f"not {list(weight.shape)} and {list(bias.shape)}"
            )
        dtype = common_dtype(a, inputs[1:])
        route = choose(NAME, backend, a.device, dtype, policy.against_fusion(weight))
        return route if always else _for_these_pairs(route, backend == "auto", pairing, inputs, dtype, frozen=False)

    def run(route: Route) -> Tensor:
        if route.is_reference:
            return pairing.reference(a, b, lambda hidden: convolve([hidden], [weight], [bias], [1], backend=backend))
        return _on_kernel(route, pairing, a, b, weight, bias)

    options = NAME, backend, always, pairing.total(a, b), pairing.pool, pairing.symmetric
    return chooser.run_or_pass_over(NAME, remembered(inputs, options, checked_route), a.device, run)


class FrozenFusion:
    """`fuse_pairs` for inference, which packs or transforms its weight once. That must not change, or move."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        self.weight, self.bias, self.dtype, self._float_bias = weight, bias, dtype, bias.float()
        self._conv = FrozenPyramid([weight], [bias], [1], dtype, 1)
        self._prepared: dict[tuple[Route, Pooling], PreparedFusion] = {}

    def __call__(self, a: Tensor, b: Tensor, pairing: Pairing, backend: str) -> Tensor:
        route = choose_for_inference(NAME, backend, a, self.dtype, policy.against_fusion(self.weight))
        a, b = a.to(self.weight.dtype), b.to(self.weight.dtype)
        inputs = [a, b, self.weight, self.bias]
        route = _for_these_pairs(route, backend == "auto", pairing, inputs, self.dtype, frozen=True)
        return chooser.run_or_pass_over(NAME, route, a.device, lambda one: self._run(one, a, b, pairing, backend))

    def _run(self, route: Route, a: Tensor, b: Tensor, pairing: Pairing, backend: str) -> Tensor:
        if route.is_reference:
            return pairing.reference(a, b, lambda hidden: self._conv(hidden, None, False, backend))
        pooling = Pooling.of(a.shape[2], a.shape[3], pairing.pool)
        if (route, pooling) not in self._prepared:
            self._prepared.setdefault((route, pooling), PreparedFusion(route, self.weight, pooling, self.dtype))
        return _on_prepared(self._prepared[route, pooling], pairing, a, b, self._float_bias)
