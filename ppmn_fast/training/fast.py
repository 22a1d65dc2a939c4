"""The fast recipe: the hardest of a batch's P x P pairs, with a pooled embedding trained beside the matcher."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from ppmn_fast.data.dataset import Dataset
from ppmn_fast.models.parts import EMBEDDING, unit_parts
from ppmn_fast.models.ppmn import PPMN
from ppmn_fast.models.trunks import SemanticTrunk
from ppmn_fast.training.augmentation import NOISE, distort
from ppmn_fast.training.muon import Muon
from ppmn_fast.training.replay import replays
from ppmn_fast.training.sampling import Sampler
from ppmn_fast.training.settings import FastSettings
from ppmn_fast.training.stage import Descent, Stage

FC_RATE = 0.3  # of the learning rate; the FC layers see few pairs for their size
PAIR_SCALE = 2 / 3  # of the identity loss's; a step has fewer people than the set


def with_defaults(settings: FastSettings, dataset: Dataset) -> FastSettings:
    """About 25 passes over the pictures. Fine-tuning wants fewer steps, and shorter ones."""
    share, fewest, rate = (0.1, 100, 0.015) if settings.init else (0.4, 200, 0.045)
    steps = settings.steps or int(np.clip(round(share * len(dataset.train), -2), fewest, 20_000))
    return replace(settings, steps=steps, muon_rate=rate if settings.muon_rate is None else settings.muon_rate)


def with_margin(scores: Tensor, truth: Tensor, margin: float) -> Tensor:
    """Lowers each row's true column, which then has to win by that much (CosFace: Wang et al., 2018)."""
    return scores.float() - margin * (torch.arange(scores.shape[-1], device=truth.device) == truth[:, None])


def matching_loss(scores: Tensor, margin: float) -> Tensor:
    """A softmax over each row and each column of [P, P], whose diagonal holds the true pairs."""
    truth = torch.arange(len(scores), device=scores.device)
    scores = with_margin(scores, truth, margin)
    return (F.cross_entropy(scores, truth) + F.cross_entropy(scores.T, truth)) / 2


def hardest_pairs(cosines: Tensor, rivals: int) -> tuple[Tensor, Tensor]:
    """The true pairs, and about `rivals` more for each picture: those that rank highest in their row or column."""
    count = len(cosines)
    by_row, by_column = (cosines.float().argsort(dim, descending=True).argsort(dim) for dim in (1, 0))
    places = (count * torch.minimum(by_row, by_column) + torch.maximum(by_row, by_column)).fill_diagonal_(-1)
    kept = places.flatten().argsort(stable=True)[: count * (1 + rivals)].sort().values
    return kept // count, kept % count


class Objective(nn.Module):
    """The embedding's losses and, with `matching`, the matcher's."""

    def __init__(
        self, model: PPMN, identities: nn.Linear, settings: FastSettings, dtype: torch.dtype, matching: bool
    ) -> None:
        super().__init__()
        self.model, self.identities, self.settings, self.matching = model, identities, settings, matching
        model.classifier.requires_grad_(matching)
        for stream in model.each_stream():
            stream.matching.requires_grad_(matching)
            stream.fc6.requires_grad_(matching)
        self.trunks = [
            trunk.with_frozen_front(settings.frozen_stride, dtype) if isinstance(trunk, SemanticTrunk) else trunk
            for trunk in (stream.trunk for stream in model.each_stream())
        ]

    def forward(self, images: Tensor, noise: Tensor, people: Tensor) -> Tensor:
        """`images` is a picture of each of `people`, then another of each."""
        images = distort(images, noise, self.settings.erase)
        maps = [trunk(images) for trunk in self.trunks]
        loss, cosines = self._embedding_loss(maps, people)
        loss = self.settings.identity_weight * loss
        return loss + self.settings.matcher_weight * self._matcher_loss(maps, cosines) if self.matching else loss

    def _embedding_loss(self, maps: list[Tensor], people: Tensor) -> tuple[Tensor, Tensor]:
        """Each part of the embedding has losses of its own, so no stream can lean on another."""
        embedding, labels = self.model.embedding, people.repeat(2)
        scale, margin = self.settings.scale, self.settings.margin
        assert embedding is not None
        parts, centres = (unit_parts(x, len(embedding.inputs)) for x in (embedding(maps), self.identities.weight))
        cosines = parts[:, : len(people)] @ parts[:, len(people) :].mT
        losses = [
            F.cross_entropy(scale * with_margin(to_centres, labels, margin), labels)
            + matching_loss(PAIR_SCALE * scale * to_pairs.float(), PAIR_SCALE * scale * margin)
            for to_centres, to_pairs in zip(parts @ centres.mT, cosines)
        ]
        return torch.stack(losses).mean(), cosines.detach().mean(0)

    def _matcher_loss(self, maps: list[Tensor], cosines: Tensor) -> Tensor:
        count, rivals = len(cosines), self.settings.rivals
        chosen = hardest_pairs(cosines, rivals) if rivals < count - 1 else None
        logits = self.model.match(maps, count, chosen).float().diff()[:, 0]
        scores = logits.new_full((count, count), -torch.inf).index_put(chosen, logits) if chosen else logits
        return matching_loss(scores.view(count, count), self.settings.matcher_margin)


def optimizers_for(objective: Objective, settings: FastSettings, dtype: torch.dtype) -> list[Optimizer]:
    """Muon for the convolutions and the embedding, and AdamW for the rest."""
    for_muon, for_adam = [], []
    for name, weight in objective.named_parameters():
        is_fc = "fc6" in name or "classifier" in name
        if weight.dim() > 1 and not is_fc and "identities" not in name:
            for_muon.append(
                {"params": [weight], "lr": settings.muon_rate * (settings.backbone_rate if "sc.trunk" in name else 1)}
            )
        else:
            rate, decay = settings.learning_rate * (FC_RATE if is_fc else 1), settings.weight_decay * (weight.dim() > 1)
            for_adam.append({"params": [weight], "lr": rate, "weight_decay": decay})
    return [
        torch.optim.AdamW(for_adam, fused=True, capturable=replays(objective.identities.weight.device)),
        Muon(for_muon, dtype),
    ]


class FastRecipe:
    def __init__(self, model: PPMN, dataset: Dataset, settings: FastSettings, dtype: torch.dtype) -> None:
        self.model, self.dataset, self.settings, self.dtype = model, dataset, settings, dtype
        self.sampler = Sampler(dataset)
        self.identities = nn.Linear(EMBEDDING, self.sampler.people, bias=False).to(model.score_weights.device)
        self.extras: nn.Module = self.identities
        if settings.init:
            self._imprint()

    @torch.no_grad()
    def _imprint(self) -> None:
        """Starts each person's centre at their embedding. Random ones would spend a short run undoing the model."""
        views = self.sampler.two_views(np.arange(self.sampler.people), np.random.default_rng(self.settings.seed))
        model = self.model.freeze(self.dtype)
        first, second = (
            model.encode(self.dataset.pictures(self.sampler.rows[view]), "none").embedding for view in views
        )
        centres = first + second
        self.identities.weight.copy_(F.normalize(centres - centres.mean(0), dim=1))

    def draw(self, rng: np.random.Generator) -> list[Tensor]:
        people = rng.choice(self.sampler.people, min(self.settings.people, self.sampler.people), replace=False)
        rows = self.sampler.rows[self.sampler.two_views(people, rng).ravel()]
        return [
            self.dataset.pictures(rows),
            torch.from_numpy(rng.random((len(rows), NOISE), np.float32)),
            torch.from_numpy(people),
        ]

    def schedule(self, done: int, number: int) -> float:
        steps, number = self.settings.steps, done + number
        return min(1, (number + 1) / min(100, steps / 10), (steps - number) / (0.8 * steps))

    def stages(self) -> Iterator[Stage]:
        """The matcher joins for the last steps. The schedule and the optimisers run on through both stages."""
        settings = self.settings
        share = settings.matcher_share if settings.identity_weight else 1
        matching = math.ceil(settings.steps * share) if settings.matcher_weight else 0
        optimizers, done = list[Optimizer](), 0
        for name, steps in (("embedding", settings.steps - matching), ("matcher", matching)):
            if steps:
                objective = Objective(self.model, self.identities, settings, self.dtype, name == "matcher").train()
                optimizers = optimizers or optimizers_for(objective, settings, self.dtype)
                descent = Descent(objective, optimizers, self.draw, partial(self.schedule, done), self.dtype)
                parts = ["matcher"] * objective.matching + ["embedding"]
                yield Stage(name, steps, descent, optimizers, self.model, parts)
                done += steps
