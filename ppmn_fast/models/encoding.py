"""What a model keeps of a picture in order to score it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ppmn_fast.ops.color_texture_maps import check_images
from ppmn_fast.picture_size import HEIGHT, WIDTH

SIDES = ("probe", "gallery")


@dataclass(frozen=True, eq=False)
class Encoding:
    """Each stream's projected maps [N, C, 10, 5] for either side of a pair, and the unit embedding [N, D].

    A side that was not asked for is empty, and D is 0 for a model with no embedding. It indexes like a batch.
    """

    probe: tuple[Tensor, ...]
    gallery: tuple[Tensor, ...]
    embedding: Tensor

    def __len__(self) -> int:
        return len(self.embedding)

    def __getitem__(self, which: Any) -> "Encoding":
        return self.map(lambda x: x[[which] if isinstance(which, int) else which])

    def to(self, device: torch.device | str) -> "Encoding":
        return self.map(lambda x: x.to(device))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Encoding":
        return Encoding(tuple(map(change, self.probe)), tuple(map(change, self.gallery)), change(self.embedding))

    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.probe, *self.gallery, self.embedding)

    def only(self, *sides: str) -> "Encoding":
        return Encoding(self.probe * ("probe" in sides), self.gallery * ("gallery" in sides), self.embedding)


Pictures = Tensor | Encoding


def check_pictures(images: Tensor) -> None:
    check_images(images)
    if images.shape[2:] != (HEIGHT, WIDTH):
        raise ValueError(
            f"images must be {HEIGHT} high and {WIDTH} wide, not {images.shape[2]} and {images.shape[3]}; "
            "resize them, or load them with ppmn_fast.read_pictures"
        )
