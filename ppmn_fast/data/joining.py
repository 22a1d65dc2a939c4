"""Several data sets as one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ppmn_fast.data.dataset import Dataset, some
from ppmn_fast.picture_size import HEIGHT, WIDTH


class _JoinedImages:
    """The sets' pictures in one numbering, still on disk."""

    def __init__(self, datasets: Sequence[Dataset], starts: np.ndarray) -> None:
        self.images, self.starts = [dataset.images for dataset in datasets], starts

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), HEIGHT, WIDTH, 3), np.uint8)
        owners = np.searchsorted(self.starts, rows, "right") - 1
        for number, images in enumerate(self.images):
            out[owners == number] = images[rows[owners == number] - self.starts[number]]
        return out


def _without(dataset: Dataset, fingerprints: np.ndarray) -> Dataset:
    """The set, training and validating on nobody who has one of these pictures."""
    shared = dataset.people[np.isin(dataset.fingerprints, fingerprints)]
    doubles = np.intersect1d(shared, dataset.people[dataset.seen_rows()]).tolist()
    if not doubles:
        return dataset

    def kept(rows: np.ndarray) -> np.ndarray:
        return rows[~np.isin(dataset.people[rows], doubles)]

    probes, gallery = map(kept, dataset.validation[:2])
    validation = dataset.validation._replace(probes=probes, gallery=gallery)
    problem = f"not trained on, because they are in another of the sets too: {some(doubles)}"
    return replace(dataset, train=kept(dataset.train), validation=validation, problems=[*dataset.problems, problem])


def joined(datasets: Sequence[Dataset]) -> Dataset:
    """Trains and validates on all the sets, whose people and cameras stay apart. The test is the first set's."""
    if len({dataset.source for dataset in datasets}) < len(datasets):
        raise ValueError("two of the data sets are the same one; pass each once")
    # A person in two sets would be a stranger to themselves, or trained on and then tested.
    taken = np.concatenate([dataset.fingerprints[dataset.test.rows()] for dataset in datasets])
    members = []
    for dataset in datasets:
        members.append(_without(dataset, taken))
        taken = np.concatenate([taken, dataset.fingerprints[members[-1].seen_rows()]])

    starts = np.cumsum([0, *(len(member.people) for member in members)])
    first_cameras = np.cumsum([0, *(member.cameras.max() + 1 for member in members)])

    def renumbered(rows_by_set: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([rows + start for rows, start in zip(rows_by_set, starts)])

    first = members[0]
    return replace(
        first,
        name=" + ".join(member.name for member in members),
        images=_JoinedImages(members, starts),
        fingerprints=np.concatenate([member.fingerprints for member in members]),
        people=np.concatenate([np.char.add(f"{number}/", member.people) for number, member in enumerate(members)]),
        cameras=np.concatenate([member.cameras + start for member, start in zip(members, first_cameras)]),
        train=renumbered([member.train for member in members]),
        validation=first.validation._replace(
            probes=renumbered([member.validation.probes for member in members]),
            gallery=renumbered([member.validation.gallery for member in members]),
        ),
        problems=[problem for member in members for problem in member.problems],
        members=members,
    )
