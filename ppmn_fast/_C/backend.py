"""The `cpp` back end: the launchers that ops/backend.py asks for."""

# ruff: noqa: F401
from ppmn_fast._C.color_texture_maps import color_texture_maps
from ppmn_fast._C.library import compute_dtype, empty
from ppmn_fast._C.pointwise import pointwise_backward, pointwise_forward, pointwise_weights
from ppmn_fast._C.products import pack_weights
from ppmn_fast._C.pyramid_conv2d import convolve, input_grad, weight_grad
from ppmn_fast._C.spectral import (
    CHUNK_BYTES,
    add_pair_grads,
    add_weight_grad,
    multiply,
    transform,
    transform_pairs,
    transform_pool,
    transform_unpool,
    weight_spectrum,
)
