from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from ppmn_fast.nn.layers import is_same_conv, same_conv
from ppmn_fast.ops.backends import check_module_backend
from ppmn_fast.ops.pyramid_conv2d import check_rates, pyramid_conv2d


class Branches(nn.ModuleList):
    """The nn.Conv2d layers that hold a pyramid's weights."""

    @classmethod
    def of(cls, channels: int, widths: Sequence[int], rates: Sequence[int]) -> "Branches":
        check_rates(widths, rates)
        return cls(same_conv(channels, width, rate=rate) for width, rate in zip(widths, rates))

    def arguments(self) -> tuple[list[Tensor], list[Tensor | None], list[int]]:
        """Weights, biases and rates."""
        convs = [conv for conv in self if isinstance(conv, nn.Conv2d)]
        return [conv.weight for conv in convs], [conv.bias for conv in convs], [conv.dilation[0] for conv in convs]


class PyramidConv2d(nn.Module):
    """3x3 convolutions of several dilation rates over one input, with "same" padding, joined on channels."""

    def __init__(self, in_channels: int, widths: Sequence[int], rates: Sequence[int], backend: str = "auto") -> None:
        super().__init__()
        self.branches = Branches.of(in_channels, widths, rates)
        self.backend = check_module_backend(backend, ["pyramid_conv2d"])

    @classmethod
    def from_convs(cls, convs: Iterable[nn.Conv2d], backend: str = "auto") -> "PyramidConv2d":
        """Takes over existing layers, and shares their parameters."""
        convs = list(convs)
        if not all(map(is_same_conv, convs)) or len({conv.weight.shape[1:] for conv in convs}) != 1:
            raise ValueError(
                "pass nn.Conv2d layers with the same in_channels and odd square kernel, stride 1, groups 1, "
                "and the zero padding that keeps the size (padding=dilation for 3x3)"
            )
        pyramid = cls(1, [1], [1], backend)
        pyramid.branches = Branches(convs)
        return pyramid

    def forward(self, x: Tensor) -> Tensor:
        return pyramid_conv2d(x, *self.branches.arguments(), backend=self.backend)

    def extra_repr(self) -> str:
        return f"backend={self.backend!r}"
