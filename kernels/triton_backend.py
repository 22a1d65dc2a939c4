"""The `triton` back end. ppmn_fast/_C/backend.py offers the same names."""

# ruff: noqa: F401
from ppmn_fast.kernels.launching import INTERPRETED, compute_dtype, empty
from ppmn_fast.kernels.pairs import add_pair_grads
from ppmn_fast.kernels.pointwise import pointwise_backward, pointwise_forward
from ppmn_fast.kernels.pyramid_conv2d import convolve, input_grad, pack_weights, weight_grad
from ppmn_fast.kernels.spectral import (
    TILE_BYTES,
    add_weight_grad,
    multiply,
    spectral_cost,
    transform,
    transform_pairs,
    transform_pool,
    transform_unpool,
    weight_spectrum,
)

winograd = None  # large maps go to cuDNN
