"""Recording a function's launches on either kind of device, to run them again on the same buffers."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ppmn_fast._C import library, recording
from ppmn_fast.ops.backend import missing
from ppmn_fast.ops.dispatch import is_transformed, listening

Work = Callable[[], Sequence[Tensor]]


def may_record(x: Tensor) -> bool:
    """Not while something else is following the calls, for a replay makes none."""
    if torch.compiler.is_compiling() or is_transformed() or listening.listener:
        return False
    if x.is_cuda:
        return not torch.cuda.is_current_stream_capturing()
    return x.is_cpu and not missing("cpp") and not torch._C._len_torch_dispatch_stack()


def queue_of(x: Tensor) -> int:
    """What a launch on this tensor runs on: a GPU's stream, or a number of CPU threads."""
    return torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else torch.get_num_threads()


def _captured(work: Work, device: torch.device) -> tuple[torch.cuda.CUDAGraph, Sequence[Tensor]] | None:
    graph = torch.cuda.CUDAGraph()
    try:
        with (
            torch.cuda.device(device),
            torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
        ):
            return graph, work()
    except RuntimeError:  # a few backbones wait for the GPU, which a graph cannot hold
        return None


def record(work: Work, device: torch.device) -> tuple[Callable[[], object] | None, Sequence[Tensor]]:
    """Does the work. Returns what runs it again, or None if nothing can, and the outputs that it fills."""
    if device.type == "cpu":
        with recording.recorded() as noted:
            outputs = work()
        return noted.replayer(library.native().in_turn) if noted.repeatable else None, outputs
    captured = _captured(work, device)
    if captured is None:
        return None, work()
    graph, outputs = captured
    graph.replay()  # a capture runs nothing
    return graph.replay, outputs
