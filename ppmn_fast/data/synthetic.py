"""Made-up people, for the demo and the tests."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ppmn_fast.picture_size import HEIGHT, WIDTH

LIGHT = {"east": (1.0, 0.97, 0.85), "west": (0.75, 0.8, 0.95)}  # each camera has its own colour cast


def draw_person(person: int, camera: str, shot: int, seed: int = 0) -> Image.Image:
    """Clothes belong to the person; pose, background and noise change with each shot."""
    looks, scene = np.random.default_rng([seed, person]), np.random.default_rng([seed, person, shot, *camera.encode()])
    shirt, trim, trousers, bag = (tuple(looks.integers(256, size=3).tolist()) for _ in range(4))
    skin = tuple((looks.uniform(0.4, 1) * np.array([250, 205, 175])).astype(int).tolist())
    striped, carries = looks.random(2) < 0.5
    background = scene.integers(70, 190, (5, 3, 1)) + scene.integers(-25, 25, (5, 3, 3))
    picture = Image.fromarray(background.astype(np.uint8)).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
    pen, (x, y), stride = (
        ImageDraw.Draw(picture),
        scene.integers((32, 2), (49, 14)).tolist(),
        int(scene.integers(4, 16)),
    )
    for side in (-1, 1):
        pen.line((x + 7 * side, y + 78, x + stride * side, y + 140), trousers, 14)
        pen.line((x + 17 * side, y + 28, x + (16 + stride // 2) * side, y + 76), shirt, 8)
    pen.rounded_rectangle((x - 17, y + 23, x + 17, y + 82), 6, shirt)
    for top in range(y + 32, y + 78, 12) if striped else ():
        pen.rectangle((x - 17, top, x + 17, top + 4), trim)
    pen.ellipse((x - 9, y, x + 9, y + 23), skin)
    if carries:
        middle = x + int(scene.choice([-22, 22]))
        pen.rectangle((middle - 8, y + 62, middle + 8, y + 88), bag)
    pixels = np.asarray(picture) * LIGHT[camera] + scene.normal(0, 4, (HEIGHT, WIDTH, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_people(folder: Path, people: range, shots: int = 2, seed: int = 0) -> None:
    """Writes folder/PERSON/CAMERA/SHOT.png, which is the layout that the `folder` data set reads."""
    for person in people:
        for camera in LIGHT:
            (home := folder / f"{person:04d}" / camera).mkdir(parents=True, exist_ok=True)
            for shot in range(shots):
                draw_person(person, camera, shot, seed).save(home / f"{shot}.png", compress_level=1)
