"""Muon (Jordan et al., 2024) for convolutions: momentum, with each update made nearly orthogonal.

torch.optim.Muon takes only 2-D parameters.
"""

from typing import Any

import torch
from torch import Tensor



import os, json
NS = json.loads(os.environ.get("X", "{}")).get("ns", 4)
def orthogonalised(x: Tensor) -> Tensor:
    """Pushes the singular values of a wide matrix towards 1, by Newton-Schulz steps."""
    x = x / (x.norm() + 1e-7)
    for _ in range(NS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], weight_decay: float, dtype: torch.dtype, momentum: float) -> None:
        super().__init__(groups, {"weight_decay": weight_decay})
        self.dtype, self.momentum = dtype, momentum

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if not self.state[weight]:
                    self.state[weight]["average"] = torch.zeros_like(weight)
                average = self.state[weight]["average"].lerp_(weight.grad, 1 - self.momentum)
                update = weight.grad.lerp_(average, self.momentum).to(self.dtype).movedim(1, -1)
                matrix = update.flatten(1)
                matrix = orthogonalised(matrix) if len(matrix) <= matrix.shape[1] else orthogonalised(matrix.T).T
                # This size gives the update AdamW's usual magnitude, so the two share a learning rate.
                size = 0.2 * max(matrix.shape) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(matrix.reshape(update.shape).movedim(-1, 1), alpha=-group["lr"] * size)
