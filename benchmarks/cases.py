"""Inputs for the benchmarks."""

from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks.conftest import DEVICE
from ppmn_fast import PPMN
from ppmn_fast.devices import pick_dtype
from ppmn_fast.training.start import MODELS

GPU = DEVICE.type == "cuda"
DTYPE = pick_dtype(DEVICE)  # what the commands compute in; a processor that emulates bfloat16 is not timed in it
DTYPES = ["bfloat16", "float16"] if GPU else list(dict.fromkeys([str(DTYPE).removeprefix("torch."), "float32"]))
THREADS = [None] if GPU else sorted({1, max(torch.get_num_threads() // 2, 1)})  # beside the machine's own count
FAST_MODEL = MODELS["fast"]


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def placed(thing, dtype):
    return thing.to(DEVICE, getattr(torch, dtype), memory_format=torch.channels_last)


def maps(count, channels, dtype, size=(10, 5)):
    return placed(torch.randn(count, channels, *size), dtype)


def pictures(count):
    return torch.randint(256, (count, 160, 80, 3), dtype=torch.uint8, device=DEVICE).permute(0, 3, 1, 2)


def model(**config):
    return PPMN(pretrained=False, **config).to(DEVICE, memory_format=torch.channels_last).eval()


def peak_bytes(work):
    if GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = sorted(
        (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return torch.tensor([event.nbytes() for event in events]).cumsum(0).max().item()


def peak_resident_bytes(status=None):
    """From a process's /proc status, or this one's. getrusage would start from its parent's peak."""
    return 1024 * int((status or Path("/proc/self/status").read_text()).split("VmHWM:")[1].split()[0])


def calls(functions, *arguments):
    return [partial(function, *arguments) for function in functions]


def with_backward(work, inputs):
    """The work, and the gradients of `inputs` for a fixed gradient of its result."""
    kept = []

    def both():
        out = work()
        if not kept:
            kept.append(torch.randn_like(out))
        return torch.autograd.grad(out, inputs, kept[0])

    return both
