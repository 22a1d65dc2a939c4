"""The benchmarks as their official downloads unpack."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from PIL import Image

from ppmn_fast.data.cache import Decoded, decoded
from ppmn_fast.data.pictures import decode, find_pictures, resized


class Listing(NamedTuple):
    """Each picture's person, camera and folder, and the test people of each split where the download names them."""

    pictures: Decoded
    people: np.ndarray
    cameras: np.ndarray
    parts: np.ndarray
    test_sets: list[list[str]] | None = None


class Layout(NamedTuple):
    source: str
    landmark: str  # a path that only this download has
    expected: str
    credit: str
    pattern: str = ""  # of a picture's path below the landmark's folder, in lower case
    camera_of: Callable[[str], int] = int

    def error(self, data: Path, problem: str) -> ValueError:
        return ValueError(f"{data} {problem}. Expected {self.expected}, from the download of {self.credit}")

    def root(self, data: Path) -> Path:
        """The folder that holds the landmark: `data`, or one of the few folders below it."""
        tops = ["", "*/", "*/*/"] if data.is_dir() else []
        for top in tops:
            found = sorted(data.glob(top + self.landmark))
            roots = {path.parents[self.landmark.count("/")] for path in found if "__MACOSX" not in path.parts}
            if len(roots) > 1:
                raise self.error(data, f"holds more than one copy ({', '.join(map(str, sorted(roots)))}); pass one")
            if roots:
                return roots.pop()
        if data.exists() and data.absolute().match(self.landmark):
            return data.absolute().parents[self.landmark.count("/")]
        raise self.error(data, f"does not hold {self.source}" if data.exists() else "does not exist")

    def read(self, data: Path) -> Listing:
        root = self.root(data)
        matches = {
            path: re.fullmatch(self.pattern, path.relative_to(root).as_posix().lower()) for path in find_pictures(root)
        }
        fields = {path: match.groupdict() for path, match in matches.items() if match}
        if not fields:
            raise self.error(data, f"holds no picture of {self.source}")
        pictures = decoded(f"{self.source} {root.resolve()}", list(fields), list(fields), decode)
        if pictures.errors:
            raise ValueError(f"{next(iter(pictures.errors.values()))}; unpack {self.source} again")
        people = np.array([f["person"] for f in fields.values()])
        cameras = np.array([self.camera_of(f.get("camera", "0")) for f in fields.values()])
        return Listing(pictures, people, cameras, np.array([f.get("part", "") for f in fields.values()]))


CUHK03 = Layout(
    "CUHK03",
    "cuhk-03.mat",
    "cuhk03_release/cuhk-03.mat",
    "CUHK03 (Li, Zhao, Xiao and Wang, CVPR 2014; The Chinese University of Hong Kong)",
)
CUHK01 = Layout(
    "CUHK01",
    "campus",
    "CUHK01/campus/0001001.png and so on",
    "CUHK01 (Li, Zhao and Wang, ACCV 2012; The Chinese University of Hong Kong)",
    r"campus/(?P<person>\d{4})00(?P<camera>[1-4])\.png",
    lambda number: int(number > "2"),
)
VIPER = Layout(
    "VIPeR",
    "cam_a/[0-9]*_*.[bB][mM][pP]",
    "VIPeR/cam_a/000_45.bmp, VIPeR/cam_b/000_45.bmp and so on",
    "VIPeR (Gray, Brennan and Tao, PETS 2007)",
    r"cam_(?P<camera>[ab])/(?P<person>\d+)_\d+\.bmp",
    "ab".index,
)
PRID450S = Layout(
    "PRID450S",
    "cam_a/img_*",
    "cam_a/img_0001.png, cam_b/img_0001.png and so on",
    "PRID450S (Roth, Hirzer, Köstinger, Beleznai and Bischof, 2014; Graz University of Technology)",
    r"cam_(?P<camera>[ab])/img_(?P<person>\d+)\.png",
    "ab".index,
)
PRID2011 = Layout(
    "PRID2011",
    "single_shot",
    "prid_2011/single_shot/cam_a/person_0001.png, the same under cam_b, and so on",
    "PRID2011 (Hirzer, Beleznai, Roth and Bischof, SCIA 2011; Graz University of Technology)",
    r"single_shot/cam_(?P<camera>[ab])/person_(?P<person>\d+)\.png",
    "ab".index,
)
ILIDS = Layout(
    "i-LIDS",
    "Persons",
    "i-LIDS_Pedestrian/Persons/0001001.jpg and so on",
    "i-LIDS (Zheng, Gong and Xiang, BMVC 2009)",
    r"persons/(?P<person>\d{4})\d{3}\.jpg",
)
MARKET1501 = Layout(
    "Market-1501",
    "bounding_box_train",
    "Market-1501-v15.09.15/{bounding_box_train,query,bounding_box_test}/0002_c1s1_000451_03.jpg and so on",
    "Market-1501 (Zheng, Shen, Tian, Wang, Wang and Tian, ICCV 2015)",
    r"(?P<part>bounding_box_train|query|bounding_box_test)/(?P<person>\d{4})_c(?P<camera>\d)s.*\.jpg",  # not -1, junk
)


def read_cuhk03(data: Path, boxes: str) -> Listing:
    """The people of camera pairs 1 to 3. MATLAB stores every array transposed, and cells as references."""
    path = CUHK03.root(data) / CUHK03.landmark
    if not h5py.is_hdf5(path):
        raise CUHK03.error(path, "is not a MATLAB 7.3 file")
    with h5py.File(path) as mat:
        if boxes not in mat or "testsets" not in mat:
            raise CUHK03.error(path, f"has no '{boxes}' boxes with 'testsets'")
        crops, people, cameras = [], [], []
        for pair, cells in enumerate(mat[boxes][()].ravel()[:3], 1):
            for row, slots in enumerate(mat[cells][()].T, 1):
                for slot, cell in enumerate(slots):
                    if h5py.h5r.dereference(cell, mat.id).rank == 3:
                        crops.append(cell)
                        people.append(f"{pair}-{row:03d}")
                        cameras.append(slot // 5)
        tests = [[f"{pair:.0f}-{row:03.0f}" for pair, row in mat[cell][()].T] for cell in mat["testsets"][()].ravel()]
        pictures = decoded(
            f"{boxes} {path.resolve()}", [path], crops, lambda cell: resized(Image.fromarray(mat[cell][()].T))
        )
    return Listing(pictures, np.array(people), np.array(cameras), np.array([]), tests)
