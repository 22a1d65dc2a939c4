import os
import struct

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ppmn_fast.data.finding import find_pictures
from ppmn_fast.data.pictures import PictureError, attempt, decode
from ppmn_fast.data.synthetic import draw_person
from tests.checks import python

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
        (GRAY, Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257), {"format": "TIFF"}),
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


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (np.asarray(GRAY).astype(np.int32) << 16, "TIFF"),
        (np.asarray(GRAY).astype(np.float32) / 255, "TIFF"),
        (np.asarray(GRAY).astype(np.uint16) << 2, "PNG"),
    ],
)
def test_pixels_with_no_known_white_are_refused_for_that(tmp_path, values, kind):
    Image.fromarray(values).save(tmp_path / "deep", kind)
    with pytest.raises(PictureError, match="pixel format"):
        decode(tmp_path / "deep")


def test_a_16_bit_tiff_whose_white_is_zero_is_not_inverted(tmp_path):
    tifffile.imwrite(tmp_path / "deep.tif", (255 - np.asarray(GRAY).astype(np.uint16)) * 257, photometric="miniswhite")
    assert np.array_equal(decode(tmp_path / "deep.tif"), decode(GRAY))


def test_a_tag_of_the_wrong_type_does_not_stop_the_turn(tmp_path):
    tags = struct.pack("<2sHIH", b"II", 42, 8, 2) + struct.pack("<HHII", 0x0112, 3, 1, 6)
    tags += struct.pack("<HHI4sI", 0x011A, 2, 3, b"72", 0)  # a resolution as text
    COLOR.rotate(90, expand=True).save(tmp_path / "odd.png", exif=b"Exif\0\0" + tags)
    assert np.array_equal(decode(tmp_path / "odd.png"), decode(COLOR))


def test_avif_is_read_and_a_pipe_is_not(tmp_path):
    COLOR.save(tmp_path / "colour.avif", quality=100, subsampling="4:4:4")
    assert np.abs(decode(tmp_path / "colour.avif").astype(int) - decode(COLOR)).max() < 5
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(PictureError, match=r"pipe\.jpg cannot be read: it is not an ordinary file"):
        decode(tmp_path / "pipe.jpg")


@given(
    kind=st.sampled_from(["JPEG", "PNG", "TIFF", "WEBP", "GIF", "BMP"]),
    place=st.integers(0, 200),
    byte=st.integers(0, 255),
)
@pytest.mark.filterwarnings("ignore")
def test_any_damage_gives_pixels_or_our_own_error(tmp_path, kind, place, byte):
    COLOR.save(path := tmp_path / "damaged", kind)
    data = bytearray(path.read_bytes())
    data[place] = byte
    path.write_bytes(data)
    result = attempt(decode, path)
    assert str(path) in str(result) if isinstance(result, PictureError) else result.shape == (160, 80, 3)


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


def test_a_picture_is_found_under_any_name(tmp_path):
    for name in ("1", "2.jpg_large"):
        COLOR.save(tmp_path / name, "JPEG")
    (tmp_path / "notes").write_text("BM is not a picture")
    os.mkfifo(tmp_path / "pipe")
    assert [path.name for path in find_pictures(tmp_path, [])] == ["1", "2.jpg_large"]


def test_clutter_and_loops_are_left_out(tmp_path):
    for name in ["b/2.PNG", "a/1.jpg", "a/._1.jpg", "a/Thumbs.db", "__MACOSX/a/1.jpg", ".trash/3.jpg", "a/notes.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert find_pictures(tmp_path, []) == [tmp_path / "a/1.jpg", tmp_path / "b/2.PNG"]


def test_a_thread_that_outlives_the_main_one_can_decode():
    script = """
import threading
from ppmn_fast.data.pictures import decode_each

def later():
    threading.main_thread().join()
    print(*decode_each([1, -2, 3], abs, batch=2))

threading.Thread(target=later).start()
"""
    assert python("-c", script).stdout == "[1, 2] [3]\n"
