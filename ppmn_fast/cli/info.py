"""`ppmn info`: each back end, checked against the reference."""

import platform
from collections.abc import Iterator
from importlib.metadata import version

import torch

from ppmn_fast.devices import pick_dtype
from ppmn_fast.ops.backend import KERNELS, missing, obstacle
from ppmn_fast.ops.checks import cpu_build, faults
from ppmn_fast.ops.chooser import chooser_for
from ppmn_fast.ops.policy import is_measured

FAILS = "FAILS"


def describe(device: torch.device) -> Iterator[str]:
    yield f"ppmn-fast {version('ppmn-fast')}, torch {torch.__version__}, Python {platform.python_version()}"
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU in use"
    build = "" if missing("cpp") else f", the {cpu_build()} build"
    yield f"{torch.get_num_threads()} CPU threads{build}; {gpu}"
    yield f"commands compute in {pick_dtype(device)}"
    yield "reference  works: every op, in plain PyTorch"
    for name, backend in KERNELS.items():
        place = torch.device("cpu") if name == "cpp" else device
        dtype = pick_dtype(place) if place.type == "cuda" else torch.float32
        if reason := obstacle(backend.ops[0], name, place, dtype):
            yield f"{name:10} unavailable: {reason}"
            continue
        for op, fault in faults(name, place, dtype):
            yield f"{name:10} " + (f"{FAILS}: {op}: {fault}" if fault else f"works: {op}")
    if device.type == "cuda" or is_measured("cpp", pick_dtype(device)):
        for problem, route in chooser_for(device).choices.items():
            yield f"{route.backend:10} chosen for {problem}: {route.reason}"
