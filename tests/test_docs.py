"""The docs' Python blocks and the examples run, and the docs' links lead somewhere."""

import doctest
import importlib
import re
import runpy
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from ppmn_fast.data.synthetic import draw_person, write_people

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def workplace(run, tmp_path, monkeypatch):
    """The files that the docs take a reader to have."""
    shutil.copytree(run, tmp_path / "runs/mine")
    write_people(tmp_path / "people", range(8), shots=1)
    write_people(tmp_path / "gallery", range(100, 103), shots=1)
    (tmp_path / "anna").mkdir()
    for shot, name in enumerate(["probe.jpg", "anna/1.jpg", "anna/2.jpg"]):
        draw_person(100, "east", shot + 1).save(tmp_path / name)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
@pytest.mark.usefixtures("workplace")
def test_python_blocks_run_and_give_the_shapes_that_they_state(page):
    code = "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    checked = re.sub(r"^(\w[^=\n]*\(.*\))  # (\[[\d, ]+\]).*", r"assert list(\1.shape) == \2", code, flags=re.MULTILINE)
    exec(compile(checked, page.name, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.fixture
def example(workplace, monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", list(words))
        runpy.run_path(str(ROOT / "examples" / words[0]), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train_and_search.py people out 3", "best match"),
        ("drop_in.py", "the same result: True"),
        ("accelerate_deeplab.py", "the same result: True"),
    ],
)
def test_examples(example, command, expected):
    assert expected in example(*command.split())


def test_the_example_that_draws_the_maps(example):
    example("draw_maps.py", "maps.png")
    assert cv2.imread("maps.png").shape == (243, 810, 3)


def test_the_video_example_keeps_one_name_for_one_person(example):
    video = cv2.VideoWriter("walk.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (640, 240))
    for number in range(36):
        frame = np.zeros((240, 640, 3), np.uint8)
        if number >= 30:
            left = 96 * (number - 30)
            frame[40:200, left : left + 80] = np.asarray(draw_person(100, "east", number))[..., ::-1]
        video.write(frame)
    video.release()
    assert re.findall(r"person \d+", example("follow_people.py", "runs/mine", "walk.avi")) == ["person 1"] * 6


@pytest.mark.parametrize(
    "name",
    [
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in sorted(ROOT.glob("ppmn_fast/**/*.py"))
        if ">>>" in path.read_text()
    ],
)
def test_the_examples_in_docstrings(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert failed == 0 < attempted
