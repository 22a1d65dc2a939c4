"""The kernels of a fusion layer with a 1x1 weight, on the CPU."""

import torch
from torch import Tensor

from ppmn_fast._C.library import address, described, launch, maps
from ppmn_fast._C.products import Packed, pack_matrices
from ppmn_fast.kernels.geometry import PairGrads, Pairs, Pooling


def pointwise_weights(weight: Tensor, dtype: torch.dtype) -> Packed:
    return pack_matrices(weight.flatten(1).T[None], dtype)


def pointwise_forward(
    pairs: Pairs, packed: Packed, bias: Tensor, pooling: Pooling, out: Tensor, winners: Tensor | None
) -> None:
    weights = *map(address, packed), bias.data_ptr()
    launch("pointwise_forward", packed.values.dtype, described(pairs), *weights, pooling, maps(out), maps(winners))


def pointwise_backward(
    pairs: Pairs, weight: Tensor, pooling: Pooling, grad: Tensor, winners: Tensor, sums: PairGrads
) -> None:
    matrix = weight.flatten(1).to(grad.dtype).float().contiguous()[None]
    sources = described(pairs), maps(matrix), pooling, maps(grad), maps(winners)
    launch("pointwise_backward", grad.dtype, *sources, maps(sums.a), maps(sums.b), maps(sums.weight.transpose(0, 1)))
