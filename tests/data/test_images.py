import dataclasses
import json
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from data.trees import pixels
from PIL import Image

from fedwin.data import Preprocessing, instance_uid, read_image
from fedwin.data.images.reader import describe
from fedwin.errors import UserError

AS_IS = Preprocessing(16)
COLOUR = pixels("colour")
GREY = COLOUR[..., 0]
GREY_RGB = np.dstack([GREY] * 3)


def deepened(values, bits):
    return np.rint(values * ((2**bits - 1) / 255)).astype(np.uint16)


@pytest.mark.parametrize("name", ["a.png", "a.TIF", "a.tiff", "a.Bmp", "a.ppm", "a.jpg.png"])
@pytest.mark.parametrize(("values", "expected"), [(COLOUR, COLOUR), (GREY, GREY_RGB)])
def test_lossless_formats_give_their_pixels(tmp_path, name, values, expected):
    Image.fromarray(values).save(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name, AS_IS), expected)
    assert instance_uid(tmp_path / name) is None


@pytest.mark.parametrize(
    ("mode", "name", "tolerance"),
    [
        ("RGBA", "a.png", 0),
        ("CMYK", "a.tif", 0),
        ("CMYK", "a.jpg", 4),
        ("RGB", "a.jpg", 4),
    ],
)
def test_colour_modes(tmp_path, mode, name, tolerance):
    Image.fromarray(COLOUR).convert(mode).save(
        tmp_path / name, **({"quality": 100, "subsampling": 0} if tolerance else {})
    )
    assert np.abs(read_image(tmp_path / name, AS_IS) - COLOUR.astype(int)).max() <= tolerance


def test_a_palette_gives_its_colours(tmp_path):
    rows, columns, _ = COLOUR.shape
    picture = Image.frombytes("P", (columns, rows), bytes(range(rows * columns)))
    picture.putpalette(COLOUR.tobytes())
    picture.save(tmp_path / "a.png")
    assert np.array_equal(read_image(tmp_path / "a.png", AS_IS), COLOUR)


def test_what_is_transparent_is_black():
    alpha = np.where(np.arange(16) < 8, 255, 0).astype(np.uint8) * np.ones((16, 1), np.uint8)
    result = read_image(np.dstack([COLOUR, alpha]), AS_IS)
    assert np.array_equal(result[:, :8], COLOUR[:, :8]) and not result[:, 8:].any()


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_deep_grey_is_not_clipped(tmp_path, bits, name):
    Image.fromarray(deepened(GREY, bits)).save(tmp_path / name)
    steps = Preprocessing(16, bit_depth=bits if bits < 16 else None)
    assert np.array_equal(read_image(tmp_path / name, steps), GREY_RGB)
    assert describe(str(tmp_path / name)) == (16, 16, "16-bit grey")


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize(
    "encode",
    [
        imagecodecs.png_encode,
        lambda values: imagecodecs.png_encode(np.dstack([values, np.full((16, 16), 65535, np.uint16)])),
        lambda values: imagecodecs.tiff_encode(values, photometric="rgb", compression="lzw"),
        lambda values: b"P6 16 16 65535\n" + values.astype(">u2").tobytes(),
    ],
    ids=["png", "png-alpha", "tiff", "ppm"],
)
def test_deep_colour_keeps_its_low_byte(tmp_path, bits, encode):
    (tmp_path / "a").write_bytes(encode(deepened(COLOUR, bits)))
    assert np.array_equal(read_image(tmp_path / "a", Preprocessing(16, bit_depth=bits)), COLOUR)


def test_fractions_and_signed_values():
    assert np.array_equal(read_image(GREY / 255, AS_IS), GREY_RGB)
    assert np.array_equal(read_image(GREY.astype(int), AS_IS), GREY_RGB)
    signed = np.tile(np.array([-1000, 0, 1000, 3000], np.int16), (16, 4))
    assert read_image(signed, Preprocessing(16, window=(1000, 4000)))[0, :4, 0].tolist() == [0, 64, 128, 255]


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
def test_exif_rotation(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    options = {"quality": 100, "subsampling": 0} if name == "a.jpg" else {}
    Image.fromarray(np.rot90(COLOUR)).save(tmp_path / name, exif=exif, **options)
    with Image.open(tmp_path / name) as picture:
        for source in (tmp_path / name, picture):
            assert np.abs(read_image(source, AS_IS) - COLOUR.astype(int)).max() <= 4


def test_a_path_a_picture_and_an_array_agree(tmp_path):
    Image.fromarray(pixels("large", 200)).save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as picture:
        results = [
            read_image(source, AS_IS) for source in (str(tmp_path / "a.jpg"), picture, np.array(picture))
        ]
    assert results[0].dtype == np.uint8
    assert np.array_equal(results[0], results[1]) and np.array_equal(results[0], results[2])


def test_fits():
    wide = np.full((16, 32), 200, np.uint8)
    wide[:, :8] = 50
    assert read_image(wide, Preprocessing(16, "stretch"))[8, [0, 15], 0].tolist() == [50, 200]
    assert (read_image(wide, Preprocessing(16, "crop")) == 200).all()
    assert read_image(wide, Preprocessing(16, "pad"))[:, 12, 0].tolist() == [0] * 4 + [200] * 8 + [0] * 4


def test_trimming_and_greyscale():
    framed = np.pad(COLOUR.clip(60), ((3, 9), (20, 5), (0, 0)), constant_values=2)
    assert np.array_equal(read_image(framed, Preprocessing(16, trim_border=True)), COLOUR.clip(60))
    assert not read_image(np.zeros((9, 9), np.uint8), Preprocessing(16, trim_border=True)).any()
    assert not np.ptp(read_image(COLOUR, Preprocessing(16, greyscale=True)), axis=2).any()


def png_header(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (b"<html>Not found</html>", "not a JPEG"),
        (imagecodecs.png_encode(COLOUR)[:300], "truncated"),
        (bytes(imagecodecs.jpeg8_encode(pixels("a", 64)))[:-300], "truncated"),
        (png_header(9000), "9000 x 9000 pixels, past the limit of 80 megapixels"),
        (png_header(90000), "past the limit of 80 megapixels"),
    ],
    ids=["missing", "empty", "html", "cut-png", "cut-jpeg", "large", "huge"],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "scan.png").write_bytes(content)
    with pytest.raises(UserError, match=rf"scan\.png cannot be read: .*{cause}"):
        read_image(tmp_path / "scan.png", AS_IS)


@pytest.mark.parametrize(
    ("source", "cause"),
    [(np.zeros((3, 9, 9)), "shape"), (np.full((9, 9), np.nan), "finite"), (7, "not a path")],
)
def test_a_bad_array_is_refused(source, cause):
    with pytest.raises(UserError, match=cause):
        read_image(source, AS_IS)


def test_preprocessing_survives_json():
    original = Preprocessing(64, "pad", True, True, "first")
    assert Preprocessing.from_dict(json.loads(json.dumps(dataclasses.asdict(original)))) == original


@pytest.mark.parametrize(
    "change", [{"image_size": "48"}, {"image_size": 10**6}, {"fit": "zoom"}, {"sharpen": 1}, {"greyscale": 1}]
)
def test_stored_preprocessing_is_checked(change):
    with pytest.raises(UserError, match=next(iter(change))):
        Preprocessing.from_dict({"image_size": 48, **change})


def test_a_large_picture_is_averaged_over_blocks_unless_its_bundle_is_from_before_that():
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (192, 192, 3), np.uint8))
    today = Preprocessing.from_dict(AS_IS.to_dict())
    earlier = Preprocessing.from_dict({k: v for k, v in AS_IS.to_dict().items() if k != "reduce_large"})
    direct, reduced = (
        np.array(each.resize((16, 16), Image.Resampling.BICUBIC)) for each in (picture, picture.reduce(4))
    )
    assert not np.array_equal(direct, reduced)
    assert np.array_equal(read_image(picture, today), reduced)
    assert np.array_equal(read_image(picture, earlier), direct)
