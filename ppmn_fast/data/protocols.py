"""How each benchmark is divided into training, validation and test."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ppmn_fast.data.benchmarks import MARKET_PARTS, Benchmark
from ppmn_fast.data.dataset import Ranking, rows_of, shuffled, some, validation_share
from ppmn_fast.data.layouts import Listing


class Division(NamedTuple):
    train: np.ndarray
    validation: Ranking
    test: Ranking


def _across(listing: Listing, names: list[str]) -> Ranking:
    """Every picture from the first view is a probe, and the gallery is one picture a person from the second."""
    rows = rows_of(listing.people, names)
    return Ranking(rows[listing.cameras[rows] == 0], rows[listing.cameras[rows] == 1], single_shot=True)


def _divide(
    listing: Listing,
    training: list[str],
    test: list[str],
    ranking: Callable[[Listing, list[str]], Ranking] = _across,
    held: int = 0,
) -> Division:
    # CUHK01 files some people under two numbers, which shows as one picture in both.
    fingerprints = listing.pictures.fingerprints
    tested = set(listing.people[np.isin(fingerprints, fingerprints[rows_of(listing.people, test)])])
    if doubles := sorted(tested.intersection(training)):
        listing.problems.append(
            f"not trained on, because they share a name or a picture with the test: {some(doubles)}"
        )
    training = [name for name in training if name not in tested]
    held = held or validation_share(len(training))
    if len(training) < held + 2 or len(test) < 2:
        counts = f"it holds too few people for the protocol: {len(training)} to train on and {len(test)} to test"
        raise ValueError("; ".join([counts, *listing.problems]))
    return Division(rows_of(listing.people, training[held:]), ranking(listing, training[:held]), ranking(listing, test))


def _cuhk03(listing: Listing, split: int, _: Benchmark) -> Division:
    if split >= len(listing.test_sets):
        raise ValueError(f"it has splits 0 to {len(listing.test_sets) - 1}, not {split}")
    test = listing.test_sets[split]
    rest = shuffled(set(listing.people) - set(test), split)
    return _divide(listing, rest, test, held=min(100, validation_share(len(rest))))


def _two_views(listing: Listing, split: int, benchmark: Benchmark) -> Division:
    names = shuffled(listing.people, split)
    tested = benchmark.test_people or len(names) // 2
    return _divide(listing, names[tested:], names[:tested])


def _prid2011(listing: Listing, split: int, _: Benchmark) -> Division:
    names = shuffled((name for name in listing.people if int(name) <= 200), split)
    division = _divide(listing, names[len(names) // 2 :], names[: len(names) // 2])
    distractors = np.flatnonzero((listing.cameras == 1) & ~np.isin(listing.people, names))
    return division._replace(test=division.test._replace(gallery=np.union1d(division.test.gallery, distractors)))


def _ilids(listing: Listing, split: int, _: Benchmark) -> Division:
    def one_each(listing: Listing, names: list[str]) -> Ranking:
        gallery = np.array(sorted(int(shuffled(rows_of(listing.people, [name]), split)[0]) for name in names))
        return Ranking(np.setdiff1d(rows_of(listing.people, names), gallery), gallery, single_shot=True)

    names = shuffled(listing.people, split)
    half = len(names) // 2
    return _divide(listing, names[half : 2 * half], names[:half], one_each)


def _named_parts(listing: Listing, split: int, _: Benchmark) -> Division:
    """The download names the training pictures, the queries and the gallery. The split picks the validation people."""

    def first_of_each(listing: Listing, names: list[str]) -> Ranking:
        rows = rows_of(listing.people, names)
        probes = rows[np.unique(listing.people[rows], return_index=True)[1]]
        return Ranking(probes, np.setdiff1d(rows, probes), camera_filter=True)

    train, probes, gallery = (np.flatnonzero(listing.parts == part) for part in MARKET_PARTS)
    tested = shuffled(listing.people[np.concatenate([probes, gallery])], split)
    division = _divide(listing, shuffled(listing.people[train], split), tested, first_of_each)
    return division._replace(test=Ranking(probes, gallery, camera_filter=True))


class Protocol(NamedTuple):
    divide: Callable[[Listing, int, Benchmark], Division]
    description: str


_SINGLE_SHOT = "probes from one view; the gallery is one picture a person from the other, drawn 100 times"
PROTOCOLS = {
    "cuhk03": Protocol(_cuhk03, _SINGLE_SHOT),
    "two views": Protocol(_two_views, _SINGLE_SHOT),
    "prid2011": Protocol(_prid2011, "probes from camera A; the gallery is everyone in B not trained on"),
    "ilids": Protocol(_ilids, "the gallery is one random picture a person, and the rest are probes"),
    "named parts": Protocol(_named_parts, "single query; a person under the query's camera is left out"),
}
