"""Pictures of results: probes beside their matches, and the regions that decided a comparison."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ppmn_fast.data.pictures import PictureError, decode
from ppmn_fast.files import PathLike, replacing
from ppmn_fast.picture_size import HEIGHT, WIDTH
from ppmn_fast.retrieval.index import Match

GAP, LINE, NAME_LETTERS = 10, 13, 15
MOST_PICTURES = 2500
Cell = tuple[np.ndarray | None, list[str]]  # a picture, and the lines below it


def _names(paths: Sequence[PathLike]) -> list[list[str]]:
    """The part of each path that tells it from the others, on two short lines."""
    whole = [Path(path).absolute() for path in paths]
    shared = os.path.commonpath([path.parent for path in whole]) if whole else ""
    texts = [ascii(path.relative_to(shared).as_posix())[1:-1] for path in whole]
    ends = [text if len(text) <= 2 * NAME_LETTERS else f"..{text[2 - 2 * NAME_LETTERS :]}" for text in texts]
    return [[text[:NAME_LETTERS], text[NAME_LETTERS:]] for text in ends]


def _match_cell(match: Match, name: list[str]) -> Cell:
    try:
        return decode(match.path), [f"{match.score:+.1f}", *name]
    except PictureError:  # moved or deleted since it was indexed
        return None, [f"{match.score:+.1f} (gone)", *name]


def draw_matches(probes: Sequence[PathLike], results: Sequence[Sequence[Match]], path: PathLike) -> None:
    """A row for each probe: the probe, then its matches, each with its score and its file's name."""
    if len(probes) * (1 + max(map(len, results))) > MOST_PICTURES:
        raise ValueError(f"a sheet holds at most {MOST_PICTURES} pictures; draw fewer probes or matches")
    rows: list[list[Cell]] = []
    for probe, probe_name, found in zip(probes, _names(probes), results):
        matches = list(map(_match_cell, found, _names([match.path for match in found]))) or [(None, ["nobody"])]
        rows.append([(decode(probe), ["probe", *probe_name]), *matches])
    across, down = WIDTH + GAP, HEIGHT + 3 * LINE + GAP
    sheet = Image.new("RGB", (GAP + across * max(map(len, rows)), GAP + down * len(rows)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(10)
    for row, cells in enumerate(rows):
        for column, (pixels, lines) in enumerate(cells):
            x, y = GAP + column * across, GAP + row * down
            if pixels is not None:
                sheet.paste(Image.fromarray(pixels), (x, y))
            for number, line in enumerate(lines):
                pen.text((x, y + HEIGHT + 2 + number * LINE), line, "black", font)
    with replacing(path) as temporary:
        sheet.save(temporary)


def draw_influence(pair: Tensor, influence: Tensor, title: str, path: PathLike) -> None:
    """Both pictures, then both tinted by how much each region speaks for or against one person."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((9, 4.6), layout="constrained")
    panels, limit = figure.subplots(1, 4), max(influence.abs().max().item(), 1e-6)
    for number, (name, pixels) in enumerate(zip("AB", pair.cpu().permute(0, 2, 3, 1).numpy())):
        panels[number].imshow(pixels)
        panels[2 + number].imshow(pixels.mean(2), cmap="gray", vmin=0, vmax=255)
        extent = (-0.5, WIDTH - 0.5, HEIGHT - 0.5, -0.5)
        options = {"cmap": "RdBu", "vmin": -limit, "vmax": limit, "alpha": 0.6, "interpolation": "bilinear"}
        tint = panels[2 + number].imshow(influence[number].numpy(), extent=extent, **options)
        panels[number].set_title(name)
        panels[2 + number].set_title(f"Regions of {name}")
    for panel in panels:
        panel.set_axis_off()
    figure.colorbar(tint, ax=panels, label="what a region adds to the score: blue is for one person", shrink=0.9)
    figure.suptitle(title)
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=110)
