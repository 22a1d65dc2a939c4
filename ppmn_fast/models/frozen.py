"""Inference: encoding pictures and scoring pairs, tile by tile."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppmn_fast.kernels.geometry import spans
from ppmn_fast.models.encoding import SIDES, Encoding, Pictures, check_pictures
from ppmn_fast.models.folding import folded_network
from ppmn_fast.models.parts import EMBEDDING, stripes, unit
from ppmn_fast.models.trunks import Trunk
from ppmn_fast.nn.pyramid_matching import FrozenProjection, checked_indices
from ppmn_fast.ops.backends import share
from ppmn_fast.ops.conventions import working_dtype
from ppmn_fast.ops.fuse_pairs import Chosen, FrozenFusion
from ppmn_fast.ops.pyramid_conv2d import FrozenPyramid
from ppmn_fast.picture_size import MAP_HEIGHT, MAP_WIDTH

if TYPE_CHECKING:
    from ppmn_fast.models.ppmn import PPMN

PARTS = ("both", "matcher", "embedding")
ENCODING_BYTES = 128 << 20  # of gallery maps held at once; probes get half of it
TILE_BYTES = 96 << 20  # of pooled pair maps
FOLDED_FROM = 128  # pictures, which repay tracing and copying the trunks
MANY = 1 << 30
Layer = Callable[[Tensor], Tensor]


def _dense(weight: Tensor, bias: Tensor | None, relu: bool, dtype: torch.dtype, backend: str) -> Layer:
    layer = FrozenPyramid([weight[..., None, None]], [bias], [1], relu, dtype, backend)
    return lambda x: layer(x[..., None, None]).flatten(1)


def _snapshot(trunk: Trunk, dtype: torch.dtype) -> Layer:
    net = folded_network(trunk.net, dtype, trunk.backend)
    return partial(copy.deepcopy(trunk, {id(trunk.net): net}).eval().through, net, dtype=dtype)


def _live(trunk: Trunk, dtype: torch.dtype) -> Layer:
    def run(images: Tensor) -> Tensor:
        modes = [(module, module.training) for module in trunk.modules()]
        try:
            with torch.autocast(images.device.type, dtype, dtype != next(trunk.parameters()).dtype):
                return trunk.eval()(images)
        finally:
            for module, training in modes:
                module.training = training

    return run


class _Matcher:
    """The layers that run once for each pair, prepared for a job of about `total` pairs."""

    def __init__(self, model: "PPMN", dtype: torch.dtype, backend: str, total: int) -> None:
        self.fusions, self.fc6 = [], []
        for stream in model.each_stream():
            fuse: Any = stream.matching.fuse
            self.fusions.append(FrozenFusion(fuse.weight, fuse.bias, stream.pooling, dtype, backend, total))
            self.fc6.append(_dense(stream.fc6.weight, stream.fc6.bias, True, dtype, backend))
        self.flatten = model.each_stream()[0].flatten
        hidden = [layer for layer in model.classifier.hidden if isinstance(layer, nn.Linear)]
        self.hidden = [_dense(layer.weight, layer.bias, True, dtype, backend) for layer in hidden]
        out, wide = model.classifier.out, torch.promote_types(dtype, torch.float32)
        self.weight, self.bias = out.weight.to(wide).diff(dim=0), out.bias.to(wide).diff()
        # A CPU is fastest when a tile's FC inputs stay in its last cache.
        self.tile = min(TILE_BYTES // self.fusions[0].bytes_per_pair(), MANY if out.weight.is_cuda else 2048)

    def __call__(self, probes: Encoding, gallery: Encoding, chosen: Chosen) -> Tensor:
        streams = zip(self.fusions, self.fc6, probes.probe, gallery.gallery)
        x = torch.cat([fc6(self.flatten(fusion(a, b, chosen))) for fusion, fc6, a, b in streams], 1)
        for layer in self.hidden:
            x = layer(x)
        return F.linear(x.to(self.weight.dtype), self.weight, self.bias)[:, 0]


class FrozenPPMN:
    """A model's `encode` and `score`, from weights that are folded and transformed once.

    A snapshot is not affected by later changes to the model. The model's own methods use a passing one, which
    prepares only what pays for the `job` of pictures that they were given.
    """

    def __init__(self, model: "PPMN", dtype: torch.dtype | None = None, job: Sequence[Pictures] | None = None) -> None:
        self.device, self.dtype = model.score_weights.device, dtype or working_dtype(model.score_weights)
        self.weights: list[float] = model.score_weights.tolist()
        self.has_embedding = model.embedding is not None
        self.channels = model.projected_channels()
        self.bytes_per_side = sum(self.channels) * MAP_HEIGHT * MAP_WIDTH * self.dtype.itemsize
        self.batch = 256 if self.device.type == "cuda" else 128  # pictures encoded at once
        self._model, self._backend = model, share(model.backend, "pyramid_conv2d")
        self._matcher: _Matcher | None = None
        with self._inference():
            folds = job is None or sum(x.shape[:1].numel() for x in job if isinstance(x, Tensor)) >= FOLDED_FROM
            self._trunks = [(_snapshot if folds else _live)(stream.trunk, self.dtype) for stream in model.each_stream()]
            self._projections = [FrozenProjection(s.matching, self.dtype, job is None) for s in model.each_stream()]
            if job is None:
                _ = self._embed, self._matcher_for(MANY)
                del self._model

    @contextmanager
    def _inference(self) -> Iterator[None]:
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield

    @cached_property
    def _embed(self) -> Callable[[Sequence[Tensor]], Tensor] | None:
        if (head := self._model.embedding) is None:
            return None
        layers, sizes = [_dense(*part, False, self.dtype, self._backend) for part in head.folded()], head.inputs
        return lambda maps: unit(
            torch.cat([f(x) for f, x in zip(layers, stripes(maps).split(sizes, 1))], 1), len(sizes)
        )

    def _matcher_for(self, total: int) -> _Matcher:
        if self._matcher is None:
            self._matcher = _Matcher(self._model, self.dtype, self._backend, total)
        return self._matcher

    def _projected(self, maps: Sequence[Tensor], sides: Sequence[str]) -> dict[str, tuple[Tensor, ...]]:
        streams = zip(self._projections, maps) if sides else ()
        return dict(zip(sides, zip(*(project(x, [*map(SIDES.index, sides)]) for project, x in streams))))

    def encode_batch(self, images: Tensor, sides: Sequence[str]) -> Encoding:
        """`encode` with no checks and no batching, which is the part that can be traced."""
        images = images.to(self.device)
        maps = [trunk(images) for trunk in self._trunks]
        projected = self._projected(maps, sides)
        embedding = self._embed(maps) if self._embed else torch.empty(images.shape[0], 0, device=self.device)
        return Encoding(projected.get("probe", ()), projected.get("gallery", ()), embedding)

    def _encoded(self, pictures: Pictures, sides: Sequence[str]) -> Encoding:
        """Pictures or encodings from any device, as encodings on ours."""
        if isinstance(pictures, Encoding):
            return pictures.only(*sides).to(self.device)
        batches = spans(len(pictures), self.batch)
        if len(batches) <= 1:
            return self.encode_batch(pictures, sides)
        for batch in batches:
            part = self.encode_batch(pictures[batch], sides)
            if batch.start == 0:
                whole = part.map(lambda x: x.new_empty(len(pictures), *x.movedim(1, -1).shape[1:]).movedim(-1, 1))
            for target, values in zip(whole.tensors(), part.tensors()):
                target[batch] = values
        return whole

    def encode(self, images: Tensor, side: str = "both") -> Encoding:
        """uint8 [N, 3, 160, 80] on any device. side="probe" or "gallery" makes half, and "none" just the embedding."""
        check_pictures(images)
        if side not in ("both", *SIDES, "none"):
            raise ValueError(f"side must be 'both', 'probe', 'gallery' or 'none', not {side!r}")
        with self._inference():
            return self._encoded(images, [one for one in SIDES if side in (one, "both")])

    def _check(self, probes: Pictures, gallery: Pictures, by: str) -> None:
        if by not in PARTS:
            raise ValueError(f"by must be 'both', 'matcher' or 'embedding', not {by!r}")
        if by == "embedding" and not self.has_embedding:
            raise ValueError("this model has no trained embedding; score by 'matcher', or train with the fast recipe")
        for side, pictures in zip(SIDES, (probes, gallery)):
            if not isinstance(pictures, Encoding):
                check_pictures(pictures)
                continue
            shapes = [x.shape for x in getattr(pictures, side)]
            maps_fit = shapes == [(len(pictures), channels, MAP_HEIGHT, MAP_WIDTH) for channels in self.channels]
            if pictures.embedding.shape[1] != EMBEDDING * self.has_embedding or not (maps_fit or by == "embedding"):
                raise ValueError(f"the {side} encoding is not this model's for that side; pass model.encode(images)")

    def _combined(self, by: str, logits: Callable[[], Tensor], cosines: Callable[[], Tensor]) -> Tensor:
        if by != "both":
            return logits() if by == "matcher" else cosines()
        total = self.weights[0] * logits() + self.weights[2]
        return total + self.weights[1] * cosines() if self.has_embedding else total

    def _blocks(self) -> tuple[int, int]:
        """How many probes and how many gallery pictures to hold encoded at once."""
        count = ENCODING_BYTES // self.bytes_per_side
        return count // 2, count

    def _sides(self, by: str) -> list[list[str]]:
        return [[] if by == "embedding" else [side] for side in SIDES]

    def score(self, probes: Pictures, gallery: Pictures, by: str = "both") -> Tensor:
        """[Q, G] log-odds that two pictures show one person. by="matcher" is the logit, and "embedding" the cosine."""
        self._check(probes, gallery, by)
        out = torch.empty(
            len(probes), len(gallery), dtype=torch.promote_types(self.dtype, torch.float32), device=self.device
        )
        (most_probes, most_gallery), (for_probes, for_gallery) = self._blocks(), self._sides(by)
        with self._inference():
            if 0 < len(probes) <= most_probes:
                probes = self._encoded(probes, for_probes)
            for columns in spans(len(gallery), most_gallery):
                b = self._encoded(gallery[columns], for_gallery)
                for rows in spans(len(probes), most_probes):
                    self._score_block(self._encoded(probes[rows], for_probes), b, by, out.numel(), out[rows, columns])
                del b  # before the next block is encoded
        return out

    def _score_block(self, a: Encoding, b: Encoding, by: str, total: int, out: Tensor) -> None:
        tile = MANY if by == "embedding" else self._matcher_for(total).tile
        # Near-square tiles read each map the fewest times.
        for rows in spans(len(a), max(32, tile // len(b))):
            for columns in spans(len(b), tile // (rows.stop - rows.start)):
                out[rows, columns] = self.score_tile(a[rows], b[columns], by)

    def score_tile(self, a: Encoding, b: Encoding, by: str = "both") -> Tensor:
        """`score` with no checks and no tiling, which is the part that can be traced."""

        def logits() -> Tensor:
            return self._matcher_for(MANY)(a, b, None).view(a.embedding.shape[0], b.embedding.shape[0])

        return self._combined(by, logits, lambda: a.embedding.float() @ b.embedding.float().T)

    def score_pairs(
        self, probes: Pictures, gallery: Pictures, probe_indices: Any, gallery_indices: Any, by: str = "both"
    ) -> Tensor:
        """score(probes, gallery)[probe_indices, gallery_indices], at the cost of those pairs alone."""
        self._check(probes, gallery, by)
        rows, columns = checked_indices(probe_indices, gallery_indices, (len(probes), len(gallery)), self.device)
        out = torch.empty(len(rows), dtype=torch.promote_types(self.dtype, torch.float32), device=self.device)
        (most_probes, most_gallery), (for_probes, for_gallery) = self._blocks(), self._sides(by)
        with self._inference():
            for pairs, b, j in self._groups(gallery, columns, for_gallery, most_gallery):
                for part, a, i in self._groups(probes, rows[pairs], for_probes, most_probes):
                    out[pairs[part]] = self._score_chosen(a, b, i, j[part], by, len(out)).to(out.dtype)
        return out

    def _groups(
        self, pictures: Pictures, indices: Tensor, sides: Sequence[str], most: int
    ) -> Iterator[tuple[Tensor, Encoding, Tensor]]:
        """Groups whose pictures fit in memory: each one's pairs, their encodings, and indices into those."""
        if isinstance(pictures, Encoding) and self._in_place(pictures):
            yield torch.arange(len(indices), device=self.device), pictures, indices
            return
        used, renumbered = indices.unique(return_inverse=True)
        home = (pictures.embedding if isinstance(pictures, Encoding) else pictures).device
        order = (renumbered // most).argsort(stable=True)
        for number, pairs in enumerate(order.split((renumbered // most).bincount().tolist()) if len(used) else ()):
            block = used[number * most : (number + 1) * most].to(home)
            yield pairs, self._encoded(pictures[block], sides), renumbered[pairs] - number * most

    def _in_place(self, encoding: Encoding) -> bool:
        """Whether the kernels can read these maps where they lie."""
        maps = (*encoding.probe, *encoding.gallery)
        packed = all(x.dtype == self.dtype and x.is_contiguous(memory_format=torch.channels_last) for x in maps)
        return (
            packed
            and encoding.embedding.device == self.device
            and (self.dtype == torch.float32 or self.device.type == "cuda")
        )

    def _score_chosen(self, a: Encoding, b: Encoding, i: Tensor, j: Tensor, by: str, total: int) -> Tensor:
        def logits() -> Tensor:
            matcher = self._matcher_for(total)
            return torch.cat([matcher(a, b, (i[tile], j[tile])) for tile in spans(len(i), matcher.tile)])

        def cosines() -> Tensor:
            return torch.cat(
                [(a.embedding[i[tile]].float() * b.embedding[j[tile]]).sum(1) for tile in spans(len(i), 4096)]
            )

        return self._combined(by, logits, cosines) if len(i) else torch.empty(0, device=self.device)
