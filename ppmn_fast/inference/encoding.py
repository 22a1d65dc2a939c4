"""What a model keeps of a picture in order to score it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

SIDES = ("probe", "gallery")


@dataclass(frozen=True, eq=False)
class Encoding:
    """The encodings of N pictures. It indexes like a batch, and `Encoding.cat` joins several.

    probe, gallery: each stream's projected maps [N, C, 10, 5] for that side of a pair; empty if not asked for.
    embedding: float32 [N, 512] of length 1, or [N, 0] from a model that has none.
    evidence: float32 [N], which is 1 unless a picture is too blank, dark or noisy to compare.

    Example: model.score(probes, Encoding.cat([model.encode(first), model.encode(second)])[:10])
    """

    probe: tuple[Tensor, ...]
    gallery: tuple[Tensor, ...]
    embedding: Tensor
    evidence: Tensor

    def __len__(self) -> int:
        return self.evidence.shape[0]

    def __getitem__(self, which: Any) -> "Encoding":
        is_one = isinstance(which, int) or getattr(which, "ndim", None) == 0
        return self.map(lambda x: x[[int(which)] if is_one else which])

    def to(self, device: torch.device | str) -> "Encoding":
        return self.map(lambda x: x.to(device))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Encoding":
        return self.with_tensors([change(x) for x in self.tensors()])

    def tensors(self) -> list[Tensor]:
        return [*self.probe, *self.gallery, self.embedding, self.evidence]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Encoding":
        """The inverse of `tensors`."""
        *maps, embedding, evidence = tensors
        return Encoding(tuple(maps[: len(self.probe)]), tuple(maps[len(self.probe) :]), embedding, evidence)

    def only(self, *sides: str) -> "Encoding":
        probe = self.probe if "probe" in sides else ()
        return Encoding(probe, self.gallery if "gallery" in sides else (), self.embedding, self.evidence)

    @staticmethod
    def cat(encodings: Iterable["Encoding"]) -> "Encoding":
        parts = list(encodings)
        if len({(len(part.probe), len(part.gallery)) for part in parts}) != 1:
            raise ValueError("pass one or more encodings, all of one model and for the same sides")
        return parts[0].with_tensors([torch.cat(tensors) for tensors in zip(*(part.tensors() for part in parts))])
