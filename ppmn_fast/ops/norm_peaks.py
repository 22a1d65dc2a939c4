"""`norm_pool` of a 1x1 convolution that has more outputs than inputs, with a pool over the whole map.

One position wins for each output, so the convolution's gradient is sparse, apart from what comes through the batch's
mean and variance. That part is linear in the input, so it takes only products among the input's own channels.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ppmn_fast._C import library
from ppmn_fast.ops import norm_pool, policy
from ppmn_fast.ops.conventions import to_nhwc, working_dtype
from ppmn_fast.ops.dispatch import Route, choose, noted
from ppmn_fast.ops.registration import Kernel

NAME = "norm_peaks"


def _compute(
    x: Tensor, weight: Tensor, gain: Tensor, shift: Tensor, eps: float, size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    maps = F.conv2d(x.permute(0, 3, 1, 2), weight.to(x.dtype)[..., None, None])
    return norm_pool.compute(maps.permute(0, 2, 3, 1), gain, shift, eps, size)


def _fake(x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return norm_pool.fake(x.new_empty(*x.shape[:3], weight.shape[0]), *others)


def _spread(direct: Tensor, winners: Tensor, weight: Tensor, count: int) -> Tensor:
    """For each of `count` rows, the sum of direct[n, k] * weight[k] over the outputs that it wins."""
    rows, order = winners.flatten().sort(stable=True)
    starts = torch.searchsorted(rows, torch.arange(count, device="cpu"))
    return F.embedding_bag(order % len(weight), weight, starts, mode="sum", per_sample_weights=direct.flatten()[order])


def _compute_grads(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    gain: Tensor,
    moments: Tensor,
    extremes: Tensor,
    places: Tensor,
    eps: float,
    size: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dtype = library.compute_dtype(x.dtype)  # sums over the whole batch would overflow float16
    (images, height, width, _), rows, narrow = x.shape, x.flatten(0, 2).to(dtype), weight.to(dtype)
    grad, extremes = grad.to(dtype), extremes.to(dtype)
    direct, line, gain_grad, shift_grad = norm_pool.through_norm(grad, gain, moments, extremes, len(rows), eps)
    places = places[:, 0].long()
    winners = height * width * torch.arange(images, device="cpu")[:, None] + places // size * width + places % size
    centred, sloped = rows - rows.mean(0), (line[1, :, None] * weight).to(dtype)

    x_grad = _spread(direct, winners, narrow, len(rows)).add_(line[2] @ weight.float())
    x_grad.addmm_(centred, sloped.T @ narrow)
    weight_grad = F.embedding_bag(winners.T, centred, mode="sum", per_sample_weights=direct.T).to(weight.dtype)
    weight_grad += sloped @ (centred.T @ centred)
    return x_grad.view(x.shape).to(x.dtype), weight_grad, gain_grad, shift_grad


def _fake_grads(grad: Tensor, x: Tensor, weight: Tensor, gain: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(one.new_empty(one.shape) for one in (x, weight, gain, gain))


_grads = Kernel(f"{NAME}_backward", _compute_grads, _fake_grads)
_kernel = Kernel(NAME, _compute, _fake, norm_pool.save, partial(norm_pool.backward, _grads))


def norm_peaks(x: Tensor, weight: Tensor, norm: norm_pool.Norm, size: int, backend: str) -> Tensor:
    """norm_pool(conv2d(x, weight), norm, size), for a `weight` [outputs, C, 1, 1]."""
    dtype = working_dtype(x)
    if max(x.shape[2:]) > size or x.shape[0] * x.shape[2] * x.shape[3] < 2:
        route = Route("reference", "the kernel needs a pool over the whole map, and several positions")
    else:
        route = choose(NAME, backend, x.device, dtype, policy.against_norm_peaks(x, weight))
    if noted(NAME, route).is_reference:
        return norm_pool.norm_pool(F.conv2d(x, weight), norm, size, backend)
    norm.check(weight.shape[0])
    return norm_pool.on_kernel(_kernel, to_nhwc(x, dtype), [weight.flatten(1)], norm, size)
