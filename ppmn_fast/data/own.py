"""A user's own pictures: a folder for each person, Market-style file names, or a table."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from ppmn_fast.data.benchmarks import MARKET_NAME
from ppmn_fast.data.cache import Decoded, decoded, digest
from ppmn_fast.data.dataset import Dataset, Ranking, rows_of, shuffled, some, validation_share
from ppmn_fast.data.finding import find_pictures
from ppmn_fast.data.pictures import decode
from ppmn_fast.data.table import Entry, label, read_table
from ppmn_fast.files import PathLike

EXPECTED = (
    "pass a folder of PERSON/picture, PERSON/CAMERA/picture or 0001_c1s1_000151_01.jpg, "
    "or a CSV file of path, person and optionally camera"
)
BY_SHARE = "each person's first camera (or first picture) against the rest"
FEWEST_PEOPLE = 6
MOST_TEST_PEOPLE, MOST_VALIDATION_PEOPLE, MOST_RANKED_PICTURES = 500, 100, 5  # a ranking costs the square of its size
DISTRACTOR = "0000"  # Market-1501's name for crops of nobody in particular


def _list_folder(folder: Path, problems: list[str]) -> list[Entry]:
    in_folders, by_name, loose, misfiled = [], [], [], []
    for path in find_pictures(folder, problems):
        match = re.fullmatch(MARKET_NAME, path.stem.lower())
        named_camera = f"c{int(match['camera'])}" if match else ""
        if parts := path.relative_to(folder).parts[:-1]:
            in_folders.append(Entry(path, parts[0], "".join(parts[1:2]) or named_camera))
            if match and match["person"].lstrip("0") != parts[0].lstrip("0"):
                misfiled.append(path.relative_to(folder))
        elif match:
            by_name.append(Entry(path, match["person"], named_camera))
        else:
            loose.append(path)
    if misfiled:
        problems.append(f"each folder counts as a person, though these names give another: {some(misfiled)}")
    # The two kinds name people differently, so the larger is taken to be the set.
    entries, others = (in_folders, by_name) if len(in_folders) >= len(by_name) else (by_name, in_folders)
    if left_out := sorted(path.relative_to(folder) for path in loose + [entry.path for entry in others]):
        problems.append(f"left out, because their place or name gives no person: {some(left_out)}")
    return entries


def _list_entries(data: Path, problems: list[str]) -> list[Entry]:
    if not data.exists():
        raise FileNotFoundError(f"{data} does not exist; {EXPECTED}")
    entries = _list_folder(data, problems) if data.is_dir() else read_table(data)
    if not entries:
        raise ValueError("; ".join([f"{data} holds no person's pictures", *problems[:3], EXPECTED]))
    return sorted(entries, key=lambda entry: (entry.person, entry.camera, entry.path))


def _decoded(owner: str, entries: list[Entry], problems: list[str]) -> Decoded:
    paths = [entry.path for entry in entries]
    pictures = decoded(owner, paths, paths, decode)
    problems += [f"left out: {why}" for why in pictures.errors.values()]
    return pictures


def _usable(entries: list[Entry], rows: range, pictures: Decoded, problems: list[str]) -> list[int]:
    """These rows, less unreadable pictures and copies, which could put one picture on both sides of a test."""
    copies, usable, repeats = defaultdict(list), [], []
    for row in rows:
        if row not in pictures.errors:
            copies[pictures.fingerprints[row]].append(row)
    for same in copies.values():
        paths = [entries[row].path for row in same]
        if len({entries[row].person for row in same}) > 1:
            problems.append(f"left out, because one picture is filed under several people: {some(paths)}")
        else:
            usable.append(same[0])
            repeats += paths[1:]
    if repeats:
        problems.append(f"counted once, because they are copies: {some(repeats)}")
    return usable


def _first_camera_against_the_rest(rows_by_person: list[list[int]], cameras: np.ndarray) -> Ranking:
    probes, gallery = list[int](), list[int]()
    for rows in map(np.array, rows_by_person):
        first = cameras[rows] == cameras[rows[0]]
        if first.all():
            first = rows == rows[0]
        probes.extend(rows[first][:MOST_RANKED_PICTURES])
        gallery.extend(rows[~first][:MOST_RANKED_PICTURES])
    return Ranking(np.array(probes, np.int64), np.array(gallery, np.int64))


def source_of_folder(data: Path) -> str:
    """Two folders may well both have a person "001", so each is a source of its own."""
    return f"folder:{digest(str(data.resolve()))}"


def open_folder(data: Path, split: int, test_share: float) -> Dataset:
    """Holds out `test_share` of the people for the test, and a tenth of the rest for validation."""
    problems: list[str] = []
    entries = _list_entries(data, problems)
    pictures = _decoded(f"folder {data.resolve()}", entries, problems)
    rows = defaultdict(list)
    for row in _usable(entries, range(len(entries)), pictures, problems):
        rows[entries[row].person].append(row)
    if DISTRACTOR in rows and entries[rows[DISTRACTOR][0]].path.parent == data:
        problems.append(
            f"left out, because person {DISTRACTOR} marks distractors: {len(rows.pop(DISTRACTOR))} pictures"
        )
    people = np.array([entry.person for entry in entries])
    cameras = np.unique([entry.camera for entry in entries], return_inverse=True)[1]

    names = shuffled((name for name in rows if len(rows[name]) > 1), split)
    if len(names) < FEWEST_PEOPLE:
        found = f"{data} has {len(names)} people with two or more pictures, and training needs {FEWEST_PEOPLE}"
        raise ValueError("; ".join([found, *problems[:3], EXPECTED]))
    if single := sorted(set(rows) - set(names)):
        problems.append(f"left out, because they have only one picture: {some(single)}")
    if not any(len(set(cameras[rows[name]])) > 1 for name in names):
        problems.append("nobody is seen by two cameras, so the test will flatter the model's accuracy across cameras")

    tested = min(max(round(len(names) * test_share), 2), MOST_TEST_PEOPLE, len(names) - 4) if test_share else 0
    held = tested + min(validation_share(len(names) - tested), MOST_VALIDATION_PEOPLE)
    test, validation = (
        _first_camera_against_the_rest([rows[name] for name in part], cameras)
        for part in (names[:tested], names[tested:held])
    )
    train = np.intersect1d(rows_of(people, names[held:]), np.concatenate(list(rows.values())))
    arrays = pictures.images, pictures.fingerprints, people, cameras
    return Dataset("folder", source_of_folder(data), split, BY_SHARE, *arrays, train, validation, test, problems)


def _spelt_alike(entries: list[Entry]) -> list[Entry]:
    """A table's names come as labels, and a folder's as they were typed. Each person keeps their first spelling."""
    first: dict[str, str] = {}
    return [Entry(path, first.setdefault(label(person), person), label(camera)) for path, person, camera in entries]


def open_test_set(query: PathLike, gallery: PathLike) -> Dataset:
    """A set that only tests: everyone in `query` is looked for in `gallery`. Each is a folder or a CSV file.

    A query never finds its own picture, nor its person under its own camera where cameras are named.

    Example: evaluate(model, open_test_set("asked/", "known/"))
    """
    query, gallery, problems = Path(query), Path(gallery), list[str]()
    asked = _list_entries(query, problems)
    entries = _spelt_alike(asked + _list_entries(gallery, problems))
    if not any(entry.camera for entry in entries):
        problems.append("no camera is named, so matches from a query's own camera count, and may flatter the model")
    pictures = _decoded(f"test {query.resolve()} {gallery.resolve()}", entries, problems)
    probes = _usable(entries, range(len(asked)), pictures, problems)
    candidates = _usable(entries, range(len(asked), len(entries)), pictures, problems)
    if not probes or not candidates:
        raise ValueError("; ".join([f"{gallery if probes else query} holds no usable picture", *problems[:3]]))

    # With no camera named, a picture is a camera of its own, so that the camera filter leaves out just its copy.
    views = [entry.camera or f"picture {print_}" for entry, print_ in zip(entries, pictures.fingerprints)]
    filed_as = {pictures.fingerprints[row]: (entries[row].person, views[row]) for row in probes}
    refiled = {
        row: entries[row].path
        for row in candidates
        if filed_as.get(pictures.fingerprints[row]) not in (None, (entries[row].person, views[row]))
    }
    if refiled:
        problems.append(f"left out, because they are copies of a query: {some(list(refiled.values()))}")
    people, cameras = np.array([entry.person for entry in entries]), np.unique(views, return_inverse=True)[1]
    test = Ranking(np.array(probes), np.setdiff1d(candidates, np.array(list(refiled), int)), camera_filter=True)
    nobody = np.zeros(0, np.int64)
    protocol = "every query against the whole gallery, less its own picture and its person under its own camera"
    arrays, validation = (pictures.images, pictures.fingerprints, people, cameras), Ranking(nobody, nobody)
    return Dataset("folder", source_of_folder(query), 0, protocol, *arrays, nobody, validation, test, problems)
