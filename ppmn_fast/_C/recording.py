"""Like a CUDA graph on a CPU: a function's launches, noted once with their addresses and then run without Python."""

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Step = Callable[[], object]
FROM_INDICES = ("floor_divide", "remainder")  # how the indices of all pairs are made from a range
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty"}
# Our own network's ops, as functions that take `out=`. A replay has to copy any other op's result.
WRITES_TO_OUT: dict[object, Callable[..., Tensor]] = {
    torch.ops.aten.cat.default: torch.cat,
    torch.ops.aten.mm.default: torch.mm,
    torch.ops.aten.mul.Tensor: torch.mul,
    torch.ops.aten.sub.Tensor: torch.sub,
}
MOST_COPIED_BYTES = 16 << 20  # past this, those copies cost more than Python does


def _memory(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _is_view_of(out: Tensor | list[Tensor], x: Tensor) -> bool:
    """Some ops give a view when they can, and else a copy."""
    first = out[0] if isinstance(out, list) else out
    return _memory(first) == _memory(x)


def _run_into(out: Tensor, op: Any, arguments: Any, options: Any) -> None:
    out.copy_(op(*arguments, **options))


class Recording(TorchDispatchMode):
    """Notes our launches, and the PyTorch ops between them. It owns every buffer that they touch."""

    def __init__(self) -> None:
        super().__init__()
        self.repeatable, self._copied_bytes = True, 0
        self._steps: list[Step] = []
        self._kept: list[object] = []
        # The memory of ranges and of what follows from them, which are the same on every call.
        self._indices: set[int] = set()
        self._spare: dict[int, list[np.ndarray]] = defaultdict(list)

    def add_launch(self, launch: Step, tables: object) -> None:
        self._steps.append(launch)
        self._kept.append(tables)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A buffer is used again once its tensor has died, so a replay stays in the cache as a plain call does."""
        size = math.prod(shape) * dtype.itemsize
        block = self._spare[size].pop() if self._spare[size] else np.empty(size + 64, np.uint8)
        self._kept.append(block)
        aligned = block[-block.ctypes.data % 64 :][:size]
        weakref.finalize(aligned, self._spare[size].append, block)
        return torch.frombuffer(aligned, dtype=dtype).view(shape)

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        out, name = op(*arguments, **(options or {})), op.overloadpacket.__name__
        if not self.repeatable or torch.Tag.inplace_view in op.tags:
            self.repeatable = False
        elif op._schema.is_mutable:
            self._steps.append(partial(op, *arguments, **(options or {})))
            self.repeatable &= not isinstance(out, Tensor) or _memory(out) not in self._indices
        elif name in ALLOCATIONS:
            self._kept.append(out)
        elif op.is_view and _is_view_of(out, arguments[0]):
            pass
        elif name == "arange" or (name in FROM_INDICES and self._are_constant(arguments)):
            self._indices.add(_memory(out))
            self._kept.append(out)
        elif op in WRITES_TO_OUT:
            self._steps.append(partial(WRITES_TO_OUT[op], *arguments, **(options or {}), out=out))
        elif isinstance(out, Tensor):
            self._steps.append(partial(_run_into, out, op, arguments, options or {}))
            self._copied_bytes += out.nbytes
            self.repeatable = self._copied_bytes <= MOST_COPIED_BYTES
        elif op is not torch.ops.aten.promote_types.default:  # a value that Python may branch on, or several results
            self.repeatable = False
        return out

    def _are_constant(self, arguments: Any) -> bool:
        return all(_memory(x) in self._indices for x in arguments if isinstance(x, Tensor))

    def replayer(self, in_turn: Callable[[list[Step]], Step]) -> Step:
        """`in_turn` joins a run of launches into one call."""
        steps: list[Step] = []
        for is_python, group in groupby(self._steps, lambda step: isinstance(step, partial)):
            run = list(group)
            steps += run if is_python else [in_turn(run)]
        return partial(self._replay, steps)

    def _replay(self, steps: list[Step]) -> None:
        for step in steps:
            step()


class _Active(threading.local):
    recording: Recording | None = None


active = _Active()


@contextmanager
def recorded() -> Iterator[Recording]:
    active.recording = recording = Recording()
    try:
        with recording:
            yield recording
    finally:
        active.recording = None
