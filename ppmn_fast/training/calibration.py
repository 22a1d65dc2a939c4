"""The weights that turn a logit and a cosine into log-odds."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ppmn_fast.models.certainty import Calibration

SHARES = np.arange(0.05, 1, 0.05).tolist()  # of the first score, with both at one spread
SHARPNESSES = np.geomspace(0.5, 16, 16).tolist()
USUAL_SHARE, PRIOR = 0.3, 40  # which a handful of people cannot overrule


def fit_log_odds(true_scores: Tensor, stranger_scores: Tensor, people: int) -> Tensor:
    """A positive scale and an offset, by logistic regression on the two kinds at even priors.

    A person's many pairs are not independent, so the fit is only as sure as the number of people allows.
    """
    true_scores, stranger_scores = true_scores.double(), stranger_scores.double()
    middle = (true_scores.mean() + stranger_scores.mean()) / 2
    spread = torch.cat([true_scores, stranger_scores]).std().clamp(min=1e-6)
    # Platt's softened targets keep the scale finite when a few people are told apart perfectly.
    doubt = 1 / (people + 2)
    free = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([free], max_iter=100, line_search_fn="strong_wolfe")

    def line() -> Tensor:
        scale = (F.softplus(free[0]) + 1e-3) / spread
        return torch.stack([scale, free[1] - scale * middle])

    def loss() -> Tensor:
        optimizer.zero_grad()
        scale, offset = line()
        total = torch.zeros((), dtype=torch.float64)
        for scores, target in ((true_scores, 1 - doubt), (stranger_scores, doubt)):
            total = total + F.binary_cross_entropy_with_logits(scale * scores + offset, torch.full_like(scores, target))
        total.backward()
        return total.detach()

    optimizer.step(loss)
    return line().detach().float() * Calibration(people).trust


def fit_mixture(parts: Tensor, same: Tensor, strangers: Tensor) -> Tensor:
    """Positive weights of two scores, [2, probes, gallery], whose sum ranks the right pictures first.

    Regression over all pairs would suit the many easy ones, where a ranking is decided by each probe's nearest rivals.
    """
    spreads = parts.flatten(1).std(1).clamp(min=1e-6)
    probes, matches = same.nonzero(as_tuple=True)
    weight = same.any(1).sum() / len(probes)  # each probe counts once

    def loss(share: float) -> float:
        scores = torch.tensordot(torch.tensor([share, 1 - share]) / spreads, parts, 1)
        scores = scores / scores.std()
        totals = []
        for sharpness in SHARPNESSES:
            rivals = (sharpness * scores).masked_fill(~strangers, -torch.inf).logsumexp(1)
            totals.append(F.softplus(rivals[probes] - sharpness * scores[probes, matches]).sum().item())
        return float(weight * min(totals)) + PRIOR * (share - USUAL_SHARE) ** 2

    share = min(SHARES, key=loss)
    return torch.tensor([share, 1 - share]) / spreads
