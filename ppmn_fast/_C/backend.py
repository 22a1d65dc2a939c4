"""The `cpp` back end: the launchers that ops/backend.py asks for."""

from ppmn_fast._C import library, pointwise, products, pyramid_conv2d, spectral
from ppmn_fast.kernels.library_products import LibraryProducts

ON_LIBRARY = 1  # as a route's `variant`: the spectral algorithm's products go to PyTorch


class CppKernels:
    CHUNK_BYTES = spectral.CHUNK_BYTES
    compute_dtype = staticmethod(library.compute_dtype)
    empty = staticmethod(library.empty)
    pack_weights = staticmethod(products.pack_weights)
    convolve = staticmethod(pyramid_conv2d.convolve)
    input_grad = staticmethod(pyramid_conv2d.input_grad)
    weight_grad = staticmethod(pyramid_conv2d.weight_grad)
    pointwise_weights = staticmethod(pointwise.pointwise_weights)
    pointwise_forward = staticmethod(pointwise.pointwise_forward)
    pointwise_backward = staticmethod(pointwise.pointwise_backward)
    transform = staticmethod(spectral.transform)
    transform_pairs = staticmethod(spectral.transform_pairs)
    transform_pool = staticmethod(spectral.transform_pool)
    transform_unpool = staticmethod(spectral.transform_unpool)
    add_pair_grads = staticmethod(spectral.add_pair_grads)

    def __init__(self, variant: int) -> None:
        owner = LibraryProducts(spectral.transform) if variant == ON_LIBRARY else spectral
        self.weight_spectrum, self.multiply = owner.weight_spectrum, owner.multiply
        self.add_weight_grad = owner.add_weight_grad
