"""The fast recipe: the hardest of a batch's P x P pairs, with a pooled embedding trained beside the matcher."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from ppmn_fast.data.dataset import Dataset
from ppmn_fast.models.parts import EMBEDDING, unit
from ppmn_fast.models.ppmn import PPMN
from ppmn_fast.models.trunks import SemanticTrunk
from ppmn_fast.training.augmentation import NOISE, distort
from ppmn_fast.training.muon import Muon
from ppmn_fast.training.sampling import Sampler
from ppmn_fast.training.settings import FastSettings
from ppmn_fast.training.stage import Descent, Stage

PAIR_SCALE, IDENTITY_SCALE, MARGIN = 16, 24, 0.15  # of the cosines in the embedding's two losses
FC_RATE = 0.3  # of the learning rate; the FC layers see few pairs for their size


def with_defaults(settings: FastSettings, dataset: Dataset) -> FastSettings:
    """About 25 passes over the pictures. A longer run wants shorter steps, and so does fine-tuning."""
    steps = settings.steps or int(np.clip(round(0.4 * len(dataset.train), -2), 200, 20_000))
    rate = round((0.01 if settings.init else 0.03) * min(400 / steps, 1) ** 0.25, 4)
    return replace(settings, steps=steps, muon_rate=rate if settings.muon_rate is None else settings.muon_rate)


def with_margin(cosines: Tensor, truth: Tensor) -> Tensor:
    """Lowers each row's true column, which then has to win by that much (CosFace: Wang et al., 2018)."""
    return cosines.float() - MARGIN * (torch.arange(cosines.shape[1], device=truth.device) == truth[:, None])


def matching_loss(scores: Tensor) -> Tensor:
    """A softmax over each row and each column of [P, P], whose diagonal holds the true pairs."""
    truth = torch.arange(len(scores), device=scores.device)
    return (F.cross_entropy(scores.float(), truth) + F.cross_entropy(scores.float().T, truth)) / 2


def hardest_pairs(cosines: Tensor, rivals: int) -> tuple[Tensor, Tensor]:
    """The true pairs, and about `rivals` more for each picture: those that rank highest in their row or column."""
    count = len(cosines)
    by_row, by_column = (cosines.float().argsort(dim, descending=True).argsort(dim) for dim in (1, 0))
    places = (count * torch.minimum(by_row, by_column) + torch.maximum(by_row, by_column)).fill_diagonal_(-1)
    kept = places.flatten().argsort(stable=True)[: count * (1 + rivals)].sort().values
    return kept // count, kept % count


class Objective(nn.Module):
    def __init__(self, model: PPMN, identities: nn.Linear, settings: FastSettings) -> None:
        super().__init__()
        self.model, self.identities, self.settings = model, identities, settings
        idle = [] if settings.matcher_weight else [*model.classifier.parameters()]
        for stream in model.each_stream():
            if isinstance(stream.trunk, SemanticTrunk):
                idle += stream.trunk.early_weights(settings.frozen_stride)
            if not settings.matcher_weight:
                idle += [*stream.matching.parameters(), *stream.fc6.parameters()]
        for weight in idle:
            weight.requires_grad_(False)

    def forward(self, images: Tensor, noise: Tensor, people: Tensor) -> Tensor:
        """`images` is a picture of each of `people`, then another of each."""
        model, settings, count = self.model, self.settings, len(people)
        assert model.embedding is not None
        images = distort(images, noise, settings.erase)
        maps = [stream.trunk(images) for stream in model.each_stream()]
        embeddings, labels = unit(model.embedding(maps)), people.repeat(2)
        identities = with_margin(embeddings @ unit(self.identities.weight).T, labels)
        cosines = with_margin(embeddings[:count] @ embeddings[count:].T, torch.arange(count, device=people.device))
        loss = F.cross_entropy(IDENTITY_SCALE * identities, labels) + matching_loss(PAIR_SCALE * cosines)
        loss = settings.identity_weight * loss
        if settings.matcher_weight:
            chosen = hardest_pairs(cosines.detach(), settings.rivals) if settings.rivals < count - 1 else None
            logits = model.match(maps, count, chosen).float().diff()[:, 0]
            scores = (
                logits.new_full((count, count), -torch.inf).index_put(chosen, logits)
                if chosen
                else logits.view(count, count)
            )
            loss = loss + settings.matcher_weight * matching_loss(scores)
        return loss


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
    return [torch.optim.AdamW(for_adam, fused=True), Muon(for_muon, dtype)]


class FastRecipe:
    def __init__(self, model: PPMN, dataset: Dataset, settings: FastSettings, dtype: torch.dtype) -> None:
        self.model, self.dataset, self.settings, self.dtype = model, dataset, settings, dtype
        self.sampler = Sampler(dataset)
        self.identities = nn.Linear(EMBEDDING, self.sampler.people, bias=False).to(model.score_weights.device)
        self.extras: nn.Module = self.identities

    def draw(self, rng: np.random.Generator) -> list[Tensor]:
        people = rng.choice(self.sampler.people, min(self.settings.people, self.sampler.people), replace=False)
        rows = self.sampler.rows[self.sampler.two_views(people, rng).ravel()]
        return [
            self.dataset.pictures(rows),
            torch.from_numpy(rng.random((len(rows), NOISE), np.float32)),
            torch.from_numpy(people),
        ]

    def schedule(self, number: int) -> float:
        steps = self.settings.steps
        return min(1, (number + 1) / min(100, steps / 10), (steps - number) / (0.8 * steps))

    def stages(self) -> Iterator[Stage]:
        objective = Objective(self.model, self.identities, self.settings).train()
        optimizers = optimizers_for(objective, self.settings, self.dtype)
        descent = Descent(objective, optimizers, self.draw, self.schedule, self.dtype)
        yield Stage("fast", self.settings.steps, descent, optimizers, self.model)
