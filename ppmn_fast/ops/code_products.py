"""Exact products of many 8-bit rows with one 16-bit vector."""

import torch
from torch import Tensor

from ppmn_fast._C import code_products as cpp
from ppmn_fast.ops.dispatch import choose, noted

NAME = "code_products"


def has_kernel(device: torch.device, backend: str, objection: str | None) -> bool:
    return not noted(NAME, choose(NAME, backend, device, torch.float32, objection)).is_reference


def code_products(codes: Tensor, vector: Tensor, backend: str = "auto") -> Tensor:
    """int8 [N, C] times int16 [C], as int32 [N]. The caller keeps the sums within that type."""
    if (codes.dtype, vector.dtype) != (torch.int8, torch.int16) or codes.ndim != 2 or codes.shape[1:] != vector.shape:
        raise ValueError("code_products takes int8 codes [N, C] and an int16 vector [C]")
    if not noted(NAME, choose(NAME, backend, codes.device, torch.float32)).is_reference:
        return cpp.code_products(codes, vector)
    return (codes.int() * vector).sum(1, dtype=torch.int32)
