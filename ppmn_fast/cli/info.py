"""`ppmn info`: each back end, tried against the reference."""

import platform
from collections.abc import Iterator
from importlib.metadata import version

import torch

from ppmn_fast._C import library
from ppmn_fast.devices import pick_dtype
from ppmn_fast.ops.backends import KERNELS, OPS, missing, obstacle, trial_failure

FAILS = "FAILS"


def describe(device: torch.device) -> Iterator[str]:
    yield f"ppmn-fast {version('ppmn-fast')}, torch {torch.__version__}, Python {platform.python_version()}"
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU in use"
    build = "" if missing("cpp") else f", the {library.instruction_set()} build"
    yield f"{torch.get_num_threads()} CPU threads{build}; {gpu}; commands compute in {pick_dtype(device)}"
    yield "reference  works: every op, in plain PyTorch"
    for backend in KERNELS:
        place = torch.device("cpu") if backend == "cpp" else device
        dtype = pick_dtype(place) if place.type == "cuda" else torch.float32
        ops = [name for name, op in OPS.items() if backend in op.backends]
        if reason := obstacle(ops[0], backend, place, dtype):
            yield f"{backend:10} unavailable: {reason}"
            continue
        for op in ops:
            failure = trial_failure(op, backend, place, dtype)
            yield f"{backend:10} " + (f"{FAILS}: {op}: {failure}" if failure else f"works: {op}")
