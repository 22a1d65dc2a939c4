"""Whom a model was trained on."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class Seen:
    """People by source and name, and a 64-bit fingerprint of each picture, which still tells after a renaming."""

    people: dict[str, list[str]] = field(default_factory=dict)
    pictures: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    splits: dict[str, int] = field(default_factory=dict)

    def plus(self, source: str, split: int, people: list[str], pictures: np.ndarray) -> "Seen":
        names = sorted({*self.people.get(source, ()), *people})
        return Seen(
            self.people | {source: names}, np.union1d(self.pictures, pictures), self.splits | {_kind(source): split}
        )

    def split_of(self, source: str) -> int:
        """The split that it was last trained on, or 0."""
        return self.splits.get(_kind(source), 0)


def _kind(source: str) -> str:
    return source.partition(":")[0]  # a folder keeps its split when it moves
