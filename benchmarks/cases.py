"""Inputs for the benchmarks."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks import peers
from benchmarks.conftest import DEVICE
from ppmn_fast import read_pictures, set_backend
from ppmn_fast.data.synthetic import draw_person
from ppmn_fast.devices import pick_dtype
from tests import checks

GPU = DEVICE.type == "cuda"
DTYPE = pick_dtype(DEVICE)  # what the commands compute in; a processor that emulates bfloat16 is not timed in it
DTYPES = ["bfloat16", "float16"] if GPU else list(dict.fromkeys([str(DTYPE).removeprefix("torch."), "float32"]))
PRECISIONS = DTYPES if GPU else [*DTYPES, "int8"]
DEFAULT = checks.DEFAULT
HEADS = {"paper": {}, "light": {"widths": (256, 128, 128), "fused_channels": 256, "fusion_kernel": 1, "pool": 2}}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def placed(thing, dtype):
    return thing.to(DEVICE, getattr(torch, dtype), memory_format=torch.channels_last)


def maps(count, channels, dtype, size=(10, 5)):
    return placed(torch.randn(count, channels, *size), dtype)


def pictures(count):
    return read_pictures([draw_person(person, "east", 0) for person in range(count)]).to(DEVICE)


def model(**config):
    """The same weights on every call."""
    return checks.built(**config).to(DEVICE, memory_format=torch.channels_last)


def plain_model(**config):
    """The same model with no kernel of ours, and with the fastest plain histograms."""
    net = set_backend(model(**config), "reference")
    if "ctm" in net.streams:
        finish = torch.sqrt if net.config.refined else lambda x: x
        net.streams["ctm"].trunk.inputs = lambda images, dtype: finish(peers.histograms_in_a_model(images)).to(dtype)
    return net


def on_each_backend(module):
    return module, set_backend(copy.deepcopy(module), "reference")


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
    """The work's result, then the gradients of `inputs` for a fixed gradient of it."""
    kept = []

    def both():
        out = work()
        if not kept:
            values = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
            kept.append(torch.empty_like(out).copy_(values))
        return out.detach(), *torch.autograd.grad(out, inputs, kept[0])

    return both
