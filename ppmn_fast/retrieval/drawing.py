"""Pictures of results: probes beside their matches, and the regions that decided a comparison."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from ppmn_fast.data.pictures import PictureError, decode
from ppmn_fast.files import PathLike, replacing
from ppmn_fast.models.frozen import FrozenPPMN
from ppmn_fast.picture_size import HEIGHT, MAP_HEIGHT, MAP_WIDTH, WIDTH
from ppmn_fast.retrieval.index import Match

GAP, CAPTION = 6, 16
MOST_TILES = 2500
Tile = tuple[np.ndarray | None, str]


def _save_sheet(rows: Sequence[Sequence[Tile]], path: PathLike) -> None:
    pitch_x, pitch_y = WIDTH + GAP, HEIGHT + CAPTION + GAP
    sheet = Image.new("RGB", (GAP + pitch_x * max(map(len, rows)), GAP + pitch_y * len(rows)), "white")
    for row, tiles in enumerate(rows):
        for column, (pixels, caption) in enumerate(tiles):
            x, y = GAP + column * pitch_x, GAP + row * pitch_y
            if pixels is not None:
                sheet.paste(Image.fromarray(pixels), (x, y))
            ImageDraw.Draw(sheet).text((x, y + HEIGHT + 2), caption, "black")
    with replacing(path) as temporary:
        sheet.save(temporary)


def draw_matches(probes: Sequence[PathLike], results: Sequence[Sequence[Match]], path: PathLike) -> None:
    """A row for each probe: the probe, then its matches with their scores."""

    def tile(match: Match) -> Tile:
        try:
            return decode(match.path), f"{match.score:+.1f}"
        except PictureError:  # moved or deleted since it was indexed
            return None, f"{match.score:+.1f} (gone)"

    if len(probes) * (1 + max(map(len, results))) > MOST_TILES:
        raise ValueError(f"a picture holds at most {MOST_TILES} tiles; draw fewer probes or matches")
    rows = [[(decode(p), "probe"), *([*map(tile, found)] or [(None, "nobody")])] for p, found in zip(probes, results)]
    _save_sheet(rows, path)


def influence(model: FrozenPPMN, pair: Tensor) -> Tensor:
    """[2, 10, 5]: how far the score of uint8 [2, 3, 160, 80] falls when each region is painted gray."""
    rows, columns = (
        (torch.arange(size) + 0.5 - (torch.arange(cells)[:, None] + 0.5) * size / cells).abs() < size / cells
        for size, cells in ((HEIGHT, MAP_HEIGHT), (WIDTH, MAP_WIDTH))
    )
    covered = (rows[:, None, :, None] & columns[None, :, None]).flatten(0, 1)[:, None]
    a, b = (torch.where(covered, 114, picture) for picture in pair.cpu())
    scores = torch.stack([model.score(a, pair[1:])[:, 0], model.score(pair[:1], b)[0]])
    return (model.score(pair[:1], pair[1:]) - scores).view(2, MAP_HEIGHT, MAP_WIDTH).cpu()


def draw_influence(model: FrozenPPMN, pair: Tensor, path: PathLike) -> None:
    """Both pictures, then both tinted green where they speak for one person and red where against."""
    values = influence(model, pair)[:, None]
    strength = F.interpolate(values / values.abs().max().clamp(min=1e-6), (HEIGHT, WIDTH), mode="bilinear").permute(
        0, 2, 3, 1
    )
    pixels = pair.cpu().permute(0, 2, 3, 1)
    tint = torch.where(strength > 0, torch.tensor([0.0, 255, 0]), torch.tensor([255.0, 0, 0]))
    tinted = pixels.float().mean(3, keepdim=True).lerp(tint, 0.7 * strength.abs().float()).byte()
    _save_sheet([list(zip([*pixels.numpy(), *tinted.numpy()], ["A", "B", "green: same", "red: different"]))], path)
