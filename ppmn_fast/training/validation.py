"""Scores on the validation people, and the weights that turn a logit and a cosine into log-odds."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ppmn_fast.data.dataset import Dataset, Trial
from ppmn_fast.models.ppmn import PPMN
from ppmn_fast.retrieval.evaluation import accuracy


def thinned(dataset: Dataset, trial: Trial, each: int) -> Trial:
    """At most `each` probes and as many gallery pictures a person."""

    def some(rows: np.ndarray) -> np.ndarray:
        people = dataset.people[rows]
        return np.concatenate([rows[people == name][:each] for name in np.unique(people)])

    return trial._replace(probes=some(trial.probes), gallery=some(trial.gallery))


def fit_log_odds(parts: Tensor, same: Tensor) -> Tensor:
    """Positive weights of `parts` ([K, pairs]), then an offset: logistic regression on balanced classes."""
    parts, same = parts.double(), same.double()
    mean, spread = parts.mean(1), parts.std(1).clamp(min=1e-6)
    standard = (parts - mean[:, None]) / spread[:, None]
    balance = same / same.sum() + (1 - same) / (1 - same).sum()
    # Platt's softened targets keep the weights finite when a few people are told apart perfectly.
    target = torch.where(same > 0, 1 - 1 / (same.sum() + 2), 1 / ((1 - same).sum() + 2))
    free = torch.zeros(len(parts) + 1, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([free], max_iter=100, line_search_fn="strong_wolfe")

    def weights() -> Tensor:
        return F.softplus(free[:-1]) + 1e-3

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.binary_cross_entropy_with_logits(weights() @ standard + free[-1], target, balance, reduction="sum")
        value.backward()
        return value.detach()

    optimizer.step(loss)
    fitted = weights().detach() / spread
    return torch.cat([fitted, (free[-1].detach() - fitted @ mean)[None]]).float()


def validate(model: PPMN, dataset: Dataset, each: int, dtype: torch.dtype) -> tuple[dict[str, float], Tensor]:
    """Rank-1 by each part and by both, and the model's score weights as these people would have them."""
    trial, frozen = thinned(dataset, dataset.validation, each), model.freeze(dtype)
    probes, gallery = (
        frozen.encode(dataset.pictures(trial.probes), "probe"),
        frozen.encode(dataset.pictures(trial.gallery), "gallery"),
    )
    parts = {by: frozen.score(probes, gallery, by).cpu() for by in ["matcher"] + ["embedding"] * frozen.has_embedding}
    stacked = torch.stack(list(parts.values()))
    if not stacked.isfinite().all():
        raise FloatingPointError("training has diverged; try a lower learning rate")
    weights = torch.tensor([1.0, 0.0, 0.0])
    if frozen.has_embedding:
        same = dataset.people[trial.probes, None] == dataset.people[trial.gallery]
        weights = fit_log_odds(stacked.flatten(1), torch.from_numpy(same).flatten())
        parts["both"] = torch.tensordot(weights[:2], stacked, 1)
    return {by: accuracy(dataset, trial, scores)["rank1"] for by, scores in parts.items()}, weights
