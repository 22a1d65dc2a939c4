"""Named people, each known from a few pictures."""

import math
import threading
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppmn_fast.batching import spans
from ppmn_fast.data.pictures import Pictures
from ppmn_fast.files import PathLike, load_tensors, save_tensors
from ppmn_fast.inference.encoding import Encoding
from ppmn_fast.inference.model import PPMN, restored
from ppmn_fast.inference.scorer import Scorer
from ppmn_fast.models import storage
from ppmn_fast.retrieval.nearest import nearest_in_parts
from ppmn_fast.retrieval.records import RecordFormat, Records
from ppmn_fast.retrieval.shortlist import PROBES_AT_ONCE, ranked

FORMAT_VERSION = 1
SHORTLIST = 20
CEILING_SHARE = 0.6  # the default threshold stays within what a model's capped scores can reach


class Identity(NamedTuple):
    """`name` is None for nobody. `score` is the log-odds of the best picture in the gallery, named or not."""

    name: str | None
    score: float


class _Pictures:
    """The gallery's records, as candidates. There is spare room at the end, and it holds zeros."""

    def __init__(self, model: Scorer) -> None:
        self.model, self.format = model, RecordFormat(model.network)
        self.records, self.owners = self.format.zeros(0), list[str]()
        self.vectors = torch.zeros(0, self.format.embeddings["values"].shape[0], device=model.device)

    def __len__(self) -> int:
        return len(self.owners)

    def nearest(self, embeddings: Tensor, count: int) -> Tensor:
        return nearest_in_parts(embeddings, [self.vectors[: len(self)]], count)

    def fetch(self, numbers: Tensor) -> Encoding:
        return self.format.unpacked(self.records.rows(numbers.cpu().numpy()), self.model.device, self.model.dtype)

    def append(self, owners: list[str], records: Records) -> None:
        start, end = len(self), len(self) + len(owners)
        if end > len(self.vectors):
            spare = self.format.zeros(end)
            self.records = Records(*map(np.concatenate, zip(self.records, spare)))
            self.vectors = torch.cat([self.vectors, self.vectors.new_zeros(end, self.vectors.shape[1])])
        for array, values in zip(self.records, records):
            array[start:end] = values
        self.vectors[start:end] = torch.from_numpy(records.embeddings["values"])
        self.owners += owners

    def remove(self, name: str) -> None:
        for row in reversed([row for row, owner in enumerate(self.owners) if owner == name]):
            last = len(self) - 1
            self.owners[row] = self.owners[last]
            self.owners.pop()
            for array, zero in zip(self.records, self.format.zeros(1)):
                array[row] = array[last]
                array[last] = zero[0]
            self.vectors[row] = self.vectors[last]
            self.vectors[last] = 0


class Gallery:
    """People to recognise by name. Threads may add, remove and identify at the same time.

    Example:
        gallery = Gallery(load("runs/mine"))
        gallery.add("Anna", ["anna/1.jpg", "anna/2.jpg"])
        gallery.identify(["someone.jpg"])[0].name
    """

    def __init__(self, model: PPMN, dtype: torch.dtype | None = None) -> None:
        if not isinstance(model, PPMN):
            raise TypeError("pass the model itself, with a dtype if you like; the gallery freezes it, and saves it too")
        self.model = model.freeze(dtype)
        tensors, self._model_header = storage.stored(model)
        self._model_tensors = {f"model/{key}": value.to("cpu", copy=True) for key, value in tensors.items()}
        self._pictures, self._counts, self._lock = _Pictures(self.model), dict[str, int](), threading.Lock()
        self._saving = threading.Lock()  # or an earlier save could land last, and bring a removed person back

    def __len__(self) -> int:
        return len(self._counts)

    def __contains__(self, name: object) -> bool:
        return name in self._counts

    @property
    def names(self) -> list[str]:
        with self._lock:
            return list(self._counts)

    @property
    def threshold(self) -> float:
        """The default: a match must outweigh the odds against any one of so many people, as far as the model can."""
        calibration = self.model.network.calibration
        return min(calibration.trust * math.log(max(len(self), 1)), CEILING_SHARE * calibration.ceiling)

    def add(self, name: str, pictures: Pictures) -> None:
        """Adds a person, or more pictures of one. Pictures are files, Pillow images or arrays, or a uint8 batch."""
        if not isinstance(name, str):
            raise TypeError(f"a name must be a str, not {type(name).__name__}")
        encoding = self.model.encode(pictures, "gallery")
        if not len(encoding):
            raise ValueError(f"pass at least one picture of {name!r}")
        self._append([name] * len(encoding), self._pictures.format.packed(encoding))

    def _append(self, owners: list[str], records: Records) -> None:
        with self._lock:
            self._pictures.append(owners, records)
            for name in owners:
                self._counts[name] = self._counts.get(name, 0) + 1

    def remove(self, name: str) -> None:
        """Forgets a person. The next `save` replaces the file with one that holds nothing of them."""
        with self._lock:
            if self._counts.pop(name, None) is None:
                raise KeyError(f"nobody in the gallery is named {name!r}")
            self._pictures.remove(name)

    def identify(self, pictures: Pictures, threshold: float | None = None) -> list[Identity]:
        """For each picture, the person whose picture matches it best, if that scores at least `threshold`."""
        probes = self.model.encode(pictures, "probe")
        with self._lock:
            if not len(probes) or not len(self._pictures):
                return [Identity(None, -math.inf)] * len(probes)
            least = self.threshold if threshold is None else threshold
            found = list[tuple[int, float]]()
            for part in spans(len(probes), PROBES_AT_ONCE):
                scores, numbers = ranked(self.model, probes[part], self._pictures, 1, SHORTLIST)
                found += zip(numbers[:, 0].tolist(), scores[:, 0].tolist())
            return [Identity(self._pictures.owners[n] if score >= least else None, score) for n, score in found]

    def save(self, path: PathLike) -> None:
        """Writes one file, with the model in it. A kill leaves the old file or the new one."""
        with self._saving:
            with self._lock:
                owners = list(self._pictures.owners)
                data = [bytearray(array.tobytes()) for array in self._pictures.records.rows(slice(len(owners)))]
            tensors = {
                f"records/{name}": torch.from_numpy(np.frombuffer(x, np.uint8))
                for name, x in zip(Records._fields, data)
            }
            header = {"owners": owners, "model": self._model_header}
            save_tensors(path, "gallery", FORMAT_VERSION, tensors | self._model_tensors, header)

    @classmethod
    def load(
        cls, path: PathLike, device: torch.device | str = "cpu", backend: str = "auto", dtype: torch.dtype | None = None
    ) -> "Gallery":
        tensors, header = load_tensors(path, "gallery", FORMAT_VERSION)
        weights = {key.removeprefix("model/"): value for key, value in tensors.items() if key.startswith("model/")}
        gallery = cls(restored((weights, header["model"]), backend, path).to(device), dtype)
        arrays: list[Any] = [tensors[f"records/{name}"].numpy() for name in Records._fields]
        records = gallery._pictures.format.zeros(len(header["owners"]))
        for target, array in zip(records, arrays):
            if target.nbytes:
                target.view(np.uint8)[:] = array
        gallery._append(header["owners"], records)
        return gallery
