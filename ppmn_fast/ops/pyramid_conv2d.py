"""Convolutions of several dilation rates over one input, joined on channels."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ppmn_fast._C import winograd
from ppmn_fast.kernels.geometry import branches_of, strided
from ppmn_fast.ops import spectral
from ppmn_fast.ops.backends import OPS, Op, choose, kernels_of, record
from ppmn_fast.ops.conventions import (
    check_maps,
    common_dtype,
    in_format_of,
    refuse_second_derivative,
    to_nhwc,
    trial_results,
)
from ppmn_fast.ops.convolution import Convolution

NAME = "pyramid_conv2d"
LARGEST_MAP = 256  # positions
Biases = Sequence[Tensor | None]


def reference(
    sources: Sequence[Tensor], weights: Sequence[Tensor], biases: Biases, rates: Sequence[int], stride: int = 1
) -> Tensor:
    x = torch.cat(list(sources), 1) if len(sources) > 1 else sources[0]
    if x.shape[2:] == weights[0].shape[2:] == (1, 1):  # a fully connected layer, which BLAS does better
        parts = [F.linear(x.flatten(1), w.flatten(1), bias)[..., None, None] for w, bias in zip(weights, biases)]
    else:
        parts = [
            F.conv2d(x, w, bias, stride, rate * (w.shape[2] // 2), rate)
            for w, bias, rate in zip(weights, biases, rates)
        ]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _convolution(
    sources: Sequence[Tensor], weights: Sequence[Tensor], rates: Sequence[int], backend: str, algorithm: str
) -> tuple[Convolution, list[Tensor]]:
    kernels = kernels_of(backend)
    dtype = kernels.compute_dtype(sources[0].dtype, sources[0].shape[3], *map(len, weights))
    return Convolution(kernels, weights, rates, dtype, algorithm), [x.to(dtype).contiguous() for x in sources]


@torch.library.custom_op("ppmn_fast::pyramid_conv2d", mutates_args=())
def _kernel(
    sources: list[Tensor],
    weights: list[Tensor],
    bias: Tensor | None,
    rates: list[int],
    relu: bool,
    backend: str,
    algorithm: str,
) -> Tensor:
    convolution, inputs = _convolution(sources, weights, rates, backend, algorithm)
    return convolution.forward(inputs, bias if bias is None else bias.float().contiguous(), relu).to(sources[0].dtype)


@_kernel.register_fake
def _(sources: list[Tensor], weights: list[Tensor], *_: Any) -> Tensor:
    return sources[0].new_empty(*sources[0].shape[:3], sum(weight.shape[0] for weight in weights))


def _grad_shapes(grad: Tensor, weight: Tensor, for_input: bool, for_weights: bool) -> list[tuple[int, ...]]:
    _, channels, size, _ = weight.shape
    return [
        (*grad.shape[:3], channels) if for_input else (0,),
        (grad.shape[3], size**2, channels) if for_weights else (0,),
    ]


@torch.library.custom_op("ppmn_fast::pyramid_conv2d_backward", mutates_args=())
def _kernel_backward(
    grad: Tensor,
    sources: list[Tensor],
    weights: list[Tensor],
    rates: list[int],
    for_input: bool,
    for_weights: bool,
    backend: str,
    algorithm: str,
) -> tuple[Tensor, Tensor]:
    convolution, inputs = _convolution(sources, weights, rates, backend, algorithm)
    input_shape, weight_shape = _grad_shapes(grad, weights[0], for_input, for_weights)
    x_grad = convolution.kernels.empty(inputs[0], *input_shape)
    w_grad = convolution.kernels.empty(grad, *weight_shape, dtype=torch.float32)
    if len(grad):
        wanted = x_grad if for_input else None, w_grad if for_weights else None
        convolution.backward(grad.to(convolution.dtype).contiguous(), inputs, *wanted)
    else:
        w_grad.zero_()
    return x_grad.to(grad.dtype), w_grad


@_kernel_backward.register_fake
def _(
    grad: Tensor,
    sources: list[Tensor],
    weights: list[Tensor],
    rates: list[int],
    for_input: bool,
    for_weights: bool,
    *_: str,
) -> tuple[Tensor, Tensor]:
    input_shape, weight_shape = _grad_shapes(grad, weights[0], for_input, for_weights)
    return grad.new_empty(input_shape), grad.new_empty(weight_shape, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    sources, weights, _, ctx.rates, relu, *ctx.route = inputs
    ctx.save_for_backward(output if relu else None, *sources, *weights)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    output, *saved = ctx.saved_tensors
    sources, weights = saved[: -len(ctx.rates)], saved[-len(ctx.rates) :]
    for_input, for_weights = any(ctx.needs_input_grad[0]), any(ctx.needs_input_grad[1])
    for_bias = len(ctx.needs_input_grad) > 2 and ctx.needs_input_grad[2]
    if output is not None:
        grad = torch.ops.aten.threshold_backward(grad, output, 0)
    x_grad, w_grad = _kernel_backward(grad, sources, weights, ctx.rates, for_input, for_weights, *ctx.route)
    x_grads = list(x_grad.chunk(len(sources), 3)) if for_input else [None] * len(sources)
    w_grads = [None] * len(weights)
    if for_weights:
        w_grads = list(w_grad.transpose(1, 2).unflatten(2, weights[0].shape[2:]).split([len(w) for w in weights]))
    return x_grads, w_grads, grad.sum((0, 1, 2)) if for_bias else None, None, None, None, None


_kernel.register_autograd(_backward, setup_context=_save)
_kernel_backward.register_autograd(refuse_second_derivative)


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


def wide_enough(weight: Tensor) -> bool:
    """Whether a layer fills the kernels' tiles."""
    return bool(weight.shape[0] >= 48 and weight.shape[1] >= 32)


def _worthwhile(x: Tensor, weights: Sequence[Tensor], rates: Sequence[int], dtype: torch.dtype) -> bool:
    images, channels, height, width = x.shape
    if weights[0].shape[2] == 1 or not all(wide_enough(weight) for weight in weights):
        return False
    # On a GPU, skipped padding is all that the direct form has over cuDNN, and tiles need rows to fill them.
    if x.is_cuda and min(height, width) > 2 * max(rates):
        return False
    # oneDNN is as fast for each tap, and on a large map there is little padding to skip, so only tiles save work.
    if not x.is_cuda and height * width > LARGEST_MAP and min(height, width) > 5 * max(rates):
        tiled = (winograd.suits(branch, height, width, channels, dtype) for branch in branches_of(weights, rates))
        if channels != weights[0].shape[1] or not all(tiled):
            return False
    if torch.compiler.is_compiling():  # a rule that read the batch size would recompile when it changes
        return True
    if x.is_cuda:
        return images >= 32
    rows = images * height * width
    # Fewer rows do not repay packing the weights, and less work does not repay our Python.
    return rows >= 48 and rows * sum(weight.numel() for weight in weights) >= 10**8


def joined_biases(biases: Biases, weights: Sequence[Tensor]) -> Tensor | None:
    if all(bias is None for bias in biases):
        return None
    return torch.cat([w.new_zeros(w.shape[0]) if bias is None else bias for w, bias in zip(weights, biases)])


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
    _check(sources, weights, biases, rates)
    dtype = common_dtype(sources[0], [*sources[1:], *weights, *(bias for bias in biases if bias is not None)])
    backend = choose(NAME, backend, sources[0].device, dtype, bool(_worthwhile(sources[0], weights, rates, dtype)))
    record(NAME, backend)
    if backend == "reference":
        out = reference(sources, weights, biases, rates)
        return out.relu_() if relu else out
    inputs, bias = [to_nhwc(x, dtype) for x in sources], joined_biases(biases, weights)
    return _kernel(inputs, list(weights), bias, list(rates), relu, backend, algorithm).permute(0, 3, 1, 2)


def pyramid_conv2d(
    x: Tensor, weights: Sequence[Tensor], biases: Biases | None, rates: Sequence[int], *, backend: str = "auto"
) -> Tensor:
    """torch.cat([conv2d(x, w, b, padding="same", dilation=r) for w, b, r in zip(weights, biases, rates)], 1)"""
    return in_format_of(convolve([x], weights, biases, rates, backend=backend), x, *weights)


class FrozenPyramid:
    """A pyramid for inference. It holds its own copy of the weights, and packs or transforms them once."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Biases,
        rates: Sequence[int],
        relu: bool,
        dtype: torch.dtype,
        backend: str,
        stride: int = 1,
    ) -> None:
        self.weights = [w.detach().to(dtype, memory_format=torch.channels_last, copy=True) for w in weights]
        self.biases = [None if bias is None else bias.detach().to(dtype, copy=True) for bias in biases]
        self.rates, self.relu, self.dtype, self.backend, self.stride = rates, relu, dtype, backend, stride
        bias = joined_biases(biases, weights)
        self._bias = None if bias is None else bias.detach().float()
        self._convolution: Convolution | None = None
        # With the weights packed, oneDNN has nothing left over us but the layers that fill no tile.
        pays = all(len(weight) >= 32 and weight.shape[1] >= 16 for weight in weights)
        self._on_cpu = None if weights[0].is_cuda else choose(NAME, backend, weights[0].device, dtype, pays)
        self._outputs = sum(map(len, weights))

    def _on_gpu(self, x: Tensor) -> str:
        if self.stride > 1:  # only the CPU's kernel strides
            return "reference"
        return choose(NAME, self.backend, x.device, self.dtype, _worthwhile(x, self.weights, self.rates, self.dtype))

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """`addend` is added before ReLU."""
        shape = x.shape[0], self._outputs, strided(x.shape[2], self.stride), strided(x.shape[3], self.stride)
        broadcasts = addend is not None and addend.shape != shape
        backend = "reference" if broadcasts else self._on_cpu or self._on_gpu(x)
        record(NAME, backend)
        if backend == "reference":
            out = reference([x.to(self.dtype)], self.weights, self.biases, self.rates, self.stride)
            if addend is not None:
                out = out + addend if broadcasts else out.add_(addend)
            return out.relu_() if self.relu else out
        if self._convolution is None:
            kernels = kernels_of(backend)
            dtype = kernels.compute_dtype(self.dtype, x.shape[1])
            self._convolution = Convolution(kernels, self.weights, self.rates, dtype, frozen=True, stride=self.stride)
        dtype = self._convolution.dtype
        addend = None if addend is None else to_nhwc(addend, dtype)
        out = self._convolution.forward([to_nhwc(x, dtype)], self._bias, self.relu, addend)
        return (out if dtype == self.dtype else out.to(self.dtype)).permute(0, 3, 1, 2)


def _trial(backend: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    def both_forms(a: Tensor, b: Tensor, first: Tensor, second: Tensor, bias: Tensor) -> Tensor:
        arguments = [a, b], [first, second], [bias, None], (1, 2)
        forms = "direct", spectral.tried(device, dtype)
        return torch.cat([convolve(*arguments, backend=backend, algorithm=form) for form in forms])

    return trial_results(both_forms, [(3, 32, 10, 5)] * 2 + [(32, 64, 3, 3)] * 2 + [(32,)], device, dtype)


OPS[NAME] = Op(("cpp", "triton"), _trial, multiplies=True)
