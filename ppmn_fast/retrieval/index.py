"""Searching an index."""

import math
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppmn_fast.batching import spans
from ppmn_fast.data.pictures import Pictures, listed
from ppmn_fast.files import PathLike
from ppmn_fast.inference.encoding import Encoding
from ppmn_fast.inference.model import load
from ppmn_fast.inference.scorer import Scorer
from ppmn_fast.retrieval.nearest import Resident, nearest_in_parts
from ppmn_fast.retrieval.records import RecordFormat, Records
from ppmn_fast.retrieval.shortlist import DEFAULT_SHORTLIST, PROBES_AT_ONCE, ranked, ranked_for_one_person
from ppmn_fast.retrieval.store import LIVE, DamagedIndexError, RowFile, Store
from ppmn_fast.retrieval.thresholds import threshold_for

LISTING = np.dtype([("row", "i8"), ("maps_sum", "i8"), ("embedding_sum", "i8"), ("evidence", "f4")])


class Match(NamedTuple):
    """`score` is the log-odds, at even priors, that the picture at `path` shows the probe's person."""

    path: str
    score: float


class _Listed:
    """The pictures of one generation of an index, as candidates. Whatever is read is checked."""

    def __init__(self, database: sqlite3.Connection, store: Store, model: Scorer) -> None:
        folder, self.generation = database.execute("SELECT folder, generation FROM facts").fetchone()
        self.folder, self.model, self.format = Path(os.fsdecode(folder)), model, RecordFormat(model.network)
        self.maps, self.vectors = (
            RowFile(store.maps, self.format.maps),
            RowFile(store.embeddings, self.format.embeddings),
        )
        columns = "row, IFNULL(maps_sum, -1), IFNULL(embedding_sum, -1), IFNULL(evidence, 1)"
        listing = database.execute(f"SELECT {columns} FROM pictures WHERE state = ? ORDER BY row", [LIVE])
        self.listing = np.fromiter(listing, LISTING)
        self.thresholds: dict[float, float] = {}
        self._scans, self._lock = 0, threading.Lock()
        self._resident: Resident | None = None

    def __len__(self) -> int:
        return len(self.listing)

    def _scan(self) -> Iterator[Tensor]:
        for part in self.vectors.in_parts(self.listing):
            values = self.vectors.read_checked(part["row"], part["embedding_sum"])["values"]
            yield torch.from_numpy(values).to(self.model.device)

    def nearest(self, embeddings: Tensor, count: int) -> Tensor:
        """The first call reads the embeddings part by part. From the second on, they stay in memory."""
        self._scans += 1
        if self._scans == 1:
            return nearest_in_parts(embeddings, self._scan(), count)
        with self._lock:  # or each thread would read its own copy
            if self._resident is None:
                self._resident = self._read_whole()
        return self._resident.nearest(embeddings, count)

    def _read_whole(self) -> Resident:
        width = self.format.embeddings["values"].shape[0]
        whole, start = torch.empty(len(self), width, dtype=torch.float16, device=self.model.device), 0
        for part in self._scan():
            whole[start : start + len(part)], start = part, start + len(part)
        return Resident(whole, self.model.network.backend_for("code_products"))

    def fetch(self, numbers: Tensor) -> Encoding:
        part = self.listing[numbers.cpu().numpy()]
        maps = self.maps.read_checked(part["row"], part["maps_sum"])
        embeddings = self.vectors.read_checked(part["row"], part["embedding_sum"])
        records = Records(maps, embeddings, part["evidence"].copy())
        return self.format.unpacked(records, self.model.device, self.model.dtype)

    def check_length(self) -> None:
        for file in (self.maps, self.vectors):
            if len(self) and file.path.stat().st_size < (self.listing["row"][-1] + 1) * file.dtype.itemsize:
                raise DamagedIndexError(f"{file.path} is cut short; run ppmn index again to mend it")

    def path(self, database: sqlite3.Connection, number: int) -> str:
        (path,) = database.execute(
            "SELECT path FROM pictures WHERE row = ?", [int(self.listing["row"][number])]
        ).fetchone()
        return str(self.folder / os.fsdecode(path))


class Index:
    """An index opened for search. It follows other processes' updates, and can be shared by threads or pickled.

    Example: Index("gallery.index").search(["probe.jpg"], top=5)[0][0].path
    """

    def __init__(
        self,
        path: PathLike,
        device: torch.device | str = "cpu",
        backend: str = "auto",
        dtype: torch.dtype | None = None,
    ) -> None:
        self._store, self._arguments = Store(path), (device, backend, dtype)
        self._listed: _Listed | None = None
        with self._store.connect() as database:
            self._fingerprint = self._facts(database)[0]
        model = load(self._store.model, device, backend)
        if model.fingerprint() != self._fingerprint:
            raise ValueError(f"{self._store.model} is not the model that this index was built with")
        self.model = model.freeze(dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self._store.path, *self._arguments)

    def __len__(self) -> int:
        with self._reading() as (_, candidates):
            return len(candidates)

    @property
    def folder(self) -> Path:
        """The one that it is the index of."""
        with self._reading() as (_, candidates):
            return candidates.folder

    def paths(self) -> list[Path]:
        """Of the pictures that it holds."""
        with self._reading() as (database, candidates):
            listed = database.execute("SELECT path FROM pictures WHERE state = ?", [LIVE])
            return [candidates.folder / os.fsdecode(path) for (path,) in listed]

    def _facts(self, database: sqlite3.Connection) -> tuple[str, int]:
        fingerprint, folder, generation = database.execute("SELECT model, folder, generation FROM facts").fetchone()
        if folder is None:
            raise ValueError(f"{self._store.path} was never finished; run ppmn index again")
        return fingerprint, generation

    @contextmanager
    def _reading(self) -> Iterator[tuple[sqlite3.Connection, _Listed]]:
        with self._store.connect() as database:
            database.execute("BEGIN")  # until the connection closes, no writer can change what is listed
            fingerprint, generation = self._facts(database)
            if fingerprint != self._fingerprint:
                raise ValueError(f"{self._store.path} has been rebuilt with another model; open it again")
            candidates = self._listed
            if candidates is None or candidates.generation != generation:
                candidates = self._listed = _Listed(database, self._store, self.model)
            candidates.check_length()
            yield database, candidates

    def threshold_for(self, false_alarms: float) -> float:
        """The score that this share of the index's strangers reach, for a probe from the index's own cameras."""
        with self._reading() as (_, candidates):
            if false_alarms not in candidates.thresholds:
                candidates.thresholds[false_alarms] = threshold_for(false_alarms, self.model, candidates)
            return candidates.thresholds[false_alarms]

    def search(
        self,
        probes: Pictures,
        top: int = 10,
        shortlist: int | None = DEFAULT_SHORTLIST,
        threshold: float = -math.inf,
        *,
        false_alarms: float | None = None,
        same_person: bool = False,
        rerank: bool = False,
    ) -> list[list[Match]]:
        """Each probe's best matches, best first. Probes are files, Pillow images or arrays, or uint8 [N, 3, 160, 80].

        shortlist: how many candidates the matcher ranks. None scores every picture.
        threshold: the least score of a match, so a list may be empty. `false_alarms` sets one by `threshold_for`.
        same_person: the probes show one person, and the result is one list by their mean score.
        rerank: each picture is averaged with its neighbours in the index. The scores then only give an order.
        """
        if top < 1 or (shortlist is not None and shortlist < 1) or math.isnan(threshold):
            raise ValueError(
                f"top and shortlist must be at least 1 and threshold a number, not {top}, {shortlist} and {threshold}"
            )
        if rerank and (false_alarms is not None or threshold > -math.inf):
            raise ValueError("reranked scores only give an order, so no threshold can be set on them")
        if false_alarms is not None:
            threshold = max(threshold, self.threshold_for(false_alarms))
        pictures, rank = listed(probes), ranked_for_one_person if same_person else ranked
        results: list[list[Match]] = []
        for part in spans(len(pictures), len(pictures) if same_person else PROBES_AT_ONCE):
            encoded = self.model.encode(pictures[part], "probe")
            with self._reading() as (database, candidates):
                if not len(candidates):
                    results += [[] for _ in range(1 if same_person else len(encoded))]
                    continue
                scores, numbers = rank(self.model, encoded, candidates, top, shortlist, rerank)
                if scores.isnan().any():
                    raise FloatingPointError("the model's scores are NaN; try the precision fp32")
                for found in map(zip, numbers.tolist(), scores.tolist()):
                    results.append(
                        [Match(candidates.path(database, n), score) for n, score in found if score >= threshold]
                    )
        return results
