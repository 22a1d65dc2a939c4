"""The commands, with the default model."""

import itertools
import os
import subprocess
import sys
import timeit

import numpy as np
import pytest
import torch

from benchmarks.cases import DEFAULT, DTYPE, DTYPES, long, model, peak_resident_bytes, pictures
from benchmarks.conftest import DEVICE
from ppmn_fast import Index, update_index
from ppmn_fast.data.synthetic import draw_person, write_people
from ppmn_fast.retrieval.records import RecordFormat
from ppmn_fast.retrieval.store import LIVE, Store


def write_pictures(folder, count):
    folder.mkdir()
    for person in range(count):
        draw_person(person, "east", 0).resize((64, 128)).save(folder / f"{person}.jpg")
    return folder


def test_index(race, tmp_path):
    net, folder, names = model(**DEFAULT), write_pictures(tmp_path / "pictures", 1536), itertools.count()
    frozen, images = net.freeze(DTYPE), pictures(256)
    race(
        "Beside encoding alone",
        f"`update_index` of 1,536 JPEG files, with decoding and writing, {DTYPES[0]}",
        lambda: update_index(net, folder, tmp_path / str(next(names)), DTYPE),
        None,
        {"encoding": 1 / 6},
        graphs=False,
        encoding=lambda: frozen.encode(images, "gallery"),
    )


@pytest.mark.parametrize("count", [long(1_000_000)])
def test_search(note, tmp_path, count):
    """Made-up embeddings, and maps in a sparse file."""
    net, store = model(**DEFAULT), Store(tmp_path / "index")
    update_index(net, write_pictures(tmp_path / "pictures", 1), store.path)
    sizes, probe = RecordFormat(net), tmp_path / "pictures/0.jpg"
    os.truncate(store.maps, count * sizes.maps.itemsize)
    with store.embeddings.open("wb") as file:
        for _ in range(count // 10_000):
            file.write(torch.nn.functional.normalize(torch.randn(10_000, 512)).numpy().astype(np.float16).data)
    with store.connect() as database, database:
        database.execute("DELETE FROM pictures")
        rows = ((row, b"%d.jpg" % row, LIVE) for row in range(count))
        database.executemany("INSERT INTO pictures (row, path, state) VALUES (?, ?, ?)", rows)
    index = Index(store.path, DEVICE, dtype=DTYPE)
    seconds = min(timeit.repeat(lambda: index.search(probe), number=1, repeat=5))
    note(f"One probe against an open index of {count:,}", f"{1e3 * seconds:.0f} ms")
    script = "import sys; from ppmn_fast.cli import main; main(sys.argv[1:]); print(open('/proc/self/status').read())"
    start, printed = (
        timeit.default_timer(),
        subprocess.check_output([sys.executable, "-c", script, "search", store.path, probe], text=True),
    )
    peak = peak_resident_bytes(printed) >> 20
    note(
        f"`ppmn search` on that index of {count:,}, start-up included",
        f"{timeit.default_timer() - start:.1f} s, {peak:,} MB at the peak",
    )
    store.embeddings.unlink()


@pytest.mark.long
def test_the_other_commands(note, tmp_path):
    write_people(people := tmp_path / "people", range(200))
    run, pair = tmp_path / "run", sorted(write_pictures(tmp_path / "pictures", 2).iterdir())
    training = ["folder", "--data", people, "--streams", "ctm", "--steps", "10"]
    commands = {
        "`ppmn info`": ["info"],
        "`ppmn demo`": ["demo", "--out", tmp_path / "demo"],
        "`ppmn train`, CTM stream, 200 people, 10 steps": ["train", *training, "--out", run],
        "`ppmn reproduce`, the same on 2 splits": ["reproduce", *training, "--out", tmp_path / "both", "--splits", "2"],
        "`ppmn evaluate` of that model": ["evaluate", run, "folder", "--data", people],
        "`ppmn index` of its 800 pictures": ["index", run, people, "--out", tmp_path / "index"],
        "`ppmn compare`": ["compare", run, *pair],
        "`ppmn export`": ["export", run, "--out", tmp_path / "onnx"],
    }
    for case, words in commands.items():
        start, cache = timeit.default_timer(), {"PPMN_CACHE": str(tmp_path / "cache")}
        subprocess.run([sys.executable, "-m", "ppmn_fast", *words], check=True, env=os.environ | cache)
        note(f"{case}, start-up included", f"{timeit.default_timer() - start:.1f} s")


def test_help(note):
    seconds = min(
        timeit.repeat(
            lambda: subprocess.check_output([sys.executable, "-m", "ppmn_fast", "--help"]), number=1, repeat=5
        )
    )
    note("`ppmn --help`", f"{1e3 * seconds:.0f} ms")
