"""Writing files so that a kill leaves the old one or the new one, and tensors with a versioned header."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

PathLike = str | os.PathLike[str]
LOCK = ".lock"


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a temporary name to write to, and renames it to `path` once it is on disk."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield temporary
        with temporary.open("rb") as written:
            os.fsync(written.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_leftovers(path: Path) -> None:
    """Removes what killed processes left while `replacing` this file. No other may be writing it."""
    for temporary in path.parent.glob(f".[0-9]*.{path.name}"):
        temporary.unlink()


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK).acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"another process is writing to {folder}; try again when it has finished") from None
    with lock:
        yield


def file_stamp(path: Path) -> str:
    """Text that changes whenever the file does. The change time catches a copy that keeps the modification time."""
    stat = path.stat() if path.exists() else None
    return "" if stat is None else f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def write_json(path: PathLike, value: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n")


def check_version(path: PathLike, kind: str, found: Any, version: int) -> None:
    if found not in range(1, version + 1):
        raise ValueError(f"{path} has {kind} format {found}, and this release reads up to {version}; upgrade ppmn-fast")


def save_tensors(
    path: PathLike, kind: str, version: int, tensors: Mapping[str, Tensor], header: dict[str, Any]
) -> None:
    metadata = {"ppmn_fast": json.dumps({"kind": kind, "format_version": version, **header}, sort_keys=True)}
    with replacing(path) as temporary:
        safetensors.torch.save_file({k: v.detach().cpu().contiguous() for k, v in tensors.items()}, temporary, metadata)


def load_tensors(path: PathLike, kind: str, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no {kind} file at {path}")
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("ppmn_fast", "{}"))
            if header.get("kind") != kind:
                raise ValueError(f"{path} is not a ppmn_fast {kind}")
            check_version(path, kind, header.get("format_version"), version)
            return {key: file.get_tensor(key) for key in file.keys()}, header  # noqa: SIM118  (not a dict)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a ppmn_fast {kind}: {error}") from error
