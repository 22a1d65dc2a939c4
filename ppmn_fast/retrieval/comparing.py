"""One pair of pictures: its score, and the regions that decided it."""

import math

import torch
from torch import Tensor

from ppmn_fast.inference.scorer import Scorer
from ppmn_fast.picture_size import HEIGHT, MAP_HEIGHT, MAP_WIDTH, WIDTH

USUAL_CEILING = math.log(101)  # for a model that does not record its validation people, of whom there were at most 100


def in_either_order(model: Scorer, a: Tensor, b: Tensor) -> Tensor:
    """[len(a), len(b)]: the mean of both orders' scores, which differ unless the head is symmetric."""
    first, second = model.encode(a), model.encode(b)
    return (model.score(first, second) + model.score(second, first).T) / 2


def pair_score(model: Scorer, pair: Tensor) -> float:
    """The log-odds of uint8 [2, 3, 160, 80], no surer than a validation could show."""
    score = in_either_order(model, pair[:1], pair[1:]).item()
    if math.isnan(score):
        raise FloatingPointError("the model's score is NaN; try the precision fp32")
    return score if model.network.calibration.people else min(max(score, -USUAL_CEILING), USUAL_CEILING)


def influence(model: Scorer, pair: Tensor) -> Tensor:
    """[2, 10, 5]: how far the pair's score falls when each region is painted gray."""

    def near_cell(size: int, cells: int) -> Tensor:
        centres = (torch.arange(cells)[:, None] + 0.5) * size / cells
        return (torch.arange(size) + 0.5 - centres).abs() < size / cells

    rows, columns = near_cell(HEIGHT, MAP_HEIGHT), near_cell(WIDTH, MAP_WIDTH)
    covered = (rows[:, None, :, None] & columns[None, :, None]).flatten(0, 1)[:, None]
    a, b = (torch.where(covered, 114, picture) for picture in pair.cpu())
    painted = torch.stack([in_either_order(model, a, pair[1:])[:, 0], in_either_order(model, b, pair[:1])[:, 0]])
    return (in_either_order(model, pair[:1], pair[1:]) - painted).view(2, MAP_HEIGHT, MAP_WIDTH).cpu()
