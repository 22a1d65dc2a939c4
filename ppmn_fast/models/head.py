"""From the trunks' maps of two pictures to the logits of "one person"."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ppmn_fast.models.config import HEADS, Config
from ppmn_fast.models.trunks import Trunk
from ppmn_fast.nn.layers import Layers, initialise_for_relu, same_conv
from ppmn_fast.nn.packed import PackedExactLinear, PackedLinear
from ppmn_fast.nn.pyramid_matching import PyramidMatching
from ppmn_fast.ops.fuse_pairs import Chosen, row_means
from ppmn_fast.ops.max_pool import Pooling
from ppmn_fast.picture_size import MAP_HEIGHT, MAP_WIDTH


class Hidden(nn.Linear):
    """A fully connected layer with its ReLU."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).relu_()

    def packed(self, dtype: torch.dtype) -> nn.Module:
        return PackedLinear(self.weight, self.bias, dtype, relu=True)


class Output(nn.Linear):
    """The last layer, which stays in float32 or wider however the others are frozen."""

    def packed(self, dtype: torch.dtype) -> nn.Module:
        return PackedExactLinear(self.weight, self.bias, self.weight.dtype)


class Stream(nn.Module):
    """A trunk, its pyramid matcher, and the fully connected layer that the paper's code calls fc6."""

    def __init__(self, trunk: Trunk, config: Config) -> None:
        super().__init__()
        head = HEADS[config.head]
        self.trunk = trunk
        self.narrowing: nn.Module = nn.Identity()
        if head.narrowed:
            conv = same_conv(trunk.channels, head.narrowed, size=1, bias=False)
            self.narrowing = Layers(conv, nn.BatchNorm2d(head.narrowed), nn.ReLU(inplace=True))
        self.matching = PyramidMatching(
            head.narrowed or trunk.channels,
            head.widths,
            config.rates,
            head.fused_channels,
            head.fusion_kernel,
            head.pool,
            config.norm,
            tied=config.tied,
            unit=config.refined,
            symmetric=head.symmetric,
        )
        pooling = Pooling.of(MAP_HEIGHT, MAP_WIDTH, head.pool)
        self.averages_rows = config.refined
        self.fc6 = Hidden((pooling.rows if self.averages_rows else pooling.cells) * head.fused_channels, head.hidden)
        if not config.norm:
            initialise_for_relu([*self.matching.modules(), self.fc6])
        if not config.tied:
            # A pair that starts as a difference of its maps skips the long plateau of a random start.
            for conv in self.matching.branches.convs():
                for_a, for_b = conv.weight.detach().chunk(2, 1)
                for_b.copy_(-for_a)

    def forward(self, images_a: Tensor, images_b: Tensor) -> Tensor:
        """What the classifier reads of the pairs (images_a[n], images_b[n])."""
        a, b = self.narrowing(self.trunk(torch.cat([images_a, images_b]))).split([images_a.shape[0]] * 2)
        fused = self.matching(a, b)
        return self._features(row_means(fused) if self.averages_rows else fused)

    def project(self, maps: Tensor, sides: Sequence[int]) -> list[Tensor]:
        return self.matching.project(self.narrowing(maps), sides)

    def compare(self, a: Tensor, b: Tensor, chosen: Chosen) -> Tensor:
        """What the classifier reads of pairs of projections."""
        return self._features(self.matching.compare(a, b, chosen, self.averages_rows))

    def _features(self, fused: Tensor) -> Tensor:
        return self.fc6(fused.permute(0, 2, 3, 1).flatten(1))  # which is the order that the kernels write


class Classifier(nn.Module):
    """From the streams' fc6 outputs to two logits; class 1 is "same person"."""

    def __init__(self, streams: int, config: Config) -> None:
        super().__init__()
        width = HEADS[config.head].hidden
        sizes = [streams * width] + [width] * streams
        self.hidden: Any = nn.ModuleList(Hidden(inputs, outputs) for inputs, outputs in pairwise(sizes))
        self.dropout, self.out = nn.Dropout(config.dropout), Output(width, 2)
        initialise_for_relu(self.hidden)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        x = torch.cat(list(features), 1)
        for layer in self.hidden:
            x = layer(self.dropout(x))
        return self.out(self.dropout(x).to(self.out.weight.dtype))
