"""The command line. It must not import torch."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from ppmn_fast.data.benchmarks import DATASETS


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _add_dataset(command: Parser, required: bool = True) -> None:
    command.add_argument("dataset", choices=DATASETS, metavar="DATASET", help=", ".join(DATASETS))
    meaning = "the unpacked download; for folder, a folder of people or a CSV file. train takes several"
    command.add_argument("--data", action="append", required=required, metavar="DIR", help=meaning)


def _add_training(command: Parser) -> None:
    from dataclasses import fields

    from ppmn_fast.training.settings import RECIPES, ModelSettings, Settings

    _add_dataset(command)
    command.add_argument("--out", required=True, metavar="RUN", help="the run's folder")
    command.add_argument(
        "--resume", action="store_true", help="go on from the last checkpoint, with the run's settings"
    )
    command.add_argument("--checkpoint-seconds", type=float, metavar="S", help="between checkpoints (default: 45)")
    added: dict[str, argparse.Action] = {}
    for title, settings in [
        ("the model", ModelSettings),
        ("either recipe", Settings),
        *((f"the {name} recipe", kind) for name, kind in RECIPES.items()),
    ]:
        group = command.add_argument_group(f"settings of {title}")
        for one in (one for one in fields(settings) if one.name in settings.__annotations__ and one.name != "seed"):
            kind, choices = one.metadata["type"], one.metadata["choices"] or None
            meaning = (
                one.metadata["help"] if one.default is None else f"{one.metadata['help']} (default: {one.default})"
            )
            metavar = None if choices else {int: "N", float: "X", str: "NAME"}[kind]
            if one.name in added:
                added[one.name].help = f"{added[one.name].help}; in {title}, {meaning}"
                continue
            flag = f"--{one.name.replace('_', '-')}"
            added[one.name] = group.add_argument(flag, type=kind, choices=choices, metavar=metavar, help=meaning)


def parser(arguments: Sequence[str]) -> Parser:
    """The training flags are slow to build, so a command gets them only if `arguments` name it."""
    top = Parser(prog="ppmn", description="Person re-identification with MC-PPMN.")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, meaning: str, model: bool = False, infers: bool = False) -> Parser:
        one = commands.add_parser(name, help=meaning, description=meaning, argument_default=argparse.SUPPRESS)
        if model:
            one.add_argument("model", metavar="MODEL", help="a model file or a run's folder")
        group = one.add_argument_group("where it runs")
        group.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
        group.add_argument("--backend", choices=["auto", "reference", "cpp", "triton", "cupy"], help="(default: auto)")
        group.add_argument("--seed", type=int, metavar="N", help="of anything random (default: 0)")
        if infers:
            group.add_argument(
                "--precision",
                choices=["auto", "bf16", "fp16", "fp32", "int8"],
                help="auto is bf16 where the device computes in it; int8 needs a CPU, and is faster on some",
            )
        return one

    demo = command("demo", "train and search on made-up people, with no download")
    demo.add_argument("--out", metavar="DIR", help="for the picture of the matches (default: ppmn-demo)")

    command("info", "list the back ends, and whether each works here")

    train = command("train", "train a model, and write RUN/model.safetensors")
    if "train" in arguments:
        _add_training(train)
    train.add_argument("--split", type=int, metavar="K", help="which people are held out, from 0 (default: 0)")

    evaluate = command("evaluate", "measure a model on test people that it has not seen", model=True, infers=True)
    _add_dataset(evaluate, required=False)
    evaluate.add_argument(
        "--query",
        action="append",
        metavar="DIR",
        help="in place of --data: people to look for, as a folder or a CSV file",
    )
    evaluate.add_argument(
        "--gallery", action="append", metavar="DIR", help="with --query: the pictures to look through"
    )
    evaluate.add_argument("--report", metavar="DIR", help="write DIR/index.html, with curves, thresholds and mistakes")
    evaluate.add_argument("--split", type=int, metavar="K", help="(default: the one that the model was trained on)")
    evaluate.add_argument("--by", choices=["both", "matcher", "embedding"], help="which part scores (default: both)")
    evaluate.add_argument(
        "--shortlist",
        type=int,
        metavar="K",
        help="match only the K nearest by embedding; 0 is all "
        "(default: all, 500 past 10 million pairs, or 100 with --rerank)",
    )

    reproduce = command("reproduce", "train and test over the splits, beside the paper's figures")
    if "reproduce" in arguments:
        _add_training(reproduce)
    reproduce.add_argument("--splits", type=int, metavar="N", help="(default: 10)")

    index = command(
        "index", "encode a folder tree of pictures for search, or take up its changes", model=True, infers=True
    )
    index.add_argument("folder", metavar="FOLDER")
    index.add_argument("--out", required=True, metavar="INDEX", help="the index's folder")
    index.add_argument("--prune", action="store_true", help="also remove the pictures that cannot be reached or read")

    search = command("search", "find the pictures of an index that best match each probe", infers=True)
    search.add_argument("index", metavar="INDEX")
    search.add_argument("probes", nargs="+", metavar="PROBE", help="a picture of one person, or a folder of such")
    search.add_argument("--top", type=int, metavar="K", help="matches for each probe (default: 10)")
    search.add_argument(
        "--shortlist", type=int, metavar="K", help="candidates that the matcher ranks; 0 is all (default: 100)"
    )
    search.add_argument(
        "--threshold", type=float, metavar="SCORE", help="the least score of a match; below it the answer is nobody"
    )
    search.add_argument(
        "--false-alarms",
        type=float,
        metavar="RATE",
        help="set the threshold so that this share of strangers' pictures pass",
    )
    search.add_argument("--same-person", action="store_true", help="the probes show one person; give one list")
    search.add_argument("--picture", metavar="FILE", help="draw each probe beside its matches")

    compare = command("compare", "give the probability that two pictures show one person", model=True, infers=True)
    compare.add_argument("a", metavar="A")
    compare.add_argument("b", metavar="B")
    compare.add_argument("--picture", metavar="FILE", help="draw which regions decided it")

    export = command("export", "write the encoder and the matcher as ONNX", model=True)
    export.add_argument("--out", required=True, metavar="DIR")

    for one in (train, evaluate):
        one.add_argument(
            "--test-share", type=float, metavar="X", help="of one's own people, held out for the test (default: 0.2)"
        )
    for one in (evaluate, search):
        one.add_argument(
            "--rerank", action="store_true", help="average each picture with its neighbours in the gallery"
        )
    for one in (evaluate, search, compare):
        one.add_argument("--json", action="store_true", dest="as_json", help="print JSON")
    return top
