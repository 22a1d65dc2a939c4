"""The habits of nn.Conv2d that every op keeps: its checks, its autocast rule and its memory formats."""

from collections.abc import Sequence

import torch
from torch import Tensor


def check_maps(name: str, x: Tensor, channels: int | None = None) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor [N, C, H, W], not {getattr(x, 'dtype', type(x))}")
    if x.dim() != 4 or 0 in x.shape[1:] or (channels is not None and x.shape[1] != channels):
        raise ValueError(f"{name} must have the shape [N, {channels or 'C'}, H, W], not {list(x.shape)}")


def are_plain(tensors: Sequence[object]) -> bool:
    """Whether they hold their own values, as fake, sharded and other subclassed tensors may not."""
    return {Tensor, torch.nn.Parameter}.issuperset(map(type, tensors))


def working_dtype(x: Tensor) -> torch.dtype:
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # the last is slow
    autocast = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if autocast and x.dtype != torch.float64 else x.dtype


def common_dtype(x: Tensor, others: Sequence[Tensor]) -> torch.dtype:
    """The dtype that nn.Conv2d would compute these in."""
    dtype = working_dtype(x)
    for other in others:
        if other.device != x.device:
            raise ValueError(
                f"the input is on {x.device} but another tensor is on {other.device}; move them to one device"
            )
        if other.dtype != x.dtype and (not other.is_floating_point() or working_dtype(other) != dtype):
            raise TypeError(f"the input is {x.dtype} but another tensor is {other.dtype}; cast them or use autocast")
    return dtype


def dense(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.contiguous() if x.dtype == dtype else x.to(dtype, memory_format=torch.contiguous_format)


def to_nhwc(x: Tensor, dtype: torch.dtype) -> Tensor:
    return dense(x.permute(0, 2, 3, 1), dtype)


def in_format_of(out: Tensor, *inputs: Tensor) -> Tensor:
    """Channels-last if any input is, as nn.Conv2d's output; otherwise contiguous, so that `.view` works."""
    channels_last = any(x.stride(1) == 1 and not x.is_contiguous() for x in inputs)
    return out.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)


def maps_dtype(dtype: torch.dtype) -> torch.dtype:
    """The maps between int8 products are float32."""
    return torch.float32 if dtype == torch.int8 else dtype
