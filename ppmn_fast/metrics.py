"""CMC and mAP."""

from typing import Any

import numpy as np
import torch

DRAWS = 100
MEASURES = {"rank1": "rank-1", "rank5": "rank-5", "rank10": "rank-10", "mAP": "mAP"}


def _array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).detach().cpu().numpy()
    return np.asarray(values)


def _labels(name: str, of_queries: Any, of_gallery: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Labels of any type as integers from 0."""
    queries, gallery = _array(of_queries), _array(of_gallery)
    if (queries.shape, gallery.shape) != (shape[:1], shape[1:]):
        raise ValueError(
            f"scores of shape {shape} need as many query and gallery {name}, not {queries.shape} and {gallery.shape}"
        )
    numbers = np.unique(np.concatenate([queries, gallery]), return_inverse=True)[1]
    return numbers[: len(queries)], numbers[len(queries) :]


def _all_shot(scores: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, float]:
    """The rank of the first right match, from 0, and the average precision."""
    hits, misses = np.sort(scores[right]), np.sort(scores[~right])
    hits_ahead, misses_ahead = (len(ranked) - np.searchsorted(ranked, hits) for ranked in (hits, misses))
    return misses_ahead[-1:], (hits_ahead / (hits_ahead + misses_ahead)).mean()


def _single_shot(
    scores: np.ndarray, people: np.ndarray, person: int, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """The same, over galleries of one random picture a person."""
    order = np.lexsort((scores, people))  # by score within a person, so that the gallery's order cannot matter
    names, starts, counts = np.unique(people[order], return_index=True, return_counts=True)
    drawn = scores[order][starts + rng.integers(counts, size=(DRAWS if counts.max() > 1 else 1, len(names)))]
    ranks = (drawn >= drawn[:, names == person]).sum(1) - 1
    return ranks, (1 / (ranks + 1)).mean()


def _interval(values: np.ndarray, people: np.ndarray) -> tuple[float, float]:
    """A 95% Wilson interval, in percent, for the mean of the queries' values. Each person is one sample.

    A person's queries succeed or fail together, so their spread across people gives the effective number of samples.
    """
    mean, owners = values.mean(), np.unique(people, return_inverse=True)[1]
    count = owners.max() + 1
    variance = np.square(np.bincount(owners, values - mean)).sum() / len(values) ** 2 * count / max(count - 1, 1)
    samples = count if variance < 1e-12 else max(min(mean * (1 - mean) / variance, len(values)), 1)
    spread = 1.96**2 / samples
    centre = (mean + spread / 2) / (1 + spread)
    half = np.sqrt(spread * max(mean * (1 - mean), 0) + spread**2 / 4) / (1 + spread)
    return float(100 * max(centre - half, 0)), float(100 * min(centre + half, 1))


def evaluate(
    scores: Any,
    query_ids: Any,
    gallery_ids: Any,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
    *,
    single_shot: bool = False,
) -> dict[str, Any]:
    """Ranking accuracy in percent, from scores [Q, G] where higher is a better match.

    With cameras, a query's own person under its own camera is left out of its gallery. A tie counts against the
    right match. `single_shot` averages over 100 seeded galleries of one picture a person.
    Returns rank1, rank5, rank10, mAP, cmc (from rank 1), queries (those scored), gallery and skipped, and in
    intervals the 95% confidence interval of each of the first four.

    >>> evaluate([[0.9, 0.1], [0.8, 0.2]], ["a", "b"], ["a", "b"])["rank1"]
    50.0
    """
    scores = scores if isinstance(scores, torch.Tensor) else np.asarray(scores)
    shape = tuple(scores.shape)
    if len(shape) != 2:
        raise ValueError(f"scores must be [queries, gallery], not {shape}")
    if (query_cameras is None) != (gallery_cameras is None):
        raise ValueError("pass cameras for both the queries and the gallery, or for neither")
    queries, gallery = _labels("ids", query_ids, gallery_ids, shape)
    cameras = None if query_cameras is None else _labels("cameras", query_cameras, gallery_cameras, shape)

    firsts = np.zeros(max(len(np.unique(gallery)) if single_shot else len(gallery), 10))
    each_query, scored, rng = [], [], np.random.default_rng(0)
    for query, person in enumerate(queries):
        row, people = _array(scores[query]), gallery
        if np.isnan(row).any():
            raise ValueError(f"the scores of query {query} hold NaN")
        if cameras is not None:
            kept = (gallery != person) | (cameras[1] != cameras[0][query])
            row, people = row[kept], gallery[kept]
        if (right := people == person).any():
            ranks, precision = _single_shot(row, people, person, rng) if single_shot else _all_shot(row, right)
            np.add.at(firsts, ranks, 1 / len(ranks))
            each_query.append([*(np.mean(ranks < rank) for rank in (1, 5, 10)), precision])
            scored.append(person)
    if not scored and np.isin(queries, gallery).any():
        raise ValueError(
            "no query's person is in the gallery under another camera: the camera filter left out every match"
        )
    if not scored:
        raise ValueError("no query's person is in the gallery")

    cmc, values = (100 * firsts.cumsum() / len(scored)).round(10).tolist(), np.array(each_query)
    return {
        "rank1": cmc[0],
        "rank5": cmc[4],
        "rank10": cmc[9],
        "mAP": 100 * float(values[:, 3].mean()),
        "cmc": cmc,
        "intervals": {name: list(_interval(column, np.array(scored))) for name, column in zip(MEASURES, values.T)},
        "queries": len(scored),
        "gallery": len(gallery),
        "skipped": len(queries) - len(scored),
    }
