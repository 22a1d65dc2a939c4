"""Finding the pictures below a folder."""

import os
from pathlib import Path
from typing import NamedTuple

from ppmn_fast.data.pictures import is_picture

READABLE = ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pnm"
UNREADABLE = ".heic .heif .jxl .jp2 .tga .psd .dng .cr2 .cr3 .nef .arw"  # found too, so that their owner is told
SUFFIXES = {*READABLE.split(), *UNREADABLE.split()}
CLUTTER_FOLDERS = {"__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information"}


class Survey(NamedTuple):
    """What lies below a folder, itself included."""

    pictures: list[Path]
    folders: list[Path]
    out_of_reach: dict[Path, str]  # folders that cannot be listed and links that lead nowhere, with the cause


def survey(folder: Path) -> Survey:
    """Links are followed, each folder once. Hidden files are left out, and pictures are sorted."""
    found, visited = Survey([], [], {}), set()

    def note(error: OSError) -> None:
        found.out_of_reach[Path(error.filename)] = error.strerror or str(error)

    for parent, folders, files in os.walk(folder, onerror=note, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited:
            folders.clear()
            continue
        visited.add(real)
        found.folders.append(Path(parent))
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in CLUTTER_FOLDERS)
        for path in (Path(parent, name) for name in files if not name.startswith(".")):
            if path.suffix.lower() in SUFFIXES or is_picture(path):
                found.pictures.append(path)
            elif path.is_symlink() and not os.access(path, os.F_OK):
                found.out_of_reach[path] = "the link leads nowhere"
    found.pictures.sort()
    return found


def find_pictures(folder: Path, problems: list[str]) -> list[Path]:
    """The pictures below a folder. Whatever is out of reach is added to `problems`."""
    found = survey(folder)
    problems += [f"left out: {path} cannot be read: {cause}" for path, cause in found.out_of_reach.items()]
    return found.pictures
