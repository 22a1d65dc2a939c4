"""The fast recipe: all P x P pairs of a batch, with a pooled embedding trained beside the matcher."""

import math
import os, json
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppmn_fast.data.dataset import Dataset
from ppmn_fast.models.parts import EMBEDDING, unit
from ppmn_fast.models.ppmn import PPMN
from ppmn_fast.training.augmentation import NOISE, distort
from ppmn_fast.training.sampling import Sampler
from ppmn_fast.training.settings import FastSettings
from ppmn_fast.training.stage import Descent, Stage
from ppmn_fast.training.muon import Muon

X = json.loads(os.environ.get("X", "{}"))
COSINE_SCALE = X.get("scale", 16)


def default_steps(dataset: Dataset) -> int:
    return 4000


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
    def __init__(self, model: PPMN, identities: nn.Module, settings: FastSettings) -> None:
        super().__init__()
        self.model, self.identities, self.settings = model, identities, settings

    def forward(self, images: Tensor, noise: Tensor, people: Tensor) -> Tensor:
        """`images` is a picture of each of `people`, then another of each."""
        model, settings, count = self.model, self.settings, len(people)
        assert model.embedding is not None
        images = distort(images, noise, settings.erase, settings.jitter)
        maps = [stream.trunk(images) for stream in model.each_stream()]
        embeddings = model.embedding(maps)
        probes, gallery = unit(embeddings).split(count)
        identity = F.cross_entropy(self.identities(embeddings), people.repeat(2), label_smoothing=0.1)
        cosines = COSINE_SCALE * probes @ gallery.T
        loss = settings.identity_weight * (X.get("id", 1) * identity + matching_loss(cosines))
        if settings.matcher_weight:
            chosen = hardest_pairs(cosines.detach(), settings.rivals) if settings.rivals < count - 1 else None
            logits = model.match(maps, count, chosen).float().diff()[:, 0]
            scores = logits.new_full((count, count), -torch.inf).index_put(chosen, logits) if chosen else logits.view(count, count)
            loss = loss + settings.matcher_weight * matching_loss(scores)
        return loss


class FastRecipe:
    def __init__(self, model: PPMN, dataset: Dataset, settings: FastSettings, dtype: torch.dtype) -> None:
        self.model, self.dataset, self.settings, self.dtype = model, dataset, settings, dtype
        self.sampler = Sampler(dataset)
        self.extras = nn.Linear(EMBEDDING, self.sampler.people, bias=False).to(model.score_weights.device)

    def draw(self, rng: np.random.Generator) -> list[Tensor]:
        people = rng.choice(self.sampler.people, min(self.settings.people, self.sampler.people), replace=False)
        if g := X.get("group"):
            w = unit(self.extras.weight.detach())
            order = (w[people[: len(people) // g]] @ w.T).argsort(1, descending=True).numpy()
            near = [r[[0, *(1 + rng.permutation(X.get("near", 2) * g)[: g - 1])]] for r in order]
            people = np.array(list(dict.fromkeys([*np.concatenate(near), *people]))[: len(people)])
        rows = self.sampler.rows[self.sampler.two_views(people, rng).ravel()]
        return [self.dataset.pictures(rows), torch.from_numpy(rng.random((len(rows), NOISE), np.float32)), torch.from_numpy(people)]

    def schedule(self, number: int) -> float:
        steps = self.settings.steps
        if X.get("linear"):
            return min(1, (number + 1) / min(100, steps / 10), (steps - number) / (X["linear"] * steps))
        return min(1, (number + 1) / min(200, steps / 10)) * (1 + math.cos(math.pi * number / steps)) / 2

    def stages(self) -> Iterator[Stage]:
        settings = self.settings
        objective = Objective(self.model, self.extras, settings).train()
        named = dict(objective.named_parameters())
        import re
        muon = {k: p for k, p in named.items() if p.dim() > 1 and re.search(X.get("muon", "^$"), k)}
        rest = {k: p for k, p in named.items() if k not in muon}
        def lr(k):
            return settings.learning_rate * (X.get("sc", 1) if "sc.trunk" in k else 1) * (X.get("fc", 1) if "fc6" in k or "classifier" in k else 1)
        groups = [{"params": [p], "lr": lr(k), "weight_decay": settings.weight_decay * (p.dim() > 1)} for k, p in rest.items()]
        optimizers = [torch.optim.AdamW(groups, fused=True, betas=(0.9, X.get("b2", 0.999)))]
        if muon:
            optimizers.append(Muon([{"params": [p], "lr": lr(k) * X.get("mlr", 1)} for k, p in muon.items()], settings.weight_decay * X.get("mwd", 1), self.dtype, X.get("mom", 0.9)))
        descent = Descent(objective, optimizers, self.draw, self.schedule, self.dtype)
        yield Stage("fast", settings.steps, descent, optimizers, self.model)
