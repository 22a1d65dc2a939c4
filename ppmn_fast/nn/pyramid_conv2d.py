from collections.abc import Iterable, Sequence
from typing import Self

from torch import Tensor, nn

from ppmn_fast.nn.layers import OnKernels, same_conv, unlike_same_conv
from ppmn_fast.ops.backend import check_module_backend
from ppmn_fast.ops.pyramid_conv2d import NAME, check_rates, pyramid_conv2d


class BranchLayers(nn.ModuleList):
    """The nn.Conv2d layers that hold a pyramid's weights."""

    @classmethod
    def of(cls, channels: int, widths: Sequence[int], rates: Sequence[int], bias: bool = True) -> Self:
        check_rates(widths, rates)
        return cls(same_conv(channels, width, rate=rate, bias=bias) for width, rate in zip(widths, rates))

    def convs(self) -> list[nn.Conv2d]:
        return [conv for conv in self if isinstance(conv, nn.Conv2d)]

    def arguments(self) -> tuple[list[Tensor], list[Tensor | None], list[int]]:
        """Weights, biases and rates."""
        convs = self.convs()
        return [conv.weight for conv in convs], [conv.bias for conv in convs], [conv.dilation[0] for conv in convs]


class PyramidConv2d(OnKernels):
    """3x3 convolutions of several dilation rates over one input, with "same" padding, joined on channels.

    It maps [N, in_channels, H, W] to [N, sum(widths), H, W].

    >>> import torch
    >>> PyramidConv2d(8, widths=(4, 2), rates=(1, 3))(torch.zeros(1, 8, 10, 5)).shape
    torch.Size([1, 6, 10, 5])
    """

    def __init__(
        self, in_channels: int, widths: Sequence[int], rates: Sequence[int], backend: str = "auto", *, bias: bool = True
    ) -> None:
        super().__init__()
        self.branches = BranchLayers.of(in_channels, widths, rates, bias)
        self.backend = check_module_backend(backend, [NAME])

    @classmethod
    def from_convs(cls, convs: Iterable[nn.Conv2d], backend: str = "auto") -> Self:
        """Shares existing layers' parameters, under new keys. `accelerate` keeps a network's own keys."""
        convs = list(convs)
        if any(map(unlike_same_conv, convs)) or len({conv.weight.shape[1:] for conv in convs}) != 1:
            raise ValueError(
                "pass nn.Conv2d layers with the same in_channels and odd square kernel, stride 1, groups 1, "
                "and the zero padding that keeps the size (padding=dilation for 3x3)"
            )
        pyramid = cls(1, [1], [1], backend)
        pyramid.branches = BranchLayers(convs)
        return pyramid

    def forward(self, x: Tensor) -> Tensor:
        return pyramid_conv2d(x, *self.branches.arguments(), backend=self.backend_for(NAME))

    def extra_repr(self) -> str:
        return f"backend={self.backend!r}"
