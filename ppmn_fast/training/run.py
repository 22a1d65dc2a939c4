"""Training from start to finish, on one process or under torchrun."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from ppmn_fast.data.dataset import Dataset
from ppmn_fast.devices import pick_device, pick_dtype
from ppmn_fast.files import PathLike, sole_writer
from ppmn_fast.inference.model import PPMN, load
from ppmn_fast.nn.layers import channels_last
from ppmn_fast.ops.chooser import chooser_for
from ppmn_fast.ops.policy import is_measured
from ppmn_fast.training.fast import FastRecipe
from ppmn_fast.training.folder import Checkpoint, Log, RunFolder
from ppmn_fast.training.paper import PaperRecipe
from ppmn_fast.training.processes import process_count, process_group, rank, wait_for_all
from ppmn_fast.training.settings import FastSettings, Settings, settings_from
from ppmn_fast.training.stage import Recipe, Stage
from ppmn_fast.training.start import completed, initial_model, normalised
from ppmn_fast.training.timing import steps_within
from ppmn_fast.training.validation import Verdict, validate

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
        self.init: str | None = settings.init
        self.checkpoint_seconds, self.saved_at = checkpoint_seconds, time.monotonic()
        self.started = self.saved_at

    def run(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint:
            checkpoint.restore_extras(self.recipe.extras)
            self.log = checkpoint.log
            self.started -= self.log[-1]["seconds"] if self.log else 0
        elif self.init and rank() == 0:
            self._validate_start(self.init)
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
                self._note(stage.name, step, loss=mean)
                bar.set_postfix(loss=f"{mean:.3f}", refresh=False)
            if rank() == 0 and time.monotonic() - self.saved_at >= self.checkpoint_seconds:
                self.folder.write_checkpoint(number, step, self.log, self.model, self.recipe.extras, stage.optimizers)
                self.saved_at = time.monotonic()
            if rank() == 0 and step % max(-(-stage.steps // VALIDATIONS), 100) == 0 and step < stage.steps:
                self._validate(stage, step, last=False)
        stage.finish()
        if rank() == 0:
            self._validate(stage, stage.steps, last=True)
            if stage.judged is not None and stage.is_kept:
                self.folder.write_model_after(stage.name, stage.judged)

    def _note(self, stage: str, step: int, **values: Any) -> None:
        self.log.append({"stage": stage, "step": step, "seconds": round(time.monotonic() - self.started, 1), **values})

    def _validate_start(self, init: str) -> None:
        """So that a user sees whether fine-tuning has helped."""
        start = load(init, self.model.score_weights.device, self.model.backend)
        parts = ["matcher"] if start.embedding is None else ["matcher", "embedding"]
        self._report("start", 0, validate(start, parts, self.dataset, self._pictures_each(parts, True), self.dtype))

    def _pictures_each(self, parts: Sequence[str], last: bool) -> int:
        """The paper's head costs 40 times as much for each pair, and a glance on the way needs few."""
        if self.model.config.head == "paper" and "matcher" in parts:
            return 2
        return 6 if last else 4

    def _validate(self, stage: Stage, step: int, last: bool) -> None:
        if stage.judged is not None:
            verdict = validate(
                stage.judged, stage.parts, self.dataset, self._pictures_each(stage.parts, last), self.dtype
            )
            if last:
                stage.judged.score_weights.copy_(verdict.score_weights)
                stage.judged.calibration = verdict.calibration
            self._report(stage.name, step, verdict)

    def _report(self, stage: str, step: int, verdict: Verdict) -> None:
        results = verdict.results
        self._note(stage, step, **{key: {by: x[key] for by, x in results.items()} for key in ("rank1", "mAP")})
        figures = ", ".join(f"{by} {x['rank1']:.1f} / {x['mAP']:.1f}" for by, x in results.items())
        low, high = list(results.values())[-1]["intervals"]["rank1"]
        margin = f"on {verdict.calibration.people} people, the last rank-1 may lie from {low:.0f} to {high:.0f}"
        tqdm.write(f"{stage}, step {step}: validation rank-1 / mAP: {figures} ({margin})")
        self.folder.write_log(self.log)
        self.folder.write_plot(self.log)


def _facts(dataset: Dataset) -> dict[str, Any]:
    """What must stay the same for a run to go on, beside its settings."""
    rows = dataset.seen_rows()
    digest = hashlib.sha256(
        b"".join(x[rows].tobytes() for x in (dataset.fingerprints, dataset.people, dataset.cameras))
    )
    facts = {
        "dataset": dataset.name,
        "split": dataset.split,
        "pictures": digest.hexdigest()[:16],
        "processes": process_count(),
    }
    return facts if dataset.test_share is None else facts | {"test_share": dataset.test_share}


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


def _settled(settings: Settings, model: PPMN, dataset: Dataset, started: float) -> Settings:
    device = model.score_weights.device
    complete = completed(settings, model.config, dataset, device)
    if isinstance(complete, FastSettings) and complete.minutes and not settings.steps:
        dtype = pick_dtype(device, complete.precision)
        return replace(complete, steps=steps_within(complete, model, dataset, dtype, started))
    return complete


@contextmanager
def _repeatable(folder: RunFolder, device: torch.device) -> Iterator[None]:
    """A resumed run has the same bits only if cuDNN and our own chooser pick the same kernels again."""
    cudnn = torch.backends.cudnn
    before, cudnn.deterministic, cudnn.benchmark = (cudnn.deterministic, cudnn.benchmark), True, False
    try:
        with chooser_for(device).pinned(folder.choices):
            yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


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

    Example: train(open_dataset("folder", "people/"), "runs/mine", minutes=30)
    """
    folder, given, started = RunFolder(out), normalised(settings), time.monotonic()
    if "minutes" in given and "steps" in given and not resume:
        raise ValueError("pass either minutes or steps")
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
        channels_last(model.to(device))
        if device.type == "cuda" or is_measured("cpp", pick_dtype(device, chosen.precision)):
            stack.enter_context(_repeatable(folder, device))
        chosen = _settled(chosen, model, dataset, started)
        wait_for_all()  # every process has looked at the folder before the first one writes to it
        if rank() == 0:
            stack.enter_context(sole_writer(folder.path))
            folder.write_settings(asdict(chosen), _facts(dataset))
            print(dataset.summary(), flush=True)

        _Trainer(folder, model, dataset, chosen, checkpoint_seconds).run(checkpoint)
        if rank() == 0:
            model.save(folder.model)
            folder.checkpoint.unlink(missing_ok=True)
        wait_for_all()
        return load(folder.model, device, backend)
