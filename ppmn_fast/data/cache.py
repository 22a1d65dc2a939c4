"""Decoded pictures, kept on disk so that later runs start at once and a set need not fit in memory."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from ppmn_fast.data.pictures import PictureError, attempt, decode_each, fingerprint
from ppmn_fast.files import OWNER_ONLY_FILE, OWNER_ONLY_FOLDER, cache_folder, file_stamp, replacing, write_json
from ppmn_fast.picture_size import HEIGHT, WIDTH

VERSION = 2  # of the decoding; another one makes every entry again
Reader = Callable[[Any], np.ndarray]


class Decoded(NamedTuple):
    images: np.ndarray  # uint8 [N, 160, 80, 3], mapped from disk
    fingerprints: np.ndarray  # int64 [N]
    errors: dict[int, str]  # by row; such a row is blank and must not be used


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def decoded(owner: str, files: Sequence[Path], sources: Sequence[Any], read: Reader) -> Decoded:
    """read(source) for each source. Each `owner` has one entry, made again if it is damaged or its `files` change."""
    state = digest([VERSION, *((str(path.absolute()), file_stamp(path)) for path in files)])
    cache_folder().mkdir(OWNER_ONLY_FOLDER, parents=True, exist_ok=True)
    pixels = cache_folder() / f"{digest(owner)}.rgb"
    with FileLock(pixels.with_suffix(".lock"), mode=OWNER_ONLY_FILE):
        entry = _sound_entry(pixels, state, len(sources))
        # A file may have been out of reach only for a moment.
        if entry and all(isinstance(attempt(read, sources[row]), PictureError) for row in entry.errors):
            return entry
        return _new_entry(pixels, state, sources, read)


def _mapped(pixels: Path, count: int) -> np.ndarray:
    return np.memmap(pixels, np.uint8, "r", shape=(count, HEIGHT, WIDTH, 3))


def _sound_entry(pixels: Path, state: str, count: int) -> Decoded | None:
    try:
        notes = json.loads(pixels.with_suffix(".json").read_text())
        if notes["state"] != state:
            return None
        images, errors = _mapped(pixels, count), {int(row): why for row, why in notes["errors"].items()}
        if [fingerprint(image) for image in images] != notes["fingerprints"]:
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return Decoded(images, np.array(notes["fingerprints"], np.int64), errors)


def _new_entry(pixels: Path, state: str, sources: Sequence[Any], read: Reader) -> Decoded:
    fingerprints, errors = [], {}
    results = (result for batch in decode_each(sources, read) for result in batch)
    for old in (pixels, pixels.with_suffix(".json")):
        old.unlink(missing_ok=True)
    with replacing(pixels, private=True) as temporary, temporary.open("wb") as file:
        for row, result in enumerate(tqdm(results, "decoding", len(sources), leave=False, disable=None)):
            if isinstance(result, PictureError):
                errors[row] = str(result)
                result = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
            file.write(result.data)
            fingerprints.append(fingerprint(result))
    notes = {"state": state, "fingerprints": fingerprints, "errors": errors}
    write_json(pixels.with_suffix(".json"), notes, private=True)
    return Decoded(_mapped(pixels, len(sources)), np.array(fingerprints, np.int64), errors)
