"""Races ours against its peers on the same work, and prints the ratios."""

import json
import os
import platform
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for the peers too; torch reads it once

import pytest
import torch

from ppmn_fast.devices import keep_freed_memory, pick_device

DEVICE = pick_device()
RESULTS = defaultdict(dict)
ROUND_SECONDS, FEWEST_ROUNDS, MOST_ROUNDS = 0.5, 5, 40
# How far a peer's result may lie from ours, as a share of its spread. Gradients get more, for ReLU and the pools
# send one elsewhere when rounding tips a tie.
TOLERANCES = {"float32": 1e-3, "float16": 0.01, "bfloat16": 0.05, "int8": 0.3}
GRADIENT_TOLERANCES = {"float32": 0.03, "float16": 0.1, "bfloat16": 0.5}
NO_RESULT = ("copy", "scikit_image")  # peers that do other work


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the long cases too, and let the peers use torch.compile")
    parser.addoption("--results", type=Path, help="a JSON file to add the results to")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: runs only with --long")
    keep_freed_memory(-1)  # all of it, or one side would fault in again what another side freed
    torch._inductor.config.freezing = True
    torch._dynamo.config.recompile_limit = 64  # past it, a peer would quietly run eager


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.getoption("--long"):
        pytest.skip("needs --long")


def _finished(work):
    if DEVICE.type == "cpu":
        return work
    return lambda: (work(), torch.cuda.synchronize())


def _graphed(work):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph.replay


def _searched_graph(work):
    """cuDNN keeps each thread's first plan for a shape, so a peer searches in a thread that our side never uses."""

    grad = torch.is_grad_enabled()
    autocast = torch.autocast("cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"))

    def search():
        torch.set_grad_enabled(grad)
        with torch.autograd.set_multithreading_enabled(False), autocast, cudnn(benchmark=True):
            return _graphed(work)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(search).result()


def cudnn(**flags):
    return torch.backends.cudnn.flags(enabled=True, **flags) if DEVICE.type == "cuda" else nullcontext()


def _seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@pytest.fixture
def variants(request):
    """variants(function) is the function eager and, on a GPU or with --long, compiled."""
    torch.compiler.reset()
    torch.manual_seed(0)
    compiling = request.config.getoption("--long") or DEVICE.type == "cuda"
    return lambda function: [function] + [torch.compile(function, dynamic=False)] * compiling


def check_result(name, theirs, ours, precision, is_part):
    """A peer that does a part of the work gives the first rows of our result."""
    results = [x if isinstance(x, tuple | list) else [x] for x in (theirs, ours)]
    for number, (peer, mine) in enumerate(zip(results[0][: 1 if is_part else None], results[1])):
        peer = peer.double().flatten()
        mine = mine.double().flatten()[: len(peer) if is_part else None]
        spread = (mine - mine.mean()).norm() if len(mine) > 1 else mine.norm()
        allowed = (GRADIENT_TOLERANCES if number else TOLERANCES)[precision]
        assert (peer - mine).norm() <= allowed * spread, f"{name} is off by {(peer - mine).norm() / spread:.2%}"


def seconds_of_each(forms, enough=ROUND_SECONDS):
    """The fastest round of each form. They take turns, so that a slow spell of the machine falls on all of them."""
    times = {_finished(form): [] for form in forms}
    for turn in range(MOST_ROUNDS):
        for form, seen in times.items():
            if turn < FEWEST_ROUNDS or sum(seen) < enough:
                if seen and seen[-1] < 0.02:  # a short call would mostly measure the caches that the last side left
                    form()
                seen.append(_seconds(form))
    return {form: min(seen) for form, seen in zip(forms, times.values())}


@pytest.fixture
def race(benchmark):
    """race(table, case, ours, precision, peer=[forms], ...) checks each peer's result, and times its fastest form.

    `share` gives the part of the work that a slow peer does. On a GPU, `graphs` gives the peers a CUDA graph of each
    form and cuDNN's own search, while ours runs as a plain call does.
    """

    def run(table, case, ours, precision, share=None, graphs=True, **peers):
        share, (ours,) = share or {}, ours if isinstance(ours, list) else [ours]
        sides, results = {"ours": [ours]}, {}
        for name, given in peers.items():
            forms = list(given) if isinstance(given, list) else [given]
            results[name] = [form() for form in forms]
            sides[name] = forms + [_searched_graph(form) for form in forms if graphs and DEVICE.type == "cuda"]
        expected = ours()
        for name in results.keys() - NO_RESULT if precision else ():
            for result in results[name]:
                check_result(name, result, expected, precision, share.get(name, 1) < 1)
        results.clear()
        seconds = seconds_of_each([form for forms in sides.values() for form in forms])
        best = {name: min(map(seconds.get, forms)) / share.get(name, 1) for name, forms in sides.items()}
        RESULTS[table][case] = benchmark.extra_info[case] = best
        if not benchmark.group:  # which can time one function in a test
            benchmark.group = table
            benchmark.pedantic(_finished(ours), rounds=1)

    return run


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def note():
    """note(case, text) records a measurement that has no peer."""
    return lambda case, text: RESULTS["measurements"].update({case: text})


def machine():
    info = Path("/proc/cpuinfo")
    models = (
        [line.split(":")[1].strip() for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    name = (models or [platform.machine()])[0].replace("(R)", "")
    cpu = f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    hardware = f"{torch.cuda.get_device_name(DEVICE)}, Triton {version('triton')}" if DEVICE.type == "cuda" else cpu
    return f"{hardware}, torch {version('torch')}"


def pytest_terminal_summary(terminalreporter, config):
    from benchmarks.report import markdown

    terminalreporter.section(f"ratios on {machine()}")
    for table, cases in RESULTS.items():
        terminalreporter.write(f"\n{table}\n{markdown(cases)}")
    if path := config.getoption("--results"):
        stored = json.loads(path.read_text()) if path.exists() else {}
        for table, cases in RESULTS.items():
            stored.setdefault(machine(), {}).setdefault(table, {}).update(cases)
        path.write_text(json.dumps(stored, indent=1) + "\n")
