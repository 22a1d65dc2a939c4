"""What keeps a score from being surer than its evidence: the people it was measured on, and what a picture shows."""

import math
from typing import NamedTuple

from torch import Tensor

LEAST_EVIDENCE = 0.01  # keeps the order of a poor picture's matches
DOUBT = 8  # people; with this many, log-odds are half of what they seem
# For each of a picture's measures: the level at which evidence begins, and that from which it is full.
# All but one in a thousand pictures of CUHK01, CUHK03, VIPeR and PRID2011 lie above the second.
RAMPS = ((6.0, 9.5), (0.22, 0.3), (1.0, 3.0), (1.0, 2.5), (0.03, 0.1))


class Calibration(NamedTuple):
    """The validation people that the score was fitted on, and their data set. With none, it is not capped."""

    people: int = 0
    source: str = ""

    @property
    def trust(self) -> float:
        """The share of the fitted log-odds that the score keeps."""
        return self.people / (self.people + DOUBT) if self.people else 1

    @property
    def ceiling(self) -> float:
        """The largest log-odds that so many people can show: no mistake on n of them is odds of n + 1 to 1."""
        return math.log(self.people + 1) if self.people else math.inf


def evidence_of(measures: Tensor, ramps: Tensor) -> Tensor:
    """[N] from 0 to 1, from `ops.pixels.measures` and RAMPS."""
    return ((measures - ramps[:, 0]) / (ramps[:, 1] - ramps[:, 0])).amin(1).clamp(LEAST_EVIDENCE, 1.0)
