"""The paper's recipe: each stream alone, again on its hard negatives, then the fusion with both streams frozen."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppmn_fast.data.dataset import Dataset
from ppmn_fast.inference.frozen import FrozenPPMN
from ppmn_fast.inference.model import PPMN
from ppmn_fast.models.head import Classifier, Stream
from ppmn_fast.models.ppmn import Network
from ppmn_fast.models.trunks import ColorTextureTrunk, SemanticTrunk
from ppmn_fast.training.augmentation import shift
from ppmn_fast.training.sampling import Sampler
from ppmn_fast.training.settings import PaperSettings
from ppmn_fast.training.stage import Descent, Stage, parameter_groups

STEPS = {"sc": 160_000, "ctm": 30_000, "fusion": 10_000}
ANCHORS = 32  # mined in a step, against shared candidates
PAIRS_PER_PROBE = 3
WARM_UP_SCALE = 10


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


class Pairs(NamedTuple):
    """Pair n is probes[n // 3] and gallery[partners[n]]. Sharing a picture among pairs saves its trunk and pyramid."""

    probes: np.ndarray
    gallery: np.ndarray
    partners: np.ndarray


PairDraw = Callable[[int, np.random.Generator], Pairs]  # for so many probes


class Objective(nn.Module):
    def __init__(self, model: Network) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, offsets: Tensor, partners: Tensor, same: Tensor) -> Tensor:
        """`images` is the probes and then the gallery of a `Pairs`."""
        count, maps = len(partners) // PAIRS_PER_PROBE, self.model.maps(shift(images, offsets))
        (probes,) = self.model.project([x[:count] for x in maps], [0])
        (gallery,) = self.model.project([x[count:] for x in maps], [1])
        rows = torch.arange(len(partners), device=partners.device) // PAIRS_PER_PROBE
        return F.binary_cross_entropy_with_logits(self.model.match(probes, gallery, (rows, partners)), same)


class WarmUp(nn.Module):
    """Teaches a trunk to put each probe's map nearest to its partner's.

    The head starts as a difference of two maps. Between ImageNet maps that difference says nothing of who is who,
    so the head would have no gradient to leave its plateau by, and none to pass to the trunk.
    """

    def __init__(self, trunk: nn.Module) -> None:
        super().__init__()
        self.trunk = trunk

    def forward(self, images: Tensor, offsets: Tensor, partners: Tensor, _: Tensor) -> Tensor:
        count, maps = len(partners) // PAIRS_PER_PROBE, self.trunk(shift(images, offsets)).flatten(1).float()
        with torch.autocast(images.device.type, enabled=False):
            centred = maps - maps.mean(0)
            lengths = centred.square().sum(1)
            closeness = centred[:count] @ centred[count:].T - lengths[count:] / 2  # ranks as minus the distance does
            return F.cross_entropy(WARM_UP_SCALE * closeness / lengths.mean(), torch.arange(count, device=maps.device))


class PaperRecipe:
    def __init__(self, model: PPMN, dataset: Dataset, settings: PaperSettings, dtype: torch.dtype) -> None:
        self.model, self.dataset, self.settings, self.dtype = model, dataset, settings, dtype
        self.sampler, self.extras = Sampler(dataset), nn.Module()
        streams = dict(zip(model.streams, model.each_stream()))
        self.alone = {name: self._alone(name, stream) for name, stream in streams.items()}
        self.unmined: Network | None = None  # MC-PPMN on the streams as they were before mining
        if len(streams) > 1 and settings.retraining and settings.early_fusion:
            self.unmined = self._network(copy.deepcopy(streams))
            self.unmined.classifier.load_state_dict(model.classifier.state_dict())
            self.extras.add_module("unmined", self.unmined)
        self.extras.register_buffer("boosts", torch.tensor([_boost(weight) for weight in _backbone_convs(model)]))
        for name in model.streams:
            # Enough anchors that the retraining seldom meets a pair twice, which is all of them in a full run.
            wanted = self._retraining_steps(name) * getattr(settings, f"{name}_pairs") // 8
            anchors = min(max(wanted, ANCHORS), len(self.sampler.rows))
            self.extras.register_buffer(
                f"{name}_mined", torch.zeros(anchors, 1 + settings.hard_negatives, dtype=torch.long)
            )

    def _network(self, streams: dict[str, Stream]) -> Network:
        """These streams under a classifier of their own."""
        network = Network(replace(self.model.config, streams=tuple(streams)), streams)
        network.backend, network.seen = self.model.backend, self.model.seen
        return network.to(self.model.score_weights.device)

    def _alone(self, name: str, stream: Stream) -> Network:
        """SC-PPMN or CTM-PPMN."""
        if len(self.model.streams) == 1:
            return self.model
        alone = self._network({name: stream})
        self.extras.add_module(name, _start_classifier(alone.classifier))
        return alone

    def _steps(self, name: str) -> int:
        return max(round(STEPS[name] * self.settings.steps / default_steps(list(self.model.streams))), 1)

    def _retraining_steps(self, name: str) -> int:
        return int(np.ceil(self._steps(name) * self.settings.retraining))

    def _random_pairs(self, count: int, rng: np.random.Generator) -> Pairs:
        """Each probe meets another view of its own person, and those of the next two people."""
        people = np.resize(rng.permutation(self.sampler.people), count + PAIRS_PER_PROBE - 1)
        probes, gallery = self.sampler.two_views(people, rng)
        return Pairs(probes[:count], gallery, (np.arange(count)[:, None] + np.arange(PAIRS_PER_PROBE)).ravel())

    def _mined_pairs(self, mined: Tensor, count: int, rng: np.random.Generator) -> Pairs:
        settings, rows = self.settings, mined.numpy()[rng.integers(len(mined), size=count)]
        each = rows.repeat(PAIRS_PER_PROBE, 0)
        anchors, negatives = each[:, 0], settings.hard_negatives + settings.random_negatives
        slot = rng.integers(negatives + settings.positives, size=len(each))
        hard = each[np.arange(len(each)), 1 + slot % settings.hard_negatives]
        stranger, partner = self.sampler.stranger_to(anchors, rng), self.sampler.partner_of(anchors, rng)
        gallery = np.select([slot < settings.hard_negatives, slot < negatives], [hard, stranger], partner)
        return Pairs(rows[:, 0], gallery, np.arange(len(gallery)))

    def _descent(
        self, name: str, objective: nn.Module, steps: int, pairs: int, rate: float, draw_pairs: PairDraw
    ) -> Stage:
        settings, limits = self.settings, np.array([self.settings.shift_rows, self.settings.shift_columns])

        def draw(rng: np.random.Generator) -> list[Tensor]:
            probes, gallery, partners = draw_pairs(pairs // PAIRS_PER_PROBE, rng)
            same = self.sampler.person[probes.repeat(PAIRS_PER_PROBE)] == self.sampler.person[gallery[partners]]
            pictures = self.dataset.pictures(self.sampler.rows[np.concatenate([probes, gallery])])
            offsets = rng.integers(-limits, limits + 1, (len(pictures), 2))
            return [pictures, *map(torch.from_numpy, (offsets, partners, same.astype(np.float32)))]

        boosts = dict(zip(_backbone_convs(self.model), self.extras.get_buffer("boosts").tolist()))  # as the run began
        options = {}
        for weight in (weight for weight in objective.parameters() if weight.requires_grad):
            boost = boosts.get(weight, 1)
            options[weight] = {"lr": rate * boost, "weight_decay": settings.weight_decay / boost}
        optimizer = torch.optim.SGD(parameter_groups(objective, options), rate, settings.momentum, fused=True)
        descent = Descent(objective, [optimizer], draw, lambda n: (1 - n / steps) ** settings.power, self.dtype)
        judged = objective.model if isinstance(objective, Objective) else None
        return Stage(name, steps, descent, [optimizer], judged, is_kept=True)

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

    def _keep_unmined(self, name: str) -> None:
        if self.unmined is not None:
            self.unmined.streams[name].load_state_dict(self.model.streams[name].state_dict())

    def _fusion(self, name: str, model: Network) -> Stage:
        model.train().streams.eval().requires_grad_(False)
        pairs, rate = self.settings.fusion_pairs, self.settings.fusion_rate
        return self._descent(name, Objective(model), self._steps("fusion"), pairs, rate, self._random_pairs)

    def stages(self) -> Iterator[Stage]:
        settings = self.settings
        for name, alone in self.alone.items():
            pairs, rate = getattr(settings, f"{name}_pairs"), getattr(settings, f"{name}_rate")
            objective = Objective(alone).train()
            if name == "sc" and settings.warm_up and not settings.init:
                warm_up = WarmUp(alone.each_stream()[0].trunk)
                yield self._descent("sc-warm-up", warm_up, settings.warm_up, pairs, rate, self._random_pairs)
            first = self._descent(name, objective, self._steps(name), pairs, rate, self._random_pairs)
            yield replace(first, finish=partial(self._keep_unmined, name))
            if steps := self._retraining_steps(name):
                mined, rate = self.extras.get_buffer(f"{name}_mined"), rate * settings.retraining_rate
                yield self._mining(name, mined)
                yield self._descent(f"{name}-hard", objective, steps, pairs, rate, partial(self._mined_pairs, mined))
        if len(self.alone) > 1:
            yield self._fusion("fusion", self.model)
        if self.unmined is not None:
            yield self._fusion("early-fusion", self.unmined)
