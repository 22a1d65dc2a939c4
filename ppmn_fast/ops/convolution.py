"""Runs a pyramid on a back end's kernels, each branch in its cheapest form. Maps are contiguous [N, H, W, C]."""

from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ppmn_fast.kernels import spectrum
from ppmn_fast.kernels.geometry import Branch, branches_of, strided
from ppmn_fast.ops import spectral

KEPT_SPECTRUM_BYTES = 56 << 20  # a larger one is cheaper to make again than to hold


class Forms(NamedTuple):
    """The branches that take each form."""

    direct: tuple[Branch, ...]
    spectral: tuple[Branch, ...]
    tiled: tuple[Branch, ...]


def _part(x: Tensor | None, branch: Branch) -> Tensor | None:
    return x if x is None or x.shape[-1] == branch.width else x[..., branch.channels]


class Convolution:
    """Weights that are packed or transformed on first use. It lives for one call, unless `frozen`."""

    def __init__(
        self,
        kernels: ModuleType,
        weights: Sequence[Tensor],
        rates: Sequence[int],
        dtype: torch.dtype,
        algorithm: str = "auto",
        frozen: bool = False,
        stride: int = 1,
    ) -> None:
        self.kernels, self.dtype, self.algorithm, self.frozen = kernels, dtype, algorithm, frozen
        self.weights = dict(zip(branches_of(weights, rates, stride), weights))
        self.stride = stride
        self.channels, self.outputs = weights[0].shape[1], sum(len(weight) for weight in weights)
        self._forms: dict[torch.Size, Forms] = {}
        self._packed: dict[tuple[Branch, ...], Tensor] = {}
        self._for_tiles: dict[Branch, Tensor] = {}
        self._spectra: dict[tuple[Branch, spectrum.Transform], object] = {}

    def _keeps(self, branch: Branch, products: int) -> bool:
        return self.frozen and products * self.channels * branch.width * self.dtype.itemsize <= KEPT_SPECTRUM_BYTES

    def _split(self, sources: Sequence[Tensor]) -> Forms:
        if known := self._forms.get(sources[0].shape):
            return known
        images, height, width, _ = sources[0].shape
        shape, winograd = (images, height, width, self.channels), self.kernels.winograd

        def form(branch: Branch) -> str:
            may_tile = winograd and len(sources) == 1 and self.algorithm == "auto"
            if may_tile and winograd.pays(branch, shape, self.dtype, self.frozen):
                return "tiled"
            reused = self._keeps(branch, spectrum.cost(height, width, branch.rate)[0])
            pays = spectral.pays(self.kernels, branch, shape, self.dtype, self.algorithm, reused)
            return "spectral" if pays else "direct"

        chosen = {branch: form(branch) for branch in self.weights}
        forms = Forms(*(tuple(branch for branch in chosen if chosen[branch] == name) for name in Forms._fields))
        return self._forms.setdefault(sources[0].shape, forms)

    def _spectrum(self, branch: Branch, matrix: spectrum.Transform, images: int) -> object:
        if not self._keeps(branch, matrix.rows):
            return self.kernels.weight_spectrum(matrix, self.weights[branch], self.dtype, images=images)
        if (branch, matrix) not in self._spectra:
            self._spectra[branch, matrix] = self.kernels.weight_spectrum(matrix, self.weights[branch], self.dtype)
        return self._spectra[branch, matrix]

    def forward(
        self, sources: Sequence[Tensor], bias: Tensor | None, relu: bool, addend: Tensor | None = None
    ) -> Tensor:
        """The pyramid of the sources, which count as joined on channels. `bias` is float32; `addend` precedes ReLU."""
        kernels, (images, height, width, _) = self.kernels, sources[0].shape
        out = kernels.empty(sources[0], images, strided(height, self.stride), strided(width, self.stride), self.outputs)
        if not images:
            return out
        direct, transformed, tiled = self._split(sources)
        if direct:
            if direct not in self._packed:
                self._packed[direct] = kernels.pack_weights([self.weights[branch] for branch in direct], self.dtype)
            kernels.convolve(sources, self._packed[direct], direct, out, bias, relu, addend)
        for branch in tiled:
            if branch not in self._for_tiles:
                self._for_tiles[branch] = kernels.winograd.weights(self.weights[branch])
            target, shift, extra = (_part(x, branch) for x in (out, bias, addend))
            kernels.winograd.convolve(sources[0], self._for_tiles[branch], target, shift, relu, extra)
        for branch in transformed:
            form = spectrum.form(height, width, branch.rate)
            weights, shift = self._spectrum(branch, form.weight, images), _part(bias, branch)
            for tile in spectral.tiles(kernels, images, form, self.channels + branch.width, self.dtype):
                product = spectral.multiplied(kernels, self._input_spectrum(form, sources, tile), weights, branch.width)
                target, extra = (x if x is None else x.flatten(1, 2)[tile, :, branch.channels] for x in (out, addend))
                kernels.transform(form.output, product, target, shift, relu, extra)
        return out

    def _input_spectrum(self, form: spectrum.Form, sources: Sequence[Tensor], tile: slice) -> Tensor:
        parts = [source[tile].flatten(1, 2) for source in sources]
        out = self.kernels.empty(parts[0], len(parts[0]), form.input.rows, self.channels)
        for part, target in zip(parts, out.chunk(len(parts), 2)):
            self.kernels.transform(form.input, part, target)
        return out

    def backward(self, grad: Tensor, sources: Sequence[Tensor], x_grad: Tensor | None, w_grad: Tensor | None) -> None:
        """Fills the gradients that are given: [N, H, W, channels] and [outputs, taps, channels]."""
        kernels, (images, height, width, _) = self.kernels, grad.shape
        direct, transformed, tiled = self._split(sources)
        if direct and x_grad is not None:
            packed = kernels.pack_weights([self.weights[branch] for branch in direct], self.dtype, transposed=True)
            kernels.input_grad(grad, packed, direct, x_grad)
            del packed
        if direct and w_grad is not None:
            kernels.weight_grad(grad, sources, direct, w_grad)
        for done, branch in enumerate(tiled, len(direct)):
            winograd, own = kernels.winograd, grad[..., branch.channels]
            if x_grad is not None:
                winograd.convolve(
                    own, winograd.weights(self.weights[branch], True), x_grad, addend=x_grad if done else None
                )
            if w_grad is not None:
                winograd.weight_grad(own, sources[0], w_grad[branch.channels])
        for done, branch in enumerate(transformed, len(direct) + len(tiled)):
            form = spectrum.form(height, width, branch.rate)
            if x_grad is not None:
                weights = kernels.weight_spectrum(form.weight, self.weights[branch], self.dtype, True, images)
            if w_grad is not None:
                w_grad[branch.channels].zero_()
            for tile in spectral.tiles(kernels, images, form, self.channels + branch.width, self.dtype):
                part = spectral.transformed(kernels, form.output_grad, grad.flatten(1, 2)[tile, :, branch.channels])
                if x_grad is not None:
                    product = spectral.multiplied(kernels, part, weights, self.channels)
                    target = x_grad.flatten(1, 2)[tile]
                    kernels.transform(form.input_grad, product, target, addend=target if done else None)
                    del product  # before the input's spectrum is made
                if w_grad is not None:
                    x = self._input_spectrum(form, sources, tile)
                    kernels.add_weight_grad(form.weight_grad, part, x, w_grad[branch.channels])
                    del x  # before the next branch's spectra are made
