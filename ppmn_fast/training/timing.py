"""Fitting a run to a time."""

import copy
import time
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist

from ppmn_fast.data.dataset import Dataset
from ppmn_fast.inference.model import PPMN
from ppmn_fast.training.fast import FastRecipe
from ppmn_fast.training.settings import FastSettings

UNTIMED, TIMED = 5, 10  # steps; the first ones choose kernels and record graphs
TRAINING_SHARE = 0.95  # of the time; validation and checkpoints take the rest


def steps_within(settings: FastSettings, model: PPMN, dataset: Dataset, dtype: torch.dtype, started: float) -> int:
    """How many steps fit in what is left of `settings.minutes`. It times a few of the slower stage's on a copy."""
    recipe = FastRecipe(copy.deepcopy(model), dataset, replace(settings, init=""), dtype)
    stage, rng = list(recipe.stages())[-1], np.random.default_rng(0)
    ends = []
    for number in range(UNTIMED + TIMED):
        loss = stage.step(number, rng)
        assert loss is not None
        loss.item()  # waits for a GPU
        ends.append(time.monotonic())
    left = 60 * settings.minutes - (ends[-1] - started)
    steps = [max(int(TRAINING_SHARE * left / np.median(np.diff(ends[UNTIMED - 1 :]))), 1)]
    if dist.is_initialized():
        dist.broadcast_object_list(steps)
    return steps[0]
