"""An index on disk: a SQLite catalogue, a copy of the model, and two files of fixed-size rows.

A row's bytes are written only while the catalogue does not list it, and one transaction swaps the old rows for the
new. So a reader, or a writer that is killed, always has the last complete index.
"""

import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from ppmn_fast.files import OWNER_ONLY_FILE, PathLike, check_version
from ppmn_fast.models.storage import MODEL_FILE

FORMAT_VERSION = 2
STAGED, LIVE, DROPPED = range(3)
VERSION_1 = [
    "CREATE TABLE facts (model TEXT, folder BLOB, generation INTEGER)",
    "CREATE TABLE pictures (row INTEGER PRIMARY KEY, path BLOB, stamp TEXT, state INTEGER)",
    "INSERT INTO facts VALUES (NULL, NULL, 0)",
]
# A row from version 1 has NULL in each of these, until an update finds its picture and encodes it again.
ADDED_COLUMNS = {"maps_sum": "INTEGER", "embedding_sum": "INTEGER", "fingerprint": "INTEGER", "evidence": "REAL"}
TO_VERSION_2 = [
    *(f"ALTER TABLE pictures ADD COLUMN {name} {kind}" for name, kind in ADDED_COLUMNS.items()),
    "CREATE TABLE folders (path BLOB PRIMARY KEY, identity TEXT)",
]
SCAN_BYTES = 8 << 20


class DamagedIndexError(ValueError):
    """Stored rows are not what was written."""


def checksums(records: np.ndarray) -> list[int]:
    data, size = records.tobytes(), records.itemsize
    return [zlib.crc32(data[row * size : (row + 1) * size]) for row in range(len(records))]


class RowFile:
    """A file of fixed-size records. It is read, not mapped, so that its size never counts as memory."""

    def __init__(self, path: Path, dtype: np.dtype) -> None:
        self.path, self.dtype = path, dtype

    def __len__(self) -> int:
        """Rows, counting one that is cut short."""
        return -(-self.path.stat().st_size // self.dtype.itemsize) if self.dtype.itemsize else 0

    def _runs(self, rows: np.ndarray) -> Iterator[tuple[int, slice]]:
        """For each run of neighbours, its place in the file and among `rows`."""
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist() if self.dtype.itemsize else []
        for start, end in zip(starts, [*starts[1:], len(rows)]):
            yield int(rows[start]) * self.dtype.itemsize, slice(start, end)

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The records, and which of them the file holds whole."""
        out, whole = np.zeros(len(rows), self.dtype), np.ones(len(rows), bool)
        with self.path.open("rb", buffering=0) as file:
            for offset, run in self._runs(rows):
                file.seek(offset)
                whole[run][file.readinto(out[run].view(np.uint8).data) // self.dtype.itemsize :] = False
        return out, whole

    def read_sound(self, rows: np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The records, and which of them match their checksums. A checksum of -1 is unknown."""
        records, whole = self.read(rows)
        return records, whole & ((sums == -1) | (sums == checksums(records)))

    def read_checked(self, rows: np.ndarray, sums: np.ndarray) -> np.ndarray:
        records, sound = self.read_sound(rows, sums)
        if not sound.all():
            raise DamagedIndexError(f"{self.path} is damaged or cut short; run ppmn index again to mend it")
        return records

    def write(self, rows: np.ndarray, records: np.ndarray) -> None:
        with self.path.open("r+b") as file:
            for offset, run in self._runs(rows):
                file.seek(offset)
                file.write(records[run].tobytes())

    def keep_only(self, listed: np.ndarray) -> None:
        """An encoding is personal data, so any other row is overwritten, and then cut off if it is at the end."""
        unlisted = np.setdiff1d(np.arange(len(self)), listed)
        for rows in self.in_parts(unlisted):
            records, _ = self.read(rows)
            rows = rows[records.view(np.uint8).reshape(len(rows), -1).any(1)]
            self.write(rows, np.zeros(len(rows), self.dtype))
        self.sync()
        size = (int(listed.max()) + 1 if len(listed) else 0) * self.dtype.itemsize
        if size < self.path.stat().st_size:
            os.truncate(self.path, size)

    def in_parts(self, values: np.ndarray) -> Iterable[np.ndarray]:
        most = SCAN_BYTES // max(self.dtype.itemsize, 1024)
        return (values[start : start + most] for start in range(0, len(values), most))

    def sync(self) -> None:
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())


class Store:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).absolute()
        self.catalogue, self.model = self.path / "catalogue.sqlite", self.path / MODEL_FILE
        self.maps, self.embeddings = self.path / "maps.bin", self.path / "embeddings.bin"

    @contextmanager
    def connect(self, writing: bool = False) -> Iterator[sqlite3.Connection]:
        """A writer makes the catalogue, or migrates it. A reader changes nothing."""
        if writing and not self.catalogue.exists():
            self.catalogue.touch(OWNER_ONLY_FILE)
        if not self.catalogue.is_file():
            raise FileNotFoundError(f"there is no index at {self.path}; build one with ppmn index")
        self.catalogue.open("rb").close()  # SQLite would not say that the cause is a permission
        try:
            with closing(sqlite3.connect(self.catalogue, timeout=600)) as database:
                database.executescript("PRAGMA secure_delete = ON; PRAGMA trusted_schema = OFF")
                self._bring_up_to_date(database, writing)
                yield database
        except sqlite3.DatabaseError as error:
            is_damaged = getattr(error, "sqlite_errorname", "") in ("SQLITE_CORRUPT", "SQLITE_NOTADB")
            remedy = "; delete it and build it again" if is_damaged else ""
            raise ValueError(f"the index at {self.path} cannot be used: {error}{remedy}") from error

    def _bring_up_to_date(self, database: sqlite3.Connection, writing: bool) -> None:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version == 0 and not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            if not writing:
                raise ValueError(f"{self.path} was never finished; run ppmn index again")
            _apply(database, [*VERSION_1, *TO_VERSION_2])
            return
        check_version(self.path, "index", version, FORMAT_VERSION)
        if version == 1 and writing:
            _apply(database, TO_VERSION_2)
        elif version == 1:
            unknown = ", ".join(f"NULL AS {name}" for name in ADDED_COLUMNS)
            database.execute(
                f"CREATE TEMP VIEW pictures AS SELECT row, path, stamp, state, {unknown} FROM main.pictures"
            )


def _apply(database: sqlite3.Connection, statements: Sequence[str]) -> None:
    database.executescript("; ".join(["BEGIN", *statements, f"PRAGMA user_version = {FORMAT_VERSION}", "COMMIT"]))
