"""Scaling rows to one length on the CPU."""

from torch import Tensor

from ppmn_fast._C.library import compute_dtype, empty, launch


def unit_rows(x: Tensor, gain: float, eps: float) -> Tensor:
    rows, length = x.to(compute_dtype(x.dtype)).contiguous(), x.shape[-1]
    out = empty(rows, *rows.shape)
    launch("unit_rows", rows.dtype, rows.data_ptr(), rows.numel() // length, length, gain, eps, out.data_ptr())
    return out.to(x.dtype)
