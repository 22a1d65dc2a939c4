"""The embedding picks a few candidates for each probe, and the matcher ranks those."""

from dataclasses import replace
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ppmn_fast.batching import spans
from ppmn_fast.inference.encoding import Encoding
from ppmn_fast.inference.scorer import Scorer
from ppmn_fast.retrieval.nearest import best, merged, nearest_in_parts

DEFAULT_SHORTLIST = 100
PROBES_AT_ONCE = 256
GROUP_BYTES = 128 << 20  # of gallery maps fetched at once
NEIGHBOURS = 4  # that reranking averages a picture with


class Candidates(Protocol):
    """Gallery pictures, numbered from 0, wherever they are kept."""

    def __len__(self) -> int: ...

    def nearest(self, embeddings: Tensor, count: int) -> Tensor:
        """The numbers, [Q, count], of the pictures with the highest cosines, on the model's device."""

    def fetch(self, numbers: Tensor) -> Encoding: ...


class InMemory:
    """Candidates that are encoded already."""

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding

    def __len__(self) -> int:
        return len(self.encoding)

    def nearest(self, embeddings: Tensor, count: int) -> Tensor:
        return nearest_in_parts(embeddings, self.encoding.embedding.split(8192), count)

    def fetch(self, numbers: Tensor) -> Encoding:
        return self.encoding[numbers]


def with_neighbours(embeddings: Tensor, candidates: Candidates, is_among_them: bool) -> Tensor:
    """Each embedding averaged with its nearest among the candidates."""
    means = []
    for part in embeddings.split(PROBES_AT_ONCE):
        nearest = candidates.nearest(part, NEIGHBOURS + 1 if is_among_them else NEIGHBOURS)
        total = candidates.fetch(nearest.flatten()).embedding.unflatten(0, nearest.shape).sum(1)
        means.append(F.normalize(total if is_among_them else total + part))
    return torch.cat(means)


def _reranked(encoding: Encoding, candidates: Candidates, is_among_them: bool) -> Encoding:
    return replace(encoding, embedding=with_neighbours(encoding.embedding, candidates, is_among_them))


def shortlisted(
    model: Scorer, probes: Encoding, candidates: Candidates, count: int, by: str = "both", rerank: bool = False
) -> tuple[Tensor, Tensor]:
    """Scores and numbers, [Q, count], of the candidates nearest by embedding, in no order.

    With `rerank`, each picture's embedding is first averaged with its neighbours'.
    """
    if count < 1:
        raise ValueError(f"a shortlist holds at least 1 picture, not {count}")
    if not model.has_embedding:
        raise ValueError("this model has no trained embedding, so it has no shortlist and cannot rerank")
    if rerank:
        probes = _reranked(probes, candidates, is_among_them=False)
    nearest = candidates.nearest(probes.embedding, count)
    # Pairs go in gallery order, so that each candidate is fetched once however many probes want it.
    numbers, order = nearest.flatten().sort()
    distinct, places = numbers.unique_consecutive(return_inverse=True)
    scores = torch.empty(nearest.numel(), device=nearest.device)
    for group in spans(len(distinct), GROUP_BYTES // model.bytes_per_side):
        fetched = candidates.fetch(distinct[group])
        if rerank:
            fetched = _reranked(fetched, candidates, is_among_them=True)
        pairs = slice(*torch.searchsorted(places, places.new_tensor([group.start, group.stop])).tolist())
        chosen = order[pairs] // nearest.shape[1], places[pairs] - group.start
        scores[order[pairs]] = model.score_pairs(probes, fetched, *chosen, by).float()
    return scores.view(nearest.shape), nearest


def ranked(
    model: Scorer, probes: Encoding, candidates: Candidates, top: int, shortlist: int | None, rerank: bool = False
) -> tuple[Tensor, Tensor]:
    """Scores and numbers of each probe's best candidates, best first. Without a shortlist, every one is scored."""
    if rerank or (shortlist is not None and model.has_embedding):
        scores, numbers = shortlisted(model, probes, candidates, max(shortlist or len(candidates), top), rerank=rerank)
        return merged([scores], [numbers], top)
    groups = torch.arange(len(candidates), device=model.device).split(GROUP_BYTES // model.bytes_per_side)
    return best((model.score(probes, candidates.fetch(numbers)) for numbers in groups), top)


def ranked_for_one_person(
    model: Scorer, probes: Encoding, candidates: Candidates, top: int, shortlist: int | None, rerank: bool = False
) -> tuple[Tensor, Tensor]:
    """The same, [1, top], by the mean of the probes' scores."""
    wanted = torch.arange(len(candidates), device=model.device)
    if rerank:
        probes = _reranked(probes, candidates, is_among_them=False)
    if shortlist is not None and model.has_embedding:
        wanted = candidates.nearest(probes.embedding.mean(0, keepdim=True), max(shortlist, top))[0]

    def mean_scores(numbers: Tensor) -> Tensor:
        fetched = candidates.fetch(numbers)
        if rerank:
            fetched = _reranked(fetched, candidates, is_among_them=True)
        return model.score(probes, fetched).mean(0, keepdim=True)

    scores, places = best(map(mean_scores, wanted.split(GROUP_BYTES // model.bytes_per_side)), top)
    return scores, wanted[places]
