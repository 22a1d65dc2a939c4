"""Scores on the validation people, and the weights that turn a logit and a cosine into log-odds."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ppmn_fast.data.dataset import Dataset, Trial
from ppmn_fast.models.encoding import SIDES
from ppmn_fast.models.ppmn import PPMN
from ppmn_fast.retrieval.evaluation import accuracy

SHARES = np.arange(0.05, 1, 0.05).tolist()  # of the first score, with both at one spread
SHARPNESSES = np.geomspace(0.5, 16, 16).tolist()
PRIOR = 20  # towards equal shares, which a handful of people cannot overrule


def thinned(dataset: Dataset, trial: Trial, each: int) -> Trial:
    """At most `each` probes and as many gallery pictures a person."""

    def some(rows: np.ndarray) -> np.ndarray:
        people = dataset.people[rows]
        return np.concatenate([rows[people == name][:each] for name in np.unique(people)])

    return trial._replace(probes=some(trial.probes), gallery=some(trial.gallery))


def fit_log_odds(scores: Tensor, same: Tensor) -> Tensor:
    """A positive scale and an offset for [probes, gallery]: logistic regression on balanced classes."""
    scores, same = scores.double(), same.double()
    mean, spread = scores.mean(), scores.std().clamp(min=1e-6)
    balance = same / same.sum() + (1 - same) / (1 - same).sum()
    # Platt's softened targets keep the scale finite when a few people are told apart perfectly.
    target = torch.where(same > 0, 1 - 1 / (same.sum() + 2), 1 / ((1 - same).sum() + 2))
    free = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([free], max_iter=100, line_search_fn="strong_wolfe")

    def line() -> tuple[Tensor, Tensor]:
        scale = (F.softplus(free[0]) + 1e-3) / spread
        return scale, free[1] - scale * mean

    def loss() -> Tensor:
        optimizer.zero_grad()
        scale, offset = line()
        value = F.binary_cross_entropy_with_logits(scale * scores + offset, target, balance, reduction="sum")
        value.backward()
        return value.detach()

    optimizer.step(loss)
    return torch.stack(line()).detach().float()


def fit_mixture(parts: Tensor, same: Tensor) -> Tensor:
    """Positive weights of two scores, [2, probes, gallery], whose sum ranks the right pictures first.

    Regression over all pairs would suit the many easy ones, where rank-1 is decided by each probe's nearest rivals.
    """
    spreads = parts.flatten(1).std(1).clamp(min=1e-6)
    probes, matches = same.nonzero(as_tuple=True)

    def loss(share: float) -> float:
        scores = torch.tensordot(torch.tensor([share, 1 - share]) / spreads, parts, 1)
        leads = (scores[probes] - scores[probes, matches, None]).masked_fill(same[probes], -torch.inf) / scores.std()
        total = min(F.softplus((sharpness * leads).logsumexp(1)).sum().item() for sharpness in SHARPNESSES)
        return total + PRIOR * (share - 0.5) ** 2

    share = min(SHARES, key=loss)
    return torch.tensor([share, 1 - share]) / spreads


def validate(
    model: PPMN, parts: Sequence[str], dataset: Dataset, each: int, dtype: torch.dtype
) -> tuple[dict[str, float], Tensor]:
    """Rank-1 by each trained part and by both, and the model's score weights as these people would have them."""
    trial, frozen = thinned(dataset, dataset.validation, each), model.freeze(dtype)
    probes, gallery = (
        frozen.encode(dataset.pictures(rows), side if "matcher" in parts else "none")
        for rows, side in zip((trial.probes, trial.gallery), SIDES)
    )
    scores = {by: frozen.score(probes, gallery, by).cpu() for by in parts}
    if not all(x.isfinite().all() for x in scores.values()):
        raise FloatingPointError("training has diverged; try a lower learning rate")
    weights = torch.tensor([1.0, 0.0, 0.0])
    if "embedding" in parts:
        same = torch.from_numpy(dataset.people[trial.probes, None] == dataset.people[trial.gallery])
        mixture, total = torch.tensor([0.0, 1.0]), scores["embedding"]
        if "matcher" in parts:
            stacked = torch.stack([scores["matcher"], total])
            mixture = fit_mixture(stacked, same)
            total = scores["both"] = torch.tensordot(mixture, stacked, 1)
        scale, offset = fit_log_odds(total, same)
        weights = torch.cat([scale * mixture, offset[None]])
    return {by: accuracy(dataset, trial, x)["rank1"] for by, x in scores.items()}, weights
