"""Checking inputs, and cutting a job of any size into parts that fit in memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ppmn_fast.batching import spans
from ppmn_fast.data.pictures import Pictures, listed, read_pictures
from ppmn_fast.inference.encoding import SIDES, Encoding
from ppmn_fast.inference.frames import crop
from ppmn_fast.models.config import HEADS
from ppmn_fast.models.embedding import EMBEDDING
from ppmn_fast.models.ppmn import Network, check_pictures
from ppmn_fast.nn.pyramid_matching import checked_indices
from ppmn_fast.ops.fuse_pairs import Chosen
from ppmn_fast.picture_size import MAP_HEIGHT, MAP_WIDTH

PARTS = ("both", "matcher", "embedding")
ENCODING_BYTES = 128 << 20  # of gallery maps held at once; probes get half of it
PAIR_BYTES = 512 << 20  # of the hidden maps that the reference would make for the pairs that are scored at once
Inputs = Pictures | Encoding


def _pick(inputs: Any, rows: Tensor) -> Any:
    if isinstance(inputs, list):
        return [inputs[row] for row in rows.tolist()]
    return inputs[rows.to((inputs.evidence if isinstance(inputs, Encoding) else inputs).device)]


class Scorer(nn.Module):
    """Runs a network that is in evaluation mode, with maps of `dtype`, and changes nothing in it."""

    def __init__(self, network: Network, dtype: torch.dtype, autocast: bool = False) -> None:
        super().__init__()
        if not network.score_weights.isfinite().all():
            raise ValueError("the model's score weights hold NaN or infinity; train it again")
        self.network, self.dtype, self.autocast = network, dtype, autocast
        self.has_embedding, self.channels = network.embedding is not None, network.projected_channels()
        self.bytes_per_side = sum(self.channels) * MAP_HEIGHT * MAP_WIDTH * dtype.itemsize + 4 * EMBEDDING

    @property
    def device(self) -> torch.device:
        return self.network.score_weights.device

    @property
    def batch(self) -> int:
        """Pictures that are encoded at once."""
        return 256 if self.device.type == "cuda" else 32

    def forward(self, images_a: Tensor, images_b: Tensor) -> Tensor:
        """Logits [N, 2] of the pairs (images_a[n], images_b[n])."""
        with self._inference():
            return self.network(images_a, images_b)

    def encode(self, images: Pictures, side: str = "both") -> Encoding:
        """What `score` needs of each picture. side="probe" or "gallery" makes half, and "none" just the embedding.

        `images` is uint8 [N, 3, 160, 80] on any device, or a list of paths, Pillow images or [H, W, 3] arrays.
        """
        if side not in ("both", *SIDES, "none"):
            raise ValueError(f"side must be 'both', 'probe', 'gallery' or 'none', not {side!r}")
        pictures = self._checked(images)
        with self._inference():
            return self._encoded(pictures, [one for one in SIDES if side in (one, "both")])

    def embed(self, pictures: Any, boxes: Any = None, bgr: bool = False) -> Tensor:
        """float32 [N, 512], each of length 1: of pictures as in `encode`, or of the boxes in one frame.

        The frame is uint8 [H, W, 3], and boxes are [N, 4] as x1, y1, x2, y2 in pixels. OpenCV's frames need bgr=True.
        """
        self._check_part("embedding")
        if boxes is not None:
            pictures = crop(pictures, boxes, bgr, self.network.backend_for("pixels"))
        elif bgr:
            pictures = read_pictures(pictures).flip(1)
        return self.encode(pictures, "none").embedding

    def score(self, probes: Inputs, gallery: Inputs, by: str = "both") -> Tensor:
        """[Q, G] log-odds that two pictures show one person. by="matcher" is the logit, and "embedding" the cosine."""
        a, b = self._checked_sides(probes, gallery, by)
        most, (for_probes, for_gallery) = ENCODING_BYTES // self.bytes_per_side, self._sides(by)
        with self._inference():
            if 0 < len(a) <= most // 2:
                a = self._encoded(a, for_probes)
                if 0 < len(a) * len(b) <= self._pairs_at_once(by):
                    return self.score_all(a, self._encoded(b, for_gallery), by)
            out = self._empty_scores(len(a), len(b))
            for columns in spans(len(b), most):
                held = self._encoded(b[columns], for_gallery)
                for rows in spans(len(a), most // 2):
                    self._fill(out[rows, columns], self._encoded(a[rows], for_probes), held, by)
                del held  # before the next part is encoded
        return out

    def score_pairs(
        self, probes: Inputs, gallery: Inputs, probe_indices: Any, gallery_indices: Any, by: str = "both"
    ) -> Tensor:
        """score(probes, gallery)[probe_indices, gallery_indices], at the cost of those pairs alone."""
        a, b = self._checked_sides(probes, gallery, by)
        rows, columns = checked_indices(probe_indices, gallery_indices, (len(a), len(b)), self.device)
        out, (for_probes, for_gallery) = self._empty_scores(len(rows)), self._sides(by)
        most, at_once = ENCODING_BYTES // self.bytes_per_side, self._pairs_at_once("both")
        with self._inference():
            for pairs, held_b, j in self._groups(b, columns, for_gallery, most):
                for own, held_a, i in self._groups(a, rows[pairs], for_probes, most // 2):
                    for part in spans(len(own), at_once):
                        chosen = i[part], j[own[part]]
                        out[pairs[own[part]]] = self._scores(held_a, held_b, chosen, by).to(out.dtype)
        return out

    def encode_batch(self, images: Tensor, sides: Sequence[str]) -> Encoding:
        """`encode` with no checks and no batching, which is the part that can be traced or replayed."""
        network = self.network
        maps = network.maps(images)
        projected = dict(zip(sides, network.project(maps, [SIDES.index(side) for side in sides])))
        evidence = network.evidence(images)
        embedding = network.embedding.unit(maps) if network.embedding else evidence.new_empty(images.shape[0], 0)
        return Encoding(projected.get("probe", ()), projected.get("gallery", ()), embedding, evidence)

    def score_all(self, a: Encoding, b: Encoding, by: str = "both") -> Tensor:
        """The same part of `score`."""
        return self._scores(a, b, None, by)

    def _scores(self, a: Encoding, b: Encoding, chosen: Chosen, by: str) -> Tensor:
        cosines = None
        if by != "matcher" and self.has_embedding:
            with torch.autocast(self.device.type, enabled=False):
                x, y = a.embedding.float(), b.embedding.float()
                cosines = x @ y.T if chosen is None else torch.linalg.vecdot(x[chosen[0]], y[chosen[1]])
            if by == "embedding":
                return cosines
        logits = self.network.match(a.probe, b.gallery, chosen)
        if chosen is None:
            logits = logits.view(a.evidence.shape[0], b.evidence.shape[0])
        if by == "matcher":
            return logits
        evidence = a.evidence[:, None] * b.evidence if chosen is None else a.evidence[chosen[0]] * b.evidence[chosen[1]]
        return self.network.log_odds(logits, cosines, evidence)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        with torch.no_grad():
            if not self.autocast and not torch.is_autocast_enabled(self.device.type):
                yield
                return
            with torch.autocast(self.device.type, self.dtype if self.autocast else None, self.autocast):
                yield

    def _checked(self, pictures: Pictures) -> Any:
        pictures = listed(pictures)
        if isinstance(pictures, Tensor):
            check_pictures(pictures)
        return pictures

    def _check_part(self, by: str) -> None:
        if by not in PARTS:
            raise ValueError(f"by must be 'both', 'matcher' or 'embedding', not {by!r}")
        if by == "embedding" and not self.has_embedding:
            raise ValueError("this model has no trained embedding; score by 'matcher', or train with the fast recipe")

    def _checked_sides(self, probes: Inputs, gallery: Inputs, by: str) -> list[Any]:
        self._check_part(by)
        for side, inputs in zip(SIDES, (probes, gallery)):
            if isinstance(inputs, Encoding):
                wanted = [(len(inputs), channels, MAP_HEIGHT, MAP_WIDTH) for channels in self.channels]
                maps_fit = by == "embedding" or [x.shape for x in getattr(inputs, side)] == wanted
                if not maps_fit or inputs.embedding.shape[1] != (EMBEDDING if self.has_embedding else 0):
                    raise ValueError(
                        f"the {side} encoding is not this model's for that side; pass model.encode(images)"
                    )
        return [inputs if isinstance(inputs, Encoding) else self._checked(inputs) for inputs in (probes, gallery)]

    def _sides(self, by: str) -> list[list[str]]:
        return [[] if by == "embedding" else [side] for side in SIDES]

    def _empty_scores(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.promote_types(self.dtype, torch.float32), device=self.device)

    def _encoded(self, inputs: Any, sides: Sequence[str]) -> Encoding:
        """Pictures or encodings from any device, as encodings on ours."""
        if isinstance(inputs, Encoding):
            kept = inputs.only(*sides)
            if all(x.dtype == self.dtype for x in (*kept.probe, *kept.gallery)) and kept.evidence.device == self.device:
                return kept
            return kept.map(lambda x: x.to(self.device, self.dtype if x.dim() == 4 else None))
        if len(inputs) <= self.batch:
            return self.encode_batch(read_pictures(inputs).to(self.device), sides)
        for start in range(0, len(inputs), self.batch):
            rows = slice(start, start + self.batch)
            part = self._encoded(inputs[rows], sides)
            if start == 0:
                whole = part.map(lambda x: x.new_empty_strided((len(inputs), *x.shape[1:]), x.stride()))
            for target, values in zip(whole.tensors(), part.tensors()):
                target[rows] = values
        return whole

    def _pairs_at_once(self, by: str) -> int:
        if by == "embedding":
            return 1 << 24
        width = max(*self.channels, HEADS[self.network.config.head].fused_channels)
        fitting = PAIR_BYTES // (width * MAP_HEIGHT * MAP_WIDTH * self.dtype.itemsize)
        # A CPU is fastest while the fully connected layers' inputs stay in its last cache.
        return fitting if self.device.type == "cuda" else min(fitting, 8192)

    def _fill(self, out: Tensor, a: Encoding, b: Encoding, by: str) -> None:
        most = self._pairs_at_once(by)
        # Near-square parts read each map the fewest times.
        for rows in spans(len(a), max(32, most // len(b))):
            for columns in spans(len(b), most // (rows.stop - rows.start)):
                out[rows, columns] = self.score_all(a[rows], b[columns], by)

    def _groups(
        self, inputs: Any, indices: Tensor, sides: Sequence[str], most: int
    ) -> Iterator[tuple[Tensor, Encoding, Tensor]]:
        """Groups whose pictures fit in memory: each one's pairs, their encodings, and indices into those."""
        if isinstance(inputs, Encoding) and len(inputs) <= min(most, len(indices)):
            yield torch.arange(len(indices), device=self.device), self._encoded(inputs, sides), indices
        elif len(indices):
            used, renumbered = indices.unique(return_inverse=True)
            group_of = renumbered // most
            for number, pairs in enumerate(group_of.argsort(stable=True).split(group_of.bincount().tolist())):
                held = self._encoded(_pick(inputs, used[number * most : (number + 1) * most]), sides)
                yield pairs, held, renumbered[pairs] - number * most
