"""Muon (Jordan et al., 2024) for convolutions: momentum, with each update made nearly orthogonal.

torch.optim.Muon takes only 2-D parameters, and on a CPU its whole-matrix products cost a sixth of a step.
"""

import math
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
BLOCK = 128  # rows that are made orthogonal together


def orthogonalised(x: Tensor) -> Tensor:
    """Pushes the singular values of each wide matrix of a batch towards 1, by four Newton-Schulz steps."""

    def factor(gram: Tensor) -> Tensor:
        out = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        out.diagonal(0, 1, 2).add_(3.4445)
        return out

    # The second step of each two works on the small Gram matrix alone. More would be unstable in bfloat16.
    def two_steps(gram: Tensor) -> Tensor:
        first = factor(gram)
        return factor(first @ gram @ first) @ first

    gram = x @ x.mT
    size = gram.diagonal(0, 1, 2).sum(1)[:, None, None] + 1e-30
    x = (two_steps(gram / size) * size.rsqrt()) @ x
    return two_steps(x @ x.mT) @ x


def length(weight: Tensor) -> Tensor:
    flat = weight.movedim(1, -1).flatten()
    return flat.dot(flat).sqrt()  # five times as fast as `norm` on a CPU


def direction(update: Tensor) -> Tensor:
    """A weight's update with its output channels made orthogonal, block by block."""
    ordered = update.movedim(1, -1)
    blocks = next(n for n in range(math.ceil(len(update) / BLOCK), len(update) + 1) if len(update) % n == 0)
    x = ordered.reshape(blocks, len(update) // blocks, -1)
    x = orthogonalised(x) if x.shape[1] <= x.shape[2] else orthogonalised(x.mT).mT
    return x.reshape(ordered.shape).movedim(-1, 1)


class Muon(torch.optim.Optimizer):
    """A weight keeps its norm, and `lr` is the step's length as a share of it.

    So one rate suits fresh and pretrained layers, whose norms differ tenfold, and no weight decay is needed.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
        super().__init__(groups, {})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if not self.state[weight]:
                    self.state[weight]["average"] = torch.zeros_like(weight)
                average = self.state[weight]["average"].lerp_(weight.grad, 1 - MOMENTUM)
                update = direction(weight.grad.lerp_(average, MOMENTUM).to(self.dtype)).float()
                norm = length(weight)
                weight.addcmul_(update, -group["lr"] * norm / (length(update) + 1e-12))
                weight.mul_(norm / (length(weight) + 1e-30))
