"""Scaling vectors to one length."""

import torch
from torch import Tensor

from ppmn_fast._C import unit_rows as cpp
from ppmn_fast.ops.dispatch import choose_for_inference, noted

NAME = "unit_rows"


def unit_rows(x: Tensor, gain: float, eps: float, backend: str = "auto") -> Tensor:
    """x / sqrt(gain * sum(x ** 2) + eps) along the last axis."""
    if not noted(NAME, choose_for_inference(NAME, backend, x, x.dtype)).is_reference:
        return cpp.unit_rows(x, gain, eps)
    lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    return x * (gain * lengths.square() + eps).rsqrt().to(x.dtype)
