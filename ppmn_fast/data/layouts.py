"""Reading the benchmarks as their official downloads unpack."""

import re
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from ppmn_fast.data.benchmarks import CUHK03, MARKET_PARTS, Benchmark, Layout
from ppmn_fast.data.cache import Decoded, decoded
from ppmn_fast.data.dataset import some
from ppmn_fast.data.finding import find_pictures
from ppmn_fast.data.pictures import decode

NEW_PROTOCOL = "cuhk03_new_protocol_config_detected.mat"


class Listing(NamedTuple):
    """Each picture's person and camera. Some downloads also name each picture's part, or each split's test people."""

    pictures: Decoded
    people: np.ndarray
    cameras: np.ndarray
    parts: np.ndarray
    test_sets: list[list[str]]
    problems: list[str]


def layout_error(layout: Layout, data: Path, problem: str) -> ValueError:
    return ValueError(f"{data} {problem}. Expected {layout.expected}, from the download of {layout.credit}")


def roots_of(layout: Layout, data: Path) -> list[Path]:
    """The folders that hold the landmark: `data`, or some of the few folders below it."""
    depth = layout.landmark.count("/")
    for top in ("", "*/", "*/*/") if data.is_dir() else ():
        found = {path.parents[depth] for path in data.glob(top + layout.landmark) if "__MACOSX" not in path.parts}
        if found:
            return sorted(found)
    return [data.absolute().parents[depth]] if data.exists() and data.absolute().match(layout.landmark) else []


def _root(layout: Layout, data: Path) -> Path:
    roots = roots_of(layout, data)
    if len(roots) > 1:
        raise layout_error(layout, data, f"holds more than one copy ({some(roots)}); pass one")
    if not roots:
        raise layout_error(layout, data, f"does not hold {layout.source}" if data.exists() else "does not exist")
    return roots[0]


def _plain_name(path: Path, root: Path) -> str:
    return path.relative_to(root).with_suffix("").as_posix().lower()


def holds(layout: Layout, data: Path) -> bool:
    """Whether `data` is one copy of this download."""
    roots = roots_of(layout, data)
    if len(roots) != 1 or not layout.pattern:
        return len(roots) == 1
    names = [_plain_name(path, roots[0]) for path in find_pictures(roots[0], [])]
    known = sum(bool(re.fullmatch(f"{layout.pattern}|{layout.unused}", name)) for name in names)
    return known > len(names) / 2


def pictures_beside(layout: Layout, data: Path) -> list[Path]:
    """Those below `data` that are not in the download's own folder."""
    root = _root(layout, data).absolute()
    return [path for path in find_pictures(data, []) if not (layout.pattern and path.absolute().is_relative_to(root))]


def read_folders(layout: Layout, data: Path) -> Listing:
    root, problems = _root(layout, data), list[str]()
    fields, unknown = {}, []
    for path in find_pictures(root, problems):
        name = _plain_name(path, root)
        if match := re.fullmatch(layout.pattern, name):
            fields[path] = match.groupdict()
        elif not re.fullmatch(layout.unused, name):
            unknown.append(path.relative_to(root))
    if not fields:
        raise layout_error(layout, data, f"holds no picture of {layout.source}")
    if unknown:
        problems.append(f"left out, because their names do not fit the layout: {some(unknown)}")
    pictures = decoded(f"{layout.source} {root.resolve()}", list(fields), list(fields), decode)
    if pictures.errors:
        raise ValueError(f"{next(iter(pictures.errors.values()))}; unpack it again, or remove that file")

    view_of = {name: number for number, names in enumerate(layout.views) for name in names}
    cameras = [view_of[one["camera"]] if view_of else int(one.get("camera", 0)) for one in fields.values()]
    people, parts = (np.array([one.get(key, "") for one in fields.values()]) for key in ("person", "part"))
    return Listing(pictures, people, np.array(cameras), parts, [], problems)


def _new_protocol_parts(mat: Path) -> dict[tuple[int, int, int], str]:
    """The part of each (camera pair, row, slot) under the protocol of Zhong et al. (CVPR 2017)."""
    from scipy.io import loadmat  # slow to import

    path = next(
        (folder / NEW_PROTOCOL for folder in mat.absolute().parents[:2] if (folder / NEW_PROTOCOL).exists()), None
    )
    if path is None:
        raise layout_error(
            CUHK03, mat, f"has no {NEW_PROTOCOL} beside its folder (github.com/zhunzhong07/person-re-ranking)"
        )
    parts = {}
    try:
        protocol = loadmat(path, squeeze_me=True)
        for part, key in zip(MARKET_PARTS, ("train_idx", "query_idx", "gallery_idx")):
            for name in protocol["filelist"][protocol[key] - 1]:
                pair, row, _, slot = map(int, Path(name).stem.split("_"))
                parts[pair, row, slot - 1] = part
    except Exception as error:  # SciPy raises whatever a damaged file leads it to
        raise ValueError(f"{path} is damaged, or is not the protocol's file: {error}") from error
    return parts


def read_cuhk03(benchmark: Benchmark, data: Path) -> Listing:
    """The paper's protocol takes camera pairs 1 to 3. MATLAB stores arrays transposed, and cells as references."""
    path, boxes = _root(CUHK03, data) / CUHK03.landmark, benchmark.boxes
    if not h5py.is_hdf5(path):
        raise layout_error(CUHK03, path, "is not a MATLAB 7.3 file")
    part_of = _new_protocol_parts(path) if benchmark.protocol == "named parts" else {}
    with h5py.File(path) as mat:
        if boxes not in mat or "testsets" not in mat:
            raise layout_error(CUHK03, path, f"has no '{boxes}' boxes with 'testsets'")
        crops = {}
        for pair, cells in enumerate(mat[boxes][()].ravel()[: 5 if part_of else 3], 1):
            for row, slots in enumerate(mat[cells][()].T, 1):
                for slot, cell in enumerate(slots):
                    if h5py.h5r.dereference(cell, mat.id).rank == 3:
                        crops[pair, row, slot] = cell
        tests = [[f"{pair:.0f}-{row:03.0f}" for pair, row in mat[cell][()].T] for cell in mat["testsets"][()].ravel()]
        owner = f"{benchmark.protocol} {boxes} {path.resolve()}"
        pictures = decoded(owner, [path], list(crops.values()), lambda cell: decode(mat[cell][()].T))
    if pictures.errors or part_of.keys() - crops.keys():
        raise layout_error(CUHK03, path, "lacks pictures of the protocol, or holds some that cannot be read")
    people = [f"{pair}-{row:03d}" for pair, row, _ in crops]
    # The paper's protocol knows two views, and the new one ten cameras.
    cameras = [slot // 5 + (2 * (pair - 1) if part_of else 0) for pair, _, slot in crops]
    parts = [part_of.get(place, "") for place in crops]
    return Listing(pictures, np.array(people), np.array(cameras), np.array(parts), tests, [])


def read(benchmark: Benchmark, data: Path) -> Listing:
    return read_cuhk03(benchmark, data) if benchmark.boxes else read_folders(benchmark.layout, data)
