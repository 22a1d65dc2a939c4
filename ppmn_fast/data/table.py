"""A list of pictures as a spreadsheet saves it."""

import csv
import io
import json
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MOST_BYTES = 256 << 20
SEPARATORS = ",;\t|"
COLUMNS = ("path", "person", "camera")
Row = tuple[int, list[str]]  # the line that it starts on, and its cells


class Entry(NamedTuple):
    path: Path
    person: str
    camera: str


def label(text: str) -> str:
    """A name without the differences that typing leaves: letter case, spacing, Unicode form and invisible marks."""
    plain = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return plain if plain.isprintable() else "".join(filter(str.isprintable, plain)).strip()


def _text(path: Path) -> str:
    """Older code pages cannot be told apart by their bytes, so only Unicode is read."""
    raw = path.read_bytes()
    try:
        return raw.decode(json.detect_encoding(raw)).replace("\ufeff", "")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f'{path}, line {line}: the encoding is not UTF-8 or UTF-16; save the whole table as "CSV UTF-8"'
        ) from error


def _rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader, line = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}; a quote may be left open") from error


def _file_named(folder: Path, typed: str) -> Path | None:
    typed = typed.strip().replace("\\", "/")
    # macOS and other systems spell an accent in different ways.
    spellings = typed, unicodedata.normalize("NFC", typed), unicodedata.normalize("NFD", typed)
    # Unlike Path.is_file, this takes a name that is too long to be none.
    return next((folder / name for name in spellings if os.path.isfile(folder / name)), None)  # noqa: PTH113


def _refuse_open_quote(path: Path, row: Row, separator: str) -> None:
    """A note may span lines, but then no line of it names a picture."""
    line, cells = row
    for swallowed in (text for cell in cells for text in cell.split("\n")[1:] if separator in text):
        if any(_file_named(path.parent, part.strip('" ')) for part in swallowed.split(separator)):
            raise ValueError(f"{path}, line {line}: a quote is left open, and takes in the rows below; close it")


def read_table(path: Path) -> list[Entry]:
    """Rows of path, person and optionally camera. Paths count from the table's folder."""
    if not path.is_file():
        raise ValueError(f"{path} is neither a folder nor an ordinary file")
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is past the limit of {MOST_BYTES >> 20} MB for a table")
    text = _text(path)
    for separator in SEPARATORS:
        rows = _rows(path, text, separator)
        for row in rows:
            _refuse_open_quote(path, row, separator)
            header = [label(cell) for cell in row[1]]
            if "path" in header and "person" in header:
                return _entries(path, header, rows, separator)
    raise ValueError(f"{path} has no header that names the columns path and person; camera is optional. Save it as CSV")


def _entries(path: Path, header: list[str], rows: Iterator[Row], separator: str) -> list[Entry]:
    if twice := [name for name in COLUMNS if header.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {twice[0]}; keep one")
    entries = []
    for line, row in rows:
        _refuse_open_quote(path, (line, row), separator)
        cells, where = dict(zip(header, map(str.strip, row))), f"{path}, line {line}"
        if not "".join(row).strip() or [label(cell) for cell in row] == header:
            continue
        if "".join(row[len(header) :]).strip():
            raise ValueError(f"{where}: more cells than the header has; quote a value that holds the separator")
        for name in COLUMNS[:2]:
            if not cells.get(name) or "\n" in cells[name]:
                raise ValueError(f"{where}: the {name} is empty or spans lines; correct the row or remove it")
        picture = _file_named(path.parent, cells["path"])
        if picture is None:
            missing = path.parent / cells["path"]
            raise ValueError(f"{where}: there is no file {missing}; paths count from the table's folder")
        entries.append(Entry(picture, label(cells["person"]), label(cells.get("camera", ""))))
    return entries
