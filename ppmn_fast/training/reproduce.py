"""Training and testing over a data set's splits, beside the paper's figures."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ppmn_fast.data.benchmarks import BENCHMARKS
from ppmn_fast.data.dataset import Dataset
from ppmn_fast.data.datasets import open_dataset
from ppmn_fast.devices import pick_device, pick_dtype
from ppmn_fast.files import PathLike, replacing, write_json
from ppmn_fast.inference.model import PPMN, load
from ppmn_fast.metrics import MEASURES
from ppmn_fast.retrieval.evaluation import evaluate, usual_shortlist
from ppmn_fast.training.folder import RunFolder
from ppmn_fast.training.processes import process_group, rank
from ppmn_fast.training.run import train

PLOTTED_RANKS = 30
RANKS = ("rank1", "rank5", "rank10")


class Row(NamedTuple):
    """One of the paper's models. "hnm" is its word for hard negative mining."""

    streams: str
    is_mined: bool
    stage: str

    @property
    def name(self) -> str:
        model = {"ctm": "CTM", "sc": "SC", "sc,ctm": "MC"}[self.streams]
        return f"{model}-PPMN ({'hnm' if self.is_mined else 'no hnm'})"


def _rows(run: RunFolder, settings: dict[str, Any]) -> list[Row]:
    """Those that a run has kept, in the order of the paper's Table 3."""
    rows = [
        Row(name, is_mined, f"{name}-hard" if is_mined else name)
        for name in ("ctm", "sc")
        for is_mined in (False, True)
    ]
    rows += [Row("sc,ctm", False, "early-fusion"), Row("sc,ctm", bool(settings.get("retraining")), "fusion")]
    return [row for row in rows if run.model_after(row.stage).exists()]


def _markdown(rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _model_rows(report: dict[str, Any]) -> list[list[str]]:
    rows = [["Model", "Rank-1", "Rank-5", "Rank-10", "The paper's rank-1", "Rank-5", "Rank-10"], ["---"] * 7]
    for name, sides in report["models"].items():
        figures = [sides[side].get(rank) for side in ("mean", "paper") for rank in RANKS]
        rows.append([name, *("" if figure is None else f"{figure:.2f}" for figure in figures)])
    return rows


def table(report: dict[str, Any]) -> str:
    def ours(measure: str) -> str:
        spread = report["std"][measure]
        return f"{report['mean'][measure]:.2f}" + ("" if spread is None else f" ± {spread:.2f}")

    rows = [[report["dataset"], "Rank-1", "Rank-5", "Rank-10", "mAP"], ["---"] * 5]
    rows.append([f"Ours, {len(report['splits'])} split(s): mean ± standard deviation", *map(ours, MEASURES)])
    if report["paper"]:
        rows.append(
            [f"The paper ({report['settings']['streams']})", *(f"{x:.2f}" for x in report["paper"].values()), ""]
        )
    return _markdown(rows) + (f"\n{_markdown(_model_rows(report))}" if report["models"] else "")


def _plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    count = min(PLOTTED_RANKS, *(len(split["cmc"]) for split in report["splits"]))
    ranks, curves = np.arange(1, count + 1), np.array([split["cmc"][:count] for split in report["splits"]])
    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(ranks, curves.mean(0), label=f"ours: mean and range of {len(curves)} split(s)")
    axes.fill_between(ranks, curves.min(0), curves.max(0), alpha=0.2)
    if report["paper"]:
        axes.plot([1, 5, 10], list(report["paper"].values()), "o", label="the paper")
    axes.set(xlabel="rank", ylabel="matching rate (%)", title=report["dataset"])
    axes.legend(loc="lower right")
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=120)


def _models(name: str, rows: list[Row], results: list[dict[str, Any]]) -> dict[str, Any]:
    """Each row's mean over the splits, and the paper's figures."""
    models = {}
    for row in rows:
        if all(row.name in result.get("models", ()) for result in results):
            published = (
                (BENCHMARKS[name].paper if row.is_mined else BENCHMARKS[name].unmined) if name in BENCHMARKS else {}
            )
            means = {rank: np.mean([result["models"][row.name][rank] for result in results]) for rank in RANKS}
            models[row.name] = {"mean": means, "paper": dict(zip(RANKS, published.get(row.streams, ())))}
    return models


def _tested(model: PPMN, run: RunFolder, rows: list[Row], dataset: Dataset, dtype: torch.dtype) -> dict[str, Any]:
    def scores_of(one: PPMN) -> dict[str, Any]:
        return evaluate(one, dataset, shortlist=usual_shortlist(one, dataset), dtype=dtype)

    scores, models = scores_of(model), {}
    for row in rows:
        kept = load(run.model_after(row.stage), model.score_weights.device, model.backend)
        own = scores if kept.fingerprint() == model.fingerprint() else scores_of(kept)
        models[row.name] = {rank: own[rank] for rank in RANKS}
    return scores | {"models": models}


def _report(
    name: str, settings: dict[str, Any], rows: list[Row], results: list[dict[str, Any]], out: Path
) -> dict[str, Any]:
    values = {measure: np.array([result[measure] for result in results]) for measure in MEASURES}
    published = BENCHMARKS[name].paper if name in BENCHMARKS else {}
    report = {
        "dataset": name,
        "settings": settings,
        "mean": {measure: x.mean() for measure, x in values.items()},
        "std": {measure: x.std(ddof=1) if len(x) > 1 else None for measure, x in values.items()},
        "paper": dict(zip(MEASURES, published.get(settings["streams"], ()))),
        "models": _models(name, rows, results),
        "splits": results,
    }
    write_json(out / "results.json", report)
    with replacing(out / "results.md") as temporary:
        temporary.write_text(table(report), "utf-8")
    _plot(report, out / "cmc.png")
    return report


def reproduce(
    name: str, data: PathLike, out: PathLike, splits: int = 10, device: torch.device | str | None = None, **options: Any
) -> dict[str, Any]:
    """Trains in out/split-K and tests, for each split, and reports after each. Run again, it goes on where it stopped.

    `options` are those of `train`. Under torchrun, the report is the first process's.
    """
    if splits < 1:
        raise ValueError(f"splits must be at least 1, not {splits}")
    open_dataset(name, data, splits - 1)  # a split that does not exist should not show hours from now
    results: list[dict[str, Any]] = []
    report: dict[str, Any] = {}
    with process_group(pick_device(device)) as device:
        for split in range(splits):
            dataset, run = open_dataset(name, data, split), RunFolder(Path(out, f"split-{split}"))
            model = train(dataset, run.path, resume=True, device=device, **options)
            settings, saved = run.read_settings()["settings"], run.path / "test.json"
            options |= settings  # so every split has the first one's, whatever a later call leaves out
            if rank() == 0:
                rows = _rows(run, settings)
                if not saved.exists():
                    scores = _tested(model, run, rows, dataset, pick_dtype(device, settings["precision"]))
                    write_json(saved, {"split": split, "training_seconds": run.read_log()[-1]["seconds"], **scores})
                results.append(json.loads(saved.read_text()))
                report = _report(name, settings, rows, results, Path(out))
    return report
