"""relu(max_pool(batch_norm(x))) on the batch's own statistics, with no normalised copy of x."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ppmn_fast._C import library
from ppmn_fast._C import norm_pool as cpp
from ppmn_fast.ops import policy
from ppmn_fast.ops.conventions import to_nhwc
from ppmn_fast.ops.dispatch import choose, noted
from ppmn_fast.ops.max_pool import Pooling, max_pool
from ppmn_fast.ops.registration import Kernel

NAME = "norm_pool"


class Norm(NamedTuple):
    """A batch norm in training, with its running `mean` and `variance`."""

    mean: Tensor
    variance: Tensor
    gain: Tensor
    shift: Tensor
    momentum: float
    eps: float

    def check(self, channels: int) -> None:
        if self.gain.shape != (channels,) or self.shift.shape != (channels,):
            raise ValueError(f"the batch norm has {len(self.gain)} channels, and its input {channels}")

    def reference(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, self.mean, self.variance, self.gain, self.shift, True, self.momentum, self.eps)

    def update(self, moments: Tensor, count: int) -> None:
        """As F.batch_norm does, from the mean and variance of `count` values."""
        for average, value in ((self.mean, moments[0]), (self.variance, moments[1] * (count / (count - 1)))):
            average.lerp_(value.to(average.dtype), self.momentum)


def _prepared(x: Tensor, size: int) -> tuple[Tensor, Pooling]:
    maps = x.to(library.compute_dtype(x.dtype)).contiguous().flatten(1, 2)
    return maps, Pooling.of(x.shape[1], x.shape[2], size)


def compute(x: Tensor, gain: Tensor, shift: Tensor, eps: float, size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """From [N, H, W, C]: the result, the mean and variance, and each window's extreme and its place."""
    maps, pooling = _prepared(x, size)
    shape = len(x), pooling.cells, x.shape[3]
    extremes, winners = library.empty(maps, *shape), library.empty(maps, *shape, dtype=torch.uint8)
    moments = cpp.norm_pool_forward(maps, gain.contiguous(), pooling, extremes, winners)
    out = F.batch_norm(extremes.flatten(0, 1), moments[0], moments[1], gain, shift, eps=eps).relu_()
    return out.view(shape).to(x.dtype), moments, extremes.to(x.dtype), winners


def fake(x: Tensor, gain: Tensor, shift: Tensor, eps: float, size: int) -> tuple[Tensor, ...]:
    shape = x.shape[0], Pooling.of(x.shape[1], x.shape[2], size).cells, x.shape[3]
    return x.new_empty(shape), gain.new_empty(2, shape[2]), x.new_empty(shape), x.new_empty(shape, dtype=torch.uint8)


def through_norm(
    grad: Tensor, gain: Tensor, moments: Tensor, extremes: Tensor, count: int, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradient at the winners, as rows; the rest of it; and the gradients of the gain and the shift.

    The rest reaches each of `count` positions through the mean and the variance. It is (x - a) * b + c, as [a, b, c].
    """
    mean, variance = moments
    rows = (one.contiguous().flatten(0, 1) for one in (grad, extremes))
    direct, gain_grad, shift_grad = torch.ops.aten.native_batch_norm_backward(
        *rows, gain, mean, variance, None, None, False, eps, [True] * 3
    )
    scale = (variance + eps).rsqrt()
    line = torch.stack([mean, -gain * scale**2 * gain_grad / count, -gain * scale * shift_grad / count])
    return direct, line, gain_grad, shift_grad


def _compute_grads(
    grad: Tensor,
    x: Tensor,
    gain: Tensor,
    moments: Tensor,
    extremes: Tensor,
    winners: Tensor,
    eps: float,
    size: int,
) -> tuple[Tensor, Tensor, Tensor]:
    maps, pooling = _prepared(x, size)
    count, extremes = maps.shape[0] * maps.shape[1], extremes.to(maps.dtype)
    direct, line, gain_grad, shift_grad = through_norm(grad.to(maps.dtype), gain, moments, extremes, count, eps)
    out = library.empty(maps, *maps.shape)
    cpp.norm_pool_backward(maps, line, pooling, direct.view(grad.shape), winners.contiguous(), out)
    return out.view(x.shape).to(x.dtype), gain_grad, shift_grad


def _fake_grads(grad: Tensor, x: Tensor, gain: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape), gain.new_empty(gain.shape), gain.new_empty(gain.shape)


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, _, ctx.eps, ctx.size = inputs  # no gradient reads the shift
    ctx.save_for_backward(output[0], *tensors, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def backward(grads: Kernel, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    out, *saved = ctx.saved_tensors
    return *grads(torch.ops.aten.threshold_backward(grad, out, 0), *saved, ctx.eps, ctx.size), None, None


_grads = Kernel(f"{NAME}_backward", _compute_grads, _fake_grads)
_kernel = Kernel(NAME, compute, fake, save, partial(backward, _grads))


def on_kernel(kernel: Kernel, maps: Tensor, weights: list[Tensor], norm: Norm, size: int) -> Tensor:
    """Runs a kernel that ends as ours does on maps [N, H, W, C], and updates the norm."""
    images, height, width, _ = maps.shape
    out, moments, _, _ = kernel(maps, *weights, norm.gain.float(), norm.shift.float(), norm.eps, size)
    norm.update(moments, images * height * width)
    return Pooling.of(height, width, size).as_maps(out)


def norm_pool(x: Tensor, norm: Norm, size: int, backend: str) -> Tensor:
    """Updates the norm's running mean and variance. The pool has stride 2, in ceil mode."""
    norm.check(x.shape[1])
    count = x.shape[0] * x.shape[2] * x.shape[3]
    route = choose(NAME, backend if count > 1 else "reference", x.device, x.dtype, policy.against_norm_pool(x))
    if noted(NAME, route).is_reference:
        return max_pool(norm.reference(x), size).relu()
    return on_kernel(_kernel, to_nhwc(x, x.dtype), [], norm, size)
