"""Repeated calls of a frozen model as one launch: a CUDA graph on a GPU, and a list of C++ calls on a CPU."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from ppmn_fast.ops.recording import may_record, queue_of, record

MOST_SHAPES = 32
Function = Callable[..., Sequence[Tensor]]


class _Replay:
    """The first call runs plainly, and packs the weights. The second is recorded, and later ones replay that."""

    def __init__(self) -> None:
        self.calls, self.lock = 0, threading.Lock()
        self.run: Callable[[], object] | None = None

    def __call__(self, function: Function, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self.calls += 1
        if self.calls == 2:
            own = [x.clone() for x in inputs]
            self.run, outputs = record(lambda: function(*own), inputs[0].device)
            if self.run is None:
                return outputs
            self.inputs, self.outputs = own, outputs
        elif self.run is None:
            return function(*inputs)
        else:
            torch._foreach_copy_(self.inputs, list(inputs))
            self.run()
        return [x.clone() for x in self.outputs]


class Replays:
    """Calls a function that has no effect but its result, and that does the same for the same key and shapes."""

    def __init__(self) -> None:
        self._replays: OrderedDict[Hashable, _Replay] = OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, key: Hashable, function: Function, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if not may_record(inputs[0]):
            return function(*inputs)
        key = key, queue_of(inputs[0]), *[(x.shape, x.dtype) for x in inputs]
        with self._lock:
            replay = self._replays.get(key) or self._replays.setdefault(key, _Replay())
            self._replays.move_to_end(key)
            if len(self._replays) > MOST_SHAPES:
                self._replays.popitem(last=False)
        if not replay.lock.acquire(blocking=False):  # another thread has the buffers
            return function(*inputs)
        try:
            # Buffers made in inference mode could not be filled outside it.
            with torch.inference_mode(False), torch.no_grad():
                return replay(function, inputs)
        finally:
            replay.lock.release()
