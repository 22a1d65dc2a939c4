"""relu(max_pool(batch_norm(x))) on the batch's own statistics, with no normalised copy of x."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ppmn_fast.kernels.geometry import Pooling
from ppmn_fast.ops.backends import OPS, Op, choose, kernels_of, record
from ppmn_fast.ops.conventions import refuse_second_derivative, to_nhwc, trial_results
from ppmn_fast.ops.max_pool import max_pool

NAME = "norm_pool"
FEWEST_VALUES = 1 << 20  # that repay our Python


def _prepared(x: Tensor, size: int, backend: str) -> tuple[Any, Tensor, Pooling]:
    kernels = kernels_of(backend)
    maps = x.to(kernels.compute_dtype(x.dtype)).contiguous().flatten(1, 2)
    return kernels, maps, Pooling.of(x.shape[1], x.shape[2], size)


@torch.library.custom_op("ppmn_fast::norm_pool", mutates_args=())
def _kernel(
    x: Tensor, gain: Tensor, shift: Tensor, eps: float, size: int, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """From [N, H, W, C]: the result, the mean and variance, and each window's extreme and its place."""
    kernels, maps, pooling = _prepared(x, size, backend)
    shape = len(x), pooling.cells, x.shape[3]
    extremes, winners = kernels.empty(maps, *shape), kernels.empty(maps, *shape, dtype=torch.uint8)
    moments = kernels.norm_pool_forward(maps, gain.contiguous(), pooling, extremes, winners)
    out = F.batch_norm(extremes.flatten(0, 1), moments[0], moments[1], gain, shift, eps=eps).relu_()
    return out.view(shape).to(x.dtype), moments, extremes.to(x.dtype), winners


@_kernel.register_fake
def _(x: Tensor, gain: Tensor, shift: Tensor, eps: float, size: int, backend: str) -> tuple[Tensor, ...]:
    shape = x.shape[0], Pooling.of(x.shape[1], x.shape[2], size).cells, x.shape[3]
    return x.new_empty(shape), gain.new_empty(2, shape[2]), x.new_empty(shape), x.new_empty(shape, dtype=torch.uint8)


@torch.library.custom_op("ppmn_fast::norm_pool_backward", mutates_args=())
def _kernel_backward(
    grad: Tensor,
    x: Tensor,
    gain: Tensor,
    moments: Tensor,
    extremes: Tensor,
    winners: Tensor,
    eps: float,
    size: int,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    kernels, maps, pooling = _prepared(x, size, backend)
    (mean, variance), count = moments, maps.shape[0] * maps.shape[1]
    rows = (one.to(maps.dtype).contiguous().flatten(0, 1) for one in (grad, extremes))
    direct, gain_grad, shift_grad = torch.ops.aten.native_batch_norm_backward(
        *rows, gain, mean, variance, None, None, False, eps, [True] * 3
    )
    # What reaches x through the mean and the variance is a straight line in x.
    scale = (variance + eps).rsqrt()
    line = torch.stack([mean, -gain * scale**2 * gain_grad / count, -gain * scale * shift_grad / count])
    out = kernels.empty(maps, *maps.shape)
    kernels.norm_pool_backward(maps, line, pooling, direct.view(grad.shape), winners.contiguous(), out)
    return out.view(x.shape).to(x.dtype), gain_grad, shift_grad


@_kernel_backward.register_fake
def _(grad: Tensor, x: Tensor, gain: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape), gain.new_empty(gain.shape), gain.new_empty(gain.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, gain, _, *ctx.constants = inputs
    ctx.save_for_backward(x, gain, *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    x, gain, out, *saved = ctx.saved_tensors
    grad = torch.ops.aten.threshold_backward(grad, out, 0)
    return *_kernel_backward(grad, x, gain, *saved, *ctx.constants), None, None, None


_kernel.register_autograd(_backward, setup_context=_save)
_kernel_backward.register_autograd(refuse_second_derivative)


def norm_pool(
    x: Tensor,
    running: tuple[Tensor, Tensor],
    gain: Tensor,
    shift: Tensor,
    momentum: float,
    eps: float,
    size: int,
    backend: str,
) -> Tensor:
    """Updates the `running` mean and variance as F.batch_norm does in training. The pool has stride 2, in ceil mode."""
    if gain.shape != x.shape[1:2] or shift.shape != gain.shape:
        raise ValueError(f"the batch norm has {len(gain)} channels, and its input {x.shape[1]}")
    count = x.shape[0] * x.shape[2] * x.shape[3]
    pays = torch.compiler.is_compiling() or x.numel() >= FEWEST_VALUES  # a rule on the batch size would recompile
    backend = choose(NAME, backend, x.device, x.dtype, pays) if count > 1 else "reference"
    record(NAME, backend)
    if backend == "reference":
        return max_pool(F.batch_norm(x, *running, gain, shift, True, momentum, eps), size).relu()
    out, moments, _, _ = _kernel(to_nhwc(x, x.dtype), gain.float(), shift.float(), eps, size, backend)
    for average, value in zip(running, (moments[0], moments[1] * (count / (count - 1)))):
        average.lerp_(value.to(average.dtype), momentum)
    return Pooling.of(x.shape[2], x.shape[3], size).as_maps(out)


def _trial(backend: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    def run(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        return norm_pool(x, (torch.zeros_like(gain), torch.ones_like(gain)), gain, shift, 0.1, 1e-5, 3, backend)

    return trial_results(run, [(2, 32, 10, 5), (32,), (32,)], device, dtype)


OPS[NAME] = Op(("cpp",), _trial)
