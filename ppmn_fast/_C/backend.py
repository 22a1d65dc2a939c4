"""The `cpp` back end. kernels/triton_backend.py offers the same names for the ops that it has."""

# ruff: noqa: F401
from ppmn_fast._C import winograd
from ppmn_fast._C.color_texture_maps import color_texture_maps
from ppmn_fast._C.library import compute_dtype, empty
from ppmn_fast._C.max_pool import max_pool
from ppmn_fast._C.norm_pool import norm_pool_backward, norm_pool_forward
from ppmn_fast._C.pointwise import pointwise_backward, pointwise_forward
from ppmn_fast._C.products import pack_weights
from ppmn_fast._C.pyramid_conv2d import convolve, input_grad, weight_grad
from ppmn_fast._C.spectral import (
    TILE_BYTES,
    add_pair_grads,
    add_weight_grad,
    multiply,
    spectral_cost,
    transform,
    transform_pairs,
    transform_pool,
    transform_unpool,
    weight_spectrum,
)
