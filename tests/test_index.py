import os
import pickle
import shutil
import sqlite3

import pytest
import torch
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

from ppmn_fast import PPMN, Index, last_backends, load, read_pictures, update_index
from ppmn_fast.data.finding import find_pictures
from ppmn_fast.data.synthetic import draw_person, write_people
from ppmn_fast.retrieval import building, shortlist
from ppmn_fast.retrieval.store import RowFile


@pytest.fixture(scope="module")
def model(run):
    return load(run)


@pytest.fixture
def gallery(tmp_path):
    write_people(tmp_path / "gallery", range(100, 106), shots=1)
    return tmp_path / "gallery"


@pytest.fixture
def probes(tmp_path):
    for person in (100, 101):
        draw_person(person, "east", 7).save(tmp_path / f"{person}.png")
    return [tmp_path / "100.png", tmp_path / "101.png"]


def assert_holds(index, model, gallery, probes, **options):
    """The index gives the model's own scores for the folder as it is now, to within its int8 storage."""
    paths = [path for path in find_pictures(gallery, []) if path.suffix == ".png"]
    expected = model.score(read_pictures(probes), read_pictures(paths))
    for matches, row in zip(index.search(probes, top=999, **options), expected, strict=True):
        assert dict(matches) == pytest.approx(
            dict(zip(map(str, paths), row.tolist())), abs=0.02 * expected.std().item() + 0.005
        )
        assert [match.score for match in matches] == sorted((match.score for match in matches), reverse=True)


@pytest.mark.parametrize("count", [None, 100])
def test_search_gives_the_models_scores(model, gallery, probes, tmp_path, monkeypatch, count):
    monkeypatch.setattr(shortlist, "GROUP_BYTES", 5 * 8448)
    assert update_index(model, gallery, tmp_path / "index") == (12, 0, 0, 0, [])
    index = Index(tmp_path / "index")
    assert_holds(index, model, gallery, probes, shortlist=count)
    ((best, second),) = index.search(probes[0], top=2, shortlist=count and 4)
    assert "0100" in best.path
    assert index.search(probes[0], threshold=(best.score + second.score) / 2)[0][0].path == best.path
    assert index.search(probes, threshold=1e3) == [[], []]


@pytest.mark.parametrize("backend", ["cpp", "reference"])
def test_later_searches_equal_the_first(model, gallery, probes, tmp_path, backend):
    update_index(model, gallery, tmp_path / "index")
    index = Index(tmp_path / "index", backend=backend)
    first = index.search(probes[0], top=4, shortlist=4)
    assert index.search(probes[0], top=4, shortlist=4) == first
    assert last_backends()["code_products"] == backend


def test_a_model_with_no_embedding_scores_everything(gallery, probes, tmp_path):
    model = PPMN(["ctm"], head="light")
    update_index(model, gallery, tmp_path / "index")
    assert_holds(Index(tmp_path / "index"), model, gallery, probes)


def test_an_open_index_follows_a_rebuild(model, gallery, probes, tmp_path):
    update_index(model, gallery, out := tmp_path / "index")
    index = Index(out)
    for removed in (out, gallery / "0100"):
        shutil.rmtree(removed)
    update_index(model, gallery, out)
    assert_holds(index, model, gallery, probes)


def test_updates_take_up_only_changes_and_an_open_index_follows(model, gallery, probes, tmp_path):
    update_index(model, gallery, out := tmp_path / "index")
    index, first = Index(out), (out / "embeddings.bin").read_bytes()[:1024]
    (gallery / "0100/east/0.png").unlink()
    draw_person(200, "east", 0).save(gallery / "0101/east/0.png")
    draw_person(201, "east", 0).save(gallery / os.fsdecode(b"new \xff\n.png"))
    (gallery / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    update = update_index(model, gallery, out)
    assert update[:4] == (1, 1, 1, 10)
    assert "broken.jpg" in update.unreadable[0]
    assert first not in (out / "embeddings.bin").read_bytes()
    assert_holds(index, model, gallery, probes)

    size = (out / "maps.bin").stat().st_size
    draw_person(202, "east", 0).save(gallery / "later.png")
    moved = gallery.rename(tmp_path / "moved")
    assert update_index(model, moved, out)[:4] == (1, 0, 0, 12)
    assert (out / "maps.bin").stat().st_size == size == 14 * 1664
    assert_holds(index, model, moved, probes)
    for path in list(moved.rglob("*.png")):
        path.unlink()
    update_index(model, moved, out, prune=True)
    assert (len(index), index.search(probes)) == (0, [[], []])


def test_a_kill_leaves_the_last_good_index_and_keeps_its_work(model, gallery, probes, tmp_path, monkeypatch):
    update_index(model, gallery, out := tmp_path / "index")
    before, write, written = Index(out).search(probes), RowFile.write, []
    write_people(gallery, range(100, 236), shots=1, seed=1)

    def write_then_die(self, rows, encoding):
        write(self, rows, encoding)
        if self.path.name == "maps.bin" and encoding["codes"].any():
            written.append(len(rows))
            if len(written) == 2:
                raise KeyboardInterrupt

    monkeypatch.setattr(building, "COMMIT_SECONDS", 0)
    monkeypatch.setattr(RowFile, "write", write_then_die)
    with pytest.raises(KeyboardInterrupt):
        update_index(model, gallery, out)
    assert Index(out).search(probes) == before
    assert update_index(model, gallery, out)[:4] == (260, 12, 0, 0)
    assert written == [256, 16, 16]
    assert_holds(Index(out), model, gallery, probes)


@pytest.mark.parametrize("how", ["empty mount point", "empty mount point below", "dangling link", "unreadable files"])
def test_what_is_out_of_reach_is_not_deleted(model, gallery, probes, tmp_path, monkeypatch, how):
    disk, away = (gallery if how == "empty mount point" else gallery / "0100"), tmp_path / "away"
    if how == "dangling link":
        disk.symlink_to(disk.rename(tmp_path / "linked"))
        disk = tmp_path / "linked"
    update_index(model, gallery, out := tmp_path / "index")
    before = Index(out).search(probes, top=99)
    with monkeypatch.context() as patch:
        if how == "unreadable files":
            for path in gallery.rglob("*.png"):
                path.touch()
            patch.setattr("PIL.Image.open", lambda *_, **__: (tmp_path / "no such disk").open())
        else:
            disk.rename(away)
        if "mount point" in how:
            disk.mkdir()
        for _ in range(2):
            update = update_index(model, gallery, out)
            assert (update.removed, update.unchanged, bool(update.unreadable)) == (0, 12, True)
    assert Index(out).search(probes, top=99) == before
    if away.exists():
        away.replace(disk)
    assert update_index(model, gallery, out).unreadable == []
    assert_holds(Index(out), model, gallery, probes)


def test_another_folder_does_not_replace_one_that_is_absent(model, gallery, tmp_path):
    update_index(model, gallery, out := tmp_path / "index")
    shutil.rmtree(gallery)
    write_people(tmp_path / "other", range(100, 106), shots=1, seed=1)  # the same names
    with pytest.raises(ValueError, match="is the index of"):
        update_index(model, tmp_path / "other", out)


@pytest.mark.parametrize("name", ["maps.bin", "embeddings.bin"])
@pytest.mark.parametrize("spoil", [lambda data: data[:-2000], lambda data: data[:99] + b"spoilt" + data[105:]])
def test_damage_is_found_and_mended(model, gallery, probes, tmp_path, name, spoil):
    update_index(model, gallery, out := tmp_path / "index")
    (out / name).write_bytes(spoil((out / name).read_bytes()))
    with pytest.raises(ValueError, match="run ppmn index again"):
        Index(out).search(probes)
    draw_person(200, "east", 0).save(gallery / "new.png")
    update = update_index(model, gallery, out)
    assert (update.added, update.changed > 0) == (1, True)
    assert_holds(Index(out), model, gallery, probes)


@pytest.mark.parametrize("cleans_up", [True, False])
def test_unlisted_pictures_leave_no_encoding(model, gallery, tmp_path, monkeypatch, cleans_up):
    update_index(model, gallery, out := tmp_path / "index")
    before = {path: path.read_bytes() for path in out.glob("*.bin")}
    write_people(gallery / "new", range(3), shots=1)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(building._Updater, "_commit" if cleans_up else "_list", interrupt)
        if not cleans_up:  # as a kill
            patch.setattr(building._Updater, "_erase_unlisted", lambda _: None)
        update_index(model, gallery, out)
    shutil.rmtree(gallery / "new")
    update_index(model, gallery, out)
    assert {path: path.read_bytes() for path in out.glob("*.bin")} == before


def test_an_index_is_private_until_its_owner_shares_it(model, gallery, tmp_path):
    update_index(model, gallery, out := tmp_path / "index")
    paths = [out, *out.glob("[!.]*")]
    assert {path.stat().st_mode & 0o077 for path in paths} == {0}
    for path in paths:
        path.chmod(path.stat().st_mode | 0o044)
    draw_person(200, "east", 0).save(gallery / "new.png")
    update_index(model, gallery, out)
    assert {path.stat().st_mode & 0o044 for path in paths} == {0o044}


def test_an_index_can_go_to_another_process(model, gallery, probes, tmp_path):
    update_index(model, gallery, tmp_path / "index")
    index = Index(tmp_path / "index")
    assert pickle.loads(pickle.dumps(index)).search(probes) == index.search(probes)


def test_probes_of_one_person_give_one_list_by_their_mean(model, gallery, probes, tmp_path):
    update_index(model, gallery, tmp_path / "index")
    index = Index(tmp_path / "index")
    first, second = map(dict, index.search(probes, top=99))
    (joint,) = index.search(probes, top=99, same_person=True)
    assert dict(joint) == pytest.approx({path: (first[path] + second[path]) / 2 for path in first}, abs=1e-4)
    assert "0100" in index.search(probes[0], rerank=True)[0][0].path


def test_a_rate_of_false_alarms_holds_for_new_strangers(model, tmp_path):
    write_people(tmp_path / "gallery", range(100, 160), shots=1)
    update_index(model, tmp_path / "gallery", tmp_path / "index")
    index, strangers = Index(tmp_path / "index"), [draw_person(k, "east", 0) for k in range(200, 240)]
    passed = sum(map(len, index.search(strangers, top=120, false_alarms=0.05)))
    assert 0.025 < passed / (40 * 120) < 0.1
    with pytest.raises(ValueError, match="needs 449 pictures"):
        index.threshold_for(1e-4)


def test_refusals(model, run, people, gallery, tmp_path):
    update_index(model, gallery, out := tmp_path / "index")
    with FileLock(out / ".lock"), pytest.raises(FileExistsError, match="another process"):
        update_index(model, gallery, out)
    with pytest.raises(FileExistsError, match="not an index"):
        update_index(model, gallery, run)
    with pytest.raises(ValueError, match="is the index of"):
        update_index(model, people, out)
    other = PPMN(["ctm"], head="light")
    with pytest.raises(ValueError, match="another model"):
        update_index(other, gallery, out)
    other.save(out / "model.safetensors")
    with pytest.raises(ValueError, match="not the model"):
        Index(out)
    sqlite3.connect(out / "catalogue.sqlite").execute("PRAGMA user_version = 3").connection.close()
    with pytest.raises(ValueError, match="format 3"):
        Index(out)


@given(size=st.integers(1, 40), part=st.integers(1, 15), count=st.integers(1, 50))
def test_the_best_of_parts_is_the_best_of_the_whole(size, part, count):
    scores = torch.randn(3, size)
    found = shortlist.best(scores.split(part, 1), count)
    assert all(map(torch.equal, found, scores.topk(min(count, size))))
