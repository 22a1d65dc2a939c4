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

from ppmn_fast import Gallery, Index, load, train, update_index
from ppmn_fast.training import fast
from ppmn_fast.training.folder import RunFolder
from ppmn_fast.training.run import _facts
from ppmn_fast.training.settings import settings_from


def read_record(version):
    return json.loads(Path(__file__).with_name(f"format_version_{version}.json").read_text())


@pytest.fixture(params=[1, 2, 3])
def recorded(request):
    return read_record(request.param)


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


def tensors_of(record):
    return {key: made_up(key, tuple(map(int, shape.split()))) for key, shape in record["shapes"].items()}


def write(path, record):
    save_file(tensors_of(record), path, {"ppmn_fast": json.dumps(record["header"])})
    return path


def pixels():
    blocks = np.random.RandomState(0).randint(256, size=(3, 8, 4, 3)).astype("u1")
    return blocks.repeat(20, 1).repeat(20, 2)


def scores_of(model):
    images = torch.from_numpy(pixels()).permute(0, 3, 1, 2)
    return model.score(images[:1], images)[0].tolist()


def stored_rows(model):
    rng, channels = np.random.RandomState(1), 64 if model["header"]["config"]["head"] == "slim" else 1024
    maps = [
        rng.randint(-127, 128, 50 * channels).astype("i1").tobytes()
        + rng.uniform(0, 0.02, channels).astype("<f2").tobytes()
        for _ in range(3)
    ]
    return maps, rng.uniform(-0.07, 0.07, (3, 512)).astype("<f2")


def index_scores(folder, model, version, gallery="/gallery"):
    write(folder / "model.safetensors", model)
    maps, embeddings = stored_rows(model)
    (folder / "maps.bin").write_bytes(b"".join(maps))
    (folder / "embeddings.bin").write_bytes(embeddings.tobytes())
    with closing(sqlite3.connect(folder / "catalogue.sqlite")) as database:
        database.executescript(f"""
            CREATE TABLE facts (model TEXT, folder BLOB, generation INTEGER);
            CREATE TABLE pictures (row INTEGER PRIMARY KEY, path BLOB, stamp TEXT, state INTEGER);
            INSERT INTO facts VALUES ('{model["digest"]}', CAST('{gallery}' AS BLOB), 1);
            INSERT INTO pictures VALUES (0, CAST('a.jpg' AS BLOB), '', 1), (1, CAST('staged.jpg' AS BLOB), '', 0),
                (2, CAST('b.jpg' AS BLOB), '', 1);
            PRAGMA user_version = 1;
        """)
        if version == 2:
            for column in ("maps_sum INTEGER", "embedding_sum INTEGER", "fingerprint INTEGER", "evidence REAL"):
                database.execute(f"ALTER TABLE pictures ADD COLUMN {column}")
            database.executemany(
                "UPDATE pictures SET maps_sum = ?, embedding_sum = ?, fingerprint = 7, evidence = 1 WHERE row = ?",
                [(zlib.crc32(maps[row]), zlib.crc32(embeddings[row]), row) for row in range(3)],
            )
            database.executescript(
                "CREATE TABLE folders (path BLOB PRIMARY KEY, identity TEXT); PRAGMA user_version = 2"
            )
    Image.fromarray(pixels()[0]).save(folder / "probe.png")
    return dict(Index(folder, "cpu").search([folder / "probe.png"])[0])


@pytest.mark.parametrize("name", ["fast", "paper"])
def test_model(recorded, name, tmp_path):
    record = recorded["models"][name]
    model = load(write(tmp_path / "model.safetensors", record))
    assert scores_of(model) == pytest.approx(record["scores"], abs=2e-4)
    assert (model.seen.people, model.fingerprint()) == (record["header"]["seen_people"], record["digest"])


def test_index(recorded, tmp_path):
    scores = index_scores(tmp_path, recorded["models"]["fast"], recorded.get("index_version", 1))
    assert scores == pytest.approx(recorded["index"], abs=2e-4)


def test_an_index_of_version_1_migrates_and_loses_nothing(tmp_path):
    record, index, gallery = read_record(2)["models"]["fast"], tmp_path / "index", tmp_path / "gallery"
    for folder in (index, gallery):
        folder.mkdir()
    before = index_scores(index, record, 1, gallery)
    assert update_index(load(index), gallery, index)[:4] == (0, 0, 0, 2)  # its disk is not mounted
    assert dict(Index(index).search(index / "probe.png")[0]) == before
    for name, picture in zip(("a.jpg", "b.jpg"), pixels()):
        Image.fromarray(picture).save(gallery / name, "PNG")
    assert update_index(load(index), gallery, index)[:4] == (0, 2, 0, 0)
    after = dict(Index(index).search(index / "probe.png")[0])
    assert [after[path] for path in sorted(before)] == pytest.approx(record["scores"][:2], abs=0.01)
    with closing(sqlite3.connect(index / "catalogue.sqlite")) as database:
        assert database.execute(
            "SELECT user_version, COUNT(maps_sum) FROM pragma_user_version, pictures"
        ).fetchone() == (2, 2)


def test_gallery(tmp_path):
    recorded = read_record(3)
    model = recorded["models"]["fast"]
    maps, embeddings = stored_rows(model)
    parts = {"maps": b"".join(maps), "embeddings": embeddings.tobytes(), "evidence": np.ones(3, "<f4").tobytes()}
    tensors = {f"records/{name}": torch.tensor(list(data), dtype=torch.uint8) for name, data in parts.items()}
    tensors |= {f"model/{key}": tensor for key, tensor in tensors_of(model).items()}
    header = {"kind": "gallery", "format_version": 1, "owners": ["a", "a", "b"]}
    header |= {"model": model["header"], "checksums": {f"records/{key}": zlib.crc32(x) for key, x in parts.items()}}
    save_file(tensors, tmp_path / "people", {"ppmn_fast": json.dumps(header)})
    gallery = Gallery.load(tmp_path / "people")
    gallery.remove("a")
    assert gallery.identify(pixels()[:1], threshold=-9) == [
        ("b", pytest.approx(recorded["index"]["/gallery/b.jpg"], abs=2e-4))
    ]


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_run_and_checkpoint(version, dataset, tmp_path):
    recorded = read_record(min(version, 3)) | read_record(version)  # only the run has a version 4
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
        weight = weights[record["places"][place] if "places" in record else place]
        (state,) = [optimizer.state[weight][name] for optimizer in stage.optimizers if weight in optimizer.state]
        assert torch.equal(state, made_up(key, state.shape))
    assert _facts(dataset).keys() == recorded["run"]["facts"].keys()
    assert recorded["run"]["settings"].items() <= folder.read_settings()["settings"].items()
    assert folder.read_settings()["settings"]["jitter"] == (0.08 if version == 4 else 0.05)
    train(dataset, tmp_path, resume=True, device="cpu")
    assert sum("loss" in entry for entry in folder.read_log()) == 2
