"""A set of pictures, split by person into training, validation and test."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ppmn_fast.data.pictures import as_batch


class Ranking(NamedTuple):
    """The rows of the probes, and of the gallery that is ranked for each."""

    probes: np.ndarray
    gallery: np.ndarray
    single_shot: bool = False
    camera_filter: bool = False

    def rows(self) -> np.ndarray:
        return np.concatenate([self.probes, self.gallery])


@dataclass(frozen=True, eq=False)
class Dataset:
    """Arrays have a row for each picture. Sets with the same `source` show the same people under the same names."""

    name: str
    source: str
    split: int
    protocol: str
    images: Any  # uint8 [N, 160, 80, 3], to be indexed with an array of rows
    fingerprints: np.ndarray
    people: np.ndarray
    cameras: np.ndarray
    train: np.ndarray
    validation: Ranking
    test: Ranking
    problems: list[str] = field(default_factory=list)
    members: Sequence["Dataset"] = ()  # the sets that this one joins
    test_share: float | None = None  # if the user chose one

    def each_set(self) -> Sequence["Dataset"]:
        return self.members or [self]

    def pictures(self, rows: np.ndarray) -> Tensor:
        return as_batch(np.asarray(self.images[rows]))

    def seen_rows(self) -> np.ndarray:
        """Those that a model is trained or validated on."""
        return np.concatenate([self.train, self.validation.rows()])

    def names(self, *rows: np.ndarray) -> list[str]:
        return np.unique(self.people[np.concatenate(rows)]).tolist()

    def summary(self) -> str:
        parts = {"training": self.train, "validation": self.validation.rows(), "test": self.test.rows()}
        counts = [f"{len(self.names(rows))} {part} people ({len(rows)} pictures)" for part, rows in parts.items()]
        problems = [f"problem: {problem}" for problem in self.problems]
        return "\n".join([f"{self.name}, split {self.split}: {', '.join(counts)}", *problems])


def some(names: Sequence[object]) -> str:
    """The first few, for a message."""
    shown = ", ".join(map(str, names[:5]))
    return shown if len(names) <= 5 else f"{shown} and {len(names) - 5} more"


def shuffled(names: Iterable[object], split: int) -> list[str]:
    """An order that depends on the names and the split alone, not on a library's random numbers."""
    return sorted(
        {str(name) for name in names}, key=lambda name: hashlib.sha256(ascii((split, name)).encode()).digest()
    )


def rows_of(people: np.ndarray, names: Iterable[str]) -> np.ndarray:
    return np.flatnonzero(np.isin(people, list(names)))


def validation_share(training_people: int) -> int:
    return max(round(training_people / 10), 2)
