"""From files, Pillow images and arrays to the pixels that a model reads."""

import hashlib
import os
import re
import stat
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from ppmn_fast.files import PathLike
from ppmn_fast.picture_size import HEIGHT, WIDTH

MOST_PIXELS = 50_000_000
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")  # not EPS and the like, which run a program
# By EXIF orientation. ImageOps.exif_transpose also rewrites the other tags, and fails on a camera's odd ones.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
Picture = PathLike | Image.Image | np.ndarray | Tensor
Pictures = Tensor | Picture | Iterable[Picture]

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MOST_PIXELS refuses those


class PictureError(ValueError):
    """Something that cannot be read as a picture."""


def as_rgb(picture: Image.Image) -> Image.Image:
    """Only unsigned pixels of 8 or 16 bits say which value is black and which is white."""
    tags: Any = getattr(picture, "tag_v2", {})
    has_16_bits = picture.mode.startswith("I;16") or (picture.mode, picture.format) == ("I", "PPM")
    if (picture.mode in ("I", "F") and not has_16_bits) or 2 in tags.get(ExifTags.Base.SampleFormat, ()):
        raise ValueError("its pixel format is signed, 32-bit or floating-point, with no set white; save it with 8 bits")
    was_deep = has_16_bits or re.search(r";16[BLN]", str(getattr(picture, "tile", "")))
    if has_16_bits:  # Pillow's own conversion would clip them
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if was_deep and np.asarray(picture.convert("RGB")).max() < 64:
        raise ValueError("its pixel format has 16 bits but uses at most 14, so white is unknown; save it with 8 bits")
    if has_16_bits and tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # white is zero
        picture = picture.point(lambda value: 255 - value)
    if picture.mode == "P":
        picture = picture.convert("RGBA")
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def pixels_of(picture: Image.Image) -> np.ndarray:
    """uint8 RGB [160, 80, 3], upright."""
    if picture.width * picture.height > MOST_PIXELS:
        raise Image.DecompressionBombError
    if picture.width * picture.height == 0:
        raise ValueError("it has no pixels")
    rgb = as_rgb(picture)
    picture.load()  # a TIFF turns itself as it loads, and drops the tag
    turn = TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    upright = rgb if turn is None else rgb.transpose(turn)
    return np.asarray(upright.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR))


def _pixels_of_file(path: PathLike) -> np.ndarray:
    if not stat.S_ISREG(Path(path).stat().st_mode):  # opening a pipe would wait for ever
        raise ValueError("it is not an ordinary file")
    with Image.open(path, formats=FORMATS) as picture:
        return pixels_of(picture)


def is_picture(path: Path) -> bool:
    """By its first bytes, whatever its name."""
    try:
        with Image.open(path, formats=FORMATS) if path.is_file() else nullcontext() as picture:
            return picture is not None
    except Exception as error:  # as in `decode`
        return isinstance(error, Image.DecompressionBombError)


def _pixels_of_array(values: np.ndarray | Tensor) -> np.ndarray:
    array = values.detach().cpu().numpy() if isinstance(values, Tensor) else values
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3:
        raise ValueError(f"an array must be uint8 RGB [H, W, 3], not {array.dtype} {list(array.shape)}")
    return pixels_of(Image.fromarray(array))


def decode(picture: Picture) -> np.ndarray:
    """A file, a Pillow image or an [H, W, 3] array as uint8 RGB [160, 80, 3]."""
    name = picture if isinstance(picture, str | os.PathLike) else "a picture"
    try:
        if isinstance(picture, Image.Image):
            return pixels_of(picture)
        return _pixels_of_array(picture) if isinstance(picture, np.ndarray | Tensor) else _pixels_of_file(picture)
    except Image.DecompressionBombError as error:
        limit = MOST_PIXELS // 10**6
        raise PictureError(f"{name} is past the limit of {limit} megapixels; crop it to one person") from error
    except Image.UnidentifiedImageError as error:
        raise PictureError(f"{name} is not a picture in any of {', '.join(FORMATS)}") from error
    except Exception as error:  # a decoder raises whatever a damaged file leads it to
        raise PictureError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def attempt[Source](read: Callable[[Source], np.ndarray], source: Source) -> np.ndarray | PictureError:
    try:
        return read(source)
    except PictureError as error:
        return error


def decode_each[Source](
    sources: Sequence[Source], read: Callable[[Source], np.ndarray], batch: int = 256
) -> Iterator[list[np.ndarray | PictureError]]:
    """Batches of pictures, or of the errors in their places. Threads decode one batch ahead."""

    def attempt_some(some: Sequence[Source]) -> list[np.ndarray | PictureError]:
        return [attempt(read, source) for source in some]

    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:

        def begin(start: int) -> Iterable[list[np.ndarray | PictureError]]:
            part = sources[start : start + batch]
            shares = [part[k : k + 16] for k in range(0, len(part), 16)]
            try:
                return pool.map(attempt_some, shares)
            except RuntimeError:  # a pool takes no work once the main thread has ended
                return map(attempt_some, shares)

        ahead = begin(0)
        for start in range(0, len(sources), batch):
            ready = [result for results in ahead for result in results]
            ahead = begin(start + batch)
            yield ready


def fingerprint(pixels: np.ndarray) -> int:
    """A 64-bit digest, by which a picture is known under any name."""
    return int.from_bytes(hashlib.sha256(pixels.data).digest()[:8], signed=True)


def as_batch(pictures: np.ndarray) -> Tensor:
    """[N, H, W, 3] as the [N, 3, H, W] that models take, with no copy."""
    return torch.from_numpy(pictures).permute(0, 3, 1, 2)


def listed(pictures: Pictures) -> Tensor | list[Picture]:
    """A batch as it is, and anything else as a list that is not decoded yet."""
    if isinstance(pictures, Tensor):
        return pictures
    if isinstance(pictures, np.ndarray):
        return list(pictures) if pictures.ndim == 4 else [pictures]
    if isinstance(pictures, str | os.PathLike | Image.Image):
        return [pictures]
    return list(pictures)


def read_pictures(paths: Pictures) -> Tensor:
    """Files, Pillow images or uint8 RGB arrays [H, W, 3], of any sizes, as a model's input: uint8 [N, 3, 160, 80].

    A tensor is taken to be such a batch already.

    >>> read_pictures([Image.new("RGB", (40, 100)), np.zeros((300, 120, 3), np.uint8)]).shape
    torch.Size([2, 3, 160, 80])
    """
    items = listed(paths)
    if isinstance(items, Tensor):
        return items
    return as_batch(np.array([decode(item) for item in items], np.uint8).reshape(-1, HEIGHT, WIDTH, 3))
