"""Which back end runs a call, and why the others cannot."""

import importlib
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ppmn_fast._C import library

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Kernels(NamedTuple):
    """A back end's launchers, the type of device that they run on, and what to do if they do not load."""

    module: str
    device: str
    remedy: str


_CUDA = (torch.version.cuda or "13").split(".")[0]
KERNELS = {
    "cpp": Kernels("ppmn_fast._C.backend", "cpu", "reinstall ppmn-fast with GCC on the PATH"),
    "triton": Kernels("ppmn_fast.kernels.triton_backend", "cuda", "pip install triton"),
    "cupy": Kernels(
        "ppmn_fast.kernels.color_texture_maps", "cuda", f"pip install cupy-cuda{_CUDA}x, and remove any other CuPy"
    ),
}
BACKENDS = ("auto", "reference", *KERNELS)


class Op(NamedTuple):
    """An op's kernel back ends, and a small fixed problem that any of them can be tried on."""

    backends: tuple[str, ...]
    trial: Callable[[str, torch.device, torch.dtype], list[Tensor]]
    multiplies: bool = False  # and so competes with oneDNN's products on a CPU


OPS: dict[str, Op] = {}
_last_used: dict[str, str] = {}
_trial_failures: dict[tuple[str, str, torch.device, torch.dtype], str | None] = {}


class BackendError(ValueError):
    """A back end that was asked for by name cannot run the call."""


def last_backends() -> dict[str, str]:
    """The back end that each op was last given. Compiled code chooses when it is traced."""
    return dict(_last_used)


@torch.compiler.assume_constant_result  # so that compiled code has no guard on the dictionary
def record(op: str, backend: str) -> None:
    _last_used[op] = backend


@cache
def kernels_of(backend: str) -> ModuleType:
    return importlib.import_module(KERNELS[backend].module)


@cache
def missing(backend: str) -> str | None:
    """Why a back end does not load, with the remedy."""
    try:
        if backend == "cpp":
            library.native()
        else:
            importlib.import_module(backend)
        kernels_of(backend)
    except Exception as error:  # a CuPy built for another CUDA raises more than ImportError
        return f"it does not load ({_first_line(error)}); {KERNELS[backend].remedy}"
    return None


def obstacle(op: str, backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a back end cannot run this call, or None if it can."""
    if backend not in OPS[op].backends:
        return f"{op} has only {', '.join(OPS[op].backends)} and reference"
    if dtype not in KERNEL_DTYPES:
        return f"it takes float32, float16 or bfloat16, not {dtype}"
    if reason := missing(backend):
        return reason
    if backend == "cpp":
        return None if device.type == "cpu" else f"it needs CPU tensors, not {device}"
    if backend == "triton" and kernels_of(backend).INTERPRETED:
        return "Triton's interpreter is wrong in bfloat16; pass float16 or float32" if dtype == torch.bfloat16 else None
    if device.type != "cuda":
        return f"it needs CUDA tensors, not {device}" + " (or TRITON_INTERPRET=1)" * (backend == "triton")
    if backend == "triton" and torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an Ampere GPU or a later one"
    return None


def trial_failure(op: str, backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Runs a kernel against the reference, once for each process, and says what went wrong."""
    key = op, backend, device, dtype
    if key not in _trial_failures:
        # A new thread is free of the caller's no_grad, autocast and tracing.
        with ThreadPoolExecutor(1) as pool:
            _trial_failures[key] = pool.submit(_try, *key).result()
    return _trial_failures[key]


def _try(op: str, backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    try:
        results = zip(OPS[op].trial(backend, device, dtype), OPS[op].trial("reference", device, dtype))
        errors = torch.stack([(ours.float() - plain.float()).norm() / plain.float().norm() for ours, plain in results])
    except Exception as error:  # whatever the compiler or the driver raises, the kernel is unusable
        return f"its trial raised {_first_line(error)}"
    allowed = 8 * max(torch.finfo(dtype).eps, 2**-10)  # float32 may mean TF32
    return None if errors.max() <= allowed else f"its trial is off by {errors.max():.1%}"


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


def _usable_by_auto(op: str, backend: str, device: torch.device, dtype: torch.dtype) -> bool:
    if obstacle(op, backend, device, dtype):
        return False
    if backend == "cpp":
        # oneDNN has the faster product where it can use AMX, and where we have no vector build.
        outclassed = library.instruction_set() == "portable" or (
            dtype == torch.bfloat16 and "amx" in library.cpu_features()
        )
        return not (OPS[op].multiplies and outclassed)
    untried = (op, backend, device, dtype) not in _trial_failures
    if untried and torch.cuda.is_current_stream_capturing():
        return False
    failure = trial_failure(op, backend, device, dtype)
    if failure and untried:
        warnings.warn(f"{op} passes over the {backend} back end: {failure}", stacklevel=2)
    return not failure


@torch.compiler.assume_constant_result
def choose(op: str, backend: str, device: torch.device, dtype: torch.dtype, worthwhile: bool = True) -> str:
    """The back end for a call. `worthwhile` is the op's word on whether a kernel pays at this size."""
    check_name(backend)
    if backend == "auto":
        candidates = (name for name in OPS[op].backends if worthwhile and KERNELS[name].device == device.type)
        return next((name for name in candidates if _usable_by_auto(op, name, device, dtype)), "reference")
    if backend != "reference" and (reason := obstacle(op, backend, device, dtype)):
        raise BackendError(f"{op} cannot run on the {backend} back end: {reason}")
    return backend


def check_name(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")


def share(backend: str, op: str) -> str:
    """What a module's back end means for one of its ops."""
    return backend if backend == "reference" or backend in OPS[op].backends else "auto"


def check_module_backend(backend: str, ops: Iterable[str]) -> str:
    check_name(backend)
    if all(share(backend, op) != backend for op in ops) and backend != "auto":
        raise ValueError(f"no op of this module has a {backend} back end; pass backend='auto'")
    return backend
