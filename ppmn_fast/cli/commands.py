"""What each command does. An option that was not given is absent, so the library's default holds."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import ppmn_fast
from ppmn_fast.cli.text import printable
from ppmn_fast.data.dataset import Dataset
from ppmn_fast.data.finding import find_pictures
from ppmn_fast.devices import keep_freed_memory, pick_device, pick_dtype
from ppmn_fast.inference.model import PPMN, load
from ppmn_fast.metrics import MEASURES
from ppmn_fast.models.certainty import Calibration

SOME_SKIPPED = 3  # the exit status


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


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        print(f"ppmn: {printable(message)}", file=sys.stderr)


def _only(data: Sequence[str], command: str) -> str:
    if len(data) != 1:
        raise ValueError(f"{command} takes --data once, not {len(data)} times")
    return data[0]


def demo(place: Place, out: str = "ppmn-demo", seed: int = 0) -> None:
    from ppmn_fast.cli.demo import run_demo

    run_demo(Path(out), place.device, place.backend, seed)


def info(place: Place) -> int:
    from ppmn_fast.cli.info import FAILS, describe

    print(text := "\n".join(describe(place.device)))
    return int(FAILS in text)


def train(place: Place, dataset: str, data: list[str], out: str, split: int | None = None, **options: Any) -> None:
    from ppmn_fast.training.folder import RunFolder
    from ppmn_fast.training.processes import rank

    folder = RunFolder(out)
    division = {"split": split, "test_share": options.pop("test_share", None)}
    if options.get("resume") and folder.settings.exists():
        facts = folder.read_settings()["facts"]
        division = {key: facts.get(key) if value is None else value for key, value in division.items()}
    opened = ppmn_fast.open_dataset(dataset, data, **{key: x for key, x in division.items() if x is not None})
    ppmn_fast.train(opened, out, **place._asdict(), **options)
    if rank() == 0:
        print(f"the model is {printable(str(folder.model))}")


def _test_set(model: PPMN, name: str, options: dict[str, Any]) -> Dataset:
    from ppmn_fast.data.datasets import source_of

    data, split, share = options.pop("data", []), options.pop("split", None), options.pop("test_share", None)
    query, gallery = options.pop("query", None), options.pop("gallery", None)
    if query is None and gallery is None:
        split = model.seen.split_of(source_of(name)) if split is None else split
        return ppmn_fast.open_dataset(
            name, _only(data, "evaluate"), split, **({} if share is None else {"test_share": share})
        )
    if name != "folder" or query is None or gallery is None or data or (split, share) != (None, None):
        raise ValueError("pass either --data, or for the data set folder both --query and --gallery with no split")
    if len(query) > 1 or len(gallery) > 1:
        raise ValueError("evaluate takes --query and --gallery once each; list several folders' pictures in a CSV file")
    return ppmn_fast.open_test_set(*query, *gallery)


def evaluate(place: Place, model: str, dataset: str, as_json: bool = False, **options: Any) -> None:
    from ppmn_fast.retrieval.evaluation import usual_shortlist
    from ppmn_fast.retrieval.shortlist import DEFAULT_SHORTLIST

    loaded = place.load(model)
    opened = _test_set(loaded, dataset, options)
    _warn(opened.problems)
    options.setdefault("shortlist", DEFAULT_SHORTLIST if options.get("rerank") else usual_shortlist(loaded, opened))
    result = ppmn_fast.evaluate(loaded, opened, **options)
    if as_json:
        print(json.dumps(result))
        return
    figures = "  ".join(f"{title} {result[key]:.2f}" for key, title in MEASURES.items())
    counts = "{queries} probes, {gallery} gallery pictures, {skipped} skipped".format(**result)
    margins = ", ".join(
        "{} {:.1f} to {:.1f}".format(title, *result["intervals"][key]) for key, title in MEASURES.items()
    )
    print(
        printable(result["protocol"]),
        f"{figures}  ({counts})",
        f"margins of error (95% intervals): {margins}",
        sep="\n",
    )
    if "report" in options:
        print(f"the report is {printable(str(Path(options['report'], 'index.html')))}")


def reproduce(place: Place, dataset: str, data: list[str], out: str, resume: bool = True, **options: Any) -> None:
    from ppmn_fast.training import reproduce

    if report := reproduce.reproduce(dataset, _only(data, "reproduce"), out, **place._asdict(), **options):
        print(f"\n{reproduce.table(report)}\nresults.json, results.md and cmc.png are in {printable(out)}")


def index(place: Place, model: str, folder: str, out: str, dtype: torch.dtype, prune: bool = False) -> int:
    update = ppmn_fast.update_index(place.load(model), folder, out, dtype, prune)
    _warn(f"skipped: {message}" for message in update.unreadable)
    counts = update._asdict() | {"unreadable": len(update.unreadable)}
    print(f"{printable(out)}: " + ", ".join(f"{count} {kind}" for kind, count in counts.items()))
    return SOME_SKIPPED if update.unreadable else 0


def _check_picture_name(picture: str, inputs: Iterable[str | Path]) -> None:
    if Path(picture).suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise ValueError(f"--picture needs a name that ends in .png, .jpg or .webp, not {picture}")
    if Path(picture).exists() and any(Path(path).exists() and Path(path).samefile(picture) for path in inputs):
        raise ValueError(f"--picture would overwrite the input {picture}; choose another name")


def _probe_files(probes: Sequence[str]) -> list[str]:
    files, problems = [], list[str]()
    for probe in probes:
        found = [str(path) for path in find_pictures(Path(probe), problems)] if Path(probe).is_dir() else [probe]
        if problems or not found:
            raise ValueError(problems[0] if problems else f"there are no pictures below {probe}")
        files += found
    return files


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

    files, opened = _probe_files(probes), ppmn_fast.Index(index, *place, dtype)
    if picture:
        _check_picture_name(picture, [*files, *(opened.paths() if Path(picture).exists() else ())])
        if Path(picture).exists() and Path(picture).resolve().is_relative_to(opened.folder):
            raise ValueError(
                f"--picture would overwrite {picture}, which is in the indexed folder; choose another name"
            )
    if options.get("threshold", 0) >= (ceiling := opened.model.network.calibration.ceiling):
        _warn([f"this model's scores stay below {ceiling:+.2f}, so none can pass; try --false-alarms"])
    results = opened.search(files, **options)
    if "false_alarms" in options:
        rate = options["false_alarms"]
        _warn([f"{100 * rate:g}% of strangers' pictures score at least {opened.threshold_for(rate):+.2f}"])
    titles = [", ".join(probes)] if options.get("same_person") else files
    if as_json:
        listing = [{"probe": title, "matches": [m._asdict() for m in found]} for title, found in zip(titles, results)]
        print(json.dumps(listing))
    else:
        for title, found in zip(titles, results):
            lines = [f"{rank:4}  {match.score:+7.2f}  {printable(match.path)}" for rank, match in enumerate(found, 1)]
            print(printable(title), *(["rank    score  picture", *lines] if found else ["  nobody"]), sep="\n")
    if picture:
        draw_matches(files, results * len(files) if options.get("same_person") else results, picture)


def _measured_on(calibration: Calibration) -> str:
    people = f"{calibration.people} validation people of {calibration.source}"
    return people if calibration.people else "the validation people of the model's training set"


def compare(
    place: Place, model: str, a: str, b: str, dtype: torch.dtype, picture: str | None = None, as_json: bool = False
) -> None:
    from ppmn_fast.retrieval.comparing import influence, pair_score
    from ppmn_fast.retrieval.drawing import draw_influence

    if picture:
        _check_picture_name(picture, [a, b])
    pair, frozen = ppmn_fast.read_pictures([a, b]), place.load(model).freeze(dtype)
    for path, evidence in zip((a, b), frozen.network.evidence(pair.to(place.device)).tolist()):
        _warn([f"{path} is too blank, dark or noisy for a sure match"] if evidence < 1 else [])
    score, source = pair_score(frozen, pair), _measured_on(frozen.network.calibration)
    probability = 1 / (1 + math.exp(-score))
    verdict = f"probability of one person: {min(max(probability, 0.01), 0.99):.2f} at even priors (score {score:+.2f})"
    if as_json:
        print(json.dumps({"probability": probability, "score": score, "measured_on": source}))
    else:
        print(verdict, f"measured on {printable(source)}; on other cameras, strangers may score higher", sep="\n")
    if picture:
        draw_influence(pair, influence(frozen, pair), verdict.capitalize(), picture)


def export(place: Place, model: str, out: str) -> None:
    from ppmn_fast.inference.export import export_onnx

    print("wrote " + " and ".join(printable(str(path)) for path in export_onnx(load(model), out)))


COMMANDS: dict[str, Any] = {
    f.__name__: f for f in (demo, info, train, evaluate, reproduce, index, search, compare, export)
}
