"""The paper's recipe: each stream alone, again on its hard negatives, then the fusion with both streams frozen."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppmn_fast.data.dataset import Dataset
from ppmn_fast.inference.frozen import FrozenPPMN
from ppmn_fast.inference.model import PPMN
from ppmn_fast.models.head import Classifier
from ppmn_fast.models.ppmn import Network
from ppmn_fast.models.trunks import ColorTextureTrunk, SemanticTrunk
from ppmn_fast.training.augmentation import shift
from ppmn_fast.training.sampling import Sampler
from ppmn_fast.training.settings import PaperSettings
from ppmn_fast.training.stage import Descent, Stage, parameter_groups

STEPS = {"sc": 160_000, "ctm": 30_000, "fusion": 10_000}
ANCHORS = 32  # mined in a step, against shared candidates
PairDraw = Callable[[int, np.random.Generator], tuple[np.ndarray, np.ndarray]]


def default_steps(streams: Sequence[str]) -> int:
    return sum(STEPS[name] for name in streams) + STEPS["fusion"] * (len(streams) > 1)


@torch.no_grad()
def _shrink(layers: Iterable[nn.Module]) -> None:
    """Scales fresh weights to the paper's spread. Its learning rates are unstable from He's larger one."""
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight.mul_((0.01 if isinstance(layer, nn.Conv2d) else 0.005) / layer.weight.std())


def _start_classifier(classifier: Classifier) -> Classifier:
    _shrink(classifier.modules())
    classifier.out.bias.detach().copy_(torch.tensor([2.0, 1.0]).log())  # a third of the pairs are positive
    return classifier


def initialise(model: PPMN) -> None:
    """Gives a fresh model the start that the recipe's rates go with."""
    for stream in model.each_stream():
        _shrink([*stream.matching.modules(), stream.fc6])
        if isinstance(stream.trunk, ColorTextureTrunk):
            # About the gain of the paper's trunk, whose histograms run to 255 where ours run to 1.
            next(stream.trunk.parameters()).detach().mul_(4)
    if len(model.streams) == 1:
        _start_classifier(model.classifier)


def _backbone_convs(model: Network) -> list[nn.Parameter]:
    trunks = (stream.trunk for stream in model.each_stream() if isinstance(stream.trunk, SemanticTrunk))
    return [weight for trunk in trunks for weight in trunk.parameters() if weight.dim() == 4]


def _boost(weight: Tensor) -> float:
    """How many times He's variance a convolution has, if more.

    Under batch norm, SGD moves a weight by the inverse of that, which is 1/100 for some of timm's.
    """
    return max(weight.detach().square().sum().item() / (2 * len(weight)), 1.0)


class Objective(nn.Module):
    def __init__(self, model: Network) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, offsets: Tensor, same: Tensor) -> Tensor:
        return F.cross_entropy(self.model(*shift(images, offsets).chunk(2)).float(), same)


class PaperRecipe:
    def __init__(self, model: PPMN, dataset: Dataset, settings: PaperSettings, dtype: torch.dtype) -> None:
        self.model, self.dataset, self.settings, self.dtype = model, dataset, settings, dtype
        self.sampler, self.extras = Sampler(dataset), nn.Module()
        self.alone = {name: self._alone(name) for name in model.streams}
        self.extras.register_buffer("boosts", torch.tensor([_boost(weight) for weight in _backbone_convs(model)]))
        for name in model.streams:
            # Enough anchors that the retraining seldom meets a pair twice, which is all of them in a full run.
            wanted = self._retraining_steps(name) * getattr(settings, f"{name}_pairs") // 8
            anchors = min(max(wanted, ANCHORS), len(self.sampler.rows))
            self.extras.register_buffer(
                f"{name}_mined", torch.zeros(anchors, 1 + settings.hard_negatives, dtype=torch.long)
            )

    def _alone(self, name: str) -> Network:
        """SC-PPMN or CTM-PPMN: the model's own stream under a classifier that only training needs."""
        if len(self.model.streams) == 1:
            return self.model
        stream = dict(zip(self.model.streams, self.model.each_stream()))[name]
        alone = Network(replace(self.model.config, streams=(name,)), {name: stream}).to(self.model.score_weights.device)
        alone.backend = self.model.backend
        self.extras.add_module(name, _start_classifier(alone.classifier))
        return alone

    def _steps(self, name: str) -> int:
        return max(round(STEPS[name] * self.settings.steps / default_steps(list(self.model.streams))), 1)

    def _retraining_steps(self, name: str) -> int:
        return int(np.ceil(self._steps(name) * self.settings.retraining))

    def _random_pairs(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        anchors = rng.integers(len(self.sampler.rows), size=count)
        positives, negatives = self.sampler.partner_of(anchors, rng), self.sampler.stranger_to(anchors, rng)
        return anchors, np.where(np.arange(count) % 3 == 0, positives, negatives)

    def _mined_pairs(self, mined: Tensor, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        settings, rows = self.settings, mined.numpy()[rng.integers(len(mined), size=count)]
        anchors, slot = (
            rows[:, 0],
            rng.integers(settings.hard_negatives + settings.random_negatives + settings.positives, size=count),
        )
        hard = rows[np.arange(count), 1 + slot % settings.hard_negatives]
        kinds = [slot < settings.hard_negatives, slot < settings.hard_negatives + settings.random_negatives]
        return anchors, np.select(
            kinds, [hard, self.sampler.stranger_to(anchors, rng)], self.sampler.partner_of(anchors, rng)
        )

    def _descent(self, name: str, model: Network, steps: int, pairs: int, rate: float, draw_pairs: PairDraw) -> Stage:
        settings, limits = self.settings, np.array([self.settings.shift_rows, self.settings.shift_columns])

        def draw(rng: np.random.Generator) -> list[Tensor]:
            a, b = draw_pairs(pairs, rng)
            same = (self.sampler.person[a] == self.sampler.person[b]).astype(np.int64)
            offsets = rng.integers(-limits, limits + 1, (2 * pairs, 2))
            return [
                self.dataset.pictures(self.sampler.rows[np.concatenate([a, b])]),
                *map(torch.from_numpy, (offsets, same)),
            ]

        boosts = dict(zip(_backbone_convs(self.model), self.extras.get_buffer("boosts").tolist()))  # as the run began
        objective, options = Objective(model), {}
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            boost = boosts.get(weight, 1)
            options[weight] = {"lr": rate * boost, "weight_decay": settings.weight_decay / boost}
        optimizer = torch.optim.SGD(parameter_groups(objective, options), rate, settings.momentum, fused=True)
        descent = Descent(objective, [optimizer], draw, lambda n: (1 - n / steps) ** settings.power, self.dtype)
        return Stage(name, steps, descent, [optimizer], model)

    def _mining(self, name: str, mined: Tensor) -> Stage:
        sampler, settings, model = self.sampler, self.settings, FrozenPPMN(self.alone[name], self.dtype)
        order = np.random.default_rng(settings.seed).permutation(len(sampler.rows))[: len(mined)]

        def step(number: int, _: np.random.Generator) -> None:
            part = slice(number * ANCHORS, (number + 1) * ANCHORS)
            anchors, rng = order[part], np.random.default_rng([settings.seed, number])  # the same in every process
            pool = rng.choice(len(sampler.rows), min(settings.candidates, len(sampler.rows)), replace=False)
            probes, gallery = (self.dataset.pictures(sampler.rows[x]) for x in (anchors, pool))
            scores = model.score(probes, gallery).cpu().numpy()
            for row, anchor, score in zip(mined[part], anchors, scores):
                ranked = pool[np.argsort(-score, kind="stable")]
                others = ranked[sampler.person[ranked] != sampler.person[anchor]]
                others = others if len(others) else sampler.stranger_to(np.array([anchor]), rng)
                row[0], row[1:] = int(anchor), torch.from_numpy(np.resize(others, settings.hard_negatives))

        return Stage(f"{name}-mining", -(-len(mined) // ANCHORS), step)

    def stages(self) -> Iterator[Stage]:
        settings = self.settings
        for name, alone in self.alone.items():
            pairs, rate = getattr(settings, f"{name}_pairs"), getattr(settings, f"{name}_rate")
            yield self._descent(name, alone.train(), self._steps(name), pairs, rate, self._random_pairs)
            if steps := self._retraining_steps(name):
                mined = self.extras.get_buffer(f"{name}_mined")
                yield self._mining(name, mined)
                yield self._descent(
                    f"{name}-hard",
                    alone,
                    steps,
                    pairs,
                    rate * settings.retraining_rate,
                    partial(self._mined_pairs, mined),
                )
        if len(self.alone) > 1:
            self.model.train().streams.eval().requires_grad_(False)
            yield self._descent(
                "fusion",
                self.model,
                self._steps("fusion"),
                settings.fusion_pairs,
                settings.fusion_rate,
                self._random_pairs,
            )
