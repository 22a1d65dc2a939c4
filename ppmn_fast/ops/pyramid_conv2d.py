"""Convolutions of several dilation rates over one input, joined on channels."""

from collections.abc import Sequence
from functools import cache
from operator import index
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from ppmn_fast.kernels.geometry import Branch, branches_of, strided
from ppmn_fast.ops import chooser, policy
from ppmn_fast.ops.conventions import check_maps, common_dtype, dense, in_format_of, maps_dtype, to_nhwc, working_dtype
from ppmn_fast.ops.dispatch import Route, choose, choose_for_inference, noted
from ppmn_fast.ops.known_routes import remembered
from ppmn_fast.ops.prepared_pyramid import PreparedPyramid
from ppmn_fast.ops.registration import Kernel

NAME = "pyramid_conv2d"
Biases = Sequence[Tensor | None]


def reference(
    sources: Sequence[Tensor], weights: Sequence[Tensor], biases: Biases, rates: Sequence[int], stride: int = 1
) -> Tensor:
    x = torch.cat(list(sources), 1) if len(sources) > 1 else sources[0]
    parts = [
        F.conv2d(x, weight, bias, stride, rate * (weight.shape[2] // 2), rate)
        for weight, bias, rate in zip(weights, biases, rates)
    ]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _compute(
    sources: list[Tensor],
    weights: list[Tensor],
    bias: Tensor | None,
    rates: list[int],
    relu: bool,
    backend: str,
    algorithm: str,
    variant: int,
) -> Tensor:
    pyramid = PreparedPyramid(Route(backend, "", algorithm, variant), weights, rates, sources[0].dtype, len(sources))
    inputs = [dense(x, pyramid.dtype) for x in sources]
    return dense(pyramid.forward(inputs, None if bias is None else dense(bias, torch.float32), relu), sources[0].dtype)


def _fake(sources: list[Tensor], weights: list[Tensor], *_: Any) -> Tensor:
    return sources[0].new_empty(*sources[0].shape[:3], sum(weight.shape[0] for weight in weights))


def _grad_shapes(grad: Tensor, weight: Tensor, for_input: bool, for_weights: bool) -> list[tuple[int, ...]]:
    _, channels, size, _ = weight.shape
    return [
        (*grad.shape[:3], channels) if for_input else (0,),
        (grad.shape[3], size**2, channels) if for_weights else (0,),
    ]


def _compute_grads(
    grad: Tensor,
    sources: list[Tensor],
    weights: list[Tensor],
    for_input: bool,
    for_weights: bool,
    rates: list[int],
    backend: str,
    algorithm: str,
    variant: int,
) -> tuple[Tensor, Tensor]:
    pyramid = PreparedPyramid(Route(backend, "", algorithm, variant), weights, rates, sources[0].dtype, len(sources))
    inputs = [x.to(pyramid.dtype).contiguous() for x in sources]
    input_shape, weight_shape = _grad_shapes(grad, weights[0], for_input, for_weights)
    x_grad = pyramid.kernels.empty(inputs[0], *input_shape)
    w_grad = pyramid.kernels.empty(grad, *weight_shape, dtype=torch.float32)
    if len(grad):
        wanted = x_grad if for_input else None, w_grad if for_weights else None
        pyramid.backward(grad.to(pyramid.dtype).contiguous(), inputs, *wanted)
    else:
        w_grad.zero_()
    return x_grad.to(grad.dtype), w_grad


def _fake_grads(
    grad: Tensor, sources: list[Tensor], weights: list[Tensor], for_input: bool, for_weights: bool, *_: Any
) -> tuple[Tensor, Tensor]:
    input_shape, weight_shape = _grad_shapes(grad, weights[0], for_input, for_weights)
    return grad.new_empty(input_shape), grad.new_empty(weight_shape, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    sources, weights, bias, ctx.rates, relu, *ctx.route = inputs
    ctx.wanted = any(x.requires_grad for x in sources), any(weight.requires_grad for weight in weights)
    ctx.for_bias = bias is not None and bias.requires_grad
    ctx.save_for_backward(output if relu else None, *sources, *weights)


def _reference_grads(
    grad: Tensor,
    sources: Sequence[Tensor],
    weights: Sequence[Tensor],
    for_input: bool,
    for_weights: bool,
    rates: Sequence[int],
) -> tuple[Any, Any]:
    """As `_compute_grads`, in ops that have gradients of their own."""
    x, x_grads, w_grads = torch.cat(list(sources), 3).permute(0, 3, 1, 2), [], []
    for weight, part, rate in zip(weights, grad.permute(0, 3, 1, 2).split([len(w) for w in weights], 1), rates):
        options = {"padding": rate * (weight.shape[2] // 2), "dilation": rate}
        if for_input:
            x_grads.append(conv2d_input(x.shape, weight.to(x.dtype), part, **options).permute(0, 2, 3, 1))
        if for_weights:
            w_grads.append(conv2d_weight(x, weight.shape, part, **options).flatten(2).mT)
    return sum(x_grads), torch.cat(w_grads) if for_weights else None


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    output, *saved = ctx.saved_tensors
    sources, weights = saved[: -len(ctx.rates)], saved[-len(ctx.rates) :]
    if output is not None:
        grad = torch.ops.aten.threshold_backward(grad, output, 0)
    for_input, for_weights = ctx.wanted
    if torch.is_grad_enabled():  # which is what create_graph=True asks for
        x_grad, w_grad = _reference_grads(grad, sources, weights, for_input, for_weights, ctx.rates)
    else:
        x_grad, w_grad = _grads(grad, sources, weights, for_input, for_weights, ctx.rates, *ctx.route)
    x_grads = list(x_grad.chunk(len(sources), 3)) if for_input else [None] * len(sources)
    w_grads = [None] * len(weights)
    if for_weights:
        w_grads = list(w_grad.transpose(1, 2).unflatten(2, weights[0].shape[2:]).split([len(w) for w in weights]))
    return x_grads, w_grads, grad.sum((0, 1, 2)) if ctx.for_bias else None, *[None] * 5


_kernel = Kernel(NAME, _compute, _fake, _save, _backward)
_grads = Kernel(f"{NAME}_backward", _compute_grads, _fake_grads)


def check_rates(widths: Sequence[int], rates: Sequence[int]) -> None:
    if not rates or len(rates) != len(widths) or not all(isinstance(n, int) and n > 0 for n in (*widths, *rates)):
        raise ValueError(f"pass one positive integer rate for each branch; got widths {widths} and rates {rates}")


def _check(sources: Sequence[Tensor], weights: Sequence[Tensor], biases: Biases, rates: Sequence[int]) -> None:
    for x in sources:
        check_maps("the input", x)
        if x.shape != sources[0].shape:
            raise ValueError(f"both inputs must have one shape, not {list(sources[0].shape)} and {list(x.shape)}")
    check_rates([weight.shape[0] for weight in weights], rates)
    if len(biases) != len(weights):
        raise ValueError(f"pass one bias or None for each of the {len(weights)} weights, not {len(biases)}")
    channels, size = sources[0].shape[1] * len(sources), weights[0].shape[-1]
    for weight, bias in zip(weights, biases):
        if weight.shape[1:] != (channels, size, size) or size % 2 == 0:
            raise ValueError(
                f"for an input of {channels} channels, each weight must be [width, {channels}, k, k] with one odd k, "
                f"not {list(weight.shape)}"
            )
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(
                f"the bias of a branch of width {weight.shape[0]} must be that long, not {list(bias.shape)}"
            )


def joined_biases(biases: Biases, weights: Sequence[Tensor]) -> Tensor | None:
    if all(bias is None for bias in biases):
        return None
    parts = [weight.new_zeros(weight.shape[0]) if bias is None else bias for weight, bias in zip(weights, biases)]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _run(
    route: Route, sources: Sequence[Tensor], weights: Sequence[Tensor], biases: Biases, rates: Sequence[int], relu: bool
) -> Tensor:
    if route.is_reference:
        out = reference(sources, weights, biases, rates)
        return out.relu_() if relu else out
    inputs, bias = [to_nhwc(x, working_dtype(x)) for x in sources], joined_biases(biases, weights)
    out = _kernel(inputs, list(weights), bias, list(rates), relu, route.backend, route.algorithm, route.variant)
    return out.permute(0, 3, 1, 2)


def _on_prepared(pyramid: PreparedPyramid, x: Tensor, bias: Tensor | None, relu: bool, addend: Tensor | None) -> Tensor:
    addend = None if addend is None else to_nhwc(addend, pyramid.maps_dtype)
    return pyramid.forward([to_nhwc(x, pyramid.maps_dtype)], bias, relu, addend).permute(0, 3, 1, 2)


def problem(
    sources: Sequence[Tensor], weights: Sequence[Tensor], rates: Sequence[int], frozen: bool = False
) -> chooser.Problem:
    """If `frozen`, a kernel packs its weights only on its first call, which is not timed."""
    inputs, count = [*sources, *weights], len(sources)
    prepared: dict[Route, PreparedPyramid] = {}

    def function(route: Route, *tensors: Tensor) -> Tensor:
        if route.is_reference or not frozen:
            return _run(route, tensors[:count], tensors[count:], [None] * len(rates), rates, False)
        if route not in prepared:
            prepared[route] = PreparedPyramid(route, weights, rates, sources[0].dtype, frozen=True)
        return _on_prepared(prepared[route], tensors[0], None, False, None)

    shapes = [[index(size) for size in weight.shape] for weight in weights]
    details = f"{count} x {index(sources[0].shape[2])}x{index(sources[0].shape[3])}", shapes, list(rates)
    name = chooser.describe(NAME, working_dtype(sources[0]), inputs, *details, frozen=frozen)
    return chooser.Problem(name, sources[0].shape[0], function, inputs)


@cache
def _candidates(backend: str, branches: tuple[Branch, ...], shape: tuple[int, ...], dtype: torch.dtype) -> list[Route]:
    """The spectral algorithm is one if it would pay on a large batch."""
    return chooser.routes_to_race(
        backend, all(policy.spectral_pays(backend, one, (1 << 20, *shape), dtype) for one in branches)
    )


def _measured(
    backend: str, sources: Sequence[Tensor], weights: Sequence[Tensor], rates: Sequence[int], frozen: bool = False
) -> Route:
    shape, dtype = (*sources[0].shape[2:], weights[0].shape[1]), working_dtype(sources[0])
    routes = [] if torch.compiler.is_compiling() else _candidates(backend, branches_of(weights, rates), shape, dtype)
    return chooser.measured(problem(sources, weights, rates, frozen), routes)


def _checked_route(
    sources: Sequence[Tensor],
    weights: Sequence[Tensor],
    biases: Biases,
    rates: Sequence[int],
    backend: str,
    algorithm: str = "auto",
) -> Route:
    if not torch.jit.is_tracing():  # where sizes are tensors
        _check(sources, weights, biases, rates)
    dtype = common_dtype(sources[0], [*sources[1:], *weights, *(bias for bias in biases if bias is not None)])
    route = choose(NAME, backend, sources[0].device, dtype, policy.against_convolution(sources, weights, rates))
    if backend == "auto" and policy.is_measured(route.backend, dtype):
        return _measured(route.backend, sources, weights, rates)
    return route if algorithm == "auto" else Route(route.backend, route.reason, algorithm)


def is_left_to_pytorch(x: Tensor, weight: Tensor, rate: int, backend: str) -> bool:
    """Whether `convolve` would take the reference. A small layer saves some Python by asking first."""
    options = backend, weight.shape, weight.requires_grad, rate
    route = remembered([x], options, lambda: _checked_route([x], [weight], [None], [rate], backend))
    if route.is_reference:
        noted(NAME, route)
    return route.is_reference


def convolve(
    sources: Sequence[Tensor],
    weights: Sequence[Tensor],
    biases: Biases | None,
    rates: Sequence[int],
    *,
    relu: bool = False,
    backend: str = "auto",
    algorithm: str = "auto",
) -> Tensor:
    """`pyramid_conv2d` of one input or of two joined on channels, with ReLU on request, in any memory format."""
    biases = [None] * len(weights) if biases is None else biases
    tensors = [*sources, *weights, *(bias for bias in biases if bias is not None)]
    options = NAME, backend, algorithm, len(sources), len(weights), repr(rates), *[bias is None for bias in biases]
    route = remembered(tensors, options, lambda: _checked_route(sources, weights, biases, rates, backend, algorithm))
    return chooser.run_or_pass_over(
        NAME, route, sources[0].device, lambda one: _run(one, sources, weights, biases, rates, relu)
    )


def pyramid_conv2d(
    x: Tensor, weights: Sequence[Tensor], biases: Biases | None, rates: Sequence[int], *, backend: str = "auto"
) -> Tensor:
    """torch.cat([conv2d(x, w, b, padding="same", dilation=r) for w, b, r in zip(weights, biases, rates)], 1)

    x is [N, C, H, W], a weight [width, C, k, k] with k odd, and a bias [width] or None.

    >>> pyramid_conv2d(torch.zeros(2, 8, 10, 5), [torch.zeros(4, 8, 3, 3)] * 2, None, (1, 2)).shape
    torch.Size([2, 8, 10, 5])
    """
    return in_format_of(convolve([x], weights, biases, rates, backend=backend), x, *weights)


class FrozenPyramid:
    """A pyramid for inference, which packs or transforms its weights once. They must not change, or move."""

    def __init__(
        self, weights: Sequence[Tensor], biases: Biases, rates: Sequence[int], dtype: torch.dtype, stride: int
    ) -> None:
        self.rates, self.dtype, self.maps_dtype, self.stride = rates, dtype, maps_dtype(dtype), stride
        self.weights, self.biases, self.outputs = weights, biases, sum(map(len, weights))
        bias = joined_biases(biases, weights)
        self._bias = None if bias is None else bias.float()
        self._objection = policy.against_packed_convolution(weights, stride, dtype)
        self._prepared: dict[Route, PreparedPyramid] = {}

    def _route(self, x: Tensor, backend: str) -> Route:
        if x.is_cuda and self.stride > 1:
            return Route("reference", "only the CPU's kernel strides")
        objection = self._objection or (
            policy.against_convolution([x], self.weights, self.rates) if x.is_cuda else None
        )
        route = choose_for_inference(NAME, backend, x, self.dtype, objection)
        if backend == "auto" and policy.is_measured(route.backend, self.dtype):
            return _measured(route.backend, [x.to(self.dtype)], self.weights, self.rates, frozen=True)
        return route

    def __call__(self, x: Tensor, addend: Tensor | None, relu: bool, backend: str) -> Tensor:
        """`addend` is added before ReLU."""
        shape = x.shape[0], self.outputs, strided(x.shape[2], self.stride), strided(x.shape[3], self.stride)
        if addend is not None and addend.shape != shape:
            out = self(x, None, False, backend) + addend
            return out.relu_() if relu else out
        route = self._route(x, backend)
        return chooser.run_or_pass_over(NAME, route, x.device, lambda one: self._run(one, x, addend, relu))

    def _run(self, route: Route, x: Tensor, addend: Tensor | None, relu: bool) -> Tensor:
        if route.is_reference:
            out = reference([x.to(self.maps_dtype)], self.weights, self.biases, self.rates, self.stride)
            out = out if addend is None else out.add_(addend)
            return out.relu_() if relu else out
        if route not in self._prepared:
            new = PreparedPyramid(route, self.weights, self.rates, self.dtype, frozen=True, stride=self.stride)
            self._prepared.setdefault(route, new)
        return _on_prepared(self._prepared[route], x, self._bias, relu, addend).to(self.maps_dtype)
