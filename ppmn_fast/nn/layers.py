"""PyTorch's layers on our kernels, and the folding of batch norm into a layer."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppmn_fast.nn.explaining import has_users_hooks
from ppmn_fast.nn.siblings import Siblings
from ppmn_fast.ops.backend import check_name, share
from ppmn_fast.ops.conventions import in_format_of
from ppmn_fast.ops.max_pool import max_pool
from ppmn_fast.ops.norm_peaks import norm_peaks
from ppmn_fast.ops.norm_pool import Norm, norm_pool
from ppmn_fast.ops.pyramid_conv2d import convolve, is_left_to_pytorch


class OnKernels(nn.Module):
    """A module that calls our ops itself."""

    backend = "auto"

    def backend_for(self, op: str) -> str:
        return share(self.backend, op)


def set_backend[Module: nn.Module](module: Module, backend: str) -> Module:
    """Sets the back end of every layer in a module, and returns it. An op that lacks that back end takes "auto".

    >>> set_backend(nn.Sequential(Conv2d(8, 8, 3, padding=1)), "reference")[0].backend
    'reference'
    """
    check_name(backend)
    for layer in module.modules():
        if isinstance(layer, OnKernels):
            layer.backend = backend
    return module


class Conv2d(OnKernels, nn.Conv2d):
    """An nn.Conv2d that keeps its map's size."""

    siblings: Siblings | None = None

    def forward(self, input: Tensor) -> Tensor:
        # torch.fx's stand-in, a map with no batch, or complex numbers
        if not isinstance(input, Tensor) or input.dim() != 4 or not input.is_floating_point():
            return super().forward(input)
        backend, weight = self.backend_for("pyramid_conv2d"), self.weight
        # A user may have changed a layer's stride or padding since it was moved.
        out = None
        if self.siblings and not any(unlike_same_conv(conv) for conv in self.siblings.convs):
            out = self.siblings.output(self, input, backend)
        if out is None:
            if is_left_to_pytorch(input, weight, self.dilation[0], backend) or unlike_same_conv(self):
                return self._conv_forward(input, weight, self.bias)
            out = convolve([input], [weight], [self.bias], self.dilation[:1], backend=backend)
        return in_format_of(out, input, weight)


class SubsampledConv2d(nn.Conv2d):
    """A strided 1x1 convolution. With few channels, PyTorch's own corrupts the heap in a CPU's backward pass."""

    def forward(self, x: Tensor) -> Tensor:
        kept = x[:, :, :: self.stride[0], :: self.stride[1]].contiguous(memory_format=torch.channels_last)
        return F.conv2d(kept, self.weight, self.bias, groups=self.groups)


def unlike_same_conv(conv: nn.Module, stride: int = 1) -> str | None:
    """How a layer differs from a plain square convolution that keeps its input's size but for this stride."""
    if not isinstance(conv, nn.Conv2d) or type(conv) not in (nn.Conv2d, Conv2d):
        return f"it is a {type(conv).__name__}, and no plain nn.Conv2d"
    size, rate = conv.kernel_size[0], conv.dilation[0]
    if conv.groups != 1:
        return "it has groups"
    if conv.stride != (stride, stride):
        return "it has a stride"
    if (conv.kernel_size, conv.dilation) != ((size, size), (rate, rate)) or size % 2 == 0:
        return "its kernel is not an odd square"
    if conv.padding not in ("same", (rate * (size // 2),) * 2) or conv.padding_mode != "zeros":
        return "it lacks the zero padding that keeps the map's size"
    return None


def same_conv(channels: int, width: int, size: int = 3, rate: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(channels, width, size, padding=rate * (size // 2), dilation=rate, bias=bias)


class CeilPool(nn.Module):
    """A max-pool of stride 2 in ceil mode. One that is as large as the map takes its maximum."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return max_pool(x, self.size)

    def extra_repr(self) -> str:
        return f"size={self.size}"


class Layers(OnKernels, nn.Sequential):
    """An nn.Sequential in which a training batch norm, a CeilPool and a ReLU run as one op.

    A 1x1 convolution just before them joins that op.
    """

    def forward(self, x: Tensor) -> Tensor:
        layers: list[Any] = list(self)
        while layers:
            if _is_pointwise(layers[0]) and _start_with_norm_pool(layers[1:]):
                conv, norm, pool, _, *layers = layers
                x = norm_peaks(x, conv.weight, _counted(norm), pool.size, self.backend_for("norm_peaks"))
            elif _start_with_norm_pool(layers):
                norm, pool, _, *layers = layers
                x = norm_pool(x, _counted(norm), pool.size, self.backend_for("norm_pool"))
            else:
                x, layers = layers[0](x), layers[1:]
        return x


def _is_hooked(layer: nn.Module) -> bool:
    """Such a layer has to be called itself."""
    has_backward_hooks = bool(layer._backward_hooks or layer._backward_pre_hooks)
    return has_backward_hooks or has_users_hooks(layer._forward_hooks) or has_users_hooks(layer._forward_pre_hooks)


def _is_pointwise(layer: Any) -> bool:
    if type(layer) is not nn.Conv2d or _is_hooked(layer):
        return False
    return layer.kernel_size == (1, 1) and layer.bias is None and not unlike_same_conv(layer)


def _start_with_norm_pool(layers: list[Any]) -> bool:
    if [type(layer) for layer in layers[:3]] != [nn.BatchNorm2d, CeilPool, nn.ReLU]:
        return False
    norm = layers[0]
    learns = norm.training and norm.track_running_stats and norm.momentum is not None and norm.bias is not None
    return learns and not any(_is_hooked(layer) for layer in layers[:3])


def _counted(norm: Any) -> Norm:
    """The layer's tensors, once it has counted this batch."""
    norm.num_batches_tracked.add_(1)
    return Norm(norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.momentum, norm.eps)


def channels_last[Module: nn.Module](module: Module) -> Module:
    """Stores the convolutions' weights that way. `module.to` would fail on a buffer of five axes, such as Swin's."""
    for conv in module.modules():
        if isinstance(conv, nn.Conv2d):
            conv.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return module


def initialise_for_relu(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def with_norm(
    weight: Tensor, bias: Tensor | None, norm: nn.Module, channels: slice = slice(None)
) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of a layer followed by these channels of `norm`, in evaluation mode."""
    if not isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
        return weight, bias
    assert norm.running_mean is not None and norm.running_var is not None
    scale = (norm.running_var[channels] + norm.eps).rsqrt()
    shift = -norm.running_mean[channels] if bias is None else bias - norm.running_mean[channels]
    if norm.affine:
        scale = scale * norm.weight[channels]
    shift = scale * shift + norm.bias[channels] if norm.affine else scale * shift
    return weight * scale.view(-1, *[1] * (weight.dim() - 1)), shift


def with_weights[Module: nn.Module](layer: Module, weight: Tensor, bias: Tensor | None) -> Module:
    """Gives a layer these weights, which no longer learn."""
    layer.weight = nn.Parameter(weight.detach(), requires_grad=False)
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach(), requires_grad=False))
    return layer
