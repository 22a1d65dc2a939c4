"""A model's file, its digest, and the migration of older formats."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ppmn_fast.files import PathLike
from ppmn_fast.models import backbones
from ppmn_fast.models.certainty import Calibration
from ppmn_fast.models.config import Config
from ppmn_fast.models.ppmn import Network
from ppmn_fast.models.seen import Seen

FORMAT_VERSION = 3
MODEL_FILE = "model.safetensors"
LATER_OPTIONS = ("shallow", "mirror", "refined", "peaks")  # than version 1; an older file has them off
MOST_CUT = 25  # times as many weights in a whole backbone as in a model that is cut from it
Stored = tuple[dict[str, Tensor], dict[str, Any]]


def _described(config: Config) -> dict[str, Any]:
    """A later option is listed only when it is on, so an older model keeps the digest that its indexes hold."""
    options = asdict(config)
    later = {name: True for name in LATER_OPTIONS if options.pop(name)}
    return options | later


def stored(model: Network) -> Stored:
    """The tensors and the header of the model's file."""
    # torch.compile on a submodule leaves its name in the keys.
    tensors = {key.replace("_orig_mod.", ""): value for key, value in model.state_dict().items()}
    header = {
        "config": _described(model.config),
        "calibration": model.calibration._asdict(),
        "seen_people": model.seen.people,
        "splits": model.seen.splits,
    }
    return tensors | {"seen_pictures": torch.from_numpy(model.seen.pictures)}, header


def digest(model: Network) -> str:
    """Of everything that decides the model's scores."""
    facts = _described(model.config)
    if model.calibration.people:
        facts["calibrated_on"] = model.calibration.people
    total = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    for tensor in model.state_dict().values():
        total.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return total.hexdigest()


def restored[Model: Network](
    build: Callable[..., Model], tensors: dict[str, Tensor], header: dict[str, Any], path: PathLike
) -> Model:
    """`build` takes the options of Config, and `pretrained`."""
    weights = dict(tensors)
    try:
        config = Config(**header["config"])
        held = sum(tensor.numel() for tensor in weights.values())
        if "sc" in config.streams and backbones.count_weights(config.backbone) > MOST_CUT * held:
            raise RuntimeError(f"its {held} values are far too few for the backbone {config.backbone}")
        with torch.random.fork_rng([]):
            model = build(**asdict(config), pretrained=False)
        model.seen = Seen(header["seen_people"], weights.pop("seen_pictures").numpy().copy(), header["splits"])
        model.calibration = Calibration(**header.get("calibration", {}))
        model.to(weights["score_weights"].dtype).load_state_dict(weights)
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} does not hold the model that it describes: {str(error)[:300]}") from error
    if unusable := [key for key, tensor in weights.items() if not tensor.double().sum().isfinite()]:
        raise ValueError(f"{path} is damaged: {unusable[0]} holds NaN or infinity")
    return model


def model_file(path: PathLike) -> Path:
    return Path(path, MODEL_FILE) if Path(path).is_dir() else Path(path)
