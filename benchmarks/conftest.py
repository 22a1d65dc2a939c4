"""Races ours against its peers on the same work, and prints the ratios."""

import json
import os
import platform
import time
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for the peers too; torch reads it once

import pytest
import torch

from ppmn_fast.devices import keep_freed_memory, pick_device

DEVICE = pick_device()
RESULTS = defaultdict(dict)
ROUND_SECONDS, MOST_ROUNDS = 0.5, 40
LONG_SECONDS = 60  # a job this long has little warm-up to leave out, so ours runs once


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the long cases too, and let the peers use torch.compile")
    parser.addoption("--results", type=Path, help="a JSON file to add the results to")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: runs only with --long")
    keep_freed_memory(-1)  # all of it, or one side would fault in again what another side freed
    torch.backends.cudnn.benchmark = True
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


@pytest.fixture
def race(benchmark):
    """race(table, case, ours, peer=[forms], ...) times each side by its fastest form and its fastest round.

    `share` gives the part of the work that a slow peer does. `graphs` adds a CUDA graph of each form.
    """

    def run(table, case, ours, share=None, graphs=True, **peers):
        sides = {
            name: list(forms) if isinstance(forms, list) else [forms] for name, forms in {"ours": ours, **peers}.items()
        }
        for name, forms in sides.items():
            forms += [_graphed(form) for form in forms if graphs and DEVICE.type == "cuda" and name != "as_written"]
            forms[:] = [_finished(form) for form in forms]
        first = {form: _seconds(form) for forms in sides.values() for form in forms}
        times = {form: [seconds] for form, seconds in first.items()}
        once = [form for form in sides["ours"] if first[form] > LONG_SECONDS]
        # Sides take turns, so that a slow spell of the machine falls on all of them.
        for turn in range(MOST_ROUNDS):
            for form, seen in ((form, seen) for form, seen in times.items() if form not in once):
                if turn < 1 or (turn < 3 and min(seen) < 2 * ROUND_SECONDS) or sum(seen[1:]) < ROUND_SECONDS:
                    seen.append(_seconds(form))
        best = {
            name: min(min(times[form]) for form in forms) / (share or {}).get(name, 1) for name, forms in sides.items()
        }
        RESULTS[table][case] = benchmark.extra_info["seconds"] = best
        benchmark.group = table
        if not once:
            fastest = min(sides["ours"], key=lambda form: min(times[form]))
            benchmark.pedantic(fastest, rounds=1 if best["ours"] > 0.2 else 5)

    return run


@pytest.fixture
def threads(request):
    """Runs a case on that many threads, or None for the machine's count. Its value ends the case's name."""
    before = torch.get_num_threads()
    torch.set_num_threads(request.param or before)
    yield f", threads: {request.param}" if request.param else ""
    torch.set_num_threads(before)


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
