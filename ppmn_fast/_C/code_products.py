"""Products of 8-bit rows with one vector on the CPU."""

import torch
from torch import Tensor

from ppmn_fast._C.library import empty, launch


def code_products(codes: Tensor, vector: Tensor) -> Tensor:
    codes, vector = codes.contiguous(), vector.contiguous()
    out = empty(codes, len(codes), dtype=torch.int32)
    launch("code_products", torch.int8, codes.data_ptr(), *codes.shape, vector.data_ptr(), out.data_ptr())
    return out
