"""An index on disk: a SQLite catalogue, a copy of the model, and two files of fixed-size rows.

A row's bytes are written only while the catalogue does not list it, and one transaction swaps the old rows for the
new. So a reader, or a writer that is killed, always has the last complete index.
"""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ppmn_fast.files import PathLike, check_version
from ppmn_fast.models.encoding import Encoding
from ppmn_fast.models.ppmn import MODEL_FILE
from ppmn_fast.picture_size import MAP_HEIGHT, MAP_WIDTH

FORMAT_VERSION = 1
STAGED, LIVE, DROPPED = range(3)
SCHEMA = f"""
BEGIN;
CREATE TABLE facts (model TEXT, folder BLOB, generation INTEGER);
CREATE TABLE pictures (row INTEGER PRIMARY KEY, path BLOB, stamp TEXT, state INTEGER);
INSERT INTO facts VALUES (NULL, NULL, 0);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Rows:
    """A file of fixed-size records. It is read, not mapped, so that its size never counts as memory."""

    def __init__(self, path: Path, dtype: np.dtype) -> None:
        self.path, self.dtype = path, dtype

    def read(self, spans: Sequence[tuple[int, int]]) -> np.ndarray:
        """The rows of each (first, count), joined."""
        out = np.empty(sum(count for _, count in spans), self.dtype)
        done, size = 0, self.dtype.itemsize
        with self.path.open("rb") as file:
            for first, count in spans if size else ():
                file.seek(first * size)
                if file.readinto(out[done : done + count].view(np.uint8).data) != count * size:
                    raise ValueError(f"{self.path} is cut short; delete the index and build it again")
                done += count
        return out

    def write(self, rows: Sequence[int], records: np.ndarray) -> None:
        with self.path.open("r+b") as file:
            for number, row in enumerate(rows):
                file.seek(row * self.dtype.itemsize)
                file.write(records[number : number + 1].tobytes())

    def sync(self) -> None:
        with self.path.open("rb") as file:
            os.fsync(file.fileno())


class Records:
    """Gallery encodings as stored: float16 embeddings, and int8 maps with a scale for each channel."""

    def __init__(self, folder: Path, channels: Sequence[int], embedding: int) -> None:
        self.channels = list(channels)
        maps = [("codes", "i1", (MAP_HEIGHT, MAP_WIDTH, sum(channels))), ("scales", "<f2", (1, 1, sum(channels)))]
        self.maps = Rows(folder / "maps.bin", np.dtype(maps))
        self.embeddings = Rows(folder / "embeddings.bin", np.dtype([("values", "<f2", (embedding,))]))
        self.files = self.maps, self.embeddings

    def write(self, rows: Sequence[int], encoding: Encoding) -> None:
        maps = torch.cat([x.permute(0, 2, 3, 1) for x in encoding.gallery], 3).float()
        scales = (maps.abs().amax((1, 2), keepdim=True) / 127).clamp(min=2**-14).half()
        packed, embeddings = (np.empty(len(rows), file.dtype) for file in self.files)
        packed["codes"], packed["scales"] = maps.div_(scales).round_().char().cpu().numpy(), scales.cpu().numpy()
        embeddings["values"] = encoding.embedding.cpu().numpy()
        self.maps.write(rows, packed)
        self.embeddings.write(rows, embeddings)

    def erase(self, rows: Sequence[int]) -> None:
        for file in self.files:
            file.write(rows, np.broadcast_to(np.zeros(1, file.dtype), len(rows)))

    def read_embeddings(self, spans: Sequence[tuple[int, int]]) -> Tensor:
        return torch.from_numpy(self.embeddings.read(spans)["values"])

    def read(self, rows: Sequence[int], device: torch.device, dtype: torch.dtype) -> Encoding:
        spans = [(row, 1) for row in rows]
        packed = self.maps.read(spans)
        codes, scales = (
            torch.from_numpy(packed[name]).to(device).split(self.channels, 3) for name in ("codes", "scales")
        )
        maps = tuple(part.float().mul_(scale).to(dtype).permute(0, 3, 1, 2) for part, scale in zip(codes, scales))
        return Encoding((), maps, self.read_embeddings(spans).to(device).float())


class Store:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.catalogue, self.model = self.path / "catalogue.sqlite", self.path / MODEL_FILE

    @contextmanager
    def connect(self, create: bool = False) -> Iterator[sqlite3.Connection]:
        if not create and not self.catalogue.is_file():
            raise FileNotFoundError(f"there is no index at {self.path}; build one with ppmn index")
        try:
            with closing(sqlite3.connect(self.catalogue, timeout=600)) as database:
                database.executescript("PRAGMA secure_delete = ON; PRAGMA trusted_schema = OFF")
                if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                    database.executescript(SCHEMA)
                check_version(self.path, "index", database.execute("PRAGMA user_version").fetchone()[0], FORMAT_VERSION)
                yield database
        except sqlite3.DatabaseError as error:
            raise ValueError(f"the index at {self.path} cannot be used: {error}") from error
