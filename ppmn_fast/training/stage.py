"""A recipe is a list of stages, and most stages are gradient descent."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ppmn_fast.models.ppmn import PPMN


@dataclass
class Stage:
    """`step(number, rng)` does one step and returns its loss, if it has one. `judged` is the model to validate."""

    name: str
    steps: int
    step: Callable[[int, np.random.Generator], Tensor | None]
    optimizers: Sequence[Optimizer] = field(default_factory=list)
    judged: PPMN | None = None


class Recipe(Protocol):
    extras: nn.Module  # what a checkpoint must hold beside the model and the optimisers

    def stages(self) -> Iterator[Stage]: ...


class Descent:
    """A step of the optimisers on objective(*draw(rng)), at schedule(step) times their learning rates."""

    def __init__(
        self,
        objective: nn.Module,
        optimizers: Sequence[Optimizer],
        draw: Callable[[np.random.Generator], Sequence[Tensor]],
        schedule: Callable[[int], float],
        dtype: torch.dtype,
    ) -> None:
        self.objective = DistributedDataParallel(objective) if torch.distributed.is_initialized() else objective
        self.optimizers, self.draw, self.schedule, self.dtype = optimizers, draw, schedule, dtype
        self.device = next(objective.parameters()).device
        self.rates = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]

    def __call__(self, number: int, rng: np.random.Generator) -> Tensor:
        for group, rate in self.rates:
            group["lr"] = rate * self.schedule(number)
        batch = [x.to(self.device, non_blocking=True) for x in self.draw(rng)]
        with torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32):
            loss = self.objective(*batch)
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()
