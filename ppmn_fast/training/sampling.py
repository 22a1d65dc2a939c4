"""Drawing training pictures. Nothing here has state, so a step's draws depend on its generator alone."""

import numpy as np

from ppmn_fast.data.dataset import Dataset


class Sampler:
    """Numbers the training pictures by person and then camera; `rows` maps those numbers to the data set's."""

    def __init__(self, dataset: Dataset) -> None:
        self.rows = dataset.train[np.lexsort((dataset.cameras[dataset.train], dataset.people[dataset.train]))]
        _, self.starts, self.person, self.counts = np.unique(dataset.people[self.rows], True, True, True)
        self.people, self.camera = len(self.starts), dataset.cameras[self.rows]
        _, starts, view, counts = np.unique(self.person * (self.camera.max() + 1) + self.camera, True, True, True)
        # A picture's partner comes from another camera if the person has one, and else is any other picture.
        alone = counts[view] == self.counts[self.person]
        self._avoid_start, self._avoid_count = (
            np.where(alone, np.arange(len(view)), starts[view]),
            np.where(alone, 1, counts[view]),
        )

    def picture_of(self, people: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.starts[people] + rng.integers(self.counts[people])

    def partner_of(self, pictures: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        people, avoided = self.person[pictures], self._avoid_count[pictures]
        left = self.counts[people] - avoided
        drawn = self.starts[people] + rng.integers(np.maximum(left, 1))
        return np.where(left > 0, drawn + avoided * (drawn >= self._avoid_start[pictures]), pictures)

    def stranger_to(self, pictures: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        others = (self.person[pictures] + rng.integers(1, self.people, len(pictures))) % self.people
        return self.picture_of(others, rng)

    def two_views(self, people: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """[2, P] pictures. A side keeps to one camera where it can, or "same camera" would give negatives away."""
        first = self.picture_of(people, rng)
        both = np.stack([first, self.partner_of(first, rng)])
        swap = (self.camera[both[0]] > self.camera[both[1]]) ^ bool(rng.integers(2))
        return np.where(swap, both[::-1], both)
