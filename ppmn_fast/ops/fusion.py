"""Runs the fusion layer on a back end's kernels: a 1x1 weight in one kernel, a 3x3 one through the spectrum."""

from functools import cached_property
from types import ModuleType

import torch
from torch import Tensor

from ppmn_fast.kernels import spectrum
from ppmn_fast.kernels.geometry import Pairs, Pooling
from ppmn_fast.ops import spectral


class Fusion:
    """Holds the weight as the kernels read it, for about `total` pairs in all."""

    def __init__(self, kernels: ModuleType, weight: Tensor, pooling: Pooling, dtype: torch.dtype, total: int) -> None:
        self.kernels, self.weight, self.pooling, self.dtype, self.total = kernels, weight, pooling, dtype, total
        self.outputs, self.channels, size, _ = weight.shape
        self.form = spectrum.form(pooling.height, pooling.width, 1) if size == 3 else None

    @cached_property
    def prepared(self) -> object:
        if self.form is None:
            return self.kernels.pack_weights([self.weight], self.dtype)
        return self.kernels.weight_spectrum(self.form.weight, self.weight, self.dtype, images=self.total)

    def forward(self, pairs: Pairs, bias: Tensor, winners: Tensor | None) -> Tensor:
        """[pairs, cells, outputs]. `winners`, of that shape, receives what the backward pass needs."""
        kernels, form = self.kernels, self.form
        out = kernels.empty(pairs.a, pairs.total, self.pooling.cells, self.outputs)
        if not pairs.total:
            return out
        if form is None:
            kernels.pointwise_forward(pairs, self.prepared, bias, self.pooling, out, winners)
            return out
        for tile in spectral.tiles(kernels, pairs.total, form, self.channels + self.outputs, self.dtype):
            places = None if winners is None else winners[tile]
            product = spectral.multiplied(kernels, self._spectrum(form, pairs.part(tile)), self.prepared, self.outputs)
            kernels.transform_pool(form.output, product, bias, self.pooling, out[tile], places)
            del product  # or two tiles' products would be alive at once
        return out

    def _spectrum(self, form: spectrum.Form, pairs: Pairs) -> Tensor:
        out = self.kernels.empty(pairs.a, pairs.total, form.input.rows, self.channels)
        self.kernels.transform_pairs(form.input, pairs, out)
        return out

    def backward(self, pairs: Pairs, grad: Tensor, winners: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The float32 gradients of a, b and the weight ([outputs, taps, channels])."""
        kernels, form = self.kernels, self.form
        shapes = pairs.a.shape, pairs.b.shape, (self.outputs, self.weight.shape[2] ** 2, self.channels)
        a_grad, b_grad, w_grad = (kernels.empty(grad, *shape, dtype=torch.float32).zero_() for shape in shapes)
        if pairs.total and form is None:
            kernels.pointwise_backward(pairs, self.weight, self.pooling, grad, winners, (a_grad, b_grad, w_grad))
        if pairs.total and form is not None:
            weights = kernels.weight_spectrum(form.weight, self.weight, self.dtype, True, self.total)
            for tile in spectral.tiles(kernels, pairs.total, form, self.channels + self.outputs, self.dtype):
                part = pairs.part(tile)
                spread = kernels.empty(grad, part.total, form.input.rows, self.outputs)
                kernels.transform_unpool(form.output_grad, grad[tile], winners[tile], self.pooling, spread)
                kernels.add_weight_grad(form.weight_grad, spread, self._spectrum(form, part), w_grad)
                product = spectral.multiplied(kernels, spread, weights, self.channels)
                del spread
                kernels.add_pair_grads(part, spectral.transformed(kernels, form.input_grad, product), a_grad, b_grad)
                del product
        return a_grad, b_grad, w_grad
