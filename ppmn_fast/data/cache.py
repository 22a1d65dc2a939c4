"""Decoded pictures, kept on disk so that later runs start at once and a set need not fit in memory."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from ppmn_fast.data.pictures import PictureError, decode_each
from ppmn_fast.files import file_stamp, remove_leftovers, replacing, write_json
from ppmn_fast.picture_size import HEIGHT, WIDTH

VERSION = 1


class Decoded(NamedTuple):
    images: np.ndarray  # uint8 [N, 160, 80, 3], mapped from disk
    fingerprints: np.ndarray  # int64 [N]
    errors: dict[int, str]  # by row; such a row is blank and must not be used


def cache_folder() -> Path:
    return Path(
        os.environ.get("PPMN_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ppmn_fast")
    )


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def decoded(owner: str, files: Sequence[Path], sources: Sequence[Any], read: Callable[[Any], np.ndarray]) -> Decoded:
    """read(source) for each source. Each `owner` has one entry, made again when any of its `files` changes."""
    folder, state = cache_folder(), digest([VERSION, *((str(path.absolute()), file_stamp(path)) for path in files)])
    folder.mkdir(0o700, parents=True, exist_ok=True)
    pixels = folder / f"{digest(owner)}.rgb"
    notes, shape = pixels.with_suffix(".json"), (len(sources), HEIGHT, WIDTH, 3)
    with FileLock(pixels.with_suffix(".lock")):
        whole = notes.exists() and pixels.exists() and pixels.stat().st_size == np.prod(shape)
        if not whole or json.loads(notes.read_text())["state"] != state:
            notes.unlink(missing_ok=True)
            remove_leftovers(pixels)
            write_json(notes, {"state": state, **_decode_into(pixels, sources, read)})
        known = json.loads(notes.read_text())
        images = np.memmap(pixels, np.uint8, "r", shape=shape)
    return Decoded(
        images, np.array(known["fingerprints"], np.int64), {int(row): why for row, why in known["errors"].items()}
    )


def _decode_into(path: Path, sources: Sequence[Any], read: Callable[[Any], np.ndarray]) -> dict[str, Any]:
    fingerprints: list[int] = []
    errors = {}
    results = (result for batch in decode_each(sources, read) for result in batch)
    with replacing(path) as temporary, temporary.open("wb") as file:
        for row, result in enumerate(tqdm(results, "decoding", len(sources), leave=False, disable=None)):
            if isinstance(result, PictureError):
                errors[row] = str(result)
            pixels = bytes(HEIGHT * WIDTH * 3) if isinstance(result, PictureError) else result.tobytes()
            file.write(pixels)
            fingerprints.append(int.from_bytes(hashlib.sha256(pixels).digest()[:8], signed=True))
    return {"fingerprints": fingerprints, "errors": errors}
