"""The embedding picks a few candidates for each probe, and the matcher ranks those."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ppmn_fast.kernels.geometry import spans
from ppmn_fast.models.encoding import Encoding, Pictures
from ppmn_fast.models.frozen import FrozenPPMN

DEFAULT_SHORTLIST = 100
GROUP_BYTES = 128 << 20  # of gallery maps fetched at once


def best(parts: Iterable[tuple[Tensor, Tensor]], count: int) -> tuple[Tensor, Tensor]:
    """The highest scores of each probe and their rows, from parts of (scores [Q, n], rows [n]). Ties keep row order."""
    kept: list[Tensor] = []
    for scores, rows in parts:
        scores, places = scores.topk(min(count, len(rows)), 1)
        found = [scores, rows[places]]
        scores, rows = (torch.cat(pair, 1) for pair in zip(kept, found)) if kept else found
        rows, order = rows.sort(1)
        scores, order = scores.gather(1, order).sort(dim=1, descending=True, stable=True)
        kept = [scores[:, :count], rows.gather(1, order[:, :count])]
    return kept[0], kept[1]


def shortlisted(
    model: FrozenPPMN,
    probes: Encoding,
    embeddings: Iterable[tuple[Tensor, Tensor]],
    fetch: Callable[[Tensor], Pictures],
    count: int,
    by: str = "both",
) -> tuple[Tensor, Tensor]:
    """Scores and gallery rows, [Q, count], of the candidates nearest by embedding, in no order.

    `embeddings` yields parts of the gallery as (embeddings, rows), and `fetch(rows)` gives what scoring needs.
    """
    if count < 1:
        raise ValueError(f"a shortlist holds at least 1 picture, not {count}")
    if not model.has_embedding:
        raise ValueError("this model has no trained embedding, so it has no shortlist")
    _, candidates = best(((probes.embedding @ part.float().T, rows) for part, rows in embeddings), count)
    # Pairs go in gallery order, so that each candidate is fetched once however many probes want it.
    rows, order = candidates.flatten().sort()
    distinct, numbers = rows.unique_consecutive(return_inverse=True)
    scores = torch.empty(candidates.numel(), device=candidates.device)
    for group in spans(len(distinct), GROUP_BYTES // model.bytes_per_side):
        pairs = slice(*torch.searchsorted(numbers, numbers.new_tensor([group.start, group.stop])).tolist())
        chosen = order[pairs] // candidates.shape[1], numbers[pairs] - group.start
        scores[order[pairs]] = model.score_pairs(probes, fetch(distinct[group]), *chosen, by).float()
    return scores.view(candidates.shape), candidates
