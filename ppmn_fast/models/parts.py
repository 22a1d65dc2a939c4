"""The layers that MC-PPMN is assembled from."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppmn_fast.kernels.geometry import Pooling, spans
from ppmn_fast.models.trunks import Trunk
from ppmn_fast.nn.layers import folded, initialise_for_relu
from ppmn_fast.nn.pyramid_matching import PyramidMatching
from ppmn_fast.picture_size import MAP_HEIGHT, MAP_WIDTH

HIDDEN = 1024
EMBEDDING = 512
STRIPES = 5
HEADS: dict[str, dict[str, Any]] = {
    "paper": {"widths": (512, 256, 256), "fused_channels": 1024, "fusion_kernel": 3, "pool": 3},
    "light": {"widths": (256, 128, 128), "fused_channels": 256, "fusion_kernel": 1, "pool": 2},
}


def flat(maps: Tensor) -> Tensor:
    """[..., C, H, W] in the order that fc6 reads: by position, which is how the kernels write it."""
    return maps.movedim(-3, -1).flatten(-3)


def row_means(maps: Tensor) -> Tensor:
    """Like `flat`, for an fc6 whose weights are shared along each row."""
    return maps.movedim(-3, -1).mean(-2).flatten(-2)


class Stream(nn.Module):
    def __init__(
        self, trunk: Trunk, head: str, rates: Sequence[int], norm: bool, tied: bool, refined: bool, backend: str
    ) -> None:
        super().__init__()
        self.trunk = trunk
        self.matching = PyramidMatching(
            trunk.channels, rates=rates, norm=norm, tied=tied, unit=refined, backend=backend, **HEADS[head]
        )
        self.pooling = Pooling.of(MAP_HEIGHT, MAP_WIDTH, self.matching.pool)
        self.flatten = row_means if refined else flat
        positions = self.pooling.rows if refined else self.pooling.cells
        self.fc6 = nn.Linear(positions * self.matching.fuse.out_channels, HIDDEN)
        if not norm:
            initialise_for_relu([*self.matching.modules(), self.fc6])
        # A pair that starts as a difference of its maps skips the long plateau of a random start.
        for weight in [] if tied else self.matching.branches.arguments()[0]:
            for_a, for_b = weight.detach().chunk(2, 1)
            for_b.copy_(-for_a)

    def features(self, fused: Tensor) -> Tensor:
        """What the classifier reads of the head's output."""
        return self.fc6(self.flatten(fused)).relu_()


class Classifier(nn.Module):
    """From the streams' fc6 outputs to two logits; class 1 is "same person"."""

    def __init__(self, streams: int, dropout: float) -> None:
        super().__init__()
        sizes = [streams * HIDDEN] + [HIDDEN] * streams
        self.hidden = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes))
        self.dropout, self.out = nn.Dropout(dropout), nn.Linear(HIDDEN, 2)
        initialise_for_relu(self.hidden)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        x = torch.cat(list(features), 1)
        for layer in self.hidden:
            x = layer(self.dropout(x)).relu_()
        return self.out(self.dropout(x))


def stripes(maps: Sequence[Tensor]) -> Tensor:
    """Each map's means over horizontal stripes, joined."""
    return torch.cat(
        [x.permute(0, 2, 3, 1).flatten(1, 2).unflatten(1, (STRIPES, -1)).mean(2).flatten(1) for x in maps], 1
    )


class Embedding(nn.Module):
    """A linear map of the stripes. With `separate`, each stream has its own share of the outputs."""

    def __init__(self, channels: Sequence[int], separate: bool) -> None:
        super().__init__()
        self.inputs = [STRIPES * count for count in (channels if separate else [sum(channels)])]
        self.linear = nn.Linear(sum(self.inputs), EMBEDDING // len(self.inputs), bias=False)
        self.norm = nn.BatchNorm1d(EMBEDDING)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        parts = zip(stripes(maps).split(self.inputs, 1), self.linear.weight.split(self.inputs, 1))
        return self.norm(torch.cat([F.linear(x, weight) for x, weight in parts], 1))

    def folded(self) -> list[tuple[Tensor, Tensor | None]]:
        """Each part's weight and bias in evaluation mode."""
        parts = zip(self.linear.weight.split(self.inputs, 1), spans(EMBEDDING, len(self.linear.weight)))
        return [folded(weight, None, self.norm, outputs) for weight, outputs in parts]


def unit_parts(embeddings: Tensor, parts: int) -> Tensor:
    """[N, D] as [parts, N, D / parts], each row of length 1."""
    return F.normalize(embeddings.float().unflatten(1, (parts, -1)), dim=2).transpose(0, 1)


def unit(embeddings: Tensor, parts: int) -> Tensor:
    """Rows of length 1, whose product is the mean of their parts' cosines."""
    return unit_parts(embeddings, parts).transpose(0, 1).flatten(1) / parts**0.5
