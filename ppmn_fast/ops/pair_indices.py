"""The indices of all pairs, probe by probe. Making them takes three launches, so those of small jobs are kept."""

from collections.abc import Hashable
from functools import lru_cache

import torch
from torch import Tensor

from ppmn_fast.ops.conventions import are_plain
from ppmn_fast.ops.recording import may_record, queue_of

MOST_KEPT_PAIRS = 4096


def _new_indices(probes: int, gallery: int, device: torch.device) -> tuple[Tensor, Tensor]:
    each = torch.arange(probes * gallery, device=device)
    return each // gallery, each % gallery


@lru_cache(maxsize=64)
def _kept_indices(probes: int, gallery: int, device: torch.device, queue: Hashable) -> tuple[Tensor, Tensor]:
    """Each stream has its own, so none reads them before they are written, or after they are freed."""
    with torch.inference_mode(False):  # or autograd could not save them
        return _new_indices(probes, gallery, device)


def all_pair_indices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Callers must not change them."""
    sizes = a.shape[0], b.shape[0], a.device
    # A recording would hold their addresses after the cache has dropped them.
    if may_record(a) and are_plain([a]) and sizes[0] * sizes[1] <= MOST_KEPT_PAIRS:
        return _kept_indices(*sizes, queue_of(a))
    return _new_indices(*sizes)
