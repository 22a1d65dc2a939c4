"""The fusion layer on pairs of projected maps: max_pool(relu(conv(relu(a[probes] + b[gallery]))))."""

import operator
from typing import Any

import torch
from torch import Tensor

from ppmn_fast.kernels.geometry import Branch, Pairs, Pooling
from ppmn_fast.ops import spectral
from ppmn_fast.ops.backends import OPS, Op, choose, kernels_of, record
from ppmn_fast.ops.conventions import common_dtype, refuse_second_derivative, to_nhwc, trial_results
from ppmn_fast.ops.fusion import Fusion
from ppmn_fast.ops.max_pool import max_pool
from ppmn_fast.ops.pyramid_conv2d import FrozenPyramid, convolve, wide_enough

NAME = "fuse_pairs"
FEWEST_FROZEN_PAIRS = 8  # that repay reading a ready spectrum, which is 11 times the weights
LARGEST_POOL = 15  # a place in the window must fit a byte
Chosen = tuple[Tensor, Tensor] | None  # int64 indices of probes and gallery, in range; None is all pairs


def _hidden(a: Tensor, b: Tensor, chosen: Chosen) -> Tensor:
    a, b = a.permute(0, 2, 3, 1), b.permute(0, 2, 3, 1)
    total = (
        (a[:, None] + b).flatten(0, 1)
        if chosen is None
        else a.index_select(0, chosen[0]) + b.index_select(0, chosen[1])
    )
    return total.relu().permute(0, 3, 1, 2)


def _direct(a: Tensor, b: Tensor, chosen: Chosen, weight: Tensor, bias: Tensor, pool: int, backend: str) -> Tensor:
    """The definition. It is also the fastest form for a few pairs, with our convolution inside."""
    return max_pool(convolve([_hidden(a, b, chosen)], [weight], [bias], [1], backend=backend), pool).relu()


def _count(a: Tensor, b: Tensor, chosen: Chosen) -> int:
    return a.shape[0] * b.shape[0] if chosen is None else chosen[0].shape[0]


def _indices(a: Tensor, b: Tensor, chosen: Chosen) -> tuple[Tensor, Tensor]:
    if chosen is not None:
        return chosen
    probes, gallery = torch.arange(a.shape[0], device=a.device), torch.arange(b.shape[0], device=a.device)
    return probes.repeat_interleave(b.shape[0]), gallery.repeat(a.shape[0])


def _fusion(weight: Tensor, pooling: Pooling, dtype: torch.dtype, backend: str, total: int) -> Fusion:
    kernels = kernels_of(backend)
    return Fusion(kernels, weight, pooling, kernels.compute_dtype(dtype, *weight.shape[:2]), total)


def _pairs(a: Tensor, b: Tensor, probes: Tensor, gallery: Tensor, dtype: torch.dtype) -> Pairs:
    a, b = (x.to(dtype).contiguous().flatten(1, 2) for x in (a, b))
    return Pairs(a, b, probes.contiguous(), gallery.contiguous())


@torch.library.custom_op("ppmn_fast::fuse_pairs", mutates_args=())
def _kernel(
    a: Tensor,
    b: Tensor,
    probes: Tensor,
    gallery: Tensor,
    weight: Tensor,
    bias: Tensor,
    pool: int,
    training: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """[pairs, cells, outputs] from [N, H, W, C] maps, and when `training` each cell's winning place."""
    fusion = _fusion(weight, Pooling.of(a.shape[1], a.shape[2], pool), a.dtype, backend, len(probes))
    winners = a.new_empty(len(probes) * training, fusion.pooling.cells, fusion.outputs, dtype=torch.uint8)
    pairs = _pairs(a, b, probes, gallery, fusion.dtype)
    return fusion.forward(pairs, bias.float().contiguous(), winners if training else None).to(a.dtype), winners


@_kernel.register_fake
def _(
    a: Tensor,
    b: Tensor,
    probes: Tensor,
    gallery: Tensor,
    weight: Tensor,
    bias: Tensor,
    pool: int,
    training: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    count, shape = probes.shape[0], (Pooling.of(a.shape[1], a.shape[2], pool).cells, weight.shape[0])
    return a.new_empty(count, *shape), a.new_empty(count if training else 0, *shape, dtype=torch.uint8)


@torch.library.custom_op("ppmn_fast::fuse_pairs_backward", mutates_args=())
def _kernel_backward(
    grad: Tensor,
    winners: Tensor,
    a: Tensor,
    b: Tensor,
    probes: Tensor,
    gallery: Tensor,
    weight: Tensor,
    pool: int,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    fusion = _fusion(weight, Pooling.of(a.shape[1], a.shape[2], pool), a.dtype, backend, len(probes))
    pairs = _pairs(a, b, probes, gallery, fusion.dtype)
    a_grad, b_grad, w_grad = fusion.backward(pairs, grad.to(fusion.dtype).contiguous(), winners.contiguous())
    return a_grad.view(a.shape), b_grad.view(b.shape), w_grad


@_kernel_backward.register_fake
def _(
    grad: Tensor, winners: Tensor, a: Tensor, b: Tensor, probes: Tensor, gallery: Tensor, weight: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    shapes = a.shape, b.shape, (weight.shape[0], weight.shape[2] ** 2, weight.shape[1])
    return tuple(a.new_empty(shape, dtype=torch.float32) for shape in shapes)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, _, ctx.pool, _, ctx.backend = inputs
    ctx.save_for_backward(*output, *tensors)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    out, *saved, weight = ctx.saved_tensors
    bias_grad = torch.ops.aten.threshold_backward(grad, out, 0).sum((0, 1))
    a_grad, b_grad, w_grad = _kernel_backward(grad, *saved, weight, ctx.pool, ctx.backend)
    return (
        a_grad,
        b_grad,
        None,
        None,
        w_grad.transpose(1, 2).unflatten(2, weight.shape[2:]),
        bias_grad,
        None,
        None,
        None,
    )


_kernel.register_autograd(_backward, setup_context=_save)
_kernel_backward.register_autograd(refuse_second_derivative)


@torch.compiler.assume_constant_result
def _fewest_pairs(
    backend: str, shape: tuple[int, ...], height: int, width: int, dtype: torch.dtype, algorithm: str
) -> float:
    """From how many pairs up the fused kernels beat the direct form, for a weight of this shape."""
    outputs, channels, size, _ = shape
    if size == 1:
        return 2
    kernels, branch = kernels_of(backend), Branch(1, size, 0, outputs)
    dtype = kernels.compute_dtype(dtype, outputs, channels)
    counts = (1, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512)
    paying = (n for n in counts if spectral.pays(kernels, branch, (n, height, width, channels), dtype, algorithm))
    return next(paying, float("inf"))


def fuse_pairs(
    a: Tensor,
    b: Tensor,
    chosen: Chosen,
    weight: Tensor,
    bias: Tensor,
    pool: int,
    *,
    backend: str = "auto",
    algorithm: str = "auto",
) -> Tensor:
    """[pairs, outputs, rows, columns] from a, [Q, C, H, W], and b, [G, C, H, W]. All pairs come probe by probe."""
    if weight.shape[1:] != (a.shape[1], *[weight.shape[-1]] * 2) or bias.shape != weight.shape[:1]:
        raise ValueError(
            f"the fusion conv needs a weight [outputs, {a.shape[1]}, k, k] and a bias [outputs], "
            f"not {list(weight.shape)} and {list(bias.shape)}"
        )
    dtype = common_dtype(a, [b, weight, bias])
    picked = choose(NAME, backend, a.device, dtype, wide_enough(weight))
    count = _count(a, b, chosen)
    height, width, *shape = (operator.index(size) for size in (*a.shape[2:], *weight.shape))  # constants, if traced
    if picked == "reference" or count < _fewest_pairs(picked, tuple(shape), height, width, dtype, algorithm):
        record(NAME, "reference" if backend == "auto" else picked)
        return _direct(a, b, chosen, weight, bias, pool, picked if picked == "reference" else backend)
    record(NAME, picked)
    training = torch.is_grad_enabled() and any(x.requires_grad for x in (a, b, weight, bias))
    out, _ = _kernel(
        to_nhwc(a, dtype), to_nhwc(b, dtype), *_indices(a, b, chosen), weight, bias, pool, training, picked
    )
    return Pooling.of(height, width, pool).as_maps(out)


class FrozenFusion:
    """`fuse_pairs` for inference on about `total` pairs in all, with its own copy of the weights, prepared once."""

    def __init__(
        self, weight: Tensor, bias: Tensor, pooling: Pooling, dtype: torch.dtype, backend: str, total: int
    ) -> None:
        self.pooling, self.dtype, self.bias = pooling, dtype, bias.detach().to(torch.float32, copy=True)
        self.backend = choose(NAME, backend, weight.device, dtype, wide_enough(weight))
        inner = "reference" if self.backend == "reference" else backend
        self.direct, self.fused = FrozenPyramid([weight], [bias], [1], False, dtype, inner), None
        if self.backend != "reference" and total >= _fewest_pairs(
            self.backend, weight.shape, *pooling[:2], dtype, "auto"
        ):
            self.fused = _fusion(self.direct.weights[0], pooling, dtype, self.backend, total)

    def bytes_per_pair(self) -> int:
        """Memory that grows with the pairs of one call."""
        if self.fused:
            return self.pooling.cells * self.fused.outputs * self.dtype.itemsize
        return (
            3 * self.pooling.height * self.pooling.width * max(self.direct.weights[0].shape[:2]) * self.dtype.itemsize
        )

    def __call__(self, a: Tensor, b: Tensor, chosen: Chosen) -> Tensor:
        if not self.fused or (self.fused.form and _count(a, b, chosen) < FEWEST_FROZEN_PAIRS):
            record(NAME, "reference" if self.direct.backend == "auto" else self.backend)
            return max_pool(self.direct(_hidden(a, b, chosen)), self.pooling.size).relu()
        record(NAME, self.backend)
        pairs = _pairs(a.permute(0, 2, 3, 1), b.permute(0, 2, 3, 1), *_indices(a, b, chosen), self.fused.dtype)
        return self.pooling.as_maps(self.fused.forward(pairs, self.bias, None).to(self.dtype))


def _trial(backend: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    # Rounding may move a near tie to another position, so the maps rise steeply along each window.
    ramp = (4 * torch.tensor([0, 1, 2, 0, 1]) + 12 * (torch.arange(10)[:, None] % 3)).to(device, dtype) / 8

    def both_heads(a: Tensor, b: Tensor, wide: Tensor, narrow: Tensor, bias: Tensor) -> Tensor:
        heads = (wide * torch.tensor([0.01, 1, 0.01]).outer(torch.tensor([0.01, 1, 0.01])).to(wide), 3), (narrow, 2)
        form = spectral.tried(device, dtype)
        outs = [
            fuse_pairs(a / 8 + ramp, b / 8 + 0.25, None, w, bias, pool, backend=backend, algorithm=form)
            for w, pool in heads
        ]
        return torch.cat([out.flatten(1) for out in outs], 1)

    return trial_results(
        both_heads, [(2, 64, 10, 5), (3, 64, 10, 5), (32, 64, 3, 3), (32, 64, 1, 1), (32,)], device, dtype
    )


OPS[NAME] = Op(("cpp", "triton"), _trial, multiplies=True)
