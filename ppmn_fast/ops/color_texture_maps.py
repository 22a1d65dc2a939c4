"""Sliding-window RGB, HSV and SILTP histograms."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ppmn_fast.ops import chooser
from ppmn_fast.ops.backend import KERNEL_DTYPES, histogram_kernels
from ppmn_fast.ops.dispatch import Route, choose

NAME = "color_texture_maps"
CHANNELS = 64


def check_images(images: Tensor) -> None:
    wanted = "images must be a uint8 tensor [N, 3, H, W] of RGB values from 0 to 255"
    if not isinstance(images, Tensor):
        raise TypeError(f"{wanted}, not {type(images).__name__}; for an array, pass torch.from_numpy(images)")
    if images.dtype != torch.uint8:
        raise TypeError(f"{wanted}, not {images.dtype}; for values from 0 to 1, pass (images * 255).round().byte()")
    if images.dim() != 4 or images.shape[1] != 3:
        hint = (
            "for one picture, pass images[None]"
            if images.dim() == 3
            else "for [N, H, W, 3], pass images.permute(0, 3, 1, 2)"
        )
        raise ValueError(f"{wanted}, not {list(images.shape)}; {hint}")


def pixel_channels(images: Tensor, radius: int) -> Tensor:
    """[N, 7, H, W]: the seven channels that each pixel counts in."""
    r, g, b = images.int().unbind(1)
    value = torch.maximum(r, torch.maximum(g, b))
    spread = value - torch.minimum(r, torch.minimum(g, b))
    turn = torch.where(r == value, g - b, torch.where(g == value, 2 * spread + b - r, 4 * spread + r - g))
    hue = 8 * torch.where(turn < 0, turn + 6 * spread, turn) // (6 * spread).clamp(min=1)
    saturation = (8 * spread // value.clamp(min=1)).clamp(max=7)

    gray = (77 * r + 150 * g + 29 * b + 128) // 256
    code = torch.zeros_like(gray)
    for digit, (dim, shift) in enumerate([(2, radius), (1, -radius), (2, -radius), (1, radius)]):
        places = torch.arange(gray.shape[dim], device=gray.device) + shift
        neighbour = 10 * gray.index_select(dim, places.clamp(0, gray.shape[dim] - 1))
        code = code + 3**digit * ((neighbour < 7 * gray).int() + 2 * (neighbour > 13 * gray).int())
    bins = r // 32, g // 32, b // 32, hue, saturation, value // 32, code * 16 // 81
    return torch.stack([plane + 8 * k for k, plane in enumerate(bins)], 1)


def reference(images: Tensor, radius: int, dtype: torch.dtype) -> Tensor:
    """[N, H // 4, W // 4, 64]"""
    count, _, height, width = images.shape
    rows, columns = height // 4 + 1, width // 4 + 1
    # Pixels outside the picture vote in a spare channel.
    votes = F.pad(pixel_channels(images, radius), (2, 2, 2, 2), value=CHANNELS)[..., : 4 * rows, : 4 * columns]
    votes = votes.reshape(count, 7, rows, 4, columns, 4).permute(0, 2, 4, 1, 3, 5).flatten(3).long()
    cells = torch.zeros(count, rows, columns, CHANNELS + 1, device=images.device)
    cells = cells.scatter_add(3, votes, torch.ones_like(votes, dtype=cells.dtype))[..., :CHANNELS]
    return ((cells[:, 1:, 1:] + cells[:, :-1, 1:] + cells[:, 1:, :-1] + cells[:, :-1, :-1]) / 64).to(dtype)


def _shape(images: Tensor) -> tuple[int, ...]:
    return images.shape[0], images.shape[2] // 4, images.shape[3] // 4, CHANNELS


def _compute(images: Tensor, radius: int, root: bool, dtype: torch.dtype, backend: str) -> Tensor:
    kernels = histogram_kernels(backend)
    out = kernels.empty(images, *_shape(images), dtype=dtype)
    if len(images):
        kernels.color_texture_maps(images, min(radius, max(images.shape[2:])), root, out)
    return out


_op = torch.library.custom_op(f"ppmn_fast::{NAME}", _compute, mutates_args=())
_op.register_fake(lambda images, radius, root, dtype, backend: images.new_empty(_shape(images), dtype=dtype))


def _run(route: Route, images: Tensor, radius: int, root: bool, dtype: torch.dtype) -> Tensor:
    if route.is_reference:
        maps = reference(images, radius, dtype).permute(0, 3, 1, 2)
        return maps.sqrt() if root else maps
    kernel = _op if torch.compiler.is_compiling() or type(images) is not Tensor else _compute
    return kernel(images, radius, root, dtype, route.backend).permute(0, 3, 1, 2)


def problem(images: Tensor, radius: int, root: bool, dtype: torch.dtype) -> chooser.Problem:
    name = chooser.describe(NAME, dtype, [], f"{int(images.shape[2])}x{int(images.shape[3])}", radius, root)
    return chooser.Problem(name, images.shape[0], lambda route, x: _run(route, x, radius, root, dtype), [images[:256]])


def color_texture_maps(
    images: Tensor, *, radius: int = 3, root: bool = False, dtype: torch.dtype = torch.float32, backend: str = "auto"
) -> Tensor:
    """uint8 RGB [N, 3, H, W] -> [N, 64, H // 4, W // 4] in channels-last memory format.

    Each value is a count / 64 over an 8x8 window: R, G, B, H, S and V in 8 bins each, then SILTP in 16.
    `root` takes its square root.

    >>> color_texture_maps(torch.zeros(2, 3, 160, 80, dtype=torch.uint8)).shape
    torch.Size([2, 64, 40, 20])
    """
    check_images(images)
    if images.shape[2] < 4 or images.shape[3] < 4:
        raise ValueError(f"images must be at least 4 by 4, not {images.shape[2]} by {images.shape[3]}")
    if not isinstance(radius, int) or radius < 1:
        raise ValueError(f"radius must be a positive integer, not {radius!r}")
    if dtype not in (*KERNEL_DTYPES, torch.float64):
        raise TypeError(f"dtype must be float32, float16, bfloat16 or float64, not {dtype}")
    return histograms(images, radius, bool(root), dtype, backend)


def histograms(images: Tensor, radius: int, root: bool, dtype: torch.dtype, backend: str) -> Tensor:
    """`color_texture_maps` with no checks. The reference also takes pixels that are no longer uint8."""
    route = choose(NAME, backend, images.device, dtype)
    if (backend, route.backend) == ("auto", "cupy"):
        route = chooser.measured(problem(images, radius, root, dtype), [Route("cupy")])
    return chooser.run_or_pass_over(NAME, route, images.device, lambda one: _run(one, images, radius, root, dtype))
