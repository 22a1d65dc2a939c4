"""The steps of a spectral convolution on the CPU. Maps and spectra are [images, positions, channels]."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppmn_fast._C.library import address, described, empty, launch, maps
from ppmn_fast._C.products import PANEL, Job, Packed, Plan, Term, Walk, pack_batch, pack_weights, packed_words, words
from ppmn_fast.kernels.fourier import Transform
from ppmn_fast.kernels.geometry import PairGrads, Pairs, Pooling

CHUNK_BYTES = 80 << 20  # for a chunk's input and output spectra together
FEW_IMAGES = 256  # do not repay writing the weights' spectrum to memory


@lru_cache(maxsize=256)
def _entries(matrix: Transform) -> np.ndarray:
    entries: list[tuple[int, float]] = []
    for stage in matrix.stages:
        entries.append((len(stage), 0))
        for row in stage:
            used = np.flatnonzero(np.abs(row) > 1e-12)
            entries += [(len(used), 0), *zip(used.tolist(), row[used].tolist())]
    return np.array(entries, "i4,f4")


def _launch(kernel: str, dtype: torch.dtype, matrix: Transform, *arguments: object) -> None:
    entries = _entries(matrix)
    chain = entries.ctypes.data, len(matrix.stages), max(max(stage.shape) for stage in matrix.stages)
    launch(kernel, dtype, chain, *arguments, tables=entries)


def transform(
    matrix: Transform,
    x: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    relu: bool = False,
    addend: Tensor | None = None,
) -> None:
    finish = address(bias), relu, address(addend), out.dtype == torch.float32
    _launch("transform", x.dtype, matrix, maps(x), maps(out), *finish)


def transform_pairs(matrix: Transform, pairs: Pairs, out: Tensor) -> None:
    _launch("transform_pairs", out.dtype, matrix, described(pairs), maps(out))


def transform_pool(
    matrix: Transform, x: Tensor, bias: Tensor, pooling: Pooling, out: Tensor, winners: Tensor | None
) -> None:
    _launch("transform_pool", x.dtype, matrix, maps(x), bias.data_ptr(), pooling, maps(out), maps(winners))


def transform_unpool(matrix: Transform, grad: Tensor, winners: Tensor, pooling: Pooling, out: Tensor) -> None:
    _launch("transform_unpool", out.dtype, matrix, maps(grad), maps(winners), pooling, maps(out))


def add_pair_grads(pairs: Pairs, grad: Tensor, sums: PairGrads) -> None:
    launch("add_pair_grads", grad.dtype, described(pairs), maps(grad), maps(sums.a), maps(sums.b))


class Taps(NamedTuple):
    """Packed weights whose spectrum the product makes as it goes."""

    packed: Tensor
    matrix: Transform


@lru_cache(maxsize=256)
def _mixtures(matrix: Transform, transposed: bool = False) -> np.ndarray:
    return np.ascontiguousarray(matrix.dense().T if transposed else matrix.dense(), np.float32)


def weight_spectrum(
    matrix: Transform, weight: Tensor, dtype: torch.dtype, transposed: bool = False, images: float = math.inf
) -> Tensor | Taps:
    """The weights for `multiply`, on `images` in all."""
    # The transform mixes taps and nothing else, so it can run on weights that are already packed.
    taps = pack_weights([weight], dtype, transposed).view(9, -1)
    if images <= FEW_IMAGES:
        return Taps(taps, matrix)
    out = empty(taps, matrix.rows, taps.shape[1])
    run = np.gcd(taps.shape[1], 2048).item()
    transform(matrix, taps.view(9, -1, run).transpose(0, 1), out.view(matrix.rows, -1, run).transpose(0, 1))
    return out


@lru_cache(maxsize=256)
def _multiply_plan(shape: torch.Size, columns: int, dtype: torch.dtype) -> Plan:
    images, products, channels = shape
    depth, matrix_words = words(channels, dtype), packed_words(channels, columns, dtype)
    return Plan(
        Job(
            images,
            columns,
            Walk(4 * f * depth, 4 * products * depth),
            Walk(f * columns, products * columns),
            [Term(0, 0, depth, f * matrix_words, depth * PANEL)],
        )
        for f in range(products)
    )


def multiply(spectrum: Tensor, weights: Tensor | Taps, out: Tensor) -> None:
    """out[:, f] = spectrum[:, f] @ weights[f]"""
    if isinstance(weights, Taps):
        mixtures = _mixtures(weights.matrix)
        taps = weights.packed.data_ptr(), mixtures.ctypes.data
        launch("multiply_by_taps", out.dtype, maps(spectrum), *taps, maps(out), tables=mixtures)
    else:
        _multiply_plan(spectrum.shape, out.shape[2], spectrum.dtype).run([spectrum], Packed(weights), out)


def add_weight_grad(matrix: Transform, grad: Tensor, spectrum: Tensor, out: Tensor) -> None:
    """Adds the transform of grad[:, f].T @ spectrum[:, f] to `out`, float32 [outputs, 9, channels]."""
    packed, sizes = [pack_batch([grad]), pack_batch([spectrum])], (grad.shape[1], words(len(grad), grad.dtype))
    mixtures = _mixtures(matrix, transposed=True)
    launch("correlate", grad.dtype, *map(address, packed), *sizes, mixtures.ctypes.data, maps(out))
