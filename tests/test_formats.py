"""Files of each format version, built without the library's writers from a record of what they hold."""

import json
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from ppmn_fast import Index, load, train
from ppmn_fast.training import fast
from ppmn_fast.training.folder import RunFolder
from ppmn_fast.training.run import _facts
from ppmn_fast.training.settings import settings_from


@pytest.fixture(params=[1, 2])
def recorded(request):
    return json.loads(Path(__file__).with_name(f"format_version_{request.param}.json").read_text())


def made_up(key, shape):
    """RandomState's stream is the same in every NumPy."""
    values = np.resize(np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, 100_003).astype("f4"), shape)
    if key.endswith(("seen_pictures", "num_batches_tracked")):
        return torch.arange(values.size).view(shape)
    if key.endswith((".scale", "exp_avg_sq", ".step")):
        return torch.tensor((1.5 + values) / 100)
    if len(shape) > 1:
        return torch.tensor(values * np.float32(4 * shape[0] / values.size) ** 0.5)
    return torch.tensor(1 + values / 4 if key.endswith(("running_var", "weight", "weights")) else values / 8)


def write(path, record):
    tensors = {key: made_up(key, tuple(map(int, shape.split()))) for key, shape in record["shapes"].items()}
    save_file(tensors, path, {"ppmn_fast": json.dumps(record["header"])})
    return path


def pixels():
    blocks = np.random.RandomState(0).randint(256, size=(3, 8, 4, 3)).astype("u1")
    return blocks.repeat(20, 1).repeat(20, 2)


def scores_of(model):
    images = torch.from_numpy(pixels()).permute(0, 3, 1, 2)
    return model.score(images[:1], images)[0].tolist()


def index_scores(folder, model):
    write(folder / "model.safetensors", model)
    rng = np.random.RandomState(1)
    rows = (
        rng.randint(-127, 128, 50 * 1024).astype("i1").tobytes() + rng.uniform(0, 0.02, 1024).astype("<f2").tobytes()
        for _ in range(3)
    )
    (folder / "maps.bin").write_bytes(b"".join(rows))
    (folder / "embeddings.bin").write_bytes(rng.uniform(-0.07, 0.07, (3, 512)).astype("<f2").tobytes())
    with closing(sqlite3.connect(folder / "catalogue.sqlite")) as database:
        database.executescript(f"""
            CREATE TABLE facts (model TEXT, folder BLOB, generation INTEGER);
            CREATE TABLE pictures (row INTEGER PRIMARY KEY, path BLOB, stamp TEXT, state INTEGER);
            INSERT INTO facts VALUES ('{model["digest"]}', CAST('/gallery' AS BLOB), 1);
            INSERT INTO pictures VALUES (0, CAST('a.jpg' AS BLOB), '', 1), (1, CAST('staged.jpg' AS BLOB), '', 0),
                (2, CAST('b.jpg' AS BLOB), '', 1);
            PRAGMA user_version = 1;
        """)
    Image.fromarray(pixels()[0]).save(folder / "probe.png")
    return dict(Index(folder, "cpu").search([folder / "probe.png"])[0])


@pytest.mark.parametrize("name", ["fast", "paper"])
def test_model(recorded, name, tmp_path):
    record = recorded["models"][name]
    model = load(write(tmp_path / "model.safetensors", record))
    assert scores_of(model) == pytest.approx(record["scores"], abs=2e-4)
    assert (model.seen.people, model.fingerprint()) == (record["header"]["seen_people"], record["digest"])


def test_index(recorded, tmp_path):
    assert index_scores(tmp_path, recorded["models"]["fast"]) == pytest.approx(recorded["index"], abs=2e-4)


def test_run_and_checkpoint(recorded, dataset, tmp_path):
    record, folder = recorded["checkpoint"], RunFolder(tmp_path)
    folder.settings.write_text(json.dumps(recorded["run"] | {"facts": _facts(dataset)}))
    write(folder.checkpoint, record)
    checkpoint = folder.read_checkpoint("auto")
    recipe = fast.FastRecipe(
        checkpoint.model, dataset, settings_from(folder.read_settings()["settings"]), torch.float32
    )
    stage = next(recipe.stages())
    checkpoint.restore_optimizers(stage.optimizers)
    weights = dict(stage.step.objective.named_parameters())
    for key in (key for key in record["shapes"] if key.startswith("optimizers/")):
        place, _, name = key.removeprefix("optimizers/").rpartition(".")
        state = stage.optimizers[int(place[0])].state[weights[record["places"][place]]][name]
        assert torch.equal(state, made_up(key, state.shape))
    assert _facts(dataset).keys() == recorded["run"]["facts"].keys()
    assert recorded["run"]["settings"].items() <= folder.read_settings()["settings"].items()
    train(dataset, tmp_path, resume=True, device="cpu")
    assert sum("loss" in entry for entry in folder.read_log()) == 2
