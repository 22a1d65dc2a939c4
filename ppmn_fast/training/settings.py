"""Every setting of the recipes. The command line is made from this, so it must not import torch."""

import math
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any

from ppmn_fast.models.config import PRESETS, Config

MODEL_OPTIONS = [option for option in fields(Config) if option.metadata["help"]]


def setting(
    default: Any, meaning: str, kind: Any = None, low: float = 0, high: float = math.inf, choices: tuple[str, ...] = ()
) -> Any:
    metadata = {"help": meaning, "type": kind or type(default), "range": (low, high), "choices": choices}
    return field(default=default, metadata=metadata)


def as_setting(value: Any) -> Any:
    """A model's option as a command line gives it, and as a run stores it."""
    if isinstance(value, tuple | list):
        return ",".join(map(str, value))
    return int(value) if isinstance(value, bool) else value


def as_option(name: str, value: Any) -> Any:
    """The inverse of `as_setting`."""
    default = getattr(Config, name)
    if isinstance(default, tuple):
        return tuple(int(part) if part.isdecimal() else part for part in value.split(","))
    return bool(value) if isinstance(default, bool) else value


def _model_setting(name: str, meaning: str) -> Any:
    fast, paper = (as_setting(getattr(PRESETS[recipe], name)) for recipe in ("fast", "paper"))
    default = fast if fast == paper else f"{fast}; in the paper's recipe, {paper}"
    high = 1 if isinstance(getattr(Config, name), bool) else math.inf
    return setting(None, f"{meaning} (default: {default})", type(fast), high=high)


ModelSettings: Any = make_dataclass(
    "ModelSettings",
    [(one.name, Any, _model_setting(one.name, one.metadata["help"])) for one in MODEL_OPTIONS],
    frozen=True,
)


@dataclass(frozen=True)
class Settings(ModelSettings):
    """What both recipes take. None stands for a value that depends on the recipe, the data, the device or `init`."""

    recipe: str = setting("fast", "ours, or the paper's", choices=("fast", "paper"))
    backbone_weights: str = setting(None, "a file of the backbone's ImageNet weights, in place of the download", str)
    init: str = setting(None, "a model to fine-tune", str)
    steps: int = setting(
        None, "in all; the paper's stages shrink in proportion (default: by the data and the recipe)", int, 1
    )
    seed: int = setting(0, "of the initial weights, the sampling and the augmentation", high=2**32)
    precision: str = setting("auto", "auto is bf16 where the device computes in it", choices=("auto", "bf16", "fp32"))

    def __post_init__(self) -> None:
        for one in fields(self):
            value, (low, high), choices = getattr(self, one.name), one.metadata["range"], one.metadata["choices"]
            if value is not None and choices and value not in choices:
                raise ValueError(f"{one.name} must be one of {', '.join(choices)}, not {value!r}")
            if isinstance(value, int | float) and not low <= value <= high:
                upper = f" and at most {high}" if high < math.inf else ""
                raise ValueError(f"{one.name} must be at least {low}{upper}, not {value}")


@dataclass(frozen=True)
class FastSettings(Settings):
    minutes: float = setting(None, "fit the number of steps to this time, in place of --steps", float, 0.01, 1e6)
    people: int = setting(32, "in a step, with two pictures each", low=2)
    rivals: int = setting(5, "strangers that the matcher scores for each picture", low=1)
    muon_rate: float = setting(
        None, "the convolutions' peak step, as a share of their norm (default: 0.045; 0.015 with init)", float
    )
    backbone_rate: float = setting(0.25, "the pretrained backbone's, as a share of that")
    frozen_stride: int = setting(4, "the backbone keeps its weights in layers up to this stride; 0 trains them all")
    learning_rate: float = setting(4e-3, "AdamW's peak rate, for all other weights")
    weight_decay: float = setting(0.05, "of AdamW's matrices")
    identity_weight: float = setting(1.0, "of the embedding's losses; 0 trains a model with no embedding")
    scale: float = setting(14.0, "of the cosines in those losses")
    margin: float = setting(0.3, "by which the right person's cosine has to win", high=1)
    matcher_weight: float = setting(0.3, "of the matcher's loss; 0 trains the embedding alone")
    matcher_margin: float = setting(1.8, "by which the right pair's logit has to win")
    matcher_share: float = setting(
        None, "of the steps, at the end, in which the matcher trains too (default: 0.6; 1 with init)", float, high=1
    )
    jitter: float = setting(0.05, "the largest shift, as a share of a side; scaling follows it", high=0.5)
    erase: float = setting(0.8, "the share of pictures with a rectangle erased", high=1)


@dataclass(frozen=True)
class PaperSettings(Settings):
    warm_up: int = setting(300, "steps in which an ImageNet backbone first learns to tell people apart by itself")
    sc_pairs: int = setting(100, "in an SC step", low=3)
    ctm_pairs: int = setting(800, "in a CTM step", low=3)
    fusion_pairs: int = setting(150, "in a fusion step", low=3)
    sc_rate: float = setting(0.01, "SC's base learning rate")
    ctm_rate: float = setting(0.04, "CTM's base learning rate")
    fusion_rate: float = setting(1e-4, "the fusion's base learning rate")
    momentum: float = setting(0.9, "of SGD", high=1)
    weight_decay: float = setting(2e-4, "of every weight")
    power: float = setting(0.5, "of the polynomial schedule")
    shift_rows: int = setting(8, "the largest vertical shift", high=80)
    shift_columns: int = setting(4, "the largest horizontal shift", high=40)
    retraining: float = setting(0.25, "steps on hard negatives, as a share of the stream's; 0 leaves the mining out")
    retraining_rate: float = setting(0.1, "their learning rate, as a share of the stream's")
    early_fusion: int = setting(
        1, "1 also fuses the streams as they were before mining, to show what that adds", high=1
    )
    candidates: int = setting(250, "other people's pictures scored for each anchor", low=1)
    hard_negatives: int = setting(50, "the best-scored of those that are kept", low=1)
    random_negatives: int = setting(12, "added for each anchor")
    positives: int = setting(33, "added for each anchor", low=1)


RECIPES: dict[str, type[Settings]] = {"fast": FastSettings, "paper": PaperSettings}


def settings_from(given: dict[str, Any]) -> Settings:
    recipe = Settings(recipe=given.get("recipe", "fast")).recipe
    if foreign := sorted(set(given) - {one.name for one in fields(RECIPES[recipe])}):
        raise ValueError(f"the {recipe} recipe has no setting {', '.join(foreign)}")
    return RECIPES[recipe](**given)
