"""A threshold from a gallery's own pictures, for cameras on which the model's scores are not calibrated."""

import math
from dataclasses import replace

import torch

from ppmn_fast.inference.scorer import Scorer
from ppmn_fast.retrieval.shortlist import Candidates

MOST_PICTURES = 1000
LEAST_RATE = 0.0001
FEWEST_ABOVE = 10  # pairs above the threshold; fewer would make it a matter of luck


def threshold_for(rate: float, model: Scorer, candidates: Candidates) -> float:
    """The score that this share of the pairs of strangers reach, from pairs of the candidates themselves.

    Most such pairs show two people. Two pictures that are each other's best match are taken to show one, and left out.
    """
    if not LEAST_RATE <= rate < 1:
        raise ValueError(f"the rate of false alarms is a share from {LEAST_RATE} up to 1, such as 0.01, not {rate}")
    count = min(len(candidates), MOST_PICTURES)
    if rate * count * (count - 1) / 2 < FEWEST_ABOVE:
        needed = math.ceil(math.sqrt(2 * FEWEST_ABOVE / rate)) + 1
        raise ValueError(f"a rate of {rate} needs {needed} pictures to measure, and the index has {count}")
    if not model.network.config.refined:
        raise ValueError("this model stores pictures only as a gallery, so it cannot pair them; pass a threshold")
    sample = torch.randperm(len(candidates), generator=torch.Generator().manual_seed(0))[:count].sort().values
    gallery = candidates.fetch(sample.to(model.device))
    heads = [stream.matching for stream in model.network.each_stream()]
    probes = replace(gallery, probe=tuple(head.other_side(maps) for head, maps in zip(heads, gallery.gallery)))
    scores = model.score(probes, gallery).cpu().fill_diagonal_(-torch.inf)
    is_best = scores == scores.amax(1, keepdim=True)
    return scores[scores.isfinite() & ~(is_best & is_best.T)].quantile(1 - rate).item()
