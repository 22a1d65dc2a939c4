"""The `triton` back end: the launchers that ops/backend.py asks for."""

from functools import partial

from ppmn_fast.kernels import launching, pairs, pointwise, pyramid_conv2d, spectral
from ppmn_fast.kernels.library_products import LibraryProducts


class TritonKernels:
    """`blocks` numbers the shape of the products' blocks."""

    CHUNK_BYTES = spectral.CHUNK_BYTES
    compute_dtype = staticmethod(launching.compute_dtype)
    empty = staticmethod(launching.empty)
    pack_weights = staticmethod(pyramid_conv2d.pack_weights)
    pointwise_weights = staticmethod(pointwise.pointwise_weights)
    transform = staticmethod(spectral.transform)
    transform_pairs = staticmethod(spectral.transform_pairs)
    transform_pool = staticmethod(spectral.transform_pool)
    transform_unpool = staticmethod(spectral.transform_unpool)
    add_pair_grads = staticmethod(pairs.add_pair_grads)

    def __init__(self, blocks: int) -> None:
        products = LibraryProducts(spectral.transform)
        self.weight_spectrum, self.multiply = products.weight_spectrum, products.multiply
        self.add_weight_grad = products.add_weight_grad
        self.convolve = partial(pyramid_conv2d.convolve, blocks=blocks)
        self.input_grad = partial(pyramid_conv2d.input_grad, blocks=blocks)
        self.weight_grad = partial(pyramid_conv2d.weight_grad, blocks=blocks)
        self.pointwise_forward = partial(pointwise.pointwise_forward, blocks=blocks)
        self.pointwise_backward = partial(pointwise.pointwise_backward, blocks=blocks)
