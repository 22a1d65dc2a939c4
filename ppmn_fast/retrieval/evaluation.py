"""A model's accuracy on a data set's test people."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppmn_fast import metrics
from ppmn_fast.batching import spans
from ppmn_fast.data.dataset import Dataset
from ppmn_fast.data.own import BY_SHARE
from ppmn_fast.files import PathLike
from ppmn_fast.inference.encoding import Encoding
from ppmn_fast.inference.model import PPMN
from ppmn_fast.inference.scorer import Scorer
from ppmn_fast.models.seen import Seen
from ppmn_fast.retrieval.shortlist import InMemory, shortlisted, with_neighbours

MOST_PAIRS = 10**7  # that the commands score in full
LONG_SHORTLIST = 500  # beyond those
SAMPLED_PAIRS = 2 * 10**6


def refuse_seen(seen: Seen, dataset: Dataset) -> None:
    dataset = dataset.each_set()[0]  # whose test a joined set has
    known = np.isin(dataset.fingerprints, seen.pictures)
    names = np.union1d(dataset.people[known], np.array(seen.people.get(dataset.source, []), str))
    leaked = np.intersect1d(dataset.people[dataset.test.rows()], names)
    if len(leaked):
        split = seen.split_of(dataset.source)
        advice = f"; its own split is {split}" if split != dataset.split else ""
        if not advice and dataset.protocol == BY_SHARE:
            advice = "; pass the --test-share that it was trained with, or other people as --query and --gallery"
        raise ValueError(
            f"the model, or the one that it started from, was trained on {len(leaked)} test people of {dataset.name} "
            f"split {dataset.split} (such as {leaked[0]}){advice}"
        )


def usual_shortlist(model: PPMN, dataset: Dataset) -> int | None:
    """None, unless scoring every pair would take long and the model has an embedding."""
    is_large = len(dataset.test.probes) * len(dataset.test.gallery) > MOST_PAIRS
    return LONG_SHORTLIST if is_large and model.embedding is not None else None


def _encoded(model: Scorer, dataset: Dataset, rows: np.ndarray, side: str) -> Encoding:
    return Encoding.cat(model.encode(dataset.pictures(rows[part]), side) for part in spans(len(rows), 1024))


def _shortlist_scores(model: Scorer, probes: Encoding, gallery: Encoding, count: int, by: str, rerank: bool) -> Tensor:
    """Each probe's shortlist in the matcher's order, then everyone else in the embedding's."""
    candidates = InMemory(gallery)
    scores, numbers = shortlisted(model, probes, candidates, count, by, rerank)
    embeddings = with_neighbours(probes.embedding, candidates, is_among_them=False) if rerank else probes.embedding
    return (embeddings @ gallery.embedding.T).add_(scores.min() - 2).scatter_(1, numbers, scores)


def evaluate(
    model: PPMN,
    dataset: Dataset,
    by: str = "both",
    shortlist: int | None = None,
    dtype: torch.dtype | None = None,
    *,
    rerank: bool = False,
    report: PathLike | None = None,
) -> dict[str, Any]:
    """`metrics.evaluate` under the data set's protocol, which it names. It refuses people whom the model has seen.

    `shortlist` and `rerank` are as in `Index.search`. `report` is a folder for a page of curves and mistakes.

    Example: evaluate(load("runs/mine"), open_dataset("folder", "people/"))["rank1"]
    """
    refuse_seen(model.seen, dataset)
    if report is not None and Path(report).is_file():
        raise ValueError(f"the report needs a folder, and {report} is a file")
    frozen, test = model.freeze(dtype), dataset.test
    if not len(test.probes):
        raise ValueError("this data set holds nobody out for a test")
    needs_maps = by != "embedding"
    probes = _encoded(frozen, dataset, test.probes, "probe" if needs_maps else "none")
    gallery = _encoded(frozen, dataset, test.gallery, "gallery" if needs_maps else "none")
    protocol = (
        f"{dataset.name}, split {dataset.split}, {len(dataset.names(test.probes))} test people: {dataset.protocol}"
    )
    if rerank and shortlist is None:
        shortlist = len(gallery)
    if shortlist is None:
        scores = frozen.score(probes, gallery, by).cpu()
    else:
        scores = _shortlist_scores(frozen, probes, gallery, shortlist, by, rerank).cpu()
        protocol += f"; a shortlist of {shortlist}" + (", reranked by neighbours" if rerank else "")

    people = dataset.people[test.probes], dataset.people[test.gallery]
    cameras = (dataset.cameras[test.probes], dataset.cameras[test.gallery]) if test.camera_filter else ()
    result = metrics.evaluate(scores, *people, *cameras, single_shot=test.single_shot) | {"protocol": protocol}
    if report is not None:
        from ppmn_fast.retrieval.report import write_report  # slow to import

        # A shortlist leaves most pairs without a score, so the thresholds then come from some probes' whole rows.
        some = slice(None, None, 1 if shortlist is None else math.ceil(scores.numel() / SAMPLED_PAIRS))
        plain = scores if shortlist is None else frozen.score(probes[some], gallery, by).cpu()
        write_report(report, dataset, scores, result, (some, plain), scores_are_log_odds=by == "both")
    return result
