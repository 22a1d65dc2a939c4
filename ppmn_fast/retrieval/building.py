"""Building an index, and bringing it up to date."""

import itertools
import os
import shutil
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from ppmn_fast.data.finding import Survey, survey
from ppmn_fast.data.pictures import PictureError, as_batch, attempt, decode, decode_each, fingerprint
from ppmn_fast.files import LOCK, OWNER_ONLY_FILE, PathLike, file_stamp, sole_writer
from ppmn_fast.inference.model import PPMN, load
from ppmn_fast.retrieval.reach import identity, out_of_reach
from ppmn_fast.retrieval.records import RecordFormat
from ppmn_fast.retrieval.store import DROPPED, LIVE, STAGED, RowFile, Store, checksums

COMMIT_SECONDS = 20  # of encoding that a kill can lose
SAMPLE = 32  # pictures that show whether a folder is one that has moved


class Update(NamedTuple):
    """Counts of pictures, and a message for each picture or folder that could not be read."""

    added: int
    changed: int
    removed: int
    unchanged: int
    unreadable: list[str]


class Entry(NamedTuple):
    """A row of the catalogue. The last four are None in a row from version 1."""

    row: int
    path: bytes
    stamp: str
    state: int
    maps_sum: int | None
    embedding_sum: int | None
    fingerprint: int | None
    evidence: float | None


def update_index(
    model: PPMN, folder: PathLike, out: PathLike, dtype: torch.dtype | None = None, prune: bool = False
) -> Update:
    """Makes the index `out` hold the pictures below `folder`, encoding only those that it does not have yet.

    A picture that cannot be reached or read keeps its entry, and is reported in `unreadable`. `prune` removes those.

    Example: update_index(load("runs/mine"), "gallery/", "gallery.index")
    """
    folder, store = Path(folder).resolve(), Store(out)
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}")
    if not store.catalogue.exists():
        if store.path.is_file() or any(path.name != LOCK for path in store.path.glob("*")):
            raise FileExistsError(f"{out} exists and is not an index; choose another name")
        if not survey(folder).pictures:
            raise ValueError(f"there are no pictures below {folder}")
    with sole_writer(store.path), store.connect(writing=True) as database:
        return _Updater(database, store, model, folder, dtype).run(prune)


class _Updater:
    def __init__(
        self, database: sqlite3.Connection, store: Store, model: PPMN, folder: Path, dtype: torch.dtype | None
    ) -> None:
        self.database, self.store, self.model, self.folder, self.dtype = database, store, model, folder, dtype
        self.format = RecordFormat(model)
        self.files = RowFile(store.maps, self.format.maps), RowFile(store.embeddings, self.format.embeddings)

    def run(self, prune: bool) -> Update:
        self._check_folder()
        self._claim()
        self._erase_unlisted()
        try:
            return self._update(prune)
        finally:  # an interrupted update leaves rows that the catalogue does not list
            self._erase_unlisted()

    def _entries(self) -> list[Entry]:
        return [Entry(*row) for row in self.database.execute("SELECT * FROM pictures ORDER BY row")]

    def _place(self, path: bytes) -> Path:
        return self.folder / os.fsdecode(path)

    def _claim(self) -> None:
        """Ties a new index to its model, or checks that an old one is this model's. Lost files are made again."""
        (owner,), digest = self.database.execute("SELECT model FROM facts").fetchone(), self.model.fingerprint()
        if owner not in (None, digest):
            raise ValueError(
                f"{self.store.path} was built with another model; pass {self.store.model}, or build a new index"
            )
        if not self._holds_the_model(digest):
            self.model.save(self.store.model)
        for file in self.files:
            if not file.path.exists():
                file.path.touch(OWNER_ONLY_FILE)
                shutil.copymode(self.store.catalogue, file.path)
        if owner is None:
            with self.database:
                # Generations start from the clock, so that a reader tells a rebuilt index from the one it opened.
                self.database.execute("UPDATE facts SET model = ?, generation = ?", [digest, time.time_ns()])

    def _holds_the_model(self, digest: str) -> bool:
        try:
            return load(self.store.model).fingerprint() == digest
        except (FileNotFoundError, ValueError):
            return False

    def _check_folder(self) -> None:
        """Another folder is taken only if the first is gone, and the pictures have moved to this one."""
        (stored,) = self.database.execute("SELECT folder FROM facts").fetchone()
        old = self.folder if stored is None else Path(os.fsdecode(stored))
        if old == self.folder or (old.is_dir() and old.samefile(self.folder)):
            return
        live = [entry for entry in self._entries() if entry.state == LIVE]
        sample = live[:: len(live) // SAMPLE + 1]
        has_moved = not (old.is_dir() and survey(old).pictures) and sum(map(self._is_here, sample)) >= 0.75 * len(
            sample
        )
        if not has_moved:
            remedy = "build a new index, for an index follows only a move that keeps three quarters of its pictures"
            raise ValueError(f"{self.store.path} is the index of {old}, not of {self.folder}; {remedy}")

    def _is_here(self, entry: Entry) -> bool:
        if entry.fingerprint is None:  # version 1 knew only the size
            return file_stamp(self._place(entry.path)).partition(" ")[0] == (entry.stamp.partition(" ")[0] or None)
        pixels = attempt(decode, self._place(entry.path))
        return isinstance(pixels, np.ndarray) and fingerprint(pixels) == entry.fingerprint

    def _damaged_rows(self, entries: Sequence[Entry]) -> set[int]:
        damaged: set[int] = set()
        for file, column in zip(self.files, ("maps_sum", "embedding_sum")):
            table = np.array(
                [(e.row, -1 if (total := getattr(e, column)) is None else total) for e in entries], np.int64
            )
            for rows, sums in (part.T for part in file.in_parts(table)):
                damaged.update(rows[~file.read_sound(rows, sums)[1]].tolist())
        return damaged

    def _update(self, prune: bool) -> Update:
        entries, found = self._entries(), survey(self.folder)
        # Stamps are taken before decoding, so a file that changes meanwhile is taken up next time.
        stamps = {os.fsencode(path.relative_to(self.folder)): file_stamp(path) for path in found.pictures}
        damaged = self._damaged_rows(entries)
        current = {e.path: e for e in entries if e.stamp == stamps.get(e.path) and e.fingerprint is not None}
        current = {path: entry for path, entry in current.items() if entry.row not in damaged}
        taken = {entry.row for entry in entries}
        free_rows = (row for row in itertools.count() if row not in taken)
        failed = self._stage({path: stamp for path, stamp in stamps.items() if path not in current}, free_rows)

        before = {entry.path: entry for entry in entries if entry.state == LIVE}
        lost = [self._place(path) for path in before.keys() - stamps.keys()]
        hidden = out_of_reach(self.folder, found, lost, self._known_folders())
        spared = set() if prune else {path for path in before if path in failed or self._place(path) in hidden}
        spared -= {path for path in spared if before[path].row in damaged}
        kept_rows = {entry.row for entry in current.values()} | {before[path].row for path in spared}
        self._commit([entry.row for entry in entries if entry.row not in kept_rows], found, not spared)

        after = (stamps.keys() - failed.keys()) | spared
        stayed = after & before.keys()
        unchanged = sum(path in spared or self._is_unchanged(before[path], stamps[path], damaged) for path in stayed)
        messages = [*failed.values(), *self._reach_messages(found, {} if prune else hidden)]
        return Update(len(after) - len(stayed), len(stayed) - unchanged, len(before) - len(stayed), unchanged, messages)

    @staticmethod
    def _is_unchanged(entry: Entry, stamp: str, damaged: set[int]) -> bool:
        return entry.stamp == stamp and entry.row not in damaged

    @staticmethod
    def _reach_messages(found: Survey, hidden: dict[Path, str]) -> list[str]:
        counts = Counter(hidden.values())
        unlisted = [f"{place} cannot be read ({cause})" for place, cause in found.out_of_reach.items()]
        kept = [
            f"{cause}; its {count} pictures stay in the index unless you prune them" for cause, count in counts.items()
        ]
        return [*(message for message in unlisted if message not in counts), *kept]

    def _known_folders(self) -> dict[Path, str]:
        return {self._place(path): known for path, known in self.database.execute("SELECT * FROM folders")}

    def _commit(self, outdated: Sequence[int], found: Survey, all_in_reach: bool) -> None:
        filled = {parent for picture in found.pictures for parent in picture.parents}.intersection(found.folders)
        folders = [(os.fsencode(folder.relative_to(self.folder)), identity(folder)) for folder in filled]
        with self.database as database:
            database.executemany("UPDATE pictures SET state = ? WHERE row = ?", [(DROPPED, row) for row in outdated])
            database.execute("UPDATE pictures SET state = ? WHERE state = ?", [LIVE, STAGED])
            if all_in_reach:
                database.execute("DELETE FROM folders")
            # While pictures are out of reach, their folders keep the identities that give that away.
            database.executemany("INSERT OR IGNORE INTO folders VALUES (?, ?)", folders)
            database.execute("UPDATE facts SET folder = ?, generation = generation + 1", [os.fsencode(self.folder)])

    def _stage(self, stamps: dict[bytes, str], free_rows: Iterator[int]) -> dict[bytes, str]:
        """Encodes pictures into free rows, and returns the messages of those that cannot be read."""
        failed: dict[bytes, str] = {}
        if not stamps:
            return failed
        frozen, paths, committed = self.model.freeze(self.dtype), iter(stamps), time.monotonic()
        pending: list[Entry] = []
        with tqdm(None, "indexing", len(stamps), unit=" pictures", leave=False, disable=None) as bar:
            for batch in decode_each([self._place(path) for path in stamps], decode):
                results = list(zip(batch, paths))
                failed |= {path: str(result) for result, path in results if isinstance(result, PictureError)}
                if good := {path: result for result, path in results if isinstance(result, np.ndarray)}:
                    rows = list(itertools.islice(free_rows, len(good)))
                    records = self.format.packed(frozen.encode(as_batch(np.stack(list(good.values()))), "gallery"))
                    for file, values in zip(self.files, records):
                        file.write(np.array(rows), values)
                    facts = *map(checksums, records[:2]), map(fingerprint, good.values()), records.evidence.tolist()
                    pending += [
                        Entry(row, path, stamps[path], STAGED, *rest) for row, path, *rest in zip(rows, good, *facts)
                    ]
                if time.monotonic() - committed > COMMIT_SECONDS:
                    self._list(pending)
                    pending, committed = [], time.monotonic()
                bar.update(len(batch))
        self._list(pending)
        return failed

    def _list(self, entries: Sequence[Entry]) -> None:
        for file in self.files:
            file.sync()
        with self.database:
            self.database.executemany("INSERT INTO pictures VALUES (?, ?, ?, ?, ?, ?, ?, ?)", entries)

    def _erase_unlisted(self) -> None:
        with self.database:
            self.database.execute("DELETE FROM pictures WHERE state = ?", [DROPPED])
        listed = np.fromiter((row for (row,) in self.database.execute("SELECT row FROM pictures")), np.int64)
        for file in self.files:
            file.keep_only(listed)
