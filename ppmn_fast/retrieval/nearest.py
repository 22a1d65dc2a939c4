"""Finding the embeddings with the highest cosines."""

import threading
from collections.abc import Iterable

import torch
from torch import Tensor

from ppmn_fast.batching import spans
from ppmn_fast.ops import policy
from ppmn_fast.ops.code_products import code_products, has_kernel

PART_ROWS = 1 << 16  # embeddings that are compared at once, when they are in memory
CODED_ROWS = 1024  # that are rounded at once, within the cache
LARGEST_CODE, LARGEST_PROBE_CODE = 127, 1 << 14  # 512 such products fit int32
HALF_ROUNDING = 2**-10  # more than float16 can move a cosine


def best(parts: Iterable[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """Each probe's highest scores and their numbers, from scores [Q, n] that come in parts."""
    kept_scores, kept_numbers, start = [], [], 0
    for part in parts:
        scores, places = part.topk(min(count, part.shape[1]), 1)
        kept_scores.append(scores)
        kept_numbers.append(places + start)
        start += part.shape[1]
        if len(kept_scores) > 64:
            kept_scores, kept_numbers = ([x] for x in merged(kept_scores, kept_numbers, count))
    return merged(kept_scores, kept_numbers, count)


def merged(scores: list[Tensor], numbers: list[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """The highest scores of all these parts, and their numbers. Among ties, lower numbers come first."""
    in_order, order = torch.cat(numbers, 1).sort(1)
    ranked, order = torch.cat(scores, 1).gather(1, order).sort(dim=1, descending=True, stable=True)
    return ranked[:, :count], in_order.gather(1, order[:, :count])


def _cosines(probes: Tensor, part: Tensor) -> Tensor:
    if len(probes) == 1 and part.is_cpu:  # widening the gallery would cost more than the product
        return torch.mv(part, probes[0].to(part.dtype))[None].float()
    return probes @ part.float().T


def nearest_in_parts(probes: Tensor, parts: Iterable[Tensor], count: int) -> Tensor:
    """The numbers, [Q, count], of each probe's nearest among embeddings that come in parts."""
    return best((_cosines(probes, part) for part in parts), count)[1]


class Resident:
    """Embeddings that stay in memory, in float16.

    Reading them is most of one probe's search. So among many, an 8-bit copy first rules out those that are too far.
    """

    def __init__(self, values: Tensor, backend: str) -> None:
        self.values, self.backend = values, backend
        self._single_probes, self._lock = 0, threading.Lock()
        self._copy: tuple[Tensor, Tensor] | None = None

    def nearest(self, probes: Tensor, count: int) -> Tensor:
        self._single_probes += len(probes) == 1
        objection = policy.against_code_products(len(self.values), self._single_probes)
        if len(probes) > 1 or not has_kernel(self.values.device, self.backend, objection):
            return nearest_in_parts(probes, self.values.split(PART_ROWS), count)
        numbers = self.contenders(probes[0], count).split(CODED_ROWS)
        cosines = [_cosines(probes, self.values[part]) for part in numbers]
        return merged(cosines, [part[None] for part in numbers], count)[1]

    def contenders(self, probe: Tensor, count: int) -> Tensor:
        """The numbers of the rows that may be among the `count` nearest, however each value was rounded."""
        codes, steps = self._coded()
        probe_codes, probe_step = _rounded(probe := probe.half().float(), LARGEST_PROBE_CODE)
        rough = code_products(codes, probe_codes.short(), self.backend).float() * probe_step
        # Each value is off by half a step at most. Like `rough`, this is counted in a row's own steps.
        doubt = (probe.abs().sum() + len(probe) * LARGEST_CODE * probe_step) / 2
        surely_reached = ((rough - doubt) * steps).topk(min(count, len(steps))).values[-1]
        is_ruled_out = (rough + doubt) * steps < surely_reached - 2 * HALF_ROUNDING
        return (~is_ruled_out).nonzero()[:, 0]

    def _coded(self) -> tuple[Tensor, Tensor]:
        with self._lock:
            if self._copy is None:
                codes = torch.empty_like(self.values, dtype=torch.int8)
                steps = self.values.new_empty(len(codes), dtype=torch.float32)
                for part in spans(len(codes), CODED_ROWS):
                    codes[part], steps[part] = _rounded(self.values[part].float(), LARGEST_CODE)
                self._copy = codes, steps
            return self._copy


def _rounded(rows: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """Whole numbers up to `largest`, and each row's step."""
    steps = (rows.abs().amax(-1) / largest).clamp(min=1e-20)
    return (rows / steps[..., None]).round_(), steps
