"""From what a user asked for to complete settings, and to the model that a run starts from."""

from dataclasses import replace
from typing import Any

import torch

from ppmn_fast.data.dataset import Dataset
from ppmn_fast.devices import pick_dtype
from ppmn_fast.models.ppmn import FLAGS, PPMN, load
from ppmn_fast.retrieval.evaluation import refuse_seen
from ppmn_fast.training import fast, paper
from ppmn_fast.training.settings import FastSettings, Settings

ARCHITECTURE = ("streams", "head", "backbone", "shallow", "refined", "rates", "radius")
ADJUSTABLE = ("dropout", "mirror")  # no weight depends on them
MODELS: dict[str, dict[str, Any]] = {
    "fast": {
        "head": "light",
        "backbone": "resnet18.tv_in1k",
        "norm": True,
        "tied": True,
        "embedding": True,
        "dropout": 0.0,
        "shallow": True,
        "mirror": True,
        "refined": True,
    },
    "paper": {"head": "paper", "backbone": "googlenet", "embedding": False, "dropout": 0.4, "mirror": False},
}


def normalised(given: dict[str, Any]) -> dict[str, Any]:
    """Settings as a run stores them, so that equal ones compare equal."""
    plain = {key: value for key, value in given.items() if value is not None}
    for key in plain.keys() & {"streams", "rates"}:
        parts = plain[key].replace(" ", "").split(",") if isinstance(plain[key], str) else list(map(str, plain[key]))
        plain[key] = ",".join(sorted(parts, reverse=True) if key == "streams" else parts)
    return plain | {key: str(plain[key]) for key in plain.keys() & {"init", "backbone_weights"}}


def _architecture(model: PPMN) -> dict[str, Any]:
    flags = {key: int(key in model.config) for key in FLAGS}
    return {key: (model.config | flags)[key] for key in (*ARCHITECTURE, *ADJUSTABLE)}


def initial_model(settings: Settings, dataset: Dataset, backend: str) -> PPMN:
    asked = {key: value for key in (*ARCHITECTURE, *ADJUSTABLE) if (value := getattr(settings, key)) is not None}
    if "streams" in asked:
        asked["streams"] = asked["streams"].split(",")
    if "rates" in asked:
        if not asked["rates"].replace(",", "").isdigit():
            raise ValueError(f"rates must be three positive integers such as 1,2,3, not {asked['rates']!r}")
        asked["rates"] = [int(rate) for rate in asked["rates"].split(",")]
    defaults = MODELS[settings.recipe]
    if settings.init is None:
        if settings.recipe == "paper" and settings.refined:
            raise ValueError("the paper's recipe takes refined layers only from a model of the fast one, through init")
        model = PPMN(**defaults | asked, pretrained=settings.backbone_weights or True, backend=backend)
        if settings.recipe == "paper":
            paper.initialise(model)
    else:
        parent = load(settings.init)
        refuse_seen(parent.seen, dataset)
        has = _architecture(parent)
        if clashes := [f"{key}={has[key]}" for key in ARCHITECTURE if asked.get(key, has[key]) != has[key]]:
            raise ValueError(f"{settings.init} has {', '.join(clashes)}; with init, leave those settings out")
        config = parent.config | {key: asked.get(key, defaults[key]) for key in ("embedding", *ADJUSTABLE)}
        model = PPMN(**config, pretrained=False, backend=backend)
        # Only the embedding can differ, where one recipe continues from the other.
        model.load_state_dict({k: v for k, v in parent.state_dict().items() if k != "score_weights"}, strict=False)
        model.seen = parent.seen
    rows = dataset.seen_rows()
    model.seen = model.seen.plus(dataset.source, dataset.split, dataset.names(rows), dataset.fingerprints[rows])
    return model


def completed(settings: Settings, model: PPMN, dataset: Dataset, device: torch.device) -> Settings:
    """The settings with every open choice made."""
    if isinstance(settings, FastSettings):
        settings = fast.with_defaults(settings, dataset)
    steps = settings.steps or paper.default_steps(model.config["streams"])
    precision = "bf16" if pick_dtype(device, settings.precision) == torch.bfloat16 else "fp32"
    return replace(settings, **normalised(_architecture(model)), steps=steps, precision=precision)
