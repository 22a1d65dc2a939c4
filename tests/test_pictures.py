import numpy as np
import pytest
from PIL import Image

from ppmn_fast.data.pictures import PictureError, decode, find_pictures
from ppmn_fast.data.synthetic import draw_person

COLOR = draw_person(1, "east", 0).resize((50, 120))
GRAY, PALETTE = COLOR.convert("L"), COLOR.quantize(64)
TURNED = Image.Exif()
TURNED[0x0112] = 6


@pytest.mark.parametrize(
    ("clean", "saved", "options"),
    [
        (GRAY, GRAY, {"format": "PNG"}),
        (GRAY, GRAY.convert("LA"), {"format": "PNG"}),
        (GRAY, Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257), {"format": "PNG"}),
        (PALETTE, PALETTE, {"format": "PNG", "transparency": bytes([255] * 63 + [254])}),
        (COLOR, COLOR.convert("RGBA"), {"format": "PNG"}),
        (COLOR, COLOR.convert("CMYK"), {"format": "TIFF"}),
        (COLOR, COLOR.rotate(90, expand=True), {"format": "PNG", "exif": TURNED}),
        (COLOR, COLOR, {"format": "WEBP", "lossless": True}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_every_form_gives_the_clean_files_pixels(tmp_path, clean, saved, options):
    clean.convert("RGB").save(tmp_path / "clean.png")
    saved.save(tmp_path / "WRONG.JPG", **options)
    assert np.array_equal(decode(tmp_path / "WRONG.JPG"), decode(tmp_path / "clean.png"))


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp"])
def test_a_truncated_file_is_named(tmp_path, suffix):
    COLOR.save(path := tmp_path / f"cut.{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(PictureError, match=f"cut.{suffix}"):
        decode(path)


@pytest.mark.parametrize("side", [7100, 50_000])
def test_a_huge_picture_is_refused_from_its_header(tmp_path, side):
    (tmp_path / "huge.ppm").write_text(f"P6 {side} {side} 255\n")
    with pytest.raises(PictureError, match="50 megapixels"):
        decode(tmp_path / "huge.ppm")


def test_clutter_and_loops_are_left_out(tmp_path):
    for name in ["b/2.PNG", "a/1.jpg", "a/._1.jpg", "a/Thumbs.db", "__MACOSX/a/1.jpg", ".trash/3.jpg", "a/notes.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert find_pictures(tmp_path) == [tmp_path / "a/1.jpg", tmp_path / "b/2.PNG"]
