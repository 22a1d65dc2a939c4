"""Augmentation of uint8 [N, 3, H, W] on its device. The random numbers are inputs, so a CUDA graph can replay it."""

import torch
from torch import Tensor

NOISE = 9  # uniform numbers that `distort` takes for each picture
ZOOM = 1.6  # the largest change of scale, as a multiple of the largest shift


def _resampled(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Each picture at its own rows and columns, repeating the edge. Blending pixels would blur the histograms."""
    count, _, height, width = images.shape
    first = height * torch.arange(count, device=images.device)[:, None]
    lines = (
        images.permute(0, 2, 3, 1).reshape(-1, 3 * width).index_select(0, (first + rows.clamp(0, height - 1)).flatten())
    )
    places = 3 * columns.clamp(0, width - 1)[:, None, :, None] + torch.arange(3, device=images.device)
    out = lines.view(count, height, -1).gather(2, places.flatten(2).expand(-1, height, -1))
    return out.view(count, height, width, 3).permute(0, 3, 1, 2)


def shift(images: Tensor, offsets: Tensor) -> Tensor:
    """Moves each picture by its (rows, columns)."""
    rows, columns = (torch.arange(size, device=images.device) for size in images.shape[2:])
    return _resampled(images, rows + offsets[:, :1], columns + offsets[:, 1:])


def distort(images: Tensor, noise: Tensor, jitter: float, erase: float) -> Tensor:
    """Shifts by up to `jitter` of each side, scales, flips, and erases a rectangle from a share of the pictures."""
    u = 2 * noise.T[..., None] - 1
    y, x = (torch.linspace(-1, 1, size, device=images.device) for size in images.shape[2:])
    scale, flip = 1 + ZOOM * jitter * u[0], torch.where(u[1] < 0, -1, 1)
    places = y * scale + 2 * jitter * u[3], x * scale * flip + 2 * jitter * u[2]
    out = _resampled(images, *(((at + 1) * (at.shape[1] - 1) / 2).round().long() for at in places))
    across = ((x - u[5]).abs() < 0.45 + 0.25 * u[6]).repeat_interleave(3, 1)
    down = ((y - u[7]).abs() < 0.25 + 0.15 * u[8]) & (noise[:, 4:5] < erase)
    out.permute(0, 2, 3, 1).flatten(2).masked_fill_(down[:, :, None] & across[:, None], 114)
    return out
