"""A model on the validation people."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppmn_fast import metrics
from ppmn_fast.data.dataset import Dataset, Ranking
from ppmn_fast.inference.frozen import FrozenPPMN
from ppmn_fast.models.certainty import Calibration
from ppmn_fast.models.ppmn import Network
from ppmn_fast.training.calibration import fit_log_odds, fit_mixture

MOST_PEOPLE = 300  # a ranking costs the square of its size


class Verdict(NamedTuple):
    """Accuracy by each part of the score, and the score's weights as these people would have them."""

    results: dict[str, dict[str, Any]]
    score_weights: Tensor
    calibration: Calibration


def ranking_of(dataset: Dataset, each: int) -> Ranking:
    """Up to `each` pictures of each person, from as many cameras as there are. Each is a probe against the others.

    So a probe meets strangers from its own camera, as it does in a real gallery.
    """
    rows, kept = dataset.validation.rows(), list[int]()
    for name in np.unique(dataset.people[rows])[:MOST_PEOPLE]:
        own = rows[dataset.people[rows] == name]
        cameras = dataset.cameras[own]
        turn = [np.count_nonzero(cameras[:place] == camera) for place, camera in enumerate(cameras)]
        kept.extend(own[np.argsort(turn, kind="stable")[:each]])
    return Ranking(np.array(kept), np.array(kept), camera_filter=True)


def _views(dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """Cameras, except that each picture of a person whom only one camera saw is a view of its own."""
    people, views = dataset.people[rows], dataset.cameras[rows].copy()
    for name in np.unique(people):
        own = people == name
        if len(set(views[own])) == 1:
            views[own] = np.arange(own.sum())
    return views


def validate(model: Network, parts: Sequence[str], dataset: Dataset, each: int, dtype: torch.dtype) -> Verdict:
    ranking, frozen = ranking_of(dataset, each), FrozenPPMN(model, dtype)
    side = "both" if "matcher" in parts else "none"
    encoded = frozen.encode(dataset.pictures(ranking.probes), side)
    scores = {by: frozen.score(encoded, encoded, by).cpu() for by in parts}
    if not all(x.isfinite().all() for x in scores.values()):
        raise FloatingPointError("training has diverged; try a lower learning rate")

    people, views = dataset.people[ranking.probes], _views(dataset, ranking.probes)
    strangers = torch.from_numpy(people[:, None] != people)
    same = ~strangers & torch.from_numpy(views[:, None] != views)
    if len(parts) == 2:
        stacked = torch.stack([scores["matcher"], scores["embedding"]])
        mixture = fit_mixture(stacked, same, strangers)
        total = scores["both"] = torch.tensordot(mixture, stacked, 1)
    else:
        mixture, total = torch.tensor([1.0, 0.0] if "matcher" in parts else [0.0, 1.0]), scores[parts[0]]
    count = len(np.unique(people))
    scale, offset = fit_log_odds(total[same], total[strangers], count)
    results = {by: metrics.evaluate(x, people, people, views, views) for by, x in scores.items()}
    return Verdict(results, torch.cat([scale * mixture, offset[None]]), Calibration(count, dataset.name))
