"""A set of pictures, split by person into training, validation and test."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ppmn_fast.data.pictures import as_batch


class Trial(NamedTuple):
    """The rows of a ranking's probes and gallery."""

    probes: np.ndarray
    gallery: np.ndarray
    single_shot: bool = False
    camera_filter: bool = False


@dataclass(frozen=True, eq=False)
class Dataset:
    """Arrays have a row for each picture. Sets with the same `source` show the same people under the same names."""

    name: str
    source: str
    split: int
    protocol: str
    images: np.ndarray
    fingerprints: np.ndarray
    people: np.ndarray
    cameras: np.ndarray
    train: np.ndarray
    validation: Trial
    test: Trial
    problems: list[str] = field(default_factory=list)

    def pictures(self, rows: np.ndarray) -> Tensor:
        return as_batch(np.asarray(self.images[rows]))

    def seen_rows(self) -> np.ndarray:
        """Those that a model is trained or validated on."""
        return np.concatenate([self.train, *self.validation[:2]])

    def names(self, *rows: np.ndarray) -> list[str]:
        return np.unique(self.people[np.concatenate(rows)]).tolist()

    def summary(self) -> str:
        parts = {"training": [self.train], "validation": self.validation[:2], "test": self.test[:2]}
        counts = (
            f"{len(self.names(*rows))} {part} people ({sum(map(len, rows))} pictures)" for part, rows in parts.items()
        )
        return "\n".join(
            [f"{self.name}, split {self.split}: {', '.join(counts)}", *(f"problem: {p}" for p in self.problems)]
        )


def shuffled(names: Iterable[object], split: int) -> list[str]:
    """An order that depends on the names and the split alone, not on a library's random numbers."""
    return sorted(
        {str(name) for name in names}, key=lambda name: hashlib.sha256(ascii((split, name)).encode()).digest()
    )


def rows_of(people: np.ndarray, names: Iterable[str]) -> np.ndarray:
    return np.flatnonzero(np.isin(people, list(names)))


def validation_share(training_people: int) -> int:
    return max(round(training_people / 10), 2)
