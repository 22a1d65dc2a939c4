"""A run's folder: its settings, log, plot, checkpoint and model."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ppmn_fast.files import PathLike, check_version, load_tensors, replacing, save_tensors, write_json
from ppmn_fast.inference.model import PPMN, restored
from ppmn_fast.models import storage
from ppmn_fast.models.ppmn import Network

RUN_VERSION, CHECKPOINT_VERSION = 4, 3
Log = list[dict[str, Any]]


class Checkpoint(NamedTuple):
    """`step` steps of stage number `stage` are done."""

    stage: int
    step: int
    log: Log
    model: PPMN
    extras: dict[str, Tensor]
    optimizers: dict[str, Tensor]
    version: int

    def restore_extras(self, extras: nn.Module) -> None:
        """What an older version did not have keeps its starting value."""
        extras.load_state_dict(self.extras if self.version >= 3 else extras.state_dict() | self.extras)

    def restore_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        owners = _by_name(optimizers) if self.version >= 3 else _by_place(optimizers, self.model)
        for key, value in self.optimizers.items():
            name, _, kind = key.rpartition(".")
            optimizer, weight = owners[name]
            if value.shape == weight.shape:  # fused optimisers need the weight's memory format, which a file loses
                optimizer.state[weight][kind] = torch.empty_like(weight).copy_(value)
            else:
                optimizer.state[weight][kind] = value.to(weight.device, copy=True)


def _by_name(optimizers: Sequence[Optimizer]) -> dict[str, tuple[Optimizer, Tensor]]:
    return {
        name: (optimizer, weight)
        for optimizer in optimizers
        for group in optimizer.param_groups
        for name, weight in zip(group["param_names"], group["params"])
    }


def _by_place(optimizers: Sequence[Optimizer], model: PPMN) -> dict[str, tuple[Optimizer, Tensor]]:
    """Versions 1 and 2 numbered each optimiser's weights in the model's order, with the recipe's own last."""
    order: dict[Tensor, int] = {weight: place for place, weight in enumerate(model.parameters())}
    owners = {}
    for number, optimizer in enumerate(optimizers):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for place, weight in enumerate(sorted(weights, key=lambda weight: order.get(weight, len(order)))):
            owners[f"{number}.{place}"] = optimizer, weight
    return owners


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.model, self.settings, self.checkpoint, self.log = (
            self.path / name for name in (storage.MODEL_FILE, "settings.json", "checkpoint.safetensors", "log.jsonl")
        )
        self.choices = self.path / "kernels.json"

    def model_after(self, stage: str) -> Path:
        return self.path / "stages" / f"{stage}.safetensors"

    def write_model_after(self, stage: str, model: Network) -> None:
        save_tensors(self.model_after(stage), "model", storage.FORMAT_VERSION, *storage.stored(model))

    def read_settings(self) -> dict[str, Any]:
        try:
            stored = json.loads(self.settings.read_text())
        except ValueError as error:
            raise ValueError(f"{self.settings} is damaged, so the run cannot go on: {error}") from error
        check_version(self.settings, "run", stored.get("format_version"), RUN_VERSION)
        # An older run had these values, and no settings for them.
        stored["settings"] = dict.fromkeys(storage.LATER_OPTIONS, 0) | stored["settings"]
        if stored["format_version"] == 1 and stored["settings"]["recipe"] == "fast":
            stored["settings"] |= {"scale": 24.0, "margin": 0.15, "matcher_margin": 0.0, "matcher_share": 1.0}
        if stored["format_version"] <= 3:
            later = {"jitter": 0.05} if stored["settings"]["recipe"] == "fast" else {"early_fusion": 0, "warm_up": 0}
            stored["settings"] = later | stored["settings"]
        return stored

    def write_settings(self, settings: dict[str, Any], facts: dict[str, Any]) -> None:
        write_json(self.settings, {"format_version": RUN_VERSION, "settings": settings, "facts": facts})

    def write_log(self, log: Log) -> None:
        with replacing(self.log) as temporary:
            temporary.write_text("".join(json.dumps(entry) + "\n" for entry in log))

    def read_log(self) -> Log:
        return [json.loads(line) for line in self.log.read_text().splitlines()]

    def write_checkpoint(
        self, stage: int, step: int, log: Log, model: PPMN, extras: nn.Module, optimizers: Sequence[Optimizer]
    ) -> None:
        weights, header = storage.stored(model)
        states = {
            f"{name}.{kind}": value
            for name, (optimizer, weight) in _by_name(optimizers).items()
            for kind, value in optimizer.state.get(weight, {}).items()
        }
        parts = {"model": weights, "extras": extras.state_dict(), "optimizers": states}
        tensors = {f"{part}/{key}": value for part, values in parts.items() for key, value in values.items()}
        save_tensors(
            self.checkpoint,
            "checkpoint",
            CHECKPOINT_VERSION,
            tensors,
            {"stage": stage, "step": step, "log": log, "model": header},
        )
        self.write_log(log)

    def read_checkpoint(self, backend: str) -> Checkpoint:
        tensors, header = load_tensors(self.checkpoint, "checkpoint", CHECKPOINT_VERSION)
        weights, extras, states = (
            {key.split("/")[1]: value for key, value in tensors.items() if key.startswith(f"{part}/")}
            for part in ("model", "extras", "optimizers")
        )
        model = restored((weights, header["model"]), backend, self.checkpoint)
        return Checkpoint(
            header["stage"], header["step"], header["log"], model, extras, states, header["format_version"]
        )

    def write_plot(self, log: Log) -> None:
        from matplotlib.figure import Figure  # slow to import

        figure = Figure((10, 4), layout="constrained")
        losses, scores = figure.subplots(1, 2)
        done = 0  # steps of the earlier stages, so that all share one axis
        for stage in dict.fromkeys(entry["stage"] for entry in log):
            entries = [entry for entry in log if entry["stage"] == stage]
            if points := [(done + entry["step"], entry["loss"]) for entry in entries if "loss" in entry]:
                losses.plot(*zip(*points), label=stage)
            for by in ("matcher", "embedding", "both"):
                if points := [(done + e["step"], e["rank1"][by]) for e in entries if by in e.get("rank1", ())]:
                    scores.plot(*zip(*points), marker="o", label=f"{stage}: {by}")
            done += entries[-1]["step"]
        for axes, label in ((losses, "training loss"), (scores, "validation rank-1 (%)")):
            axes.set(xlabel="step", ylabel=label)
            if axes.lines:
                axes.legend()
        with replacing(self.path / "log.png") as temporary:
            figure.savefig(temporary, dpi=100)
