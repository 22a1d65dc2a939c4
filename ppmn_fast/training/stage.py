"""A recipe is a list of stages, and most stages are gradient descent."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ppmn_fast.models.ppmn import Network
from ppmn_fast.training.replay import Replayed, replays


@dataclass
class Stage:
    """`step(number, rng)` does one step and returns its loss, if it has one.

    `judged` is the model to validate, by these `parts` of its score. If `is_kept`, the run saves it at the stage's end.
    """

    name: str
    steps: int
    step: Callable[[int, np.random.Generator], Tensor | None]
    optimizers: Sequence[Optimizer] = field(default_factory=list)
    judged: Network | None = None
    parts: Sequence[str] = ("matcher",)
    is_kept: bool = False
    finish: Callable[[], object] = lambda: None


class Recipe(Protocol):
    extras: nn.Module  # what a checkpoint must hold beside the model and the optimisers

    def stages(self) -> Iterator[Stage]: ...


def parameter_groups(objective: nn.Module, options: dict[nn.Parameter, Any]) -> list[dict[str, Any]]:
    """An optimiser's groups: the weights that have the same options, each under the name that a checkpoint stores."""
    groups: dict[tuple[Any, ...], dict[str, Any]] = {}
    for name, weight in objective.named_parameters():
        if weight in options:
            group = groups.setdefault(tuple(options[weight].items()), {"params": [], **options[weight]})
            group["params"].append((name, weight))
    return list(groups.values())


def _descend(
    objective: nn.Module, optimizers: Sequence[Optimizer], device: torch.device, dtype: torch.dtype, *batch: Tensor
) -> Tensor:
    with torch.autocast(device.type, dtype, dtype != torch.float32):
        loss = objective(*(x.to(device, non_blocking=True) for x in batch))
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach()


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
        self.draw, self.schedule = draw, schedule
        self.device = next(objective.parameters()).device
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self.peaks = torch.tensor([group.setdefault("initial_lr", group["lr"]) for group in groups], device=self.device)
        self.rates = self.peaks.clone()  # a graph would keep a Python number's first value
        for group, rate in zip(groups, self.rates):
            group["lr"] = rate
        self.descend = partial(_descend, self.objective, optimizers, self.device, dtype)
        self.step = Replayed(self.descend, self.device) if replays(self.device) else self.descend

    def __call__(self, number: int, rng: np.random.Generator) -> Tensor:
        torch.mul(self.peaks, self.schedule(number), out=self.rates)
        return self.step(*self.draw(rng))
