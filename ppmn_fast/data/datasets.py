"""Opening a data set by name."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ppmn_fast.data import layouts
from ppmn_fast.data.benchmarks import BENCHMARKS, DATASETS, MARKET_PARTS
from ppmn_fast.data.dataset import Dataset
from ppmn_fast.data.joining import joined
from ppmn_fast.data.own import BY_SHARE, open_folder, source_of_folder
from ppmn_fast.data.protocols import PROTOCOLS
from ppmn_fast.files import PathLike

TEST_SHARE = 0.2


def source_of(name: str) -> str:
    return BENCHMARKS[name].layout.source if name in BENCHMARKS else name


def _open_benchmark(name: str, data: Path, split: int) -> Dataset:
    benchmark = BENCHMARKS[name]
    listing, (divide, protocol) = layouts.read(benchmark, data), PROTOCOLS[benchmark.protocol]
    try:
        division = divide(listing, split, benchmark)
    except ValueError as error:
        raise layouts.layout_error(benchmark.layout, data, f"cannot be split: {error}") from error
    arrays = listing.pictures.images, listing.pictures.fingerprints, listing.people, listing.cameras
    return Dataset(name, benchmark.layout.source, split, protocol, *arrays, *division, listing.problems)


def _open_by_layout(data: Path, split: int, test_share: float) -> Dataset:
    """A benchmark's download under its first protocol, or else a user's own pictures."""
    first_names = {benchmark.layout: name for name, benchmark in reversed(BENCHMARKS.items())}
    may_be_download = data.is_dir() and data.absolute().name not in MARKET_PARTS  # one part alone is a flat folder
    found = [name for layout, name in first_names.items() if may_be_download and layouts.holds(layout, data)]
    if len(found) > 1:
        raise ValueError(f"{data} holds {' and '.join(found)}; pass one set's own folder, or NAME={data}")
    if not found:
        return open_folder(data, split, test_share)
    if others := layouts.pictures_beside(BENCHMARKS[found[0]].layout, data):
        raise ValueError(
            f"{data} holds a copy of {found[0]} and also other pictures, such as {others[0]}; pass one set's own folder"
        )
    dataset = _open_benchmark(found[0], data, split)
    if found != ["market1501"]:
        return dataset
    # Many sets copy that layout, and they number their people alike.
    return replace(dataset, name="folder", source=source_of_folder(data))


def _open(name: str, data: PathLike, split: int, test_share: float) -> Dataset:
    prefix, _, rest = os.fspath(data).partition("=")
    if prefix in BENCHMARKS and rest:
        name, data = prefix, rest
    if name == "folder":
        return _open_by_layout(Path(data), split, test_share)
    return _open_benchmark(name, Path(data), split)


def open_dataset(
    name: str, data: PathLike | Sequence[PathLike], split: int = 0, test_share: float = TEST_SHARE
) -> Dataset:
    """A data set, divided by person into training, validation and test.

    name: a benchmark, or "folder" for one's own pictures.
    data: the unpacked download or a folder above it; for "folder", a folder of people or a CSV file. A list joins
        several sets. Those after the first are known by their layouts, or by a prefix as in "viper=DIR".
    test_share: of one's own people, to hold out for the test.

    Example: open_dataset("folder", ["people/", "more_people.csv"], test_share=0)
    """
    if name not in DATASETS:
        raise ValueError(f"the data set must be one of {', '.join(DATASETS)}, not {name!r}")
    if split < 0 or not 0 <= test_share < 1:
        raise ValueError(f"splits count from 0 and the test's share lies below 1, unlike {split} and {test_share}")
    first, *others = [data] if isinstance(data, str | os.PathLike) else data
    datasets = [_open(name, first, split, test_share), *(_open("folder", one, split, test_share) for one in others)]
    if test_share != TEST_SHARE and all(dataset.protocol != BY_SHARE for dataset in datasets):
        raise ValueError("this layout names its own test people, so the test's share cannot be set")
    dataset = joined(datasets) if others else datasets[0]
    return dataset if test_share == TEST_SHARE else replace(dataset, test_share=test_share)
