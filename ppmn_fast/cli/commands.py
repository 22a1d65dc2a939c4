"""What each command does. An option that was not given is absent, so the library's default holds."""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch

import ppmn_fast
from ppmn_fast.cli.text import printable
from ppmn_fast.devices import keep_freed_memory, pick_device, pick_dtype
from ppmn_fast.models.ppmn import PPMN, load


class Place(NamedTuple):
    """Where a command runs."""

    device: torch.device
    backend: str

    def load(self, model: str) -> PPMN:
        return load(model, self.device, self.backend)


def run(command: str, device: str | None = None, backend: str = "auto", **options: Any) -> int:
    keep_freed_memory()
    place = Place(pick_device(device), backend)
    if command not in ("train", "reproduce", "demo"):
        options.pop("seed", None)  # the others draw nothing at random
    if command in ("evaluate", "index", "search", "compare"):
        options["dtype"] = pick_dtype(place.device, options.pop("precision", "auto"))
    if options.get("shortlist") == 0:
        options["shortlist"] = None
    return COMMANDS[command](place, **options) or 0


def demo(place: Place, out: str = "ppmn-demo", seed: int = 0) -> None:
    from ppmn_fast.cli.demo import run_demo

    run_demo(Path(out), place.device, place.backend, seed)


def info(place: Place) -> int:
    from ppmn_fast.cli.info import FAILS, describe

    print(text := "\n".join(describe(place.device)))
    return int(FAILS in text)


def train(place: Place, dataset: str, data: str, out: str, split: int | None = None, **options: Any) -> None:
    from ppmn_fast.training.folder import RunFolder
    from ppmn_fast.training.processes import rank

    folder = RunFolder(out)
    if split is None:
        split = folder.read_settings()["facts"]["split"] if options.get("resume") and folder.settings.exists() else 0
    ppmn_fast.train(ppmn_fast.open_dataset(dataset, data, split), out, **place._asdict(), **options)
    if rank() == 0:
        print(f"the model is {printable(str(folder.model))}")


def evaluate(
    place: Place, model: str, dataset: str, data: str, split: int | None = None, as_json: bool = False, **options: Any
) -> None:
    from ppmn_fast.data.datasets import source_of

    loaded = place.load(model)
    opened = ppmn_fast.open_dataset(dataset, data, loaded.seen.split_of(source_of(dataset)) if split is None else split)
    for problem in opened.problems:
        print(f"ppmn: {printable(problem)}", file=sys.stderr)
    result = ppmn_fast.evaluate(loaded, opened, **options)
    text = "{protocol}\nrank-1 {rank1:.2f}  rank-5 {rank5:.2f}  rank-10 {rank10:.2f}  mAP {mAP:.2f}  "
    print(
        json.dumps(result)
        if as_json
        else (text + "({queries} probes, {gallery} gallery pictures, {skipped} skipped)").format(**result)
    )


def reproduce(place: Place, dataset: str, data: str, out: str, resume: bool = True, **options: Any) -> None:
    from ppmn_fast.training import reproduce

    if report := reproduce.reproduce(dataset, data, out, **place._asdict(), **options):
        print(f"\n{reproduce.table(report)}\nresults.json, results.md and cmc.png are in {printable(out)}")


def index(place: Place, model: str, folder: str, out: str, dtype: torch.dtype) -> int:
    update = ppmn_fast.update_index(place.load(model), folder, out, dtype)
    for message in update.unreadable:
        print(f"ppmn: skipped: {printable(message)}", file=sys.stderr)
    counts = update._asdict() | {"unreadable": len(update.unreadable)}
    print(f"{printable(out)}: " + ", ".join(f"{count} {kind}" for kind, count in counts.items()))
    return 3 if update.unreadable else 0


def _check_picture_name(picture: str | None, inputs: list[str]) -> None:
    if picture and Path(picture).suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise ValueError(f"--picture needs a name that ends in .png, .jpg or .webp, not {picture}")
    if picture and Path(picture).resolve() in {Path(path).resolve() for path in inputs}:
        raise ValueError(f"--picture would overwrite the input {picture}")


def search(
    place: Place,
    index: str,
    probes: list[str],
    dtype: torch.dtype,
    picture: str | None = None,
    as_json: bool = False,
    **options: Any,
) -> None:
    from ppmn_fast.retrieval.drawing import draw_matches

    _check_picture_name(picture, probes)
    results = ppmn_fast.Index(index, *place, dtype).search(probes, **options)
    if as_json:
        print(
            json.dumps(
                [{"probe": probe, "matches": [m._asdict() for m in found]} for probe, found in zip(probes, results)]
            )
        )
    for probe, found in () if as_json else zip(probes, results):
        lines = [f"{rank:4}  {match.score:+7.2f}  {printable(match.path)}" for rank, match in enumerate(found, 1)]
        print(printable(probe), *(["rank    score  picture", *lines] if found else ["  nobody"]), sep="\n")
    if picture:
        draw_matches(probes, results, picture)


def compare(
    place: Place, model: str, a: str, b: str, dtype: torch.dtype, picture: str | None = None, as_json: bool = False
) -> None:
    from ppmn_fast.retrieval.drawing import draw_influence

    _check_picture_name(picture, [a, b])
    pair, frozen = ppmn_fast.read_pictures([a, b]), place.load(model).freeze(dtype)
    score = frozen.score(pair[:1], pair[1:])
    result = {"probability": score.sigmoid().item(), "score": score.item()}
    text = "probability of one person: {probability:.3f} at even priors (score {score:+.2f})"
    print(json.dumps(result) if as_json else text.format(**result))
    if picture:
        draw_influence(frozen, pair, picture)


def export(place: Place, model: str, out: str) -> None:
    from ppmn_fast.retrieval.export import export_onnx

    print("wrote " + " and ".join(printable(str(path)) for path in export_onnx(load(model), out)))


COMMANDS: dict[str, Any] = {
    f.__name__: f for f in (demo, info, train, evaluate, reproduce, index, search, compare, export)
}
