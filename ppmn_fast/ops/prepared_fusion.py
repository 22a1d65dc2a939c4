"""Runs the fusion layer on a back end's kernels: a 1x1 weight in one kernel, a 3x3 one through the spectrum."""

import math

import torch
from torch import Tensor

from ppmn_fast.kernels import fourier
from ppmn_fast.kernels.geometry import PairGrads, Pairs, Pooling
from ppmn_fast.ops.backend import product_kernels
from ppmn_fast.ops.conventions import dense, maps_dtype
from ppmn_fast.ops.dispatch import Route
from ppmn_fast.ops.spectral_steps import chunks, multiplied, transformed


class PreparedFusion:
    """Holds the weight as the kernels read it, for about `total` pairs in all. Its dtypes are as in PreparedPyramid."""

    def __init__(
        self, route: Route, weight: Tensor, pooling: Pooling, dtype: torch.dtype, total: float = math.inf
    ) -> None:
        self.kernels = product_kernels(route.backend, route.variant)
        self.weight, self.pooling, self.total = weight, pooling, total
        self.outputs, self.channels, size, _ = weight.shape
        self.dtype = self.kernels.compute_dtype(dtype, self.outputs, self.channels)
        self.maps_dtype = maps_dtype(self.dtype)
        self.steps = fourier.transforms(pooling.height, pooling.width, 1) if size == 3 else None
        self.can_average_rows = route.backend == "cpp" and size == 1
        self._packed: list[object] = []

    def pairs(self, a: Tensor, b: Tensor, probes: Tensor, gallery: Tensor, symmetric: bool) -> Pairs:
        """From maps [N, H, W, C]."""
        a, b = (dense(x, self.maps_dtype).flatten(1, 2) for x in (a, b))
        return Pairs(a, b, probes.contiguous(), gallery.contiguous(), symmetric)

    def _weights(self) -> object:
        if not self._packed:  # if threads race, all use the first
            if self.steps is None:
                packed = self.kernels.pointwise_weights(self.weight, self.dtype)
            else:
                packed = self.kernels.weight_spectrum(self.steps.weight, self.weight, self.dtype, images=self.total)
            self._packed.append(packed)
        return self._packed[0]

    def forward(self, pairs: Pairs, bias: Tensor, winners: Tensor | None) -> Tensor:
        """[pairs, cells, outputs]. `winners`, of that shape, receives what the backward pass needs."""
        kernels, steps = self.kernels, self.steps
        out = kernels.empty(pairs.a, pairs.total, self.pooling.cells, self.outputs)
        if not pairs.total:
            return out
        if steps is None:
            kernels.pointwise_forward(pairs, self._weights(), bias, self.pooling, out, winners)
            return out
        for chunk in chunks(kernels, pairs.total, steps, self.channels + self.outputs, self.dtype):
            places = None if winners is None else winners[chunk]
            product = multiplied(kernels, self._spectrum(steps, pairs.part(chunk)), self._weights(), self.outputs)
            kernels.transform_pool(steps.output, product, bias, self.pooling, out[chunk], places)
            del product  # or two chunks' products would be alive at once
        return out

    def row_means(self, pairs: Pairs, bias: Tensor) -> Tensor:
        """The mean of each row of cells, [pairs, outputs, rows, 1]. The cells themselves are never written."""
        out = self.kernels.empty(pairs.a, pairs.total, self.pooling.rows, self.outputs)
        if pairs.total:
            self.kernels.pointwise_forward(pairs, self._weights(), bias, self.pooling, out, None)
        return out.mT[..., None]

    def _spectrum(self, steps: fourier.Transforms, pairs: Pairs) -> Tensor:
        out = self.kernels.empty(pairs.a, pairs.total, steps.input.rows, self.channels)
        self.kernels.transform_pairs(steps.input, pairs, out)
        return out

    def backward(self, pairs: Pairs, grad: Tensor, winners: Tensor, for_b: bool) -> PairGrads:
        kernels, steps = self.kernels, self.steps

        def zeros(*shape: int) -> Tensor:
            return kernels.empty(grad, *shape, dtype=torch.float32).zero_()

        w_grad = zeros(self.outputs, self.weight.shape[2] ** 2, self.channels)
        sums = PairGrads(zeros(*pairs.a.shape), zeros(*pairs.b.shape) if for_b else None, w_grad)
        if not pairs.total:
            return sums
        if steps is None:
            kernels.pointwise_backward(pairs, self.weight, self.pooling, grad, winners, sums)
            return sums
        weights = kernels.weight_spectrum(steps.weight, self.weight, self.dtype, True, self.total)
        for chunk in chunks(kernels, pairs.total, steps, self.channels + self.outputs, self.dtype):
            part = pairs.part(chunk)
            spread = kernels.empty(grad, part.total, steps.input.rows, self.outputs)
            kernels.transform_unpool(steps.output_grad, grad[chunk], winners[chunk], self.pooling, spread)
            kernels.add_weight_grad(steps.weight_grad, spread, self._spectrum(steps, part), w_grad)
            product = multiplied(kernels, spread, weights, self.channels)
            del spread
            kernels.add_pair_grads(part, transformed(kernels, steps.input_grad, product), sums)
            del product
        return sums
