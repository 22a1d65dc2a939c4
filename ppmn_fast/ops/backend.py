"""What a back end offers, and why one cannot run here."""

import importlib
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ppmn_fast._C import color_texture_maps as cpp
from ppmn_fast._C import library
from ppmn_fast._C.backend import CppKernels
from ppmn_fast.kernels.fourier import Transform
from ppmn_fast.kernels.geometry import Branch, PairGrads, Pairs, Pooling

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
Branches = tuple[Branch, ...]


class ProductKernels(Protocol):
    """The launchers behind `pyramid_conv2d` and `fuse_pairs`. Each fills `out`. Channels come last.

    What is typed Any is the back end's own packing of a weight, which only it reads.
    """

    CHUNK_BYTES: int  # of spectra that are alive at once

    def compute_dtype(self, dtype: torch.dtype, *depths: int) -> torch.dtype: ...
    def empty(self, like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor: ...

    # The direct algorithm.
    def pack_weights(self, weights: Sequence[Tensor], dtype: torch.dtype, transposed: bool = False) -> Any: ...
    def convolve(
        self,
        sources: Sequence[Tensor],
        packed: Any,
        branches: Branches,
        out: Tensor,
        bias: Tensor | None,
        relu: bool,
        addend: Tensor | None,
    ) -> None: ...
    def input_grad(self, grad: Tensor, packed: Any, branches: Branches, out: Tensor) -> None: ...
    def weight_grad(self, grad: Tensor, sources: Sequence[Tensor], branches: Branches, out: Tensor) -> None: ...

    # The spectral algorithm.
    def weight_spectrum(
        self, matrix: Transform, weight: Tensor, dtype: torch.dtype, transposed: bool = False, images: float = ...
    ) -> Any: ...
    def transform(
        self,
        matrix: Transform,
        x: Tensor,
        out: Tensor,
        bias: Tensor | None = None,
        relu: bool = False,
        addend: Tensor | None = None,
    ) -> None: ...
    def multiply(self, spectrum: Tensor, weights: Any, out: Tensor) -> None: ...
    def add_weight_grad(self, matrix: Transform, grad: Tensor, spectrum: Tensor, out: Tensor) -> None: ...

    # Its first and last steps on pairs.
    def transform_pairs(self, matrix: Transform, pairs: Pairs, out: Tensor) -> None: ...
    def transform_pool(
        self, matrix: Transform, x: Tensor, bias: Tensor, pooling: Pooling, out: Tensor, winners: Tensor | None
    ) -> None: ...
    def transform_unpool(
        self, matrix: Transform, grad: Tensor, winners: Tensor, pooling: Pooling, out: Tensor
    ) -> None: ...
    def add_pair_grads(self, pairs: Pairs, grad: Tensor, sums: PairGrads) -> None: ...

    # A fusion layer with a 1x1 weight.
    def pointwise_weights(self, weight: Tensor, dtype: torch.dtype) -> Any: ...
    def pointwise_forward(
        self, pairs: Pairs, packed: Any, bias: Tensor, pooling: Pooling, out: Tensor, winners: Tensor | None
    ) -> None: ...
    def pointwise_backward(
        self, pairs: Pairs, weight: Tensor, pooling: Pooling, grad: Tensor, winners: Tensor, sums: PairGrads
    ) -> None: ...


class HistogramKernels(Protocol):
    def empty(self, like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor: ...
    def color_texture_maps(self, images: Tensor, radius: int, root: bool, out: Tensor) -> None: ...


@cache
def product_kernels(backend: str, variant: int = 0) -> ProductKernels:
    if backend == "triton":
        from ppmn_fast.kernels.triton_backend import TritonKernels  # optional, and slow to import

        return TritonKernels(variant)
    return CppKernels(variant)


def histogram_kernels(backend: str) -> HistogramKernels:
    from ppmn_fast.kernels import color_texture_maps as cupy

    return cupy if backend == "cupy" else cpp


class Backend(NamedTuple):
    device: str
    ops: tuple[str, ...]
    remedy: str  # if it does not load


_CUDA = (torch.version.cuda or "13").split(".")[0]
_PRODUCTS = ("pyramid_conv2d", "fuse_pairs")
_FOR_INFERENCE = ("max_pool", "pixels", "unit_rows", "scores", "code_products")
KERNELS = {
    "cpp": Backend(
        "cpu",
        (*_PRODUCTS, "color_texture_maps", "norm_pool", "norm_peaks", *_FOR_INFERENCE),
        "reinstall ppmn-fast with GCC or clang on the PATH",
    ),
    "triton": Backend("cuda", _PRODUCTS, "pip install triton"),
    "cupy": Backend("cuda", ("color_texture_maps",), f"pip install cupy-cuda{_CUDA}x, and remove any other CuPy"),
}
BACKENDS = ("auto", "reference", *KERNELS)


class BackendError(ValueError):
    """A back end that was asked for by name cannot run the call."""


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


@cache
def missing(backend: str) -> str | None:
    """Why a back end does not load, with the remedy."""
    try:
        if backend == "cpp":
            library.native()
        else:
            importlib.import_module(backend)
    except Exception as error:  # a CuPy built for another CUDA raises more than ImportError
        return f"it does not load ({first_line(error)}); {KERNELS[backend].remedy}"
    return None


@cache
def obstacle(op: str, backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a back end cannot run this call, or None if it can."""
    if op not in KERNELS[backend].ops:
        return f"{op} has only {', '.join(name for name in KERNELS if op in KERNELS[name].ops)} and reference"
    if dtype not in KERNEL_DTYPES and (backend, dtype) != ("cpp", torch.int8):
        return f"it takes float32, float16 or bfloat16, not {dtype}"
    if reason := missing(backend):
        return reason
    if backend == "cpp":
        return None if device.type == "cpu" else f"it needs CPU tensors, not {device}"
    if backend == "triton" and importlib.import_module("ppmn_fast.kernels.launching").INTERPRETED:
        return "Triton's interpreter is wrong in bfloat16; pass float16 or float32" if dtype == torch.bfloat16 else None
    if device.type != "cuda":
        other_way = " (or TRITON_INTERPRET=1)" if backend == "triton" else ""
        return f"it needs CUDA tensors, not {device}{other_way}"
    if backend == "triton" and torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an Ampere GPU or a later one"
    return None


def check_name(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")


def share(backend: str, op: str) -> str:
    """What a module's back end means for one of its ops."""
    return backend if backend not in KERNELS or op in KERNELS[backend].ops else "auto"


def check_module_backend(backend: str, ops: Sequence[str]) -> str:
    check_name(backend)
    if all(share(backend, op) != backend for op in ops):
        raise ValueError(f"no op of this module has a {backend} back end; pass backend='auto'")
    return backend
