"""A list of pictures as a spreadsheet saves it."""

import csv
import io
import unicodedata
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

MOST_BYTES = 256 << 20
SEPARATORS = ",;\t|"
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # among more, a short UTF-8 file can pass for Shift JIS
COLUMNS = ("path", "person", "camera")


class Entry(NamedTuple):
    path: Path
    person: str
    camera: str


def label(text: str) -> str:
    """A name without the differences that typing leaves: letter case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def read_table(path: Path) -> list[Entry]:
    """Rows of path, person and optionally camera. Paths count from the table's folder."""
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is past the limit of {MOST_BYTES >> 20} MB for a table")
    text = str(charset_normalizer.from_path(path, threshold=1, cp_isolation=ENCODINGS).best() or "")
    for separator in SEPARATORS:
        rows = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
        try:
            names = ([label(cell) for cell in row] for row in rows)
            header = next((row for row in names if "path" in row and "person" in row), None)
            if header is not None:
                return _entries(path, header, [(rows.line_num, row) for row in rows])
        except csv.Error as error:
            raise ValueError(f"{path}, line {rows.line_num}: {error}; a quote may be left open") from error
    raise ValueError(f"{path} has no header that names the columns path and person; camera is optional. Save it as CSV")


def _entries(path: Path, header: list[str], rows: list[tuple[int, list[str]]]) -> list[Entry]:
    if twice := [name for name in COLUMNS if header.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {twice[0]}; keep one")
    entries = []
    for line, row in rows:
        cells = dict(zip(header, map(str.strip, row)))
        if not any(cells.values()) or [label(cell) for cell in row] == header:
            continue
        if "".join(row[len(header) :]).strip():
            raise ValueError(
                f"{path}, line {line}: more cells than the header has; quote a value that holds the separator"
            )
        for name in COLUMNS[:2]:
            if not cells.get(name) or "\n" in cells[name]:
                raise ValueError(
                    f"{path}, line {line}: the {name} is empty or spans lines; correct the row or remove it"
                )
        typed = cells["path"].replace("\\", "/")
        # macOS and other systems spell an accent in different ways.
        spellings = [
            path.parent / name for name in (typed, *(unicodedata.normalize(form, typed) for form in ("NFC", "NFD")))
        ]
        picture = next(filter(Path.is_file, spellings), spellings[0])
        if not picture.is_file():
            raise ValueError(f"{path}, line {line}: there is no file {picture}; paths count from the table's folder")
        entries.append(Entry(picture, label(cells["person"]), label(cells.get("camera", ""))))
    return entries
