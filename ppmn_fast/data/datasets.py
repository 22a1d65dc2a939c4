"""Each data set by name, under its protocol."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ppmn_fast.data import layouts
from ppmn_fast.data.dataset import Dataset, Trial, rows_of, shuffled, validation_share
from ppmn_fast.data.folder import open_folder
from ppmn_fast.data.layouts import Layout, Listing
from ppmn_fast.files import PathLike


class Division(NamedTuple):
    train: np.ndarray
    validation: Trial
    test: Trial


def _across(listing: Listing, names: list[str]) -> Trial:
    """Every picture from the first view is a probe, and the gallery is one picture a person from the second."""
    rows = rows_of(listing.people, names)
    return Trial(rows[listing.cameras[rows] == 0], rows[listing.cameras[rows] == 1], single_shot=True)


def _divide(
    listing: Listing,
    training: list[str],
    test: list[str],
    trial: Callable[[Listing, list[str]], Trial] = _across,
    held: int = 0,
) -> Division:
    # CUHK01 files some people under two numbers, which shows as one picture in both.
    fingerprints = listing.pictures.fingerprints
    tested = set(listing.people[np.isin(fingerprints, fingerprints[rows_of(listing.people, test)])])
    training = [name for name in training if name not in tested]
    held = held or validation_share(len(training))
    if len(training) < held + 2 or len(test) < 2:
        raise ValueError(
            f"it holds too few people for the protocol: {len(training)} to train on and {len(test)} to test"
        )
    return Division(rows_of(listing.people, training[held:]), trial(listing, training[:held]), trial(listing, test))


def _cuhk03(listing: Listing, split: int) -> Division:
    assert listing.test_sets is not None
    if split >= len(listing.test_sets):
        raise ValueError(f"it has splits 0 to {len(listing.test_sets) - 1}, not {split}")
    test = listing.test_sets[split]
    rest = shuffled(set(listing.people) - set(test), split)
    return _divide(listing, rest, test, held=min(100, validation_share(len(rest))))


def _two_views(listing: Listing, split: int, test_people: int = 0) -> Division:
    names = shuffled(listing.people, split)
    test_people = test_people or len(names) // 2
    return _divide(listing, names[test_people:], names[:test_people])


def _prid2011(listing: Listing, split: int) -> Division:
    names = shuffled((name for name in listing.people if int(name) <= 200), split)
    division = _divide(listing, names[len(names) // 2 :], names[: len(names) // 2])
    distractors = np.flatnonzero((listing.cameras == 1) & ~np.isin(listing.people, names))
    return division._replace(test=division.test._replace(gallery=np.union1d(division.test.gallery, distractors)))


def _ilids(listing: Listing, split: int) -> Division:
    def one_each(listing: Listing, names: list[str]) -> Trial:
        gallery = np.array(sorted(int(shuffled(rows_of(listing.people, [name]), split)[0]) for name in names))
        return Trial(np.setdiff1d(rows_of(listing.people, names), gallery), gallery, single_shot=True)

    names = shuffled(listing.people, split)
    half = len(names) // 2
    return _divide(listing, names[half : 2 * half], names[:half], one_each)


def _market1501(listing: Listing, split: int) -> Division:
    def first_of_each(listing: Listing, names: list[str]) -> Trial:
        rows = rows_of(listing.people, names)
        probes = rows[np.unique(listing.people[rows], return_index=True)[1]]
        return Trial(probes, np.setdiff1d(rows, probes), camera_filter=True)

    train, probes, gallery = (
        np.flatnonzero(listing.parts == part) for part in ("bounding_box_train", "query", "bounding_box_test")
    )
    division = _divide(
        listing, shuffled(listing.people[train], split), shuffled(listing.people[probes], split), first_of_each
    )
    return division._replace(test=Trial(probes, gallery, camera_filter=True))


class Benchmark(NamedTuple):
    layout: Layout
    divide: Callable[[Listing, int], Division]
    protocol: str
    boxes: str = ""


SINGLE_SHOT = "probes from one view; the gallery is one picture a person from the other"
DRAWN = f"{SINGLE_SHOT}, averaged over 100 draws"
BENCHMARKS = {
    "cuhk03-labeled": Benchmark(layouts.CUHK03, _cuhk03, DRAWN, "labeled"),
    "cuhk03-detected": Benchmark(layouts.CUHK03, _cuhk03, DRAWN, "detected"),
    "cuhk01-100": Benchmark(layouts.CUHK01, partial(_two_views, test_people=100), DRAWN),
    "cuhk01-486": Benchmark(layouts.CUHK01, partial(_two_views, test_people=486), DRAWN),
    "viper": Benchmark(layouts.VIPER, _two_views, SINGLE_SHOT),
    "prid450s": Benchmark(layouts.PRID450S, _two_views, SINGLE_SHOT),
    "ilids": Benchmark(layouts.ILIDS, _ilids, "the gallery is one random picture a person, and the rest are probes"),
    "prid2011": Benchmark(
        layouts.PRID2011, _prid2011, "probes from camera A; the gallery is everyone in B not trained on"
    ),
    "market1501": Benchmark(
        layouts.MARKET1501, _market1501, "single query; a person under the query's camera is left out"
    ),
}


def source_of(name: str) -> str:
    return BENCHMARKS[name].layout.source if name in BENCHMARKS else name


def open_dataset(name: str, data: PathLike, split: int = 0) -> Dataset:
    """`data` is the unpacked download or the folder above it; for "folder", a folder of people or a CSV file."""
    if split < 0:
        raise ValueError(f"splits count from 0, so {split} is none")
    if name == "folder":
        return open_folder(Path(data), split)
    if name not in BENCHMARKS:
        raise ValueError(f"the data set must be one of {', '.join(BENCHMARKS)} or folder, not {name!r}")
    layout, divide, protocol, boxes = BENCHMARKS[name]
    listing = layouts.read_cuhk03(Path(data), boxes) if boxes else layout.read(Path(data))
    try:
        division = divide(listing, split)
    except ValueError as error:
        raise layout.error(Path(data), f"cannot be split: {error}") from error
    images, fingerprints, _ = listing.pictures
    return Dataset(
        name, layout.source, split, protocol, images, fingerprints, listing.people, listing.cameras, *division
    )
