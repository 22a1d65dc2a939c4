"""A pyramid over two joined maps is the sum of a pyramid over each. Those halves are a head's projections.

Side 0 projects probes, and side 1 a gallery.
"""

from torch import Tensor, nn

from ppmn_fast.nn.layers import OnKernels, with_norm
from ppmn_fast.nn.pyramid_conv2d import BranchLayers
from ppmn_fast.ops.pyramid_conv2d import NAME, convolve

Arguments = tuple[list[Tensor], list[Tensor | None], list[int]]


class Projection(OnKernels, BranchLayers):
    INPUTS = 1  # maps that a weight reads
    SIDES = 2  # that have a projection of their own

    def of_side(self, side: int) -> Arguments:
        """Weights, biases and rates."""
        raise NotImplementedError

    def forward(self, maps: Tensor, side: int) -> Tensor:
        return convolve([maps], *self.of_side(side), backend=self.backend_for(NAME))

    def with_norm(self, side: int, norm: nn.Module) -> Arguments:
        """The same for a side followed by `norm`, in evaluation mode."""
        weights, biases, rates = self.of_side(side)
        start = 0
        for number, weight in enumerate(weights):
            channels = slice(start, start := start + len(weight))
            weights[number], biases[number] = with_norm(weight, biases[number], norm, channels)
        return weights, biases, rates


class Untied(Projection):
    """The paper's: each side has its own half of the weights."""

    INPUTS = 2

    def of_side(self, side: int) -> Arguments:
        weights, biases, rates = self.arguments()
        return [weight.chunk(2, 1)[side] for weight in weights], [None] * len(rates) if side else biases, rates


class Tied(Projection):
    """The sides have the weights W and -W, so a pair is a difference."""

    def of_side(self, side: int) -> Arguments:
        weights, biases, rates = self.arguments()
        return ([-weight for weight in weights], [None] * len(rates), rates) if side else (weights, biases, rates)


class Unit(Projection):
    """One projection serves both sides. The head scales its positions to one length, and so compares directions."""

    SIDES = 1

    def of_side(self, side: int) -> Arguments:
        return self.arguments()
