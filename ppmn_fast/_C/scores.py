"""The small steps of scoring on the CPU."""

import torch
from torch import Tensor

from ppmn_fast._C.library import address, compute_dtype, empty, launch, maps


def row_means(x: Tensor) -> Tensor:
    source = x.to(compute_dtype(x.dtype)).contiguous()
    out = empty(source, len(x), x.shape[1], x.shape[3])
    launch("row_means", source.dtype, maps(source), maps(out))
    return out.to(x.dtype)


def log_odds(
    logits: Tensor, cosines: Tensor | None, evidence: Tensor, weights: Tensor, ceiling: float, undecided: float
) -> Tensor:
    inputs = [None if x is None else x.float().contiguous() for x in (logits, cosines, evidence, weights)]
    out = empty(logits, *logits.shape, dtype=torch.float32)
    launch("log_odds", torch.float32, *map(address, inputs), ceiling, undecided, out.numel(), out.data_ptr())
    return out
