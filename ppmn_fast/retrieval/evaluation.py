"""A model's accuracy on a data set's test people."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppmn_fast import metrics
from ppmn_fast.data.dataset import Dataset, Trial
from ppmn_fast.kernels.geometry import spans
from ppmn_fast.models.frozen import FrozenPPMN
from ppmn_fast.models.ppmn import PPMN
from ppmn_fast.models.seen import Seen
from ppmn_fast.retrieval.shortlist import shortlisted


def accuracy(dataset: Dataset, trial: Trial, scores: Tensor) -> dict[str, Any]:
    people = dataset.people[trial.probes], dataset.people[trial.gallery]
    cameras = (dataset.cameras[trial.probes], dataset.cameras[trial.gallery]) if trial.camera_filter else ()
    return metrics.evaluate(scores.cpu(), *people, *cameras, single_shot=trial.single_shot)


def refuse_seen(seen: Seen, dataset: Dataset) -> None:
    rows = np.concatenate(dataset.test[:2])
    known = np.isin(dataset.fingerprints, seen.pictures)
    names = seen.people.get(dataset.source, [])
    leaked = np.intersect1d(dataset.people[rows], np.union1d(dataset.people[known], np.array(names, str)))
    if len(leaked):
        split = seen.split_of(dataset.source)
        raise ValueError(
            f"the model, or the one that it started from, was trained on {len(leaked)} test people of {dataset.name} "
            f"split {dataset.split} (such as {leaked[0]})" + f"; its own split is {split}" * (split != dataset.split)
        )


def _shortlist_scores(model: FrozenPPMN, dataset: Dataset, count: int, by: str) -> Tensor:
    """Each probe's shortlist in the matcher's order, then everyone else in the embedding's."""
    probes = model.encode(dataset.pictures(dataset.test.probes), "probe")
    parts = spans(len(dataset.test.gallery), 1024)
    embeddings = torch.cat(
        [model.encode(dataset.pictures(dataset.test.gallery[part]), "none").embedding for part in parts]
    )

    def fetch(rows: Tensor) -> Tensor:
        return dataset.pictures(dataset.test.gallery[rows.cpu().numpy()])

    everyone = [(embeddings, torch.arange(len(embeddings), device=model.device))]
    scores, rows = shortlisted(model, probes, everyone, fetch, count, by)
    return (probes.embedding @ embeddings.T).add_(scores.min() - 2).scatter_(1, rows, scores)


def evaluate(
    model: PPMN, dataset: Dataset, by: str = "both", shortlist: int | None = None, dtype: torch.dtype | None = None
) -> dict[str, Any]:
    """`metrics.evaluate` under the data set's protocol, which it names. It refuses people whom the model has seen."""
    refuse_seen(model.seen, dataset)
    frozen, trial = model.freeze(dtype), dataset.test
    if shortlist is None:
        scores = frozen.score(dataset.pictures(trial.probes), dataset.pictures(trial.gallery), by)
    else:
        scores = _shortlist_scores(frozen, dataset, shortlist, by)
    protocol = (
        f"{dataset.name}, split {dataset.split}, {len(dataset.names(trial.probes))} test people: {dataset.protocol}"
    )
    return accuracy(dataset, trial, scores) | {"protocol": protocol}
