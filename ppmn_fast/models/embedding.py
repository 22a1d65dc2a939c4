"""One vector for each picture, whose products pick the candidates that the matcher ranks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppmn_fast.models.config import Config
from ppmn_fast.nn.layers import CeilPool, Layers, OnKernels, same_conv, with_norm
from ppmn_fast.nn.packed import PackedLinear
from ppmn_fast.ops.unit_rows import unit_rows
from ppmn_fast.picture_size import MAP_HEIGHT

EMBEDDING = 512
STRIPES = 5
PEAKS = 1024


class Stripes(nn.Module):
    """A map's means over horizontal stripes, [N, STRIPES, C]."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).flatten(1, 2).unflatten(1, (STRIPES, -1)).mean(2)


def peaks(channels: int) -> nn.Module:
    """Many detectors, each kept where it answers most strongly. So it does not matter where a person stands."""
    return Layers(
        same_conv(channels, PEAKS, size=1, bias=False), nn.BatchNorm2d(PEAKS), CeilPool(MAP_HEIGHT), nn.ReLU()
    )


class SplitLinear(nn.Linear):
    """A linear map of each of several inputs, joined. The weight holds their matrices side by side."""

    def __init__(self, sizes: Sequence[int], outputs: int) -> None:
        super().__init__(sum(sizes), outputs // len(sizes), bias=False)
        self.sizes = list(sizes)

    def forward(self, parts: Sequence[Tensor]) -> Tensor:  # type: ignore[override]
        return torch.cat([F.linear(x, weight) for x, weight in zip(parts, self.weight.split(self.sizes, 1))], 1)


class _PackedSplitLinear(nn.ModuleList):
    def forward(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([layer(x) for layer, x in zip(self, parts)], 1)


class Embedding(OnKernels):
    """Pools each stream's maps, and maps the results to EMBEDDING values. If refined, each stream has its own part."""

    def __init__(self, channels: Sequence[int], config: Config) -> None:
        super().__init__()
        self.pools = nn.ModuleList(peaks(count) if config.peaks else Stripes() for count in channels)
        sizes = [PEAKS if config.peaks else STRIPES * count for count in channels]
        self.parts = len(sizes) if config.refined else 1
        self.linear: Any = SplitLinear(sizes if config.refined else [sum(sizes)], EMBEDDING)
        self.norm: nn.Module = nn.BatchNorm1d(EMBEDDING)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        """[N, parts, EMBEDDING / parts], of any length."""
        pooled = [pool(x).flatten(1) for pool, x in zip(self.pools, maps)]
        inputs = pooled if len(pooled) == self.parts else [torch.cat(pooled, 1)]
        return self.norm(self.linear(inputs)).unflatten(1, (self.parts, -1))

    def unit(self, maps: Sequence[Tensor]) -> Tensor:
        """float32 rows of length 1, whose product is the mean of their parts' cosines."""
        return unit_rows(self(maps).float(), self.parts, 1e-24, self.backend_for("unit_rows")).flatten(1)

    def pack(self, dtype: torch.dtype) -> None:
        """Folds the norm in, and swaps the linear map for a packed one."""
        width, layers = self.linear.out_features, _PackedSplitLinear()
        for number, weight in enumerate(self.linear.weight.split(self.linear.sizes, 1)):
            outputs = slice(number * width, (number + 1) * width)
            layers.append(PackedLinear(*with_norm(weight, None, self.norm, outputs), dtype))
        self.linear, self.norm = layers, nn.Identity()
