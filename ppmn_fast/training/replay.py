"""A training step as a CUDA graph: one launch in place of a thousand."""

import gc
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

WARM_UP = 3  # plain steps, in which kernels are tried and compiled and the optimisers make their state


def replays(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.distributed.is_initialized()


class Replayed:
    """Each call does `step` once. Its arguments, from any device, must keep their shapes.

    A step that waits for the GPU, as a few timm models do, cannot be a graph and stays plain.
    """

    def __init__(self, step: Callable[..., Tensor], device: torch.device) -> None:
        self.step, self.device, self.calls, self.waits = step, device, 0, False
        self.stream, self.graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
        self.inputs: list[Tensor] = []

    def __call__(self, *batch: Tensor) -> Tensor:
        self.inputs = self.inputs or [torch.empty_like(x, device=self.device) for x in batch]
        for target, x in zip(self.inputs, batch):
            target.copy_(x, non_blocking=True)
        self.calls += 1
        with torch.cuda.device(self.device):
            if self.calls == WARM_UP:
                self._watched()
            elif self.calls < WARM_UP or self.waits:
                self._plain()
            else:
                if self.calls == WARM_UP + 1:
                    self._capture()
                self.graph.replay()
        return self.result.clone()

    def _plain(self) -> None:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*capturable=True")
            self.result = self.step(*self.inputs)
        torch.cuda.current_stream().wait_stream(self.stream)

    def _watched(self) -> None:
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._plain()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        self.waits = any("synchronizing CUDA operation" in str(warning.message) for warning in caught)
        if self.waits:
            warnings.warn("the training step waits for the GPU, so it cannot replay as a CUDA graph", stacklevel=1)

    def _capture(self) -> None:
        """Records the step, and does not do it."""
        gc.collect()  # an older graph that was freed during the capture would spoil it
        with torch.cuda.graph(self.graph, stream=self.stream):
            self.result = self.step(*self.inputs)
