"""The benchmarks' loaders, on made-up pictures in their layouts."""

import h5py
import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from ppmn_fast import open_dataset
from ppmn_fast.data import cache
from ppmn_fast.data.benchmarks import BENCHMARKS
from ppmn_fast.data.dataset import shuffled
from ppmn_fast.data.synthetic import write_people

FILES = {
    "viper": [f"VIPeR/cam_{c}/{3 * p:03d}_{a}.bmp" for p in range(40) for c, a in (("a", 45), ("b", 180))],
    "cuhk01-100": [f"CUHK01/campus/{p:04d}00{k}.png" for p in range(1, 131) for k in range(1, 5)],
    "prid450s": [
        f"prid_450s/cam_{c}/{kind}_{p:04d}.png" for p in range(1, 41) for c in "ab" for kind in ("img", "man")
    ],
    "ilids": [f"i-LIDS_Pedestrian/Persons/{p:04d}{k:03d}.jpg" for p in range(1, 42) for k in range(1, 4)],
    "prid2011": [
        f"prid_2011/single_shot/cam_{c}/person_{p:04d}.png"
        for c, n in (("a", 205), ("b", 230))
        for p in range(1, n + 1)
    ],
    "market1501": [
        f"Market-1501-v15.09.15/{part}/{person}_c{camera}s1_000151_01.jpg"
        for part, people, cameras in [
            ("bounding_box_train", [f"{p:04d}" for p in range(2, 42, 2)], (1, 2, 3)),
            ("query", ["0001", "0003"], (1, 2)),
            ("bounding_box_test", ["-1", "0000", "0001", "0003"], (1, 2, 3)),
            ("gt_bbox", ["0001"], (1,)),
        ]
        for person in people
        for camera in cameras
    ],
}
# Training people, validation people, test probes, test gallery.
COUNTS = {
    "viper": (18, 2, 20, 20),
    "cuhk01-100": (27, 3, 200, 200),
    "prid450s": (18, 2, 20, 20),
    "ilids": (18, 2, 40, 20),
    "prid2011": (90, 10, 100, 130),
    "market1501": (18, 2, 4, 9),
}


def write(folder, name):
    rng = np.random.default_rng(0)
    for path in (folder / file for file in FILES[name]):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 4, 3), dtype=np.uint8)).save(path)
        (path.parent / f"._{path.name}").touch()
        (path.parent / "Thumbs.db").touch()
    return folder / FILES[name][0].split("/")[0]


def parts(dataset):
    return dataset.names(dataset.train), dataset.names(*dataset.validation[:2]), dataset.names(*dataset.test[:2])


@pytest.mark.parametrize("name", FILES)
def test_protocol(tmp_path, name):
    download = write(tmp_path, name)
    dataset = open_dataset(name, download)
    train, validation, test = parts(dataset)
    assert (len(train), len(validation), len(dataset.test.probes), len(dataset.test.gallery)) == COUNTS[name]
    assert len({*train, *validation, *test}) == len(train + validation + test)
    assert parts(open_dataset(name, tmp_path)) == parts(dataset) != parts(open_dataset(name, download, 1))
    if name not in ("ilids", "market1501"):
        assert (set(dataset.cameras[dataset.test.probes]), set(dataset.cameras[dataset.test.gallery])) == ({0}, {1})


def test_a_test_person_under_a_second_number_is_not_trained_on(tmp_path):
    campus = write(tmp_path, "cuhk01-100") / "campus"
    train, validation, test = parts(open_dataset("cuhk01-100", tmp_path))
    for double in (train[0], validation[0]):
        (campus / f"{double}001.png").write_bytes((campus / f"{test[0]}002.png").read_bytes())
    after = parts(open_dataset("cuhk01-100", tmp_path))
    assert ({*after[0], *after[1]}, after[2]) == ({*train[1:], *validation[1:]}, test)


def write_cuhk03(folder, boxes):
    """A crop's colour is its camera pair, its row and its slot."""
    with h5py.File(folder / "cuhk-03.mat", "w", userblock_size=512) as mat:

        def cell(array, dtype=None):
            return mat.create_dataset(f"#{len(mat)}", data=np.array(array, dtype).T).ref

        def crop(pair, row, slot):
            return cell([0, 0], "u8") if slot == 4 else cell(np.full((9 + slot, 5, 3), (pair, row, slot)), "u1")

        pairs = [
            cell([[crop(pair, row, slot) for slot in range(10)] for row in range(1, 5)], h5py.ref_dtype)
            for pair in range(1, 6)
        ]
        mat[boxes] = np.array([pairs], h5py.ref_dtype)
        mat["testsets"] = np.array([[cell([[1, 2], [3, 4], [2, 1]], "f8")]], h5py.ref_dtype)


@pytest.mark.parametrize("name", ["cuhk03-labeled", "cuhk03-detected"])
def test_cuhk03(tmp_path, name):
    write_cuhk03(tmp_path, name.split("-")[1])
    dataset = open_dataset(name, tmp_path)
    assert [len(people) for people in parts(dataset)] == [7, 2, 3]
    probes = {tuple(pixel) for pixel in dataset.pictures(dataset.test.probes)[:, :, 0, 0].tolist()}
    assert probes == {(*person, slot) for person in [(1, 2), (3, 4), (2, 1)] for slot in range(4)}
    with pytest.raises(ValueError, match="splits 0 to 0"):
        open_dataset(name, tmp_path, 1)


def test_cuhk03_under_the_new_protocol(tmp_path):
    write_cuhk03(tmp_path, "detected")
    with pytest.raises(ValueError, match="has no cuhk03_new_protocol_config_detected"):
        open_dataset("cuhk03-np", tmp_path)
    crops = np.array([(pair, row, slot) for pair in range(1, 6) for row in range(1, 5) for slot in (1, 2, 6, 7)])
    names = np.array([f"{pair}_{row:03}_{1 + slot // 6}_{slot:02}.png" for pair, row, slot in crops], object)
    tested, asked = crops[:, 1] == 4, crops[:, 2] % 5 == 1
    chosen = {"train_idx": ~tested, "query_idx": tested & asked, "gallery_idx": tested & ~asked}
    indices = {key: np.flatnonzero(mask) + 1 for key, mask in chosen.items()}
    savemat(tmp_path / "cuhk03_new_protocol_config_detected.mat", {"filelist": names, **indices})
    dataset = open_dataset("cuhk03-np", tmp_path)
    assert [len(people) for people in parts(dataset)] == [13, 2, 5]
    assert (
        dataset.pictures(dataset.test.probes)[:, :, 0, 0].numpy() + np.array([0, 0, 1]) == crops[tested & asked]
    ).all()
    assert (len(set(dataset.cameras[dataset.test.gallery])), dataset.test.camera_filter) == (10, True)


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("_c3", "_c12"),
        lambda name: name if name.startswith(("-1", "0000")) else "1" + name,
        lambda name: name.replace(".jpg", ".JPEG"),
        lambda name: name + ".jpg",
    ],
)
def test_market_names_as_other_sets_spell_them(tmp_path, rename):
    download = write(tmp_path, "market1501")
    for path in list(download.glob("*/[!.]*.jpg")):
        path.rename(path.with_name(rename(path.name)))
    for name in ("market1501", "folder"):
        dataset = open_dataset(name, download)
        assert (len(dataset.seen_rows()), len(dataset.test.rows()), dataset.problems) == (60, 13, [])


@pytest.mark.parametrize("name", FILES)
def test_a_picture_whose_name_does_not_fit_is_reported(tmp_path, name):
    download = write(tmp_path, name)
    Image.new("RGB", (4, 8)).save((tmp_path / FILES[name][0]).with_name("odd one.png"))
    assert "odd one.png" in open_dataset(name, download).summary()


def test_ones_own_folder_is_not_mistaken_for_a_download_in_it_or_around_it(tmp_path):
    download = write(tmp_path, "market1501")
    assert len(open_dataset("folder", download / "bounding_box_train", test_share=0).seen_rows()) == 60
    write_people(tmp_path, range(2))
    with pytest.raises(ValueError, match="market1501 and also other pictures"):
        open_dataset("folder", tmp_path)


def test_joined_sets_keep_their_people_apart_and_test_on_the_first(tmp_path, people, dataset):
    viper = open_dataset("viper", download := write(tmp_path, "viper"))
    both = open_dataset("folder", [people, download])
    assert len(both.names(both.train)) == len(dataset.names(dataset.train)) + len(viper.names(viper.train))
    assert np.array_equal(both.pictures(both.train[-3:]), viper.pictures(viper.train[-3:]))
    assert np.array_equal(both.fingerprints[both.test.rows()], dataset.fingerprints[dataset.test.rows()])
    with pytest.raises(ValueError, match="pass each once"):
        open_dataset("folder", [people, people])


@pytest.mark.parametrize(
    ("suffix", "spoil"),
    [
        (".rgb", lambda data: data[: len(data) // 2] + bytes(len(data) // 2)),
        (".rgb", lambda data: data[:-1]),
        (".json", lambda data: data[:99]),
    ],
)
def test_a_damaged_cache_is_decoded_again(tmp_path, monkeypatch, suffix, spoil):
    monkeypatch.setenv("PPMN_CACHE", str(tmp_path / "cache"))
    first = np.array(open_dataset("viper", download := write(tmp_path, "viper")).images)
    (file,) = (tmp_path / "cache").glob(f"*{suffix}")
    file.write_bytes(spoil(file.read_bytes()))
    assert np.array_equal(open_dataset("viper", download).images, first)
    assert not any(path.stat().st_mode & 0o077 for path in (file, file.parent))


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_wrong_folder_gets_the_layout_and_the_source(tmp_path, name):
    for folder in (tmp_path, tmp_path / "missing"):
        with pytest.raises(ValueError, match=r"Expected .+/.+, from the download of .+ 20\d\d"):
            open_dataset(name, folder)


def test_decodes_once_and_notices_a_change(tmp_path, monkeypatch):
    download = write(tmp_path, "viper")
    first = np.array(open_dataset("viper", download).images)
    with monkeypatch.context() as patch:
        patch.delattr(cache, "decode_each")
        assert np.array_equal(open_dataset("viper", download).images, first)
    Image.new("RGB", (4, 8), "white").save(download / "cam_a/000_45.bmp")
    assert open_dataset("viper", download).images[0].min() == 255
    (download / "cam_a/000_45.bmp").write_bytes(b"BM")
    with pytest.raises(ValueError, match=r"000_45\.bmp"):
        open_dataset("viper", download)


def test_splits_are_the_same_everywhere():
    assert shuffled("fedcba", 0) == shuffled("abcdef", 0) == list("fabdce")
