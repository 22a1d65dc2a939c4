"""Writing files so that a kill leaves the old one or the new one, and tensors with a versioned header."""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

PathLike = str | os.PathLike[str]
LOCK = ".lock"
PARTIAL = ".ppmn-partial-"
OWNER_ONLY_FILE, OWNER_ONLY_FOLDER = 0o600, 0o700


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("PPMN_CACHE") or Path(caches, "ppmn_fast"))


def remove_leftovers(folder: Path) -> None:
    """Removes what killed writers left in a folder. A live writer holds its lock, and is left alone."""
    for marker in list(folder.glob(f"{PARTIAL}*/.locked")):
        with suppress(Timeout, OSError):
            FileLock(marker.with_name(LOCK), timeout=0).acquire().lock.release()
            shutil.rmtree(marker.parent)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A private folder for unfinished files, from which a rename reaches `parent`."""
    parent.mkdir(parents=True, exist_ok=True)
    remove_leftovers(parent)
    with (
        tempfile.TemporaryDirectory(prefix=PARTIAL, dir=parent, ignore_cleanup_errors=True) as name,
        FileLock(Path(name, LOCK)),
    ):
        Path(name, ".locked").touch()
        yield Path(name)


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: PathLike, private: bool = False) -> Iterator[Path]:
    """Yields a temporary name to write to, and renames it to `path` once it is on disk.

    A file that is replaced keeps its permissions. A new one is its owner's alone if `private`.
    """
    suffix, path = Path(path).suffix, Path(os.path.realpath(path))  # a link's file would keep the old contents
    with scratch_folder(path.parent) as scratch:
        temporary = scratch / f"new{suffix}"
        yield temporary
        flush_to_disk(temporary)
        if path.exists():
            shutil.copymode(path, temporary)
        elif private:
            temporary.chmod(OWNER_ONLY_FILE)
        temporary.replace(path)


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Keeps other processes from writing to a folder, which is its owner's alone if it is new."""
    folder.mkdir(OWNER_ONLY_FOLDER, parents=True, exist_ok=True)
    (folder / LOCK).touch(OWNER_ONLY_FILE)
    try:
        lock = FileLock(folder / LOCK).acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"another process is writing to {folder}; try again when it has finished") from None
    with lock:
        remove_leftovers(folder)
        yield


def file_stamp(path: Path) -> str:
    """Text that changes whenever the file does, and is empty if the file is out of reach.

    The change time catches a copy that keeps the modification time.
    """
    try:
        stat = path.stat()
    except OSError:
        return ""
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def write_json(path: PathLike, value: Any, private: bool = False) -> None:
    with replacing(path, private) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n")


def check_version(path: PathLike, kind: str, found: Any, version: int) -> None:
    if found not in range(1, version + 1):
        raise ValueError(f"{path} has {kind} format {found}, and this release reads up to {version}; upgrade ppmn-fast")


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data) if tensor.numel() else 0


def save_tensors(
    path: PathLike, kind: str, version: int, tensors: Mapping[str, Tensor], header: dict[str, Any]
) -> None:
    plain = {key: value.detach().cpu().contiguous() for key, value in tensors.items()}
    facts = {"kind": kind, "format_version": version, "checksums": {key: _checksum(x) for key, x in plain.items()}}
    metadata = {"ppmn_fast": json.dumps(facts | header, sort_keys=True)}
    try:
        with replacing(path, private=True) as temporary:
            safetensors.torch.save_file(plain, temporary, metadata)
    except SafetensorError as error:
        raise OSError(f"{path} could not be written: {error}") from error


def load_tensors(path: PathLike, kind: str, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no {kind} file at {path}")
    Path(path).open("rb").close()  # safetensors would report a file that we may not read as missing
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("ppmn_fast", "{}"))
            if not isinstance(header, dict) or header.get("kind") != kind:
                raise ValueError(f"{path} is not a ppmn_fast {kind}")
            check_version(path, kind, header.get("format_version"), version)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118  (not a dict)
    except (SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged, or is not a ppmn_fast {kind}: {error}") from error
    for key, checksum in header.get("checksums", {}).items():  # which older formats lack
        if key in tensors and _checksum(tensors[key]) != checksum:
            raise ValueError(f"{path} is damaged: {key} is not what was saved")
    return tensors, header
