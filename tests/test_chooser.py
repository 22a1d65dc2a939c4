"""The choice by measurement, with a made-up clock and made-up kernels."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ppmn_fast.kernels.errors import LaunchError
from ppmn_fast.ops.chooser import Chooser, Problem
from ppmn_fast.ops.dispatch import Route
from ppmn_fast.ops.known_routes import UNMEASURED, remembered

SECONDS = {"reference": 10, "slow": 20, "level": 9.9, "fast": 5, "wrong": 1, "wrong gradient": 1, "raises": 1}


class Bench:
    """A kernel is named for how it behaves, and the clock reads the last one's time from SECONDS."""

    def __init__(self, file, has_no_compiler=False):
        self.timed, self.chooser, self.has_no_compiler = 0, Chooser(self.clock, file), has_no_compiler

    def fail(self, grad):
        raise LaunchError("no C compiler")

    def clock(self, work):
        work()
        self.timed += 1
        return SECONDS[self.last]

    def function(self, route, x):
        self.last = route.backend
        if route.backend == "raises":
            raise RuntimeError("out of shared memory")
        if route.backend == "fast" and self.has_no_compiler and x.requires_grad:
            x.register_hook(self.fail)
        if route.backend == "too large":
            raise torch.OutOfMemoryError
        return {"wrong": x * x + 1, "wrong gradient": x * x.detach()}.get(route.backend, x * x)

    def choice(self, *names, batch=100, x=None, **options):
        x = torch.randn(8, requires_grad=True) if x is None else x
        route = self.chooser.choice(Problem("square", batch, self.function, [x]), list(map(Route, names)), **options)
        assert x.grad is None
        return route


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path / "choices.json")


@pytest.mark.parametrize(
    ("names", "winner"), [(["slow", "fast"], "fast"), (["slow"], "reference"), (["level"], "reference")]
)
def test_a_kernel_must_clearly_beat_pytorch(bench, names, winner):
    route = bench.choice(*names)
    assert route.backend == winner
    assert f"{10 / SECONDS[names[-1]]:.2f} times" in route.reason


@pytest.mark.parametrize(
    ("name", "reason"), [("wrong", "off by"), ("wrong gradient", "off by 50"), ("raises", "shared memory")]
)
def test_a_faulty_kernel_is_passed_over_with_its_reason(bench, name, reason):
    with pytest.warns(UserWarning, match=reason):
        assert bench.choice(name, "fast").backend == "fast"
        alone = bench.choice(name, batch=1)
    assert alone.backend == "reference"
    assert reason in alone.reason


def test_batch_sizes_share_a_choice_and_the_next_process_reads_it(bench):
    first = bench.choice("fast", batch=65)
    later = Bench(bench.chooser.file)
    assert (bench.choice("fast", batch=256), later.choice("fast"), bench.timed, later.timed) == (first, first, 2, 0)
    bench.chooser.file.write_text("{")
    assert Bench(bench.chooser.file).choice("fast") == first


def test_nothing_is_measured_during_a_capture_or_on_nan(bench):
    assert bench.choice("fast", may_measure=False).backend == "reference"
    assert bench.choice("fast", x=torch.tensor([torch.nan])).backend == "reference"
    assert (bench.timed, bench.choice("fast").backend) == (0, "fast")


def test_a_lack_of_memory_is_not_held_against_a_kernel(bench):
    assert "too little memory" in bench.choice("too large").reason
    bench.choice("fast", batch=1)
    assert Bench(bench.chooser.file).choice("fast").backend == "fast"


def test_a_missing_compiler_costs_only_the_process_that_lacks_it(bench):
    with pytest.warns(UserWarning, match="no C compiler"):
        assert Bench(bench.chooser.file, has_no_compiler=True).choice("fast").is_reference
    assert Bench(bench.chooser.file).choice("fast").backend == "fast"
    broken = Bench(bench.chooser.file, has_no_compiler=True)
    assert broken.chooser.latest("square") is None  # compiled code must not trust it unseen
    with pytest.warns(UserWarning, match="no C compiler"):
        assert broken.choice("fast").is_reference
    assert Bench(bench.chooser.file).choice("fast").backend == "fast"


def test_a_run_keeps_a_winner_that_it_gave_up(bench, tmp_path):
    with bench.chooser.pinned(tmp_path / "run.json"), pytest.warns(UserWarning, match="it broke"):
        winner = bench.choice("fast")
        in_two_threads = [bench.chooser.pass_over(winner, "it broke") for _ in range(2)]
    resumed = Bench(bench.chooser.file)
    with resumed.chooser.pinned(tmp_path / "run.json"):
        assert in_two_threads == [resumed.choice("fast")] * 2
        assert resumed.choice("fast").is_reference


def test_deterministic_cudnn_has_its_own_choices(bench, monkeypatch):
    assert bench.choice("slow").is_reference
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert bench.choice("fast").backend == "fast"


def test_a_race_inside_a_checkpoint_leaves_it_whole(bench):
    x = torch.randn(8, requires_grad=True)
    out = checkpoint(lambda x: bench.function(bench.choice("fast", x=x), x), x, use_reentrant=False)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], 2 * x)
    assert bench.choice("slow").backend == "fast"


def test_a_resumed_run_repeats_its_own_choices(bench, tmp_path):
    with bench.chooser.pinned(tmp_path / "run.json"):
        assert bench.choice("slow").backend == "reference"
    elsewhere = Bench(tmp_path / "other.json")
    with elsewhere.chooser.pinned(tmp_path / "run.json"):
        assert elsewhere.choice("fast").backend == "reference"
    assert elsewhere.choice("fast").backend == "fast"


def test_a_route_is_remembered_until_a_run_pins_its_own(bench, tmp_path):
    routes = iter([UNMEASURED, Route("first"), Route("other shape"), Route("training"), Route("pinned")])

    def route_of(x):
        return remembered([x], "square", lambda: next(routes)).backend

    assert [route_of(torch.randn(2)) for _ in range(3)] == ["reference", "first", "first"]
    assert (route_of(torch.randn(3)), route_of(torch.randn(2, requires_grad=True))) == ("other shape", "training")
    with bench.chooser.pinned(tmp_path / "run.json"):
        assert route_of(torch.randn(2)) == "pinned"
