import shutil

import numpy as np
import pytest

from ppmn_fast import open_dataset, open_test_set
from ppmn_fast.data.synthetic import write_people
from ppmn_fast.data.table import read_table


@pytest.fixture
def folder(tmp_path):
    write_people(tmp_path / "é", range(12), shots=1)
    return tmp_path / "é"


def table(folder):
    rows = [
        f"{path.relative_to(folder.parent)},p{path.parts[-3]},{path.parts[-2]}\n"
        for path in sorted(folder.rglob("*.png"))
    ]
    return "path,person,camera\n" + "".join(rows)


def division(dataset):
    return [dataset.fingerprints[rows].tolist() for rows in (dataset.train, *dataset.validation[:2], *dataset.test[:2])]


def opened(folder, text, encoding="utf-8"):
    (path := folder.parent / "list.csv").write_bytes(text.encode(encoding))
    return open_dataset("folder", path)


def test_people_are_held_out_and_tested_across_cameras(dataset):
    assert "43 training people (172 pictures), 5 validation people (20 pictures), 12 test people" in dataset.summary()
    assert not set(dataset.names(dataset.train)) & set(dataset.names(*dataset.validation[:2], *dataset.test[:2]))
    assert not set(dataset.cameras[dataset.test.probes]) & set(dataset.cameras[dataset.test.gallery])
    assert dataset.problems == []


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (lambda text: text.replace(",", ";").replace("\n", "\r\n"), "utf-8-sig"),
        (lambda text: text.replace(",", "\t"), "utf-16"),
        (lambda text: "Our people, 2026\n,,\n" + text.replace("\n", "\n,,\n\n"), "utf-8"),
        (lambda text: text.replace("path,person,camera", " PATH ,Person,Camera").replace(",p0", ", P0"), "utf-8"),
        (lambda text: text.replace("/", "\\"), "utf-8"),
        (lambda text: text.replace(",east", "\0\u200b,east"), "utf-8"),
        (lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]), "utf-8"),
        (lambda text: "\n".join(",".join(['"a, b"', *line.split(",")[::-1]]) for line in text.splitlines()), "utf-8"),
    ],
)
def test_a_spreadsheets_table_gives_the_clean_ones_result(folder, change, encoding):
    assert division(opened(folder, change(table(folder)), encoding)) == division(opened(folder, table(folder)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("person", "who", "no header"),
        ("camera", "person", "two columns named person"),
        (",p0001,east", ",,east", "line 4: the person is empty"),
        (",p0001,east", ",Doe, Jo,east", "line 4: more cells"),
        ("0001/east/0", "0001/east/9", "line 4: there is no file"),
        (",p0001,east", ',"p0001,east', "line 4: a quote is left open"),
        (",p0001,east", ',p0001,"east', "line 4: a quote is left open"),
    ],
)
def test_an_ambiguous_table_names_the_cause(folder, old, new, message):
    with pytest.raises(ValueError, match=message):
        opened(folder, table(folder).replace(old, new))


@pytest.mark.parametrize(
    ("name", "person", "encoding"),
    [
        ("e\u0301.jpg", "josé", "utf-8"),
        ("\u00e9.jpg", "王小明", "utf-8"),
        ("\u00e9.jpg", "иван", "utf-8"),
        ("\u00e9.jpg", "иван", "utf-16-le"),
        ("\u00e9.jpg", "иван", "utf-16-be"),
    ],
)
def test_names_past_ascii(tmp_path, name, person, encoding):
    (picture := tmp_path / "\u00e9.jpg").touch()
    (tmp_path / "list.csv").write_text(f"path,person\n{name},{person}\n", encoding)
    assert read_table(tmp_path / "list.csv") == [(picture, person, "")]


@pytest.mark.parametrize(("person", "encoding"), [("josé", "cp1252"), ("иван", "cp1251"), ("王小明", "gbk")])
def test_rows_in_an_older_encoding_are_refused_for_that(tmp_path, person, encoding):
    (tmp_path / "a.jpg").touch()
    row = f"a.jpg,{person}\n"
    (tmp_path / "list.csv").write_bytes(f"path,person\n{row}".encode() + row.encode(encoding))
    with pytest.raises(ValueError, match="line 3: the encoding is not UTF-8"):
        read_table(tmp_path / "list.csv")


def test_a_flat_folder_of_market_names_gives_the_same_people(folder):
    expected = open_dataset("folder", folder)
    flat = folder.with_name("flat")
    flat.mkdir()
    for path in folder.rglob("*.png"):
        shutil.copy(path, flat / f"1{path.parts[-3]}_c{1 + (path.parts[-2] == 'west')}s1_000151_01.png")
    dataset = open_dataset("folder", flat)
    assert np.array_equal(dataset.fingerprints, expected.fingerprints)
    assert (len(set(dataset.people)), dataset.cameras.tolist()) == (12, expected.cameras.tolist())


def test_market_names_give_the_camera_inside_a_persons_folder_too(folder):
    for path in list(folder.rglob("*.png")):
        path.rename(path.parents[1] / f"{path.parts[-3]}_c{1 + (path.parts[-2] == 'west')}s1_000151_01.png")
    dataset = open_dataset("folder", folder)
    assert (dataset.cameras.tolist(), dataset.problems) == ([0, 1] * 12, [])


def test_a_table_of_queries_and_a_folder_agree_on_names(folder):
    for path in list(folder.iterdir()):
        (path / "east").rename(path / "East")
        path.rename(folder / f"P{path.name}")
    (folder.parent / "query.csv").write_text("path,person,camera\né/P0001/East/0.png,P0001,East\n")
    dataset = open_test_set(folder.parent / "query.csv", folder)
    assert (len(set(dataset.people)), len(set(dataset.cameras)), dataset.problems) == (12, 2, [])


def test_with_no_test_share_everyone_is_used(folder):
    dataset = open_dataset("folder", folder, test_share=0)
    assert (len(dataset.names(dataset.seen_rows())), len(dataset.test.rows())) == (12, 0)


def test_problems_are_reported_and_their_pictures_left_out(folder):
    (folder / "0000/east/0.png").write_bytes(b"\x89PNG")
    shutil.copy(folder / "0001/east/0.png", folder / "0002/east/twin.png")
    shutil.copy(folder / "0003/east/0.png", folder / "0003/west/copy.png")
    shutil.copy(folder / "0004/east/0.png", folder / "loose.png")
    dataset = open_dataset("folder", folder)
    for text in [
        "0000/east/0.png is not a picture",
        "several people",
        "copy.png",
        "loose.png",
        "only one picture: 0000, 0001",
    ]:
        assert text in dataset.summary()
    used = np.concatenate(division(dataset))
    assert len(used) == len(set(used)) == 20


def test_no_cameras(folder):
    for path in list(folder.rglob("*.png")):
        path.rename(path.parents[1] / f"{path.parent.name}.png")
    dataset = open_dataset("folder", folder)
    assert "two cameras" in dataset.problems[0]
    assert len(dataset.test.probes) == len(dataset.test.gallery) == 2


def test_too_few_people(folder):
    with pytest.raises(ValueError, match="training needs 6"):
        open_dataset("folder", folder.parent)
