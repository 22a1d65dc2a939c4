"""Training from start to finish, on one process or under torchrun."""

import hashlib
import time
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from ppmn_fast.data.dataset import Dataset
from ppmn_fast.devices import pick_device, pick_dtype
from ppmn_fast.files import PathLike, remove_leftovers, sole_writer
from ppmn_fast.models.ppmn import PPMN, load
from ppmn_fast.training.fast import FastRecipe
from ppmn_fast.training.folder import Checkpoint, Log, RunFolder
from ppmn_fast.training.paper import PaperRecipe
from ppmn_fast.training.processes import process_count, process_group, rank, wait_for_all
from ppmn_fast.training.settings import settings_from
from ppmn_fast.training.stage import Recipe, Stage
from ppmn_fast.training.start import completed, initial_model, normalised
from ppmn_fast.training.validation import validate

LOG_POINTS, VALIDATIONS = 100, 3  # in each stage


class _Trainer:
    """Runs a recipe's stages. Each step reseeds from its own number, so resuming needs no stored random state."""

    def __init__(
        self, folder: RunFolder, model: PPMN, dataset: Dataset, settings: Any, checkpoint_seconds: float
    ) -> None:
        self.folder, self.model, self.dataset, self.seed = folder, model, dataset, settings.seed
        self.dtype = pick_dtype(model.score_weights.device, settings.precision)
        self.recipe: Recipe = (FastRecipe if settings.recipe == "fast" else PaperRecipe)(
            model, dataset, settings, self.dtype
        )
        self.log: Log = []
        self.checkpoint_seconds, self.saved_at = checkpoint_seconds, time.monotonic()
        self.started = self.saved_at

    def run(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint:
            self.recipe.extras.load_state_dict(checkpoint.extras)
            self.log = checkpoint.log
            self.started -= self.log[-1]["seconds"] if self.log else 0
        for number, stage in enumerate(self.recipe.stages()):
            if checkpoint and number == checkpoint.stage:
                checkpoint.restore_optimizers(stage.optimizers)
                self._run_stage(number, stage, checkpoint.step)
            elif not checkpoint or number > checkpoint.stage:
                self._run_stage(number, stage, 0)

    def _run_stage(self, number: int, stage: Stage, done: int) -> None:
        losses = []
        bar = tqdm(
            range(done + 1, stage.steps + 1), stage.name, stage.steps, initial=done, mininterval=1, disable=rank() > 0
        )
        for step in bar:
            rng = np.random.default_rng([self.seed, number, step, rank()])
            torch.manual_seed(rng.integers(2**63))
            if (loss := stage.step(step - 1, rng)) is not None:
                losses.append(loss)
            if losses and (step % -(-stage.steps // LOG_POINTS) == 0 or step == stage.steps):
                mean, losses = torch.stack(losses).mean().item(), []
                if not np.isfinite(mean):
                    raise FloatingPointError(
                        f"training has diverged by step {step} of {stage.name}; try a lower learning rate"
                    )
                self._note(stage, step, loss=mean)
                bar.set_postfix(loss=f"{mean:.3f}", refresh=False)
            if rank() == 0 and time.monotonic() - self.saved_at >= self.checkpoint_seconds:
                self.folder.write_checkpoint(number, step, self.log, self.model, self.recipe.extras, stage.optimizers)
                self.saved_at = time.monotonic()
            if rank() == 0 and step % max(-(-stage.steps // VALIDATIONS), 100) == 0 and step < stage.steps:
                self._validate(stage, step, last=False)
        if rank() == 0:
            self._validate(stage, stage.steps, last=True)

    def _note(self, stage: Stage, step: int, **values: Any) -> None:
        self.log.append(
            {"stage": stage.name, "step": step, "seconds": round(time.monotonic() - self.started, 1), **values}
        )

    def _validate(self, stage: Stage, step: int, last: bool) -> None:
        if stage.judged is None:
            return
        # The paper's head costs 40 times as much for each pair, and a glance on the way needs few.
        each = 1 if self.model.config["head"] == "paper" and "matcher" in stage.parts else 3 if last else 2
        scores, weights = validate(stage.judged, stage.parts, self.dataset, each, self.dtype)
        if last:
            self.model.score_weights.copy_(weights)
        self._note(stage, step, rank1=scores)
        tqdm.write(
            f"{stage.name}, step {step}: validation rank-1 " + ", ".join(f"{by} {x:.1f}" for by, x in scores.items())
        )
        self.folder.write_log(self.log)
        self.folder.write_plot(self.log)


def _facts(dataset: Dataset) -> dict[str, Any]:
    """What must stay the same for a run to go on, beside its settings."""
    rows = dataset.seen_rows()
    digest = hashlib.sha256(
        b"".join(x[rows].tobytes() for x in (dataset.fingerprints, dataset.people, dataset.cameras))
    )
    return {
        "dataset": dataset.name,
        "split": dataset.split,
        "pictures": digest.hexdigest()[:16],
        "processes": process_count(),
    }


def _resumed_settings(folder: RunFolder, given: dict[str, Any], facts: dict[str, Any]) -> dict[str, Any]:
    stored = folder.read_settings()
    before = stored["settings"] | stored["facts"]
    changed = [
        f"{key} was {before.get(key)}, not {x}"
        for key, x in (given | facts).items()
        if x not in (before.get(key), "auto")
    ]
    if changed:
        raise ValueError(f"{folder.path} cannot resume with other settings or data: {'; '.join(changed)}")
    return stored["settings"]


def train(
    dataset: Dataset,
    out: PathLike,
    *,
    resume: bool = False,
    device: torch.device | str | None = None,
    backend: str = "auto",
    checkpoint_seconds: float = 45,
    **settings: Any,
) -> PPMN:
    """Trains in the run folder `out`, and returns the model that it saves there as model.safetensors.

    `settings` are those of training/settings.py. With `resume`, the ones left out keep the run's values.
    """
    folder, given = RunFolder(out), normalised(settings)
    with process_group(pick_device(device)) as device, ExitStack() as stack:
        if not resume and (folder.model.exists() or folder.settings.exists()):
            state = (
                "a finished run; choose another folder"
                if folder.model.exists()
                else "an unfinished run; resume it or choose another folder"
            )
            raise FileExistsError(f"{out} holds {state}")
        if folder.settings.exists() or folder.model.exists():
            given = _resumed_settings(folder, given, _facts(dataset))
        if folder.model.exists():
            return load(folder.model, device, backend)

        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        chosen = settings_from(given)
        torch.manual_seed(chosen.seed)
        checkpoint = folder.read_checkpoint(backend) if resume and folder.checkpoint.exists() else None
        model = checkpoint.model if checkpoint else initial_model(chosen, dataset, backend)
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        chosen = completed(chosen, model, dataset, device)
        wait_for_all()  # every process has looked at the folder before the first one writes to it
        if rank() == 0:
            stack.enter_context(sole_writer(folder.path))
            remove_leftovers(folder.checkpoint)
            remove_leftovers(folder.model)
            folder.write_settings(asdict(chosen), _facts(dataset))
            print(dataset.summary(), flush=True)

        _Trainer(folder, model, dataset, chosen, checkpoint_seconds).run(checkpoint)
        if rank() == 0:
            model.save(folder.model)
            folder.checkpoint.unlink(missing_ok=True)
        wait_for_all()
        return load(folder.model, device, backend)
