import dataclasses
import itertools
import json
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppmn_fast import evaluate, load, open_dataset, train
from ppmn_fast.data.synthetic import write_people
from ppmn_fast.training.fast import FastRecipe
from ppmn_fast.training.folder import RunFolder
from ppmn_fast.training.paper import PaperRecipe
from ppmn_fast.training.sampling import Sampler
from ppmn_fast.training.settings import FastSettings, PaperSettings
from ppmn_fast.training.validation import ranking_of
from tests.checks import built, python, same_weights

GPUS = torch.cuda.device_count()
QUICK = {"streams": "ctm", "steps": 6, "people": 4, "device": "cpu"}
PAPER = {
    "recipe": "paper",
    "head": "light",
    "steps": 20,
    "sc_pairs": 3,
    "ctm_pairs": 6,
    "fusion_pairs": 3,
    "device": "cpu",
}
PAPER |= {"candidates": 20, "hard_negatives": 4, "warm_up": 2}


def stop_after(monkeypatch, checkpoints):
    """Makes training die just after its checkpoint number `checkpoints`, and keeps only that one."""
    write, left = RunFolder.write_checkpoint, iter(range(checkpoints - 1, -1, -1))

    def write_and_die(*arguments):
        if next(left, None) == 0:
            write(*arguments)
            raise KeyboardInterrupt

    monkeypatch.setattr(RunFolder, "write_checkpoint", write_and_die)


def test_the_fast_recipe_learns_and_keeps_a_record(run, dataset):
    model = load(run)
    assert min(evaluate(model, dataset, by)["rank1"] for by in ("both", "matcher", "embedding")) > 50  # chance is 8
    assert (model.score_weights[:2] > 0).all()
    assert {path.name for path in run.glob("[!.]*")} == {"model.safetensors", "settings.json", "log.jsonl", "log.png"}
    assert set(RunFolder(run).read_log()[-1]["rank1"]) == {"matcher", "embedding", "both"}


def test_half_precision_and_the_shortlist_find_the_same_people(run, dataset):
    exact = evaluate(load(run, backend="reference"), dataset)
    assert evaluate(load(run), dataset, dtype=torch.bfloat16)["rank1"] == exact["rank1"]
    assert evaluate(load(run), dataset, shortlist=1000)["cmc"] == exact["cmc"]
    assert evaluate(load(run), dataset, shortlist=1)["cmc"] == evaluate(load(run), dataset, "embedding")["cmc"]


def test_the_papers_stages_resume_as_an_unbroken_run(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: None)
    settings = PAPER | {"backbone": "mobilenetv3_small_050"}
    whole = train(dataset, tmp_path / "whole", **settings)
    stages = dict.fromkeys(entry["stage"] for entry in RunFolder(tmp_path / "whole").read_log())
    assert list(stages) == ["sc-warm-up", "sc", "sc-hard", "ctm", "ctm-hard", "fusion", "early-fusion"]
    for checkpoints in (20, 8):  # within sc-hard; then after the last stage before the fusion
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            stop_after(patch, checkpoints)
            train(dataset, tmp_path / "broken", resume=True, checkpoint_seconds=0, **settings)
    before_fusion = RunFolder(tmp_path / "broken").read_checkpoint("auto").model
    assert same_weights(train(dataset, tmp_path / "broken", resume=True, device="cpu"), whole)
    assert same_weights(before_fusion.streams, whole.streams)
    assert not same_weights(before_fusion.classifier, whole.classifier)
    assert whole.embedding is None
    kept = {stage: load(RunFolder(tmp_path / "broken").model_after(stage)) for stage in list(stages)[1:]}
    assert all(
        same_weights(model, load(RunFolder(tmp_path / "whole").model_after(stage))) for stage, model in kept.items()
    )
    assert kept["fusion"].fingerprint() == whole.fingerprint()
    for name in ("sc", "ctm"):
        assert same_weights(kept[name].streams[name], kept["early-fusion"].streams[name])
        assert same_weights(kept[f"{name}-hard"].streams[name], whole.streams[name])
        assert not same_weights(kept[name], kept[f"{name}-hard"])
        assert kept[name].seen.people == whole.seen.people


def test_the_warm_up_puts_a_probe_nearest_to_its_partner(dataset):
    model = built(streams="sc", backbone="resnet10t", shallow=True, head="light")
    settings = PaperSettings(recipe="paper", steps=1, sc_pairs=18, warm_up=30)
    stage = next(PaperRecipe(model, dataset, settings, torch.float32).stages())
    losses = torch.stack([stage.step(number, np.random.default_rng(number)) for number in range(stage.steps)])
    assert stage.name == "sc-warm-up"
    assert losses[-10:].mean() < 0.6 * losses[:5].mean()


def test_mining_keeps_the_best_scored_strangers(run, dataset):
    model = load(run)
    recipe = PaperRecipe(
        model, dataset, PaperSettings(recipe="paper", steps=1, ctm_pairs=3, hard_negatives=5), torch.float32
    )
    next(stage for stage in recipe.stages() if stage.name == "ctm-mining").step(0, None)
    (anchor, *mined), sampler = recipe.extras.ctm_mined[0].tolist(), recipe.sampler
    scores = model.score(dataset.pictures(sampler.rows[[anchor]]), dataset.pictures(sampler.rows))[0]
    scores[torch.from_numpy(sampler.person == sampler.person[anchor])] = -torch.inf
    assert mined == scores.topk(5).indices.tolist()


def test_a_killed_run_resumes_to_the_same_weights(people, dataset, tmp_path):
    options = ["--streams", "ctm", "--steps", "20", "--people", "4", "--device", "cpu", "--checkpoint-seconds", "0"]
    command = [
        sys.executable,
        "-m",
        "ppmn_fast",
        "train",
        "folder",
        "--data",
        people,
        "--out",
        tmp_path / "killed",
        *options,
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not (tmp_path / "killed/log.jsonl").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "killed/model.safetensors").exists()
    resumed = train(dataset, tmp_path / "killed", resume=True, device="cpu")
    assert same_weights(resumed, train(dataset, tmp_path / "whole", **QUICK | {"steps": 20}))


@pytest.mark.parametrize(("device", "count"), [("cpu", 2)] + [("cuda", min(GPUS, 2))] * (GPUS > 0))
def test_several_processes(people, dataset, tmp_path, device, count):
    options = f"folder --data {people} --out {tmp_path / 'two'} --streams ctm --steps 30 --people 4 --device {device}"
    result = python(
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={count}",
        "-m",
        "ppmn_fast",
        "train",
        *options.split(),
    )
    assert result.returncode == 0, result.stderr[-2000:]
    assert result.stdout.count("training people") == 1
    assert RunFolder(tmp_path / "two").read_settings()["facts"]["processes"] == count
    assert evaluate(load(tmp_path / "two"), dataset)["rank1"] > 40


def test_nothing_is_overwritten(run, people, dataset):
    before = {path: path.read_bytes() for path in run.iterdir()}
    with pytest.raises(FileExistsError, match="finished run"):
        train(dataset, run, **QUICK)
    with pytest.raises(ValueError, match="steps was 40, not 41"):
        train(dataset, run, resume=True, steps=41)
    with pytest.raises(ValueError, match="split was 0, not 1"):
        train(open_dataset("folder", people, 1), run, resume=True)
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_seen_people_are_refused_through_init_and_after_renaming(run, people, dataset, tmp_path):
    other_split = open_dataset("folder", people, 1)
    write_people(tmp_path / "others", range(8), shots=1, seed=1)  # the same names, and fewer people than a batch
    others = open_dataset("folder", tmp_path / "others")
    tuned = train(others, tmp_path / "tuned", init=run, steps=2, device="cpu")
    assert evaluate(load(run), others)["queries"] == 2
    for leaking in (other_split, dataclasses.replace(other_split, people=np.char.add("x", other_split.people))):
        with pytest.raises(ValueError, match=r"was trained on \d+ test people"):
            evaluate(tuned, leaking)
    with pytest.raises(ValueError, match="was trained on"):
        train(other_split, tmp_path / "never", init=run)
    assert evaluate(tuned, others)["queries"] == 2
    assert evaluate(tuned, dataset)["queries"] == 24
    assert RunFolder(tmp_path / "tuned").read_log()[0]["stage"] == "start"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 0}, "at least 1"),
        ({"momentum": 0.5}, "no setting momentum"),
        ({"matcher_share": 2}, "at most 1"),
        ({"rates": "1,2"}, "three positive integers"),
        ({"learning_rate": float("nan")}, "at least 0"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(dataset, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        train(dataset, tmp_path / "run", **QUICK | settings)
    assert not (tmp_path / "run").exists()


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=2, max_size=6))
def test_partners_are_the_same_person_from_another_view(dataset, cameras):
    people, flat = np.repeat(np.arange(len(cameras)), list(map(len, cameras))), np.concatenate(cameras)
    sampler, rng = (
        Sampler(dataclasses.replace(dataset, people=people, cameras=flat, train=np.arange(len(flat)))),
        np.random.default_rng(0),
    )
    anchors = np.arange(len(flat)).repeat(5)
    for a, b, c in zip(
        *(sampler.rows[x] for x in (anchors, sampler.partner_of(anchors, rng), sampler.stranger_to(anchors, rng)))
    ):
        own = cameras[people[a]]
        assert people[a] == people[b] != people[c]
        assert (flat[a] != flat[b], a != b) == (len(set(own)) > 1, len(own) > 1)


def test_the_matchers_stage_resumes_as_an_unbroken_run(dataset, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_after(patch, 3)
        train(dataset, tmp_path / "broken", checkpoint_seconds=0, **QUICK)
    assert RunFolder(tmp_path / "broken").read_checkpoint("auto")[:2] == (1, 1)
    resumed = train(dataset, tmp_path / "broken", resume=True, device="cpu")
    assert same_weights(resumed, train(dataset, tmp_path / "whole", **QUICK))


def test_with_no_identity_loss_the_matcher_has_every_step(dataset, tmp_path):
    assert train(dataset, tmp_path, **QUICK, identity_weight=0).embedding is None
    assert [entry["stage"] for entry in RunFolder(tmp_path).read_log() if "loss" in entry] == ["matcher"] * 6


def test_fine_tuning_starts_each_centre_at_its_person(run, dataset):
    model = load(run)
    recipe = FastRecipe(model, dataset, FastSettings(init=str(run)), torch.float32)
    embeddings = model.encode(dataset.pictures(recipe.sampler.rows), "none").embedding
    assert ((embeddings @ recipe.identities.weight.T).argmax(1).numpy() == recipe.sampler.person).mean() > 0.8


def test_an_untrained_matcher_has_no_say(dataset, tmp_path):
    model = train(dataset, tmp_path, **QUICK, matcher_weight=0)
    assert model.score_weights[0] == 0 < model.score_weights[1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "settings", [QUICK | {"steps": 16, "people": 16, "streams": "sc,ctm"}, PAPER], ids=["fast", "paper"]
)
@pytest.mark.filterwarnings("error:.*CUDA graph")
def test_a_cuda_graph_gives_the_losses_of_plain_steps(dataset, tmp_path, monkeypatch, settings):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: None)
    settings = settings | {"backbone": "resnet18", "device": "cuda", "precision": "fp32"}
    losses = []
    for warm_up in (3, 1000):
        monkeypatch.setattr("ppmn_fast.training.replay.WARM_UP", warm_up)
        train(dataset, tmp_path / str(warm_up), **settings)
        losses.append([entry["loss"] for entry in RunFolder(tmp_path / str(warm_up)).read_log() if "loss" in entry])
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


def test_a_run_fits_its_steps_to_its_minutes_and_stores_them(dataset, tmp_path, monkeypatch):
    seconds = itertools.count()  # a step takes one
    monkeypatch.setattr("ppmn_fast.training.timing.time", SimpleNamespace(monotonic=lambda: next(seconds)))
    monkeypatch.setattr("ppmn_fast.training.run.time", SimpleNamespace(monotonic=lambda: 0))
    train(dataset, tmp_path, **QUICK | {"steps": None}, minutes=0.4)
    assert RunFolder(tmp_path).read_settings()["settings"]["steps"] == 9  # of the 10 seconds that its timing leaves


def test_a_rank_left_in_the_environment_is_a_single_process(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    train(dataset, tmp_path, **QUICK | {"steps": 1})
    assert (tmp_path / "model.safetensors").exists()


def test_validation_keeps_every_persons_cameras(dataset):
    people, cameras = np.repeat(np.arange(3), 10), np.tile([0] * 8 + [1, 2], 3)
    everyone = dataset.validation._replace(probes=np.arange(30), gallery=np.arange(0))
    rows = ranking_of(dataclasses.replace(dataset, people=people, cameras=cameras, validation=everyone), 4).probes
    assert (people[rows].tolist(), cameras[rows].tolist()) == ([0] * 4 + [1] * 4 + [2] * 4, [0, 1, 2, 0] * 3)


def test_settings_are_stored_whole(run):
    stored = json.loads((run / "settings.json").read_text())
    assert {key for key, value in stored["settings"].items() if value is None} == {
        "init",
        "backbone_weights",
        "minutes",
    }
