"""From the matcher's logit and the embedding's cosine to a score."""

import math

import torch
from torch import Tensor

from ppmn_fast._C import scores as cpp
from ppmn_fast.ops.dispatch import choose_for_inference, noted

NAME = "scores"
UNDECIDED = -0.1  # the most that a pair scores with no evidence; it is below a threshold of 0


def log_odds(
    logits: Tensor, cosines: Tensor | None, evidence: Tensor, weights: Tensor, ceiling: float, backend: str = "auto"
) -> Tensor:
    """Weighs a logit and a cosine, bends the sum to lie within `ceiling`, and discounts it for a lack of evidence.

    `weights` are the two factors and an offset. The other tensors have one shape, and `evidence` runs from 0 to 1.
    """
    if not noted(NAME, choose_for_inference(NAME, backend, logits, logits.dtype)).is_reference:
        return cpp.log_odds(logits, cosines, evidence, weights, ceiling, UNDECIDED)
    for_logit, for_cosine, offset = weights
    scores = torch.addcmul(offset, for_logit, logits)
    if cosines is not None:
        scores = torch.addcmul(scores, for_cosine, cosines)
    if ceiling < math.inf:
        scores = scores * ((scores / ceiling).square() + 1).rsqrt()
    # Only what speaks for a match is discounted, and with full evidence a score keeps every bit.
    return torch.addcmul(scores, evidence - 1, (scores - UNDECIDED).relu())
