"""An nn.Conv2d that runs on the pyramid's kernels, and the folding of batch norm into a layer."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ppmn_fast.ops.max_pool import max_pool
from ppmn_fast.ops.norm_pool import norm_pool
from ppmn_fast.ops.pyramid_conv2d import convolve


def is_same_conv(conv: object, stride: int = 1) -> bool:
    """Whether a layer is a plain square convolution that keeps its input's size, but for this stride."""
    if type(conv) not in (nn.Conv2d, Conv2d):
        return False
    assert isinstance(conv, nn.Conv2d)
    size, rate = conv.kernel_size[0], conv.dilation[0]
    padded = conv.padding in ("same", (rate * (size // 2),) * 2) and conv.padding_mode == "zeros"
    square = (conv.kernel_size, conv.dilation) == ((size, size), (rate, rate)) and size % 2 == 1
    return padded and square and conv.stride == (stride, stride) and conv.groups == 1


def same_conv(channels: int, width: int, size: int = 3, rate: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(channels, width, size, padding=rate * (size // 2), dilation=rate, bias=bias)


class Conv2d(nn.Conv2d):
    backend: str

    def forward(self, x: Tensor) -> Tensor:
        return convolve([x], [self.weight], [self.bias], [self.dilation[0]], backend=self.backend)


def adopt_convs(module: nn.Module, backend: str) -> None:
    """Moves each convolution of a network that our kernels can run onto them. Its state_dict does not change."""
    for conv in module.modules():
        if is_same_conv(conv):
            conv.__class__, conv.backend = Conv2d, backend  # type: ignore[assignment]


def normed_and_pooled(x: Tensor, norm: nn.Module, size: int, backend: str) -> Tensor:
    """relu(max_pool(norm(x))), as one op where `norm` is a plain batch norm in training."""
    if type(norm) is not nn.BatchNorm2d or not norm.training or not norm.track_running_stats or norm.momentum is None:
        return max_pool(norm(x), size).relu()
    mean, variance, batches = norm.buffers()
    batches.add_(1)
    return norm_pool(x, (mean, variance), norm.weight, norm.bias, norm.momentum, norm.eps, size, backend)


def initialise_for_relu(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def folded(
    weight: Tensor, bias: Tensor | None, norm: nn.Module, channels: slice = slice(None)
) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of a layer followed by these channels of `norm`, in evaluation mode."""
    if not isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
        return weight, bias
    mean, variance, gain, shift = (
        torch.as_tensor(x)[channels].float() for x in (norm.running_mean, norm.running_var, norm.weight, norm.bias)
    )
    scale = gain * (variance + norm.eps).rsqrt()
    return weight * scale.view(-1, *[1] * (weight.dim() - 1)), shift + scale * (-mean if bias is None else bias - mean)
