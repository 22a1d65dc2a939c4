"""The fast recipe: an embedding learns who is who, and picks the hardest pairs of each step for the matcher."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from ppmn_fast.data.dataset import Dataset
from ppmn_fast.inference.model import PPMN
from ppmn_fast.models.embedding import EMBEDDING
from ppmn_fast.models.trunks import SemanticTrunk
from ppmn_fast.training.augmentation import NOISE, distort
from ppmn_fast.training.front import with_frozen_front
from ppmn_fast.training.losses import hardest_pairs, identity_loss, pair_loss, ranking_loss
from ppmn_fast.training.muon import Muon
from ppmn_fast.training.replay import replays
from ppmn_fast.training.sampling import Sampler
from ppmn_fast.training.settings import FastSettings
from ppmn_fast.training.stage import Descent, Stage, parameter_groups

FC_RATE = 0.3  # of the learning rate; the FC layers see few pairs for their size
MOST_STEPS = 20_000


class Defaults(NamedTuple):
    steps_per_picture: float
    fewest_steps: int
    muon_rate: float
    matcher_share: float


FROM_IMAGENET = Defaults(0.8, 200, 0.045, 0.6)  # about 50 passes over the pictures
FINE_TUNING = Defaults(0.25, 100, 0.015, 1.0)  # a matcher that waited would fall behind its trunks


def with_defaults(settings: FastSettings, dataset: Dataset) -> FastSettings:
    if not settings.identity_weight and not settings.matcher_weight:
        raise ValueError("with identity_weight and matcher_weight both 0, there is nothing to learn")
    usual = FINE_TUNING if settings.init else FROM_IMAGENET
    steps = int(np.clip(round(usual.steps_per_picture * len(dataset.train), -2), usual.fewest_steps, MOST_STEPS))
    chosen = {name: getattr(usual, name) for name in ("muon_rate", "matcher_share") if getattr(settings, name) is None}
    return replace(settings, steps=settings.steps or steps, **chosen)


class Identities(nn.Module):
    """A learnt centre for each training person, and the embeddings of the last two pictures that were drawn of them."""

    remembered: Tensor

    def __init__(self, people: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(people, EMBEDDING).uniform_(-1, 1) / EMBEDDING**0.5)
        self.register_buffer("remembered", torch.zeros(2 * people, EMBEDDING))


def _by_part(rows: Tensor, parts: int) -> Tensor:
    """[N, D] as [parts, N, D / parts]."""
    return rows.unflatten(1, (parts, -1)).transpose(0, 1)


class Objective(nn.Module):
    """The embedding's losses and, with `matching`, the matcher's."""

    def __init__(
        self, model: PPMN, identities: Identities, settings: FastSettings, dtype: torch.dtype, matching: bool
    ) -> None:
        super().__init__()
        self.model, self.identities, self.settings, self.matching = model, identities, settings, matching
        identities.requires_grad_(model.embedding is not None)
        model.classifier.requires_grad_(matching)
        self.trunks = []
        for stream in model.each_stream():
            for part in (stream.narrowing, stream.matching, stream.fc6):
                part.requires_grad_(matching)
            trunk = stream.trunk
            net = with_frozen_front(trunk, settings.frozen_stride, dtype) if isinstance(trunk, SemanticTrunk) else None
            self.trunks.append(partial(trunk, net=net))

    def forward(self, images: Tensor, noise: Tensor, people: Tensor) -> Tensor:
        """`images` is a picture of each of `people`, then another of each."""
        images, labels = distort(images, noise, self.settings.jitter, self.settings.erase), people.repeat(2)
        maps = [trunk(images) for trunk in self.trunks]
        if self.model.embedding is None:
            return self._matcher_loss(maps, labels, torch.rand(len(labels), len(labels), device=labels.device))
        embeddings = self.model.embedding(maps)
        with torch.autocast(images.device.type, enabled=False):
            loss, cosines = self._embedding_loss(F.normalize(embeddings.float(), dim=2), labels)
        loss = self.settings.identity_weight * loss
        if self.matching:
            loss = loss + self.settings.matcher_weight * self._matcher_loss(maps, labels, cosines)
        return loss

    def _embedding_loss(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each part of the embedding has losses of its own, so no stream can lean on another."""
        identities, scale, margin = self.identities, self.settings.scale, self.settings.margin
        parts, count = embeddings.transpose(0, 1), embeddings.shape[1]
        centres = F.normalize(_by_part(identities.weight, count), dim=2)
        others = torch.cat([parts, _by_part(identities.remembered, count)], 1)
        owners = torch.cat([labels, torch.arange(len(identities.weight), device=labels.device).repeat(2)])
        loss = identity_loss(parts, centres, labels, scale, margin)
        loss = loss + pair_loss(parts, others, labels[:, None] != owners, scale, margin)

        rows, people = embeddings.detach().flatten(1), labels[: len(labels) // 2]
        identities.remembered.index_copy_(0, torch.cat([people, people + len(identities.weight)]), rows)
        return loss, rows @ rows.T

    def _matcher_loss(self, maps: list[Tensor], labels: Tensor, likeness: Tensor) -> Tensor:
        probes, gallery = self.model.project(maps, [0, 1])
        chosen = hardest_pairs(likeness, labels, self.settings.rivals)
        logits = self.model.match(probes, gallery, chosen).view(len(labels), -1)
        return ranking_loss(logits[:, 0], logits[:, 1:], self.settings.matcher_margin)


def optimizers_for(objective: Objective, settings: FastSettings, dtype: torch.dtype) -> list[Optimizer]:
    """Muon for the convolutions and the embedding, and AdamW for the rest."""
    model, streams = objective.model, objective.model.each_stream()
    fully_connected = set(nn.ModuleList([model.classifier, *(stream.fc6 for stream in streams)]).parameters())
    backbone = set(nn.ModuleList(s.trunk for s in streams if isinstance(s.trunk, SemanticTrunk)).parameters())
    for_muon, for_adam = {}, {}
    for weight in objective.parameters():
        if weight.dim() > 1 and weight not in fully_connected and weight is not objective.identities.weight:
            for_muon[weight] = {"lr": settings.muon_rate * (settings.backbone_rate if weight in backbone else 1)}
        else:
            rate = settings.learning_rate * (FC_RATE if weight in fully_connected else 1)
            for_adam[weight] = {"lr": rate, "weight_decay": settings.weight_decay if weight.dim() > 1 else 0}
    capturable = replays(model.score_weights.device)
    return [
        torch.optim.AdamW(parameter_groups(objective, for_adam), fused=True, capturable=capturable),
        Muon(parameter_groups(objective, for_muon), dtype),
    ]


class FastRecipe:
    def __init__(self, model: PPMN, dataset: Dataset, settings: FastSettings, dtype: torch.dtype) -> None:
        self.model, self.dataset, self.settings, self.dtype = model, dataset, settings, dtype
        self.sampler = Sampler(dataset)
        self.identities = Identities(self.sampler.people).to(model.score_weights.device)
        self.extras: nn.Module = self.identities
        if settings.init and model.embedding is not None:
            self._imprint()

    @torch.no_grad()
    def _imprint(self) -> None:
        """Starts each person's centre at their embedding. Random ones would spend a short run undoing the model."""
        views = self.sampler.two_views(np.arange(self.sampler.people), np.random.default_rng(self.settings.seed))
        model = self.model.freeze(self.dtype)
        first, second = (model.embed(self.dataset.pictures(self.sampler.rows[view])) for view in views)
        centres = first + second
        self.identities.weight.copy_(F.normalize(centres - centres.mean(0), dim=1))

    def draw(self, rng: np.random.Generator) -> list[Tensor]:
        people = rng.choice(self.sampler.people, min(self.settings.people, self.sampler.people), replace=False)
        rows = self.sampler.rows[self.sampler.two_views(people, rng).ravel()]
        noise = rng.random((len(rows), NOISE), np.float32)
        return [self.dataset.pictures(rows), torch.from_numpy(noise), torch.from_numpy(people)]

    def schedule(self, done: int, number: int) -> float:
        steps, number = self.settings.steps, done + number
        return min(1, (number + 1) / min(100, steps / 10), (steps - number) / (0.8 * steps))

    def stages(self) -> Iterator[Stage]:
        """The matcher joins for the last steps. The schedule and the optimisers run on through both stages."""
        settings, has_embedding = self.settings, self.model.embedding is not None
        matching = math.ceil(settings.steps * settings.matcher_share) if settings.matcher_weight else 0
        if not has_embedding or not settings.identity_weight:
            matching = settings.steps
        optimizers, done = list[Optimizer](), 0
        for name, steps in (("embedding", settings.steps - matching), ("matcher", matching)):
            if steps:
                objective = Objective(self.model, self.identities, settings, self.dtype, name == "matcher").train()
                optimizers = optimizers or optimizers_for(objective, settings, self.dtype)
                descent = Descent(objective, optimizers, self.draw, partial(self.schedule, done), self.dtype)
                trained = {"matcher": objective.matching, "embedding": has_embedding}
                yield Stage(name, steps, descent, optimizers, self.model, [by for by in trained if trained[by]])
                done += steps
