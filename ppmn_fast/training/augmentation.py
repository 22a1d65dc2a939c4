"""Augmentation of uint8 [N, 3, H, W] on its own device. The random numbers are inputs, so a CUDA graph can replay it."""

import torch
import torch.nn.functional as F
from torch import Tensor

NOISE = 13  # uniform numbers that `distort` takes for each picture


def shift(images: Tensor, offsets: Tensor) -> Tensor:
    """Moves each picture by its (rows, columns), repeating the edge."""
    count, _, height, width = images.shape
    rows, columns = (
        (torch.arange(size, device=images.device) + offsets[:, axis, None]).clamp(0, size - 1)
        for axis, size in enumerate((height, width))
    )
    each = torch.arange(count, device=images.device)[:, None, None]
    return images.permute(0, 2, 3, 1)[each, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)


def distort(images: Tensor, noise: Tensor, erase: float, jitter: float) -> Tensor:
    """Shifts by up to 5%, scales by up to 8%, flips, changes the light, and erases a rectangle."""
    u = noise.T[..., None, None]
    y, x = (torch.linspace(-1, 1, size, device=images.device) for size in images.shape[2:])
    y, scale = y[:, None], 0.92 + 0.16 * u[0]
    grid = torch.broadcast_tensors(
        x * scale * torch.where(u[1] < 0.5, -1, 1) + 0.2 * u[2] - 0.1, y * scale + 0.2 * u[3] - 0.1
    )
    out = F.grid_sample(images.float(), torch.stack(grid, -1), padding_mode="border", align_corners=True)
    gain = 1 + jitter * (2 * noise[:, 9:10] - 1 + (2 * noise[:, 10:] - 1) / 5)
    out = out.mul_(gain[..., None, None]).add_(0.5).clamp_(max=255).byte()
    across, down = (x - 2 * u[5] + 1).abs() < 0.2 + 0.5 * u[6], (y - 2 * u[7] + 1).abs() < 0.1 + 0.3 * u[8]
    return torch.where((across & (down & (u[4] < erase)))[:, None], 114, out)
