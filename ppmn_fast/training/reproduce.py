"""Training and testing over a data set's splits, beside the paper's figures."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ppmn_fast.data.benchmarks import BENCHMARKS
from ppmn_fast.data.datasets import open_dataset
from ppmn_fast.devices import pick_device, pick_dtype
from ppmn_fast.files import PathLike, replacing, write_json
from ppmn_fast.metrics import MEASURES
from ppmn_fast.retrieval.evaluation import evaluate
from ppmn_fast.training.folder import RunFolder
from ppmn_fast.training.processes import process_group, rank
from ppmn_fast.training.run import train

PLOTTED_RANKS = 30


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
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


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


def _report(name: str, settings: dict[str, Any], results: list[dict[str, Any]], out: Path) -> dict[str, Any]:
    values = {measure: np.array([result[measure] for result in results]) for measure in MEASURES}
    published = BENCHMARKS[name].paper if name in BENCHMARKS else {}
    report = {
        "dataset": name,
        "settings": settings,
        "mean": {measure: x.mean() for measure, x in values.items()},
        "std": {measure: x.std(ddof=1) if len(x) > 1 else None for measure, x in values.items()},
        "paper": dict(zip(MEASURES, published.get(settings["streams"], ()))),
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
                if not saved.exists():
                    scores = evaluate(model, dataset, dtype=pick_dtype(device, settings["precision"]))
                    write_json(saved, {"split": split, "training_seconds": run.read_log()[-1]["seconds"], **scores})
                results.append(json.loads(saved.read_text()))
                report = _report(name, settings, results, Path(out))
    return report
