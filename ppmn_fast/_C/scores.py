"""The last step of scoring on the CPU."""

import torch
from torch import Tensor

from ppmn_fast._C.library import address, empty, launch


def log_odds(
    logits: Tensor, cosines: Tensor | None, evidence: Tensor, weights: Tensor, ceiling: float, undecided: float
) -> Tensor:
    inputs = [None if x is None else x.float().contiguous() for x in (logits, cosines, evidence, weights)]
    out = empty(logits, *logits.shape, dtype=torch.float32)
    launch("log_odds", torch.float32, *map(address, inputs), ceiling, undecided, out.numel(), out.data_ptr())
    return out
