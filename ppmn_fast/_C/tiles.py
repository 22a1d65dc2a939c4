"""A 3x3 convolution in tiles of 5x5 outputs, on the CPU. Maps are [N, H, W, C] with adjacent channels."""

from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from ppmn_fast._C.library import PRECISIONS, address, empty, launch, maps, native
from ppmn_fast._C.products import Packed, pack_matrices, panels
from ppmn_fast._C.spectral import weight_spectrum
from ppmn_fast.kernels.fourier import Transform

STEP, SIDE = 5, 7  # of a tile's outputs, and of its inputs


def products(dtype: torch.dtype, narrow: bool = False) -> int:
    """Of one tile. `narrow` is whether the map is one tile wide."""
    if dtype == torch.float32:
        return 49
    return 60 if narrow else 69


def count(height: int, width: int, rate: int) -> int:
    """The tiles of one map. Each phase of a dilated convolution has its own."""

    def along(length: int) -> int:
        return sum(len(range(phase, length, STEP * rate)) for phase in range(min(rate, length)))

    return along(height) * along(width)


@cache
def _mixtures(dtype: torch.dtype) -> np.ndarray:
    """[products, 9]: the weights' transform that makes a convolution of the kernel's other two."""
    inputs, outputs = (np.reshape(x, (-1, products(dtype))) for x in native().tile_matrices(PRECISIONS[dtype]))
    wanted = np.zeros((STEP, STEP, SIDE, SIDE, 9))
    for y, x, dy, dx in product(range(STEP), range(STEP), range(3), range(3)):
        wanted[y, x, y + dy, x + dx, 3 * dy + dx] = 1
    each_product = (outputs[:, None] * inputs).reshape(-1, products(dtype))
    solution = np.linalg.lstsq(each_product, wanted.reshape(-1, 9))[0]
    return np.ascontiguousarray(solution.round(12), np.float32)


@cache
def _transform(dtype: torch.dtype, mirrored: bool) -> Transform:
    return Transform((_mixtures(dtype)[:, ::-1] if mirrored else _mixtures(dtype),))


def weights(weight: Tensor, dtype: torch.dtype, transposed: bool = False) -> Packed:
    """For `convolve`; `transposed` makes that the input's gradient."""
    if dtype == torch.int8:
        taps = weight.float().flatten(2)
        return pack_matrices(torch.einsum("ft,oct->fco", torch.from_numpy(_mixtures(dtype)), taps), dtype)
    spectrum = weight_spectrum(_transform(dtype, transposed), weight, dtype, transposed)
    assert isinstance(spectrum, Tensor)
    return Packed(spectrum)


def convolve(
    x: Tensor,
    packed: Packed,
    rate: int,
    out: Tensor,
    bias: Tensor | None = None,
    relu: bool = False,
    addend: Tensor | None = None,
) -> None:
    finish = address(bias), relu, address(addend)
    launch("convolve_tiles", packed.values.dtype, maps(x), x.shape[2], rate, *map(address, packed), finish, maps(out))


def weight_grad(grad: Tensor, x: Tensor, rate: int, out: Tensor) -> None:
    """Fills `out`, float32 [outputs, 9, channels]."""
    outputs, _, channels = out.shape
    # Shares give each thread a task. They do not follow the thread count, so the bits do not either.
    shares = max(4 // (panels(outputs) * panels(channels)), 1)
    sums = out if shares == 1 else empty(out, shares * outputs, 9, channels)
    sums.zero_()
    mixtures = _mixtures(x.dtype).ctypes.data
    launch("correlate_tiles", x.dtype, maps(grad), maps(x), x.shape[2], rate, mixtures, shares, maps(sums))
    if shares > 1:
        torch.sum(sums.unflatten(0, (shares, outputs)), 0, out=out)
