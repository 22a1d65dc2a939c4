"""Telling a picture that was deleted from one that is only out of reach."""

import os
from collections.abc import Iterable
from pathlib import Path

from ppmn_fast.data.finding import Survey


def identity(folder: Path) -> str:
    """Text that changes when a disk is mounted on a folder, or unmounted from it, or when its link leads elsewhere."""
    try:
        stat = folder.stat()
    except OSError:
        return ""
    return f"{stat.st_dev} {stat.st_ino} {int(os.path.ismount(folder.resolve()))}"


def out_of_reach(root: Path, found: Survey, lost: Iterable[Path], known: dict[Path, str]) -> dict[Path, str]:
    """Those of the `lost` pictures that may only be hidden, with the cause. `known` has folders' last identities."""
    listed, filled = set(found.folders), {parent for picture in found.pictures for parent in picture.parents}
    causes = {place: f"{place} cannot be read ({cause})" for place, cause in found.out_of_reach.items()}
    for folder in listed - filled:
        # A mount point looks like this without its disk. A folder that was emptied is still the same folder.
        if folder == root or known.get(folder) != identity(folder):
            causes.setdefault(folder, f"{folder} holds no picture, as if its disk were not mounted")
    for folder, before in known.items():
        if before.endswith(" 1") and not identity(folder).endswith(" 1"):
            causes.setdefault(folder, f"no disk is mounted on {folder} any more")
    hidden = {}
    for picture in lost:
        if cause := next(filter(None, map(causes.get, picture.parents)), None):
            hidden[picture] = cause
    return hidden
