from concurrent.futures import ThreadPoolExecutor

import pytest

from ppmn_fast import Gallery
from ppmn_fast.data.synthetic import draw_person


def shots(person, camera="east", count=2):
    return [draw_person(person, camera, shot) for shot in range(count)]


@pytest.fixture
def gallery(trained):
    gallery = Gallery(trained)
    for person in range(100, 105):
        gallery.add(f"person {person}", shots(person))
    return gallery


def test_names_those_it_knows_and_nobody_else(gallery, trained):
    probes = [draw_person(person, "east", 5) for person in (103, 100)]
    found = gallery.identify(probes)
    assert [identity.name for identity in found] == ["person 103", "person 100"]
    assert found[0].score == pytest.approx(trained.score(probes[:1], shots(103)).max().item(), abs=0.02)
    assert gallery.identify(probes, threshold=100)[0] == (None, found[0].score)
    assert gallery.identify([]) == []
    assert Gallery(trained).identify(probes)[0].name is None


def test_a_removed_person_leaves_no_bytes(gallery, trained, tmp_path):
    gallery.save(tmp_path / "before")
    gallery.add("Zoë", shots(200))
    gallery.save(tmp_path / "people")
    gallery.remove("Zoë")
    gallery.save(tmp_path / "people")
    assert (tmp_path / "people").read_bytes() == (tmp_path / "before").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["before", "people"]
    assert not gallery._pictures.records.maps["codes"][10:].any()
    with pytest.raises(KeyError, match="Zoë"):
        gallery.remove("Zoë")


def test_a_saved_gallery_gives_the_same_answers_and_notices_damage(gallery, tmp_path):
    gallery.remove("person 101")
    gallery.save(path := tmp_path / "people")
    probes = [draw_person(person, "west", 0) for person in range(100, 105)]
    assert Gallery.load(path).identify(probes) == gallery.identify(probes)
    assert path.stat().st_mode & 0o077 == 0
    path.write_bytes(path.read_bytes()[:-9] + b"destroyed")
    with pytest.raises(ValueError, match="damaged"):
        Gallery.load(path)


def test_saving_through_a_link_replaces_the_file_behind_it(gallery, tmp_path):
    gallery.save(tmp_path / "real")
    (tmp_path / "link").symlink_to("real")
    gallery.remove("person 101")
    gallery.save(tmp_path / "link")
    assert b"person 101" not in (tmp_path / "real").read_bytes()


def test_threads_identify_while_others_add_and_remove(gallery):
    probe = [draw_person(102, "east", 5)]

    def work(number):
        gallery.add(f"visitor {number}", shots(200 + number, count=1))
        (found,) = gallery.identify(probe, threshold=0)
        gallery.remove(f"visitor {number}")
        return found.name

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(12))) == {"person 102"}
    assert len(gallery) == 5
