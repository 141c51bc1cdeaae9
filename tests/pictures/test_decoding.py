"""A file gives what a person sees of it, or an error that names the cause."""

import base64
import io
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

from colibri_jax.pictures.picture import PictureError, from_bytes, from_inline, picture_of
from colibri_jax.pictures.pixels import decoded, on_white
from colibri_jax.pictures.tokens import Grid, tokens_of
from tests.pictures.tiny import encoded, picture

UPRIGHT = picture(48, 32).resize((6, 4)).resize((48, 32), Image.BICUBIC)
FILES = [encoded(UPRIGHT, kind) for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")]
# How a camera stores the upright picture under each of EXIF's orientations.
STORED = {
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.transpose(1, 0, 2),
    6: lambda pixels: np.rot90(pixels),
    7: lambda pixels: pixels[::-1, ::-1].transpose(1, 0, 2),
    8: lambda pixels: np.rot90(pixels, -1),
}


def seen(data):
    image = on_white(decoded(found := picture_of(data)))
    assert (image.size, image.mode) == (found.size, "RGB")
    return np.asarray(image, int)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_orientation_comes_out_upright(kind):
    for orientation, store in STORED.items():
        (exif := Image.Exif())[0x0112] = orientation
        options = {"JPEG": {"quality": 98, "subsampling": 0}, "WEBP": {"lossless": True}}.get(kind, {})
        data = encoded(Image.fromarray(store(np.asarray(UPRIGHT))), kind, exif=exif, **options)
        assert np.abs(seen(data) - UPRIGHT).mean() < 2, orientation


def test_transparency_lies_on_white():
    image = Image.new("RGBA", (3, 1))
    image.putdata([(255, 0, 0, 255), (0, 0, 0, 0), (0, 0, 0, 128)])
    wanted = [[[255, 0, 0], [255, 255, 255], [127, 127, 127]]]
    assert seen(encoded(image)).tolist() == seen(encoded(image, "WEBP", lossless=True)).tolist() == wanted
    assert seen(encoded(image.convert("LA")))[0, 1:].tolist() == wanted[0][1:]
    assert seen(encoded(Image.new("P", (1, 1)), transparency=0)).tolist() == [[[255, 255, 255]]]
    deep = Image.fromarray(np.array([[1000, 1001]], np.uint16))
    assert seen(encoded(deep, transparency=1000))[0, :, 0].tolist() == [255, 4]


def test_greys_of_any_depth_and_cmyk_keep_their_tones():
    grey = np.asarray(UPRIGHT.convert("L"))
    wide = [grey / np.float32(255), grey.astype(np.float32), grey.astype(np.int32), grey.astype(np.int32) * 257]
    for image, kind in (grey, "PNG"), (grey.astype(np.uint16) * 257, "PNG"), *((each, "TIFF") for each in wide):
        assert np.abs(seen(encoded(Image.fromarray(image), kind)) - grey[..., None]).max() <= 1
    assert np.abs(seen(encoded(UPRIGHT.convert("CMYK"), "JPEG", quality=98)) - UPRIGHT).mean() < 2


def test_a_colour_profile_is_applied_and_a_damaged_one_is_passed_over():
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, blue = profile.index(b"rXYZ"), profile.index(b"bXYZ")
    profile[red], profile[blue] = profile[blue], profile[red]
    swapped = bytes(profile).replace("sRGB".encode("utf-16-be"), "BGRs".encode("utf-16-be"))
    assert np.abs(seen(encoded(UPRIGHT, icc_profile=swapped))[..., ::-1] - UPRIGHT).max() <= 2
    for title, is_applied in ("sRGB built-in", False), ("Linear sRGB  ", True):
        named = bytes(profile).replace("sRGB built-in".encode("utf-16-be"), title.encode("utf-16-be"))
        assert np.array_equal(seen(encoded(UPRIGHT, icc_profile=named)), UPRIGHT) != is_applied
    assert np.array_equal(seen(encoded(UPRIGHT, icc_profile=b"nonsense")), UPRIGHT)


def test_a_pngs_texts_take_no_memory_and_change_no_digest():
    (texts := PngImagePlugin.PngInfo()).add_text("workflow", "a" * (4 << 20), zip=True)
    assert from_bytes(encoded(UPRIGHT, pnginfo=texts), "It").digest == from_bytes(FILES[0], "It").digest


def test_base64_as_people_write_it():
    wanted, plain = from_bytes(FILES[0], "It").digest, base64.b64encode(FILES[0]).decode()
    spellings = [plain.rstrip("="), base64.encodebytes(FILES[0]).decode(), base64.urlsafe_b64encode(FILES[0]).decode()]
    for text in [*spellings, quote(spellings[1], safe=""), f" DATA:image/jpg;charset=utf-8;base64,{plain}"]:
        assert from_inline(text, "It").digest == wanted


def test_an_open_file_is_read():
    assert np.array_equal(seen(io.BytesIO(FILES[0])), UPRIGHT)


def test_a_jpeg_may_have_a_thumbnail_restarts_many_scans_and_a_video_after_it():
    data = encoded(UPRIGHT, "JPEG", progressive=True, restart_marker_blocks=1, comment=FILES[1], quality=98)
    assert np.abs(seen(data + b"\xff\xda" * 200) - UPRIGHT).mean() < 4
    with pytest.raises(PictureError, match="cut short"):
        picture_of(data[:-100])


def with_size(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + FILES[0][24:29]
    return FILES[0][:12] + header + struct.pack(">I", zlib.crc32(header)) + FILES[0][33:]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (b"", "is empty"),
        (b"%PDF-1.7", "is none of these: PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n", "is none of these"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "HEIC"),
        (with_size(9000, 9000), "9000x9000; the limits"),
        (with_size(60000, 60000), "80,000,000 pixels"),
        (with_size(70000, 1), "65,535 on a side"),
        (FILES[0][:-100], "cut short"),
        (FILES[0][:100] + bytes(len(FILES[0]) - 100), "checksum"),
        (FILES[0][:33] + b"\0\0\0\0tEXt\0\0\0\0" * 100_000 + FILES[0][33:], "100,000 chunks"),
        (FILES[1][:-2] + b"\xff\xda\0\2" * 100 + FILES[1][-2:], "100 scans"),
        (FILES[1][:2] + b"\xff\xe5\0\2" * 10_000 + FILES[1][2:], "10,000 segments"),
        (FILES[1][:2] + b"\xff" * 50_000 + FILES[1][2:], "50,000 pieces"),
        ("data:image/svg+xml;utf8,<svg/>", "not base64"),
        ("http://localhost/a.png", "nothing is fetched"),
        ("data:image/png;base64,!", "not base64"),
        (np.zeros((2, 2, 3)), "is a ndarray"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_is_enough_to_refuse(value, words):
    with pytest.raises(PictureError, match=words):
        picture_of(value)


@given(
    st.sampled_from(FILES), st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), max_size=4), st.floats(0.1, 2)
)
def test_any_damage_gives_a_picture_or_a_clear_error(whole, changes, share):
    data = bytearray(whole)
    for place, value in changes:
        data[place % len(data)] = value
    try:
        found = from_bytes(bytes(data[: int(share * len(data))]), "It")
        assert found.decoding_bytes > 4 * found.size[0] * found.size[1]
        if found.size[0] * found.size[1] < 1 << 20:
            assert decoded(found).mode in ("RGB", "RGBA")
    except PictureError as error:
        assert str(error).startswith("It ")


def test_tokens_follow_the_content_the_grid_and_the_tower():
    changed = UPRIGHT.copy()
    changed.putpixel((47, 31), (1, 2, 3))
    cases = (UPRIGHT, (2, 3), "a"), (changed, (2, 3), "a"), (UPRIGHT, (3, 2), "a"), (UPRIGHT, (2, 3), "b")
    runs = [tokens_of(picture_of(image), Grid(*grid), tower) for image, grid, tower in cases]
    assert len({token for run in runs for token in run}) == 24
    assert runs[0] == tokens_of(picture_of(UPRIGHT.copy()), Grid(2, 3), "a")
