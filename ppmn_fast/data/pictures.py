"""Finding and decoding pictures."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ppmn_fast.files import PathLike
from ppmn_fast.picture_size import HEIGHT, WIDTH

MOST_PIXELS = 50_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # not EPS and the like, which run a program
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
SUFFIXES |= {".heic", ".heif", ".avif"}  # unreadable, but worth naming to their owner
CLUTTER_FOLDERS = {"__MACOSX", "@eaDir"}
Source = TypeVar("Source")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MOST_PIXELS refuses those


class PictureError(ValueError):
    """A file that cannot be read as a picture."""


def find_pictures(folder: Path) -> list[Path]:
    """The pictures below a folder, sorted. Links are followed, each folder once; hidden files are left out."""

    def fail(error: OSError) -> None:
        raise error

    found, visited = [], set()
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        repeated = (real := os.path.realpath(parent)) in visited
        visited.add(real)
        folders[:] = sorted(n for n in folders if not (repeated or n.startswith(".") or n in CLUTTER_FOLDERS))
        names = (name for name in files if not (repeated or name.startswith(".")))
        found += [path for name in names if (path := Path(parent, name)).suffix.lower() in SUFFIXES]
    return sorted(found)


def resized(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR))


def decode(path: PathLike) -> np.ndarray:
    """uint8 RGB [160, 80, 3], upright."""
    try:
        with Image.open(path, formats=FORMATS) as picture:
            if picture.width * picture.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            ImageOps.exif_transpose(picture, in_place=True)
            if picture.mode.startswith("I"):  # 16-bit gray, which Pillow's own conversion would clip
                return resized(Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8)).convert("RGB"))
            return resized((picture.convert("RGBA") if picture.mode == "P" else picture).convert("RGB"))
    except Image.DecompressionBombError as error:
        raise PictureError(
            f"{path} is past the limit of {MOST_PIXELS // 10**6} megapixels; crop it to one person"
        ) from error
    except Image.UnidentifiedImageError as error:
        raise PictureError(f"{path} is not a picture in any of {', '.join(FORMATS)}") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise PictureError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def decode_each(
    sources: Sequence[Source], read: Callable[[Source], np.ndarray], batch: int = 256
) -> Iterator[list[np.ndarray | PictureError]]:
    """Batches of pictures, or of the errors in their places. Threads decode one batch ahead."""

    def attempt(some: Sequence[Source]) -> list[np.ndarray | PictureError]:
        results: list[np.ndarray | PictureError] = []
        for source in some:
            try:
                results.append(read(source))
            except PictureError as error:
                results.append(error)
        return results

    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:

        def begin(start: int) -> Iterable[list[np.ndarray | PictureError]]:
            part = sources[start : start + batch]
            return pool.map(attempt, [part[k : k + 16] for k in range(0, len(part), 16)])

        ahead = begin(0)
        for start in range(0, len(sources), batch):
            ready = [result for results in ahead for result in results]
            ahead = begin(start + batch)
            yield ready


def as_batch(pictures: np.ndarray) -> Tensor:
    """[N, H, W, 3] as the [N, 3, H, W] that models take, with no copy."""
    return torch.from_numpy(pictures).permute(0, 3, 1, 2)


def read_pictures(paths: Iterable[PathLike]) -> Tensor:
    """Picture files as a model's input: uint8 RGB [N, 3, 160, 80]."""
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    return as_batch(np.array([decode(path) for path in paths], np.uint8).reshape(-1, HEIGHT, WIDTH, 3))
