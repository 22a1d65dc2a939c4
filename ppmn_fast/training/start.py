"""From what a user asked for to complete settings, and to the model that a run starts from."""

from dataclasses import asdict, replace
from typing import Any

import torch

from ppmn_fast.data.dataset import Dataset
from ppmn_fast.devices import pick_dtype
from ppmn_fast.inference.model import PPMN, load
from ppmn_fast.models.config import PRESETS, Config
from ppmn_fast.retrieval.evaluation import refuse_seen
from ppmn_fast.training import fast, paper
from ppmn_fast.training.settings import MODEL_OPTIONS, FastSettings, Settings, as_option, as_setting


def normalised(given: dict[str, Any]) -> dict[str, Any]:
    """Settings as a run stores them, so that equal ones compare equal."""
    plain = {key: as_setting(value) for key, value in given.items() if value is not None}
    for key in plain.keys() & {"streams", "rates"}:
        parts = str(plain[key]).replace(" ", "").split(",")
        plain[key] = ",".join(sorted(parts, reverse=True) if key == "streams" else parts)
    return plain | {key: str(plain[key]) for key in plain.keys() & {"init", "backbone_weights"}}


def _asked(settings: Settings) -> dict[str, Any]:
    """The model's options that the settings give."""
    values = {option.name: getattr(settings, option.name) for option in MODEL_OPTIONS}
    asked = {name: as_option(name, value) for name, value in values.items() if value is not None}
    return asked | {"embedding": isinstance(settings, FastSettings) and settings.identity_weight > 0}


def _new_model(settings: Settings, backend: str) -> PPMN:
    asked = _asked(settings)
    if settings.recipe == "fast" and asked.get("refined") is False:
        asked = {"head": "light", "peaks": False} | asked
    config = replace(PRESETS[settings.recipe], **asked)
    if settings.backbone_weights and "sc" not in config.streams:
        raise ValueError("backbone_weights are for the sc stream, which this model leaves out")
    model = PPMN(**asdict(config), pretrained=settings.backbone_weights or True, backend=backend)
    if settings.recipe == "paper":
        paper.initialise(model)
    return model


def _continued_model(settings: Settings, dataset: Dataset, backend: str) -> PPMN:
    if settings.backbone_weights:
        raise ValueError("init gives the backbone its weights, so leave backbone_weights out")
    parent, asked = load(settings.init), _asked(settings)
    refuse_seen(parent.seen, dataset)
    fixed = [option.name for option in MODEL_OPTIONS if not option.metadata["adjustable"]]
    has = asdict(parent.config)
    if clashes := [f"{name}={as_setting(has[name])}" for name in fixed if asked.get(name, has[name]) != has[name]]:
        raise ValueError(f"{settings.init} has {', '.join(clashes)}; with init, leave those settings out")
    asked.setdefault("dropout", PRESETS[settings.recipe].dropout)
    config = replace(parent.config, **asked)
    model = PPMN(**asdict(config), pretrained=False, backend=backend)
    # Only the embedding can differ, where one recipe continues from the other.
    model.load_state_dict(parent.state_dict(), strict=False)
    model.seen = parent.seen
    return model


def initial_model(settings: Settings, dataset: Dataset, backend: str) -> PPMN:
    model = _continued_model(settings, dataset, backend) if settings.init else _new_model(settings, backend)
    for member in dataset.each_set():
        rows = member.seen_rows()
        model.seen = model.seen.plus(member.source, member.split, member.names(rows), member.fingerprints[rows])
    return model


def completed(settings: Settings, config: Config, dataset: Dataset, device: torch.device) -> Settings:
    """The settings with every open choice made."""
    if isinstance(settings, FastSettings):
        settings = fast.with_defaults(settings, dataset)
    steps = settings.steps or paper.default_steps(config.streams)
    precision = "bf16" if pick_dtype(device, settings.precision) == torch.bfloat16 else "fp32"
    options = {option.name: as_setting(getattr(config, option.name)) for option in MODEL_OPTIONS}
    return replace(settings, **options, steps=steps, precision=precision)
