"""A user's own pictures: a folder for each person, or a table."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ppmn_fast.data.cache import Decoded, decoded, digest
from ppmn_fast.data.dataset import Dataset, Trial, rows_of, shuffled, validation_share
from ppmn_fast.data.pictures import decode, find_pictures
from ppmn_fast.data.table import Entry, read_table

EXPECTED = (
    "pass a folder of PERSON/picture or PERSON/CAMERA/picture, or a CSV file of path, person and optionally camera"
)
PROTOCOL = "each person's first camera (or first picture) against the rest"
FEWEST_PEOPLE = 6
MOST_TEST_PEOPLE, MOST_VALIDATION_PEOPLE, MOST_TRIAL_PICTURES = 500, 100, 5  # a trial costs the square of its size


def _some(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _list_folder(folder: Path, problems: list[str]) -> list[Entry]:
    below = {path: path.relative_to(folder).parts[:-1] for path in find_pictures(folder)}
    if loose := [path.name for path, parts in below.items() if not parts]:
        problems.append(f"left out, because they are in no person's folder: {_some(loose)}")
    return [Entry(path, parts[0], "".join(parts[1:2])) for path, parts in below.items() if parts]


def _usable(entries: list[Entry], pictures: Decoded, problems: list[str]) -> dict[str, list[int]]:
    """Each person's rows, less unreadable pictures and copies, which could put one picture on both sides of a test."""
    problems += [f"left out: {why}" for why in pictures.errors.values()]
    copies, rows = defaultdict(list), defaultdict(list)
    for row, fingerprint in enumerate(pictures.fingerprints.tolist()):
        if row not in pictures.errors:
            copies[fingerprint].append(row)
    for same in copies.values():
        if len({entries[row].person for row in same}) > 1:
            problems.append(
                f"left out, because one picture is filed under several people: {_some([entries[r].path for r in same])}"
            )
        else:
            rows[entries[same[0]].person].append(same[0])
    if repeats := [
        entries[same[1]].path
        for same in copies.values()
        if len(same) > 1 and same[0] in rows.get(entries[same[0]].person, ())
    ]:
        problems.append(f"counted once, because they are copies: {_some(repeats)}")
    return rows


def _trial(rows_by_person: list[list[int]], cameras: np.ndarray) -> Trial:
    probes, gallery = [], []
    for rows in map(np.array, rows_by_person):
        first = cameras[rows] == cameras[rows[0]]
        first = rows == rows[0] if first.all() else first
        probes.append(rows[first][:MOST_TRIAL_PICTURES])
        gallery.append(rows[~first][:MOST_TRIAL_PICTURES])
    return Trial(np.concatenate(probes), np.concatenate(gallery))


def open_folder(data: Path, split: int) -> Dataset:
    """Holds out a fifth of the people for the test, and a tenth of the rest for validation."""
    if not data.exists():
        raise FileNotFoundError(f"{data} does not exist; {EXPECTED}")
    problems: list[str] = []
    entries = sorted(
        _list_folder(data, problems) if data.is_dir() else read_table(data), key=lambda e: (e.person, e.camera, e.path)
    )
    if not entries:
        raise ValueError(f"{data} holds no person's pictures; {EXPECTED}")
    paths = [entry.path for entry in entries]
    pictures = decoded(f"folder {data.resolve()}", paths, paths, decode)
    rows = _usable(entries, pictures, problems)
    people, cameras = (
        np.array([e.person for e in entries]),
        np.unique([e.camera for e in entries], return_inverse=True)[1],
    )

    names = shuffled((name for name in rows if len(rows[name]) > 1), split)
    if len(names) < FEWEST_PEOPLE:
        found = f"{data} has {len(names)} people with two or more pictures, and training needs {FEWEST_PEOPLE}"
        raise ValueError("; ".join([found, *problems[:3], EXPECTED]))
    if single := sorted(set(rows) - set(names)):
        problems.append(f"left out, because they have only one picture: {_some(single)}")
    if not any(len(set(cameras[rows[name]])) > 1 for name in names):
        problems.append("nobody is seen by two cameras, so the test will flatter the model's accuracy across cameras")

    tested = min(max(round(len(names) / 5), 2), MOST_TEST_PEOPLE)
    held = tested + min(validation_share(len(names) - tested), MOST_VALIDATION_PEOPLE)
    test, validation = (_trial([rows[name] for name in part], cameras) for part in (names[:tested], names[tested:held]))
    train = np.intersect1d(rows_of(people, names[held:]), np.concatenate(list(rows.values())))
    # Two folders may well both have a person "001", so each is a source of its own.
    source = f"folder:{digest(str(data.resolve()))}"
    return Dataset("folder", source, split, PROTOCOL, *pictures[:2], people, cameras, train, validation, test, problems)
