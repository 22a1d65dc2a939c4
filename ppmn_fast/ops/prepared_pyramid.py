"""Runs a pyramid on a back end's kernels, each branch by its cheapest algorithm. Maps are contiguous [N, H, W, C]."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ppmn_fast._C import padded, tiles
from ppmn_fast.kernels import fourier
from ppmn_fast.kernels.geometry import Branch, branches_of, strided
from ppmn_fast.ops import blueprint, phases, policy
from ppmn_fast.ops.backend import Branches, product_kernels
from ppmn_fast.ops.conventions import maps_dtype
from ppmn_fast.ops.dispatch import Route
from ppmn_fast.ops.spectral_steps import chunks, multiplied, transformed

Steps = dict[str, Callable[..., None]]


def _part(x: Tensor | None, branch: Branch) -> Any:
    return x if x is None or x.shape[-1] == branch.width else x[..., branch.channels]


class PreparedPyramid:
    """Weights that are packed or transformed on first use. It lives for one call, unless `frozen`.

    `dtype` is what the kernels multiply in for the one that was asked for, and `maps_dtype` what they read and write.
    """

    def __init__(
        self,
        route: Route,
        weights: Sequence[Tensor],
        rates: Sequence[int],
        dtype: torch.dtype,
        inputs: int = 1,
        frozen: bool = False,
        stride: int = 1,
    ) -> None:
        self.route, self.kernels = route, product_kernels(route.backend, route.variant)
        self.branches, self.frozen, self.stride = branches_of(weights, rates, stride), frozen, stride
        self.weights = dict(zip(self.branches, weights))
        self.channels, self.outputs = weights[0].shape[1], self.branches[-1].channels.stop
        self.dtype = blueprint.product_dtype(route.backend, self.branches, self.channels, inputs, dtype, frozen)
        self.maps_dtype = maps_dtype(self.dtype)
        self._prepared: dict[Hashable, Any] = {}

    def _once(self, key: Hashable, prepare: Callable[[], Any]) -> Any:
        if key not in self._prepared:
            self._prepared.setdefault(key, prepare())  # a thread that loses the race must use the winner's
        return self._prepared[key]

    def _by_algorithm(self, sources: Sequence[Tensor]) -> dict[str, Branches]:
        shape = (*sources[0].shape[:3], self.channels)
        return blueprint.by_algorithm(self.route, self.branches, shape, self.dtype, self.frozen, len(sources) > 1)

    def forward(
        self, sources: Sequence[Tensor], bias: Tensor | None, relu: bool, addend: Tensor | None = None
    ) -> Tensor:
        """The pyramid of the sources, which count as joined on channels. `bias` is float32; `addend` precedes ReLU."""
        images, height, width, _ = sources[0].shape
        rows, columns = strided(height, self.stride), strided(width, self.stride)
        out = self.kernels.empty(sources[0], images, rows, columns, self.outputs)
        for algorithm, branches in self._by_algorithm(sources).items() if images else ():
            if algorithm == "direct":
                self.kernels.convolve(sources, self._packed(branches), branches, out, bias, relu, addend)
            elif algorithm == "padded":
                padded.convolve(sources[0], self._padded(branches), branches, out, bias, relu, addend)
            else:
                run = self._FORWARD[algorithm]
                for branch in branches:
                    run(self, branch, sources, _part(out, branch), _part(bias, branch), relu, _part(addend, branch))
        return out

    def _packed(self, branches: Branches, transposed: bool = False) -> Any:
        weights = [self.weights[branch] for branch in branches]
        if transposed:
            return self.kernels.pack_weights(weights, self.dtype, transposed=True)
        return self._once(("direct", branches), lambda: self.kernels.pack_weights(weights, self.dtype))

    def _padded(self, branches: Branches) -> Any:
        return self._once(
            ("padded", branches), lambda: [padded.weights(self.weights[one], one, self.dtype) for one in branches]
        )

    def _tiles_forward(self, branch: Branch, sources: Sequence[Tensor], out: Tensor, *finish: Any) -> None:
        packed = self._once(("tiles", branch), lambda: tiles.weights(self.weights[branch], self.dtype))
        tiles.convolve(sources[0], packed, branch.rate, out, *finish)

    def _undilated(self, branch: Branch) -> "PreparedPyramid":
        return PreparedPyramid(self.route._replace(algorithm="spectral"), [self.weights[branch]], [1], self.dtype)

    def _phases_forward(
        self, branch: Branch, sources: Sequence[Tensor], out: Tensor, bias: Tensor | None, relu: bool, addend: None
    ) -> None:
        """Only a frozen layer has an addend, and it does not come here."""
        inputs = [phases.split(x, branch.rate) for x in sources]
        phases.join(self._undilated(branch).forward(inputs, bias, relu), branch.rate, out)

    def _spectral_forward(
        self, branch: Branch, sources: Sequence[Tensor], out: Tensor, bias: Tensor | None, relu: bool, addend: Any
    ) -> None:
        kernels, (images, height, width, _) = self.kernels, sources[0].shape
        steps, weight = fourier.transforms(height, width, branch.rate), self.weights[branch]
        if self.frozen and policy.keeps_spectrum(branch, sources[0].shape, self.dtype):
            key = "spectral", branch, height, width
            weights = self._once(key, lambda: kernels.weight_spectrum(steps.weight, weight, self.dtype))
        else:
            weights = kernels.weight_spectrum(steps.weight, weight, self.dtype, images=images)
        for chunk in chunks(kernels, images, steps, self.channels + branch.width, self.dtype):
            product = multiplied(kernels, self._input_spectrum(steps, sources, chunk), weights, branch.width)
            extra = None if addend is None else addend.flatten(1, 2)[chunk]
            kernels.transform(steps.output, product, out.flatten(1, 2)[chunk], bias, relu, extra)

    def _input_spectrum(self, steps: fourier.Transforms, sources: Sequence[Tensor], chunk: slice) -> Tensor:
        parts = [source[chunk].flatten(1, 2) for source in sources]
        out = self.kernels.empty(parts[0], len(parts[0]), steps.input.rows, self.channels)
        for part, target in zip(parts, out.chunk(len(parts), 2)):
            self.kernels.transform(steps.input, part, target)
        return out

    def backward(self, grad: Tensor, sources: Sequence[Tensor], x_grad: Tensor | None, w_grad: Tensor | None) -> None:
        """Fills the gradients that are given: [N, H, W, channels] and [outputs, taps, channels]."""
        adds = False  # to the input's gradient, once a branch has filled it
        for algorithm, branches in self._by_algorithm(sources).items():
            if algorithm == "direct":
                if x_grad is not None:
                    self.kernels.input_grad(grad, self._packed(branches, transposed=True), branches, x_grad)
                if w_grad is not None:
                    self.kernels.weight_grad(grad, sources, branches, w_grad)
                adds = True
                continue
            run = self._BACKWARD[algorithm]
            for branch in branches:
                own_rows = None if w_grad is None else w_grad[branch.channels]
                run(self, branch, _part(grad, branch), sources, x_grad, own_rows, adds)
                adds = True

    def _tiles_backward(
        self, branch: Branch, grad: Tensor, sources: Sequence[Tensor], x_grad: Any, w_grad: Any, adds: bool
    ) -> None:
        if x_grad is not None:
            packed = tiles.weights(self.weights[branch], self.dtype, transposed=True)
            tiles.convolve(grad, packed, branch.rate, x_grad, addend=x_grad if adds else None)
        if w_grad is not None:
            tiles.weight_grad(grad, sources[0], branch.rate, w_grad)

    def _phases_backward(
        self, branch: Branch, grad: Tensor, sources: Sequence[Tensor], x_grad: Any, w_grad: Any, adds: bool
    ) -> None:
        grads, *inputs = (phases.split(x, branch.rate) for x in (grad, *sources))
        own = None if x_grad is None else self.kernels.empty(grads, *grads.shape[:3], self.channels)
        self._undilated(branch).backward(grads, inputs, own, w_grad)
        if own is not None:
            phases.join(own, branch.rate, x_grad, adds=adds)

    def _spectral_backward(
        self, branch: Branch, grad: Tensor, sources: Sequence[Tensor], x_grad: Any, w_grad: Any, adds: bool
    ) -> None:
        kernels, (images, height, width, _) = self.kernels, grad.shape
        steps = fourier.transforms(height, width, branch.rate)
        if x_grad is not None:
            weights = kernels.weight_spectrum(steps.weight, self.weights[branch], self.dtype, True, images)
        if w_grad is not None:
            w_grad.zero_()
        for chunk in chunks(kernels, images, steps, self.channels + branch.width, self.dtype):
            spectrum = transformed(kernels, steps.output_grad, grad.flatten(1, 2)[chunk])
            if x_grad is not None:
                product, target = multiplied(kernels, spectrum, weights, self.channels), x_grad.flatten(1, 2)[chunk]
                kernels.transform(steps.input_grad, product, target, addend=target if adds else None)
                del product  # before the input's spectrum is made
            if w_grad is not None:
                kernels.add_weight_grad(
                    steps.weight_grad, spectrum, self._input_spectrum(steps, sources, chunk), w_grad
                )

    # The algorithms that take one branch at a time.
    _FORWARD: ClassVar[Steps] = {"tiles": _tiles_forward, "phases": _phases_forward, "spectral": _spectral_forward}
    _BACKWARD: ClassVar[Steps] = {"tiles": _tiles_backward, "phases": _phases_backward, "spectral": _spectral_backward}
