import json
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from ppmn_fast import load
from ppmn_fast.cli import demo, main
from ppmn_fast.data.synthetic import draw_person
from ppmn_fast.ops.backend import BACKENDS
from ppmn_fast.retrieval.comparing import influence
from tests.checks import FAST, built, pictures, python


@pytest.fixture
def ppmn(capsys):
    def call(*arguments, status=0):
        assert main([*map(str, arguments), "--device", "cpu"]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return call


def test_help_does_not_load_torch():
    result = python("-X", "importtime", "-m", "ppmn_fast", "train", "--help")
    assert "--hard-negatives" in result.stdout
    assert "torch" not in result.stderr


def test_help_lists_the_librarys_names_and_both_recipes_decay(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert all(part in text for part in (",".join(BACKENDS), "(default: 0.05)", "(default: 0.0002)"))


def test_info_fails_when_a_kernel_does(ppmn, monkeypatch):
    ppmn("info")
    monkeypatch.setattr("ppmn_fast.ops.checks.fault", lambda *_: "it is wrong")
    ppmn("info", status=1)


def test_train_and_evaluate_keep_to_the_models_split(ppmn, people, tmp_path):
    settings = "--streams", "ctm", "--steps", 2, "--people", 4, "--split", 3
    ppmn("train", "folder", "--data", people, "--out", tmp_path, *settings)
    ppmn("train", "folder", "--data", people, "--out", tmp_path, "--resume")
    result = json.loads(
        ppmn("evaluate", tmp_path / "model.safetensors", "folder", "--data", people, "--json", "--shortlist", 5)
    )
    assert set(result) == {
        "rank1",
        "rank5",
        "rank10",
        "mAP",
        "cmc",
        "intervals",
        "queries",
        "gallery",
        "skipped",
        "protocol",
    }
    assert "split 3" in result["protocol"]
    assert "its own split is 3" in ppmn("evaluate", tmp_path, "folder", "--data", people, "--split", 0, status=1)


def test_index_search_and_compare(ppmn, run, people, tmp_path):
    gallery, index, probe = (
        shutil.copytree(people / "0001", tmp_path / "gallery"),
        tmp_path / "index",
        people / "0001/east/0.png",
    )
    shutil.copy(people / "0002/west/0.png", gallery / "\x1b[31mred.png")
    (gallery / "empty.jpg").touch()
    assert "empty.jpg" in ppmn("index", run, gallery, "--out", index, status=3)

    (found,) = json.loads(ppmn("search", index, probe, "--top", 3, "--json", "--picture", tmp_path / "found.png"))
    assert (found["probe"], len(found["matches"])) == (str(probe), 3)
    assert Image.open(tmp_path / "found.png").size == (4 * 90 + 10, 219)
    assert ppmn("search", index, probe, "--shortlist", 0).endswith("\\x1b[31mred.png\n")
    assert "nobody" in ppmn("search", index, probe, "--threshold", 1000)

    best = found["matches"][0]
    result = json.loads(ppmn("compare", run, probe, best["path"], "--json", "--picture", tmp_path / "why.png"))
    assert result["score"] == pytest.approx(best["score"], abs=0.1)
    assert result["probability"] == pytest.approx(1 / (1 + math.exp(-result["score"])))
    assert (tmp_path / "why.png").exists()
    assert "overwrite" in ppmn("compare", run, probe, probe, "--picture", probe, status=1)
    assert "overwrite" in ppmn("search", index, probe, "--picture", gallery / "west/0.png", status=1)
    shutil.copy(probe, gallery / "new.png")
    assert "overwrite" in ppmn("search", index, probe, "--picture", gallery / "new.png", status=1)
    assert len(json.loads(ppmn("search", index, people / "0001", "--same-person", "--json"))) == 1

    gallery.rename(tmp_path / "unmounted")
    gallery.mkdir()
    assert "5 pictures stay in the index" in ppmn("index", run, gallery, "--out", index, status=3)


def test_compare_gives_one_modest_answer_in_either_order(ppmn, people, tmp_path):
    model = built(streams="ctm", **FAST)  # whose head is not symmetric, and whose scores have no ceiling
    model.score_weights[1] = 50
    model.save(tmp_path / "model.safetensors")
    a, b = people / "0001/east/0.png", people / "0002/west/0.png"
    assert ppmn("compare", tmp_path, a, b) == ppmn("compare", tmp_path, b, a)
    assert "one person: 0.99 " in (printed := ppmn("compare", tmp_path, a, a))
    assert "measured on the validation people" in printed


def test_evaluation_on_ones_own_pictures_with_a_report(ppmn, run, tmp_path):
    names = ["<script>alert(1)<", "a&b", "c", "d"]
    for number, name in enumerate(names):
        for part, camera in (("query", "east"), ("gallery", "west")):
            (tmp_path / part / name).mkdir(parents=True)
            # The first two are filed under each other's names in the gallery, so they are among the worst queries.
            person = 1 - number if part == "gallery" and number < 2 else number
            draw_person(300 + person, camera, 0).save(tmp_path / part / name / "0.png")
    folders = "--query", tmp_path / "query", "--gallery", tmp_path / "gallery"
    printed = ppmn("evaluate", run, "folder", *folders, "--report", tmp_path / "report")
    assert "rank-1 50.00" in printed
    assert "margins of error" in printed
    page = (tmp_path / "report/index.html").read_text()
    assert ("<script>" in page, "&lt;script&gt;" in page, page.count('class="query"')) == (False, True, 2)


def test_a_shortlist_does_not_move_the_reports_thresholds(ppmn, run, people, tmp_path):
    tables = []
    for options in ([], ["--shortlist", 2], ["--rerank"]):
        ppmn("evaluate", run, "folder", "--data", people, "--report", tmp_path, *options)
        tables.append((tmp_path / "index.html").read_text().partition("False alarms")[2].partition("</table>")[0])
    assert tables[0] == tables[1] == tables[2] != ""


def test_only_regions_that_hold_something_have_influence(run):
    pair = pictures(2)
    pair[0, :, :80] = 114
    values = influence(load(run).freeze(), pair).abs()
    assert values[0, :4].max() < 1e-3 < values[0, 5:].mean()
    assert values.shape == torch.Size([2, 10, 5])


@pytest.mark.parametrize(
    "line",
    [
        "train viper --data {tmp} --out {tmp}/run",
        "train folder --data {people} --out {tmp}/run --streams rgb",
        "train folder --data {people} --out {tmp}/run --backbone-weights {tmp}/none",
        "train folder --data {people} --out {tmp}/run --init {run} --head paper",
        "train folder --data {people} --out {tmp}/run --init {run} --backbone-weights {run}/model.safetensors",
        "evaluate {run} folder --data {people} --data {tmp}",
        "evaluate {run} folder --query {people}",
        "evaluate {run} folder --query {people} --gallery {tmp} --gallery {people}",
        "evaluate {tmp}/none folder --data {people}",
        "evaluate {run} folder --data {people} --backend cupy",
        "evaluate {run} folder --data {people} --shortlist -1",
        "index {run} {tmp} --out {tmp}/index",
        "search {tmp} probe.png",
        "compare {run} {run}/log.jsonl {tmp}/none.png",
    ],
)
def test_an_expected_error_is_one_line(ppmn, run, people, tmp_path, line):
    message = ppmn(*line.format(tmp=tmp_path, run=run, people=people).split(), status=1)
    assert message.startswith("ppmn: ")
    assert message.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_reproduce_goes_on_where_it_stopped(ppmn, people, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "ppmn_fast.training.reproduce.BENCHMARKS", {"folder": SimpleNamespace(paper={"ctm": (1.5, 2, 3)})}
    )
    command = "reproduce", "folder", "--data", people, "--out", tmp_path
    ppmn(*command, "--splits", 1, "--streams", "ctm", "--steps", 2, "--people", 4)
    first = (tmp_path / "split-0/model.safetensors").stat().st_mtime_ns
    printed, report = ppmn(*command, "--splits", 2), json.loads((tmp_path / "results.json").read_text())
    assert (tmp_path / "split-0/model.safetensors").stat().st_mtime_ns == first
    assert report["mean"]["rank1"] == pytest.approx(sum(split["rank1"] for split in report["splits"]) / 2)
    assert "| The paper (ctm) | 1.50 |" in printed
    assert (tmp_path / "results.md").read_text() in printed
    assert Image.open(tmp_path / "cmc.png").width > 0


def test_reproduce_gives_the_six_rows_of_the_papers_table(ppmn, people, tmp_path, monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: None)
    published = SimpleNamespace(paper={"sc": (1.5, 2, 3)}, unmined={"sc,ctm": (4.5, 5, 6)})
    monkeypatch.setattr("ppmn_fast.training.reproduce.BENCHMARKS", {"folder": published})
    options = "--recipe paper --head light --backbone mobilenetv3_small_050 --shallow 1 --splits 1 --steps 2"
    sizes = "--sc-pairs 3 --ctm-pairs 3 --fusion-pairs 3 --candidates 9 --hard-negatives 2 --warm-up 1"
    printed = ppmn("reproduce", "folder", "--data", people, "--out", tmp_path, *options.split(), *sizes.split())
    rows = {
        cells[0]: cells[1:] for line in printed.splitlines() if "-PPMN" in line for cells in [line[2:-2].split(" | ")]
    }
    assert list(rows) == [f"{model}-PPMN ({kind})" for model in ("CTM", "SC", "MC") for kind in ("no hnm", "hnm")]
    assert (rows["SC-PPMN (hnm)"][3], rows["MC-PPMN (no hnm)"][3], rows["SC-PPMN (no hnm)"][3]) == ("1.50", "4.50", "")
    alone = ppmn("evaluate", tmp_path / "split-0/stages/ctm.safetensors", "folder", "--data", people)
    assert f"rank-1 {rows['CTM-PPMN (no hnm)'][0]}" in alone


def test_demo(ppmn, tmp_path, monkeypatch):
    for name, value in {"PEOPLE": 30, "STRANGERS": 5, "STEPS": 5}.items():
        monkeypatch.setattr(demo, name, value)
    assert "On 6 unseen people" in ppmn("demo", "--out", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["matches.png"]
