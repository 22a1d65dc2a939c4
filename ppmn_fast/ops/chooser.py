"""On a GPU, or a CPU with AMX, the first call of a shape races the kernels against PyTorch, and keeps the winner."""

import json
import math
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppmn_fast._C.backend import ON_LIBRARY
from ppmn_fast._C.recording import active
from ppmn_fast.files import cache_folder, write_json
from ppmn_fast.kernels.errors import LaunchError
from ppmn_fast.ops.backend import first_line, missing
from ppmn_fast.ops.dispatch import BY_NAME, Route, noted
from ppmn_fast.ops.known_routes import UNMEASURED, forget_routes

REFERENCE = Route("reference")
LEAST_GAIN = 1.05  # over PyTorch; less may be noise
Clock = Callable[[Callable[[], object]], float]
Function = Callable[..., Tensor]  # of a route, and then the inputs


class Problem(NamedTuple):
    """A call to measure. `name` holds everything but the batch size that decides its speed."""

    name: str
    batch: int
    function: Function
    inputs: Sequence[Tensor]

    @property
    def key(self) -> str:
        return f"{self.name}, up to {bucket(self.batch)}"

    def results(self, route: Route, dtype: torch.dtype | None = None) -> list[Tensor]:
        """The value, and the gradients that the real call will need. It leaves the real inputs' gradients alone."""
        wants_grad = [x.requires_grad and torch.is_grad_enabled() for x in self.inputs]
        inputs = [x.detach().to(dtype if x.is_floating_point() and dtype else x.dtype) for x in self.inputs]
        leaves = [x.requires_grad_() for x, wanted in zip(inputs, wants_grad) if wanted]
        # A caller's checkpoint must not count what the race saves.
        own_saves = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
        with own_saves, torch.autocast(inputs[0].device.type, enabled=False) if dtype else nullcontext():
            out = self.function(route, *inputs)
        return [out.detach(), *(torch.autograd.grad(out, leaves, torch.ones_like(out)) if leaves else ())]


def bucket(batch: int) -> int:
    """Batch sizes share a choice within a factor of four."""
    return min(4 ** math.ceil(math.log2(max(batch, 16)) / 2), 4096)


def call_seconds(device: torch.device, work: Callable[[], object]) -> float:
    """Seconds for a call among others, so that Python's share counts only where the GPU waits for it."""
    times, wait = [], torch.get_device_module(device).synchronize
    for _ in range(3):
        wait()
        start = time.perf_counter()
        for _ in range(4):
            work()
        wait()
        times.append((time.perf_counter() - start) / 4)
    return statistics.median(times)


def _errors(results: Sequence[Tensor], exact: Sequence[Tensor]) -> Tensor:
    return torch.stack([(x - truth).norm() / (truth.norm() + 1e-30) for x, truth in zip(results, exact)]).cpu()


def fault(problem: Problem, route: Route) -> str | None:
    """What is wrong with a route, if it raises or strays from the exact result much further than PyTorch does."""
    plain = problem.results(REFERENCE)
    exact = problem.results(REFERENCE, torch.float64 if plain[0].dtype == torch.float32 else torch.float32)
    try:
        errors = _errors(problem.results(route), exact)
    except torch.OutOfMemoryError:  # which says nothing of the kernel
        raise
    except Exception as error:  # whatever the compiler or the driver raises, the kernel is unusable
        return f"it raised {first_line(error)}"
    allowed = 4 * _errors(plain, exact) + 2 * max(torch.finfo(plain[0].dtype).eps, 2**-10)  # float32 may mean TF32
    return None if (errors <= allowed).all() else f"it is off by {errors.max():.1%}"


def _read(file: Path) -> dict[str, Route]:
    try:
        return {key: Route(*route) for key, route in json.loads(file.read_text()).items()}
    except (OSError, ValueError, TypeError, AttributeError):  # measuring again mends it
        return {}


def _passed_over(reason: str) -> Route:
    return Route("reference", f"the kernel is passed over: {reason}")


def _warn(name: str, reason: str | None) -> None:
    warnings.warn(f"a kernel is passed over for {name}: {reason}", stacklevel=3)


def _under_cudnn(key: str) -> str:
    """These settings change PyTorch's speed, so each has choices of its own."""
    cudnn: Any = torch.backends.cudnn
    return key + ", deterministic" * cudnn.deterministic + ", no TF32" * (cudnn.conv.fp32_precision != "tf32")


class Chooser:
    """Measures with `clock`, and keeps its choices in `file`."""

    def __init__(self, clock: Clock, file: Path) -> None:
        self.clock, self.file, self.choices = clock, file, _read(file)
        self._ready: dict[str, Route] = {}  # the choices that have run in this process
        self._run_file: Path | None = None
        self._run_choices: dict[str, Route] = {}
        self._lock = threading.RLock()

    def latest(self, name: str) -> Route | None:
        """The choice for the largest batch of a problem that has run."""
        found = (self._ready.get(_under_cudnn(f"{name}, up to {bucket(4**power)}")) for power in range(6, 1, -1))
        return next(filter(None, found), None)

    def known(self, problem: Problem) -> Route | None:
        return self._ready.get(_under_cudnn(problem.key))

    def choice(self, problem: Problem, candidates: Sequence[Route], may_measure: bool = True) -> Route:
        key = _under_cudnn(problem.key)
        with self._lock:
            if route := self.known(problem):
                return route
            if not may_measure or not problem.batch:
                return UNMEASURED
            if stored := self._run_choices.get(problem.key) or self.choices.get(key):
                route = self._started(problem, stored)
            elif all(x.detach().isfinite().all() for x in problem.inputs):
                route = self.choices[key] = self._raced_and_stored(problem, candidates)
            else:
                return UNMEASURED  # a diverged batch would condemn a sound kernel
            self._ready[key] = route
            self._pin(problem.key, route)
            return route

    def _pin(self, key: str, route: Route) -> None:
        if self._run_file and self._run_choices.get(key) != route:
            self._run_choices[key] = route
            write_json(self._run_file, self._run_choices)

    def _started(self, problem: Problem, stored: Route) -> Route:
        """Runs a stored winner once, gradients included, for the machine may have lost its compiler since."""
        try:
            if not stored.is_reference:
                problem.results(stored)
        except LaunchError as error:
            reason = f"it raised {first_line(error)}"
            _warn(problem.name, reason)
            return _passed_over(reason)
        except torch.OutOfMemoryError:  # the real call may need less
            pass
        return stored

    def _raced_and_stored(self, problem: Problem, candidates: Sequence[Route]) -> Route:
        """It stores only what was timed, since the next process may have more memory, or a compiler."""
        try:
            faults = {route: fault(problem, route) for route in candidates}
            for reason in set(filter(None, faults.values())):
                _warn(problem.name, reason)
            if all(faults.values()):
                return _passed_over(str(faults[candidates[0]]))
            route = self._race(problem, [route for route in candidates if not faults[route]])
        except torch.OutOfMemoryError:
            return Route("reference", "there was too little memory to measure the kernel")
        with suppress(OSError):  # a read-only cache costs only time
            write_json(self.file, _read(self.file) | {_under_cudnn(problem.key): route})
        return route

    def _race(self, problem: Problem, sound: Sequence[Route]) -> Route:
        seconds = {route: self.clock(lambda: problem.results(route)) for route in (REFERENCE, *sound)}  # noqa: B023
        best = min(sound, key=seconds.__getitem__)
        gain = seconds[REFERENCE] / seconds[best]
        reason = f"the kernel measured {gain:.2f} times PyTorch's speed"
        return best._replace(reason=reason) if gain >= LEAST_GAIN else Route("reference", reason)

    def pass_over(self, route: Route, reason: str) -> Route:
        """Gives up one of its choices, for the rest of this process and of a run."""
        instead = _passed_over(reason)
        with self._lock:
            for key in [key for key, chosen in self._ready.items() if chosen is route]:
                _warn(key, reason)
                self._ready[key] = instead
            for key in [key for key, chosen in self._run_choices.items() if chosen is route]:
                self._pin(key, instead)
        forget_routes()
        return instead

    @contextmanager
    def pinned(self, file: Path) -> Iterator[None]:
        """Repeats the choices in a run's own file, and adds new ones to it, so that a resumed run has the same bits."""
        outside = self._ready
        self._run_file, self._run_choices, self._ready = file, _read(file), {}
        forget_routes()
        try:
            yield
        finally:
            self._run_file, self._run_choices, self._ready = None, {}, outside
            forget_routes()


@cache
def chooser_for(device: torch.device) -> Chooser:
    if device.type == "cuda":
        card = torch.cuda.get_device_name(device).replace(" ", "-").replace("/", "-")
        hardware = card if missing("triton") else f"{card}-triton-{import_module('triton').__version__}"
    else:
        hardware = f"cpu-{torch.get_num_threads()}-threads"
    file = cache_folder() / f"choices-{hardware}-torch-{torch.__version__}-ppmn-{version('ppmn-fast')}.json"
    return Chooser(partial(call_seconds, device), file)


def describe(op: str, dtype: torch.dtype, inputs: Sequence[Tensor], *details: object, frozen: bool = False) -> str:
    """A problem's name."""
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    use = "training" if trains else "inference"
    return " ".join([op, str(dtype), *map(str, details), "frozen" if frozen else use])


@torch.compiler.assume_constant_result
def _measured_before(device: torch.device, name: str) -> tuple[str, str, str, int]:
    return (*(chooser_for(device).latest(name) or Route("reference", "this shape was not measured before compiling")),)


def measured(problem: Problem, candidates: Sequence[Route]) -> Route:
    """The fastest sound route. Nothing is measured during a capture or a compilation."""
    device = problem.inputs[0].device
    if torch.compiler.is_compiling():
        return Route(*_measured_before(device, problem.name))
    chooser = chooser_for(device)
    if route := chooser.known(problem):
        return route
    if device.type == "cpu":
        return chooser.choice(problem, candidates, not active.recording)
    with torch.cuda.device(device):
        return chooser.choice(problem, candidates, not torch.cuda.is_current_stream_capturing())


def run_or_pass_over(op: str, route: Route, device: torch.device, run: Callable[[Route], Tensor]) -> Tensor:
    """A real call can have a bias or a ReLU that its race lacked, and so a launch of its own that may fail."""
    try:
        return run(noted(op, route))
    except LaunchError as error:
        if route.reason == BY_NAME:
            raise
        instead = chooser_for(device).pass_over(route, f"it raised {first_line(error)}")
    return run(noted(op, instead))


def routes_to_race(backend: str, spectral: bool, shapes: int = 3) -> list[Route]:
    """`spectral` is whether that algorithm may pay, and `shapes` how many shapes of Triton's blocks the kernel has."""
    if backend == "cpp":
        plain, through_spectrum = [Route("cpp")], Route("cpp", algorithm="spectral", variant=ON_LIBRARY)
    else:
        plain = [Route("triton", algorithm="direct", variant=variant) for variant in range(shapes)]
        through_spectrum = Route("triton", algorithm="spectral")
    return [*plain, through_spectrum] if spectral else plain
