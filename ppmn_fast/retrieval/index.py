"""Searching an index."""

import math
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppmn_fast.data.pictures import read_pictures
from ppmn_fast.files import PathLike
from ppmn_fast.kernels.geometry import spans
from ppmn_fast.models.encoding import Encoding
from ppmn_fast.models.ppmn import load
from ppmn_fast.retrieval.building import records_for
from ppmn_fast.retrieval.shortlist import DEFAULT_SHORTLIST, GROUP_BYTES, best, shortlisted
from ppmn_fast.retrieval.store import LIVE, Store

PROBES_AT_ONCE = 256
SCAN_ROWS = {"cpu": 8192, "cuda": 1 << 18}  # embeddings compared at once


class Match(NamedTuple):
    """`score` is the log-odds, at even priors, that the picture at `path` shows the probe's person."""

    path: str
    score: float


class Index:
    """An index opened for search. It follows updates that other processes make."""

    def __init__(
        self,
        path: PathLike,
        device: torch.device | str = "cpu",
        backend: str = "auto",
        dtype: torch.dtype | None = None,
    ) -> None:
        self._store, self._generation = Store(path), -1
        with self._store.connect() as database:
            self._fingerprint = database.execute("SELECT model FROM facts").fetchone()[0]
            self._refresh(database)
        model = load(self._store.model, device, backend)
        if model.fingerprint() != self._fingerprint:
            raise ValueError(f"{self._store.model} is not the model that this index was built with")
        self.model, self._records = model.freeze(dtype), records_for(model, self._store)

    def __len__(self) -> int:
        with self._store.connect() as database:
            self._refresh(database)
        return len(self._rows)

    def _refresh(self, database: sqlite3.Connection) -> None:
        database.execute("BEGIN")  # until the connection closes, no writer can change what is listed
        fingerprint, folder, generation = database.execute("SELECT model, folder, generation FROM facts").fetchone()
        if folder is None:
            raise ValueError(f"{self._store.path} was never finished; run ppmn index again")
        if fingerprint != self._fingerprint:
            raise ValueError(f"{self._store.path} has been rebuilt with another model; open it again")
        if generation != self._generation:
            rows = database.execute("SELECT row FROM pictures WHERE state = ? ORDER BY row", [LIVE])
            self._rows, self._folder = (
                torch.from_numpy(np.fromiter((row for (row,) in rows), np.int64)),
                Path(os.fsdecode(folder)),
            )
            self._generation, self._resident = generation, list[tuple[Tensor, Tensor]]()

    def _scan(self) -> Iterator[tuple[Tensor, Tensor]]:
        device = self.model.device
        for rows in self._rows.split(SCAN_ROWS.get(device.type, SCAN_ROWS["cpu"])):
            runs = np.split(rows.numpy(), np.flatnonzero(np.diff(rows.numpy()) > 1) + 1)
            yield self._records.read_embeddings([(run[0], len(run)) for run in runs]).to(device), rows.to(device)

    def _embeddings(self) -> Iterable[tuple[Tensor, Tensor]]:
        """A GPU keeps them; a CPU reads them from the page cache each time."""
        if self.model.device.type == "cpu":
            return self._scan()
        self._resident = self._resident or list(self._scan())
        return self._resident

    def _fetch(self, rows: Tensor) -> Encoding:
        return self._records.read(rows.tolist(), self.model.device, self.model.dtype)

    def _best(self, probes: Encoding, top: int, shortlist: int | None) -> tuple[Tensor, Tensor]:
        if shortlist is None or not self.model.has_embedding:
            groups = self._rows.split(GROUP_BYTES // self.model.bytes_per_side)
            return best(
                ((self.model.score(probes, self._fetch(rows)), rows.to(self.model.device)) for rows in groups), top
            )
        scores, rows = shortlisted(self.model, probes, self._embeddings(), self._fetch, max(shortlist, top))
        scores, order = scores.sort(dim=1, descending=True, stable=True)
        return scores[:, :top], rows.gather(1, order[:, :top])

    def search(
        self,
        probes: Tensor | PathLike | Iterable[PathLike],
        top: int = 10,
        shortlist: int | None = DEFAULT_SHORTLIST,
        threshold: float = -math.inf,
    ) -> list[list[Match]]:
        """Each probe's best matches, best first. Probes are picture files, or uint8 [N, 3, 160, 80].

        `shortlist=None` scores every picture. A match needs a score of `threshold`, so a list may be empty.
        """
        if top < 1 or (shortlist is not None and shortlist < 1) or math.isnan(threshold):
            raise ValueError(
                f"top and shortlist must be at least 1 and threshold a number, not {top}, {shortlist} and {threshold}"
            )
        if not isinstance(probes, Tensor):
            probes = [probes] if isinstance(probes, str | os.PathLike) else list(probes)
        results: list[list[Match]] = []
        for part in spans(len(probes), PROBES_AT_ONCE):
            pictures = probes[part]
            encoded = self.model.encode(pictures if isinstance(pictures, Tensor) else read_pictures(pictures), "probe")
            with self._store.connect() as database:
                self._refresh(database)
                found = self._best(encoded, top, shortlist) if len(self._rows) else [torch.empty(len(encoded), 0)] * 2
                for scores, rows in zip(*(x.tolist() for x in found)):
                    results.append(
                        [Match(self._path(database, row), s) for s, row in zip(scores, rows) if s >= threshold]
                    )
        return results

    def _path(self, database: sqlite3.Connection, row: int) -> str:
        return str(
            self._folder / os.fsdecode(database.execute("SELECT path FROM pictures WHERE row = ?", [row]).fetchone()[0])
        )
