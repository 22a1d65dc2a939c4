"""The fast recipe's losses. A step holds a picture of each of P people, and then another of each."""

import torch
import torch.nn.functional as F
from torch import Tensor

PAIR_SCALE = 2 / 3  # of the identity loss's
NEVER = -1e4  # the score of a pair that must not count


def partners(count: int, device: torch.device) -> Tensor:
    """For each of a step's pictures, the other picture of its person."""
    return torch.arange(count, device=device).roll(count // 2)


def ranking_loss(true_scores: Tensor, rival_scores: Tensor, margin: float) -> Tensor:
    """A softmax in which each true score, [...], has to beat its rivals, [..., rivals], by a margin."""
    return F.softplus(rival_scores.logsumexp(-1) - true_scores + margin).mean()


def identity_loss(parts: Tensor, centres: Tensor, labels: Tensor, scale: float, margin: float) -> Tensor:
    """Each picture must be nearest to its own person's centre (CosFace: Wang et al., 2018).

    `parts` is [parts, pictures, D] and `centres` [parts, people, D], all of length 1.
    """
    is_own = labels[:, None] == torch.arange(centres.shape[1], device=labels.device)
    logits = scale * (parts @ centres.mT - margin * is_own)
    return F.cross_entropy(logits.flatten(0, 1), labels.repeat(len(parts)))


def pair_loss(parts: Tensor, others: Tensor, is_stranger: Tensor, scale: float, margin: float) -> Tensor:
    """Each picture's partner must be nearer than every stranger among `others`, whichever camera saw them.

    Strangers from a picture's own camera are its hardest rivals in a real gallery.
    """
    sharpness = PAIR_SCALE * scale
    true_cosines = (parts * parts.roll(parts.shape[1] // 2, 1)).sum(2)
    rivals = (sharpness * parts @ others.mT).masked_fill(~is_stranger, NEVER)
    return ranking_loss(sharpness * true_cosines, rivals, sharpness * margin)


def hardest_pairs(likeness: Tensor, labels: Tensor, rivals: int) -> tuple[Tensor, Tensor]:
    """Indices of each picture with its partner, and then with the `rivals` strangers who are most like it."""
    count = len(labels)
    strangers = likeness.masked_fill(labels[:, None] == labels, NEVER).topk(min(rivals, count - 2), 1).indices
    gallery = torch.cat([partners(count, labels.device)[:, None], strangers], 1)
    return torch.arange(count, device=labels.device).repeat_interleave(gallery.shape[1]), gallery.flatten()
