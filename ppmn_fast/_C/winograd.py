"""A 3x3 convolution of large float32 maps on the CPU, in tiles. Maps are [N, H, W, C] with adjacent channels."""

import numpy as np
import torch
from torch import Tensor

from ppmn_fast._C.library import address, empty, maps, native, threads
from ppmn_fast._C.products import PANEL, panels
from ppmn_fast._C.spectral import weight_spectrum
from ppmn_fast.kernels.geometry import Branch
from ppmn_fast.kernels.spectrum import Transform

STEP, PRODUCTS = 4, 36
POINTS = np.array([0, 1, -1, 2, -2]) / 2**0.5  # and infinity
_AXIS = np.vstack([np.vander(POINTS, 3, True) / (POINTS[:, None] - POINTS + np.eye(5)).prod(1)[:, None], [0, 0, 1]])
TAPS, OPPOSITE_TAPS = (Transform((np.kron(axis, axis),)) for axis in (_AXIS, _AXIS[:, ::-1]))
_TO_TAPS = torch.tensor(TAPS.dense().T, dtype=torch.float32, device="cpu")


def _tiles(height: int, width: int) -> int:
    return -(-height // STEP) * -(-width // STEP)


def suits(branch: Branch, height: int, width: int, channels: int, dtype: torch.dtype) -> bool:
    """Small maps have a cheaper form, and bfloat16 is too coarse for this one."""
    large = min(height, width) > 6 and height * width > 100 and min(channels, branch.width) >= 32
    return large and (branch.size, branch.rate, branch.stride, dtype) == (3, 1, 1, torch.float32)


def pays(branch: Branch, shape: tuple[int, int, int, int], dtype: torch.dtype, reused: bool) -> bool:
    """On [N, H, W, C]; `reused` if the weights are transformed already."""
    return suits(branch, *shape[1:], dtype) and (reused or shape[0] * _tiles(*shape[1:3]) >= 48)


def weights(weight: Tensor, transposed: bool = False) -> Tensor:
    """For `convolve`; `transposed` makes that the input's gradient."""
    packed = weight_spectrum(OPPOSITE_TAPS if transposed else TAPS, weight, torch.float32, transposed)
    assert isinstance(packed, Tensor)
    return packed


def convolve(
    x: Tensor, packed: Tensor, out: Tensor, bias: Tensor | None = None, relu: bool = False, addend: Tensor | None = None
) -> None:
    finish = address(bias), relu, address(addend)
    native().winograd_convolve(maps(x), x.shape[2], address(packed), *finish, maps(out), threads())


def weight_grad(grad: Tensor, x: Tensor, out: Tensor) -> None:
    """Fills `out`, [outputs, 9, channels]."""
    (images, height, width, channels), outputs = x.shape, len(out)
    rows, columns = panels(outputs), panels(channels)
    # Shares give each thread a task. They do not follow the thread count, so the bits do not either.
    shares = max(min(16 // (rows * columns), images * _tiles(height, width) // 128), 1)
    sums = empty(x, shares, rows, columns, PRODUCTS, PANEL * PANEL)
    native().winograd_correlate(maps(grad), maps(x), width, shares, address(sums), threads())
    taps = (_TO_TAPS @ sums.sum(0)).unflatten(3, (PANEL, PANEL)).permute(0, 3, 2, 1, 4)
    out.copy_(taps.reshape(rows * PANEL, 9, -1)[:outputs, :, :channels])
