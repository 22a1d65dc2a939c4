"""Building an index, and bringing it up to date."""

import itertools
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from ppmn_fast.data.pictures import PictureError, as_batch, decode, decode_each, find_pictures
from ppmn_fast.files import LOCK, PathLike, file_stamp, sole_writer
from ppmn_fast.models.parts import EMBEDDING
from ppmn_fast.models.ppmn import PPMN
from ppmn_fast.retrieval.store import DROPPED, LIVE, STAGED, Records, Store

COMMIT_SECONDS = 20  # of encoding that a kill can lose


class Update(NamedTuple):
    """Counts of pictures, and a message for each one that could not be read."""

    added: int
    changed: int
    removed: int
    unchanged: int
    unreadable: list[str]


def records_for(model: PPMN, store: Store) -> Records:
    return Records(store.path, model.projected_channels(), EMBEDDING * (model.embedding is not None))


def update_index(model: PPMN, folder: PathLike, out: PathLike, dtype: torch.dtype | None = None) -> Update:
    """Makes the index `out` hold the pictures below `folder`, encoding only those that it does not have yet."""
    folder, store = Path(folder).resolve(), Store(out)
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}")
    if not store.catalogue.exists():
        if store.path.is_file() or any(path.name != LOCK for path in store.path.glob("*")):
            raise FileExistsError(f"{out} exists and is not an index; choose another name")
        if not find_pictures(folder):
            raise ValueError(f"there are no pictures below {folder}")
    with sole_writer(store.path), store.connect(create=True) as database:
        return _update(database, _claim(database, store, model, folder), model, folder, dtype)


def _claim(database: sqlite3.Connection, store: Store, model: PPMN, folder: Path) -> Records:
    """Ties a new index to its model, or checks that an old one is this model's and this folder's."""
    fingerprint, old_folder = database.execute("SELECT model, folder FROM facts").fetchone()
    records = records_for(model, store)
    if fingerprint is None:
        model.save(store.model)
        for file in records.files:
            file.path.touch()
        with database:
            # Generations start from the clock, so that a reader tells a rebuilt index from the one it opened.
            database.execute("UPDATE facts SET model = ?, generation = ?", [model.fingerprint(), time.time_ns()])
    elif fingerprint != model.fingerprint():
        raise ValueError(f"{store.path} was built with another model; pass {store.model}, or build a new index")
    if old_folder is not None and (old := Path(os.fsdecode(old_folder))).is_dir() and not old.samefile(folder):
        raise ValueError(
            f"{store.path} is the index of {old}, not of {folder}; build a new index, or index a folder above both"
        )
    return records


def _update(
    database: sqlite3.Connection, records: Records, model: PPMN, folder: Path, dtype: torch.dtype | None
) -> Update:
    _erase_dropped(database, records)
    # Stamps are taken before decoding, so a file that changes meanwhile is taken up next time.
    stamps = {os.fsencode(path.relative_to(folder)): file_stamp(path) for path in find_pictures(folder)}
    listed = database.execute("SELECT row, path, stamp, state FROM pictures").fetchall()
    before = {path: stamp for _, path, stamp, state in listed if state == LIVE}
    current = {path for _, path, stamp, _ in listed if stamps.get(path) == stamp}
    taken = {row for row, *_ in listed}
    free_rows = (row for row in itertools.count() if row not in taken)
    failed = _stage(
        database, records, model, folder, {p: s for p, s in stamps.items() if p not in current}, free_rows, dtype
    )

    with database:
        outdated = [(DROPPED, row) for row, path, stamp, _ in listed if stamps.get(path) != stamp]
        database.executemany("UPDATE pictures SET state = ? WHERE row = ?", outdated)
        database.execute("UPDATE pictures SET state = ? WHERE state = ?", [LIVE, STAGED])
        database.execute("UPDATE facts SET folder = ?, generation = generation + 1", [os.fsencode(folder)])
    _erase_dropped(database, records)

    after = stamps.keys() - failed.keys()
    unchanged, kept = sum(before.get(path) == stamps[path] for path in after), len(after & before.keys())
    return Update(len(after) - kept, kept - unchanged, len(before) - kept, unchanged, list(failed.values()))


def _stage(
    database: sqlite3.Connection,
    records: Records,
    model: PPMN,
    folder: Path,
    stamps: dict[bytes, str],
    free_rows: Iterator[int],
    dtype: torch.dtype | None,
) -> dict[bytes, str]:
    """Encodes pictures into free rows, and returns the messages of those that cannot be read."""
    failed: dict[bytes, str] = {}
    if not stamps:
        return failed
    frozen, paths, committed = model.freeze(dtype), iter(stamps), time.monotonic()
    pending: list[tuple[int, bytes, str, int]] = []

    def commit() -> None:
        for file in records.files:
            file.sync()
        with database:
            database.executemany("INSERT INTO pictures VALUES (?, ?, ?, ?)", pending)
        pending.clear()

    with tqdm(None, "indexing", len(stamps), unit=" pictures", leave=False, disable=None) as bar:
        for batch in decode_each([folder / os.fsdecode(path) for path in stamps], decode, frozen.batch):
            results = list(zip(batch, paths))
            failed |= {path: str(result) for result, path in results if isinstance(result, PictureError)}
            if good := {path: result for result, path in results if isinstance(result, np.ndarray)}:
                rows = list(itertools.islice(free_rows, len(good)))
                records.write(rows, frozen.encode(as_batch(np.stack(list(good.values()))), "gallery"))
                pending += [(row, path, stamps[path], STAGED) for row, path in zip(rows, good)]
            if time.monotonic() - committed > COMMIT_SECONDS:
                commit()
                committed = time.monotonic()
            bar.update(len(batch))
    commit()
    return failed


def _erase_dropped(database: sqlite3.Connection, records: Records) -> None:
    """A deleted picture's encoding is personal data, so it is overwritten and not just unlisted."""
    records.erase([row for (row,) in database.execute("SELECT row FROM pictures WHERE state = ?", [DROPPED])])
    with database:
        database.execute("DELETE FROM pictures WHERE state = ?", [DROPPED])
