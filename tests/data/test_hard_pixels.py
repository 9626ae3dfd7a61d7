"""Files whose plain reading is wrong: each gives the picture that a viewer shows, or is refused by name."""

import io
import os

import imagecodecs
import numpy as np
import pydicom
import pytest
from data.trees import BUNDLED_DICOM, class_folders, federation, said
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from fedwin.data import Preprocessing, read_image
from fedwin.data.images.reader import describe
from fedwin.errors import UserError


def bands(*values, dtype):
    return np.tile(np.repeat(np.array(values, dtype), 8), (32, 1))


def read_bands(path, **steps):
    return read_image(path, Preprocessing(32, **steps))[16, 4::8, 0].tolist()


def dicom_of(path, values, photometric="MONOCHROME2", **tags):
    dataset = pydicom.dcmread(BUNDLED_DICOM / "MR_small.dcm")
    del dataset.WindowCenter, dataset.WindowWidth, dataset.PixelSpacing
    dataset.set_pixel_data(values, photometric, 8 * values.itemsize)
    for keyword, value in tags.items():
        if "Padding" in keyword:
            dataset.add_new(keyword, "SS" if value < 0 else "US", value)
        else:
            setattr(dataset, keyword, value)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path)
    return path


@pytest.mark.parametrize(
    ("padding", "tags", "expected"),
    [
        (-2000, {"PixelPaddingValue": -2000}, [0, 0, 128, 255]),
        (-2000, {"PixelPaddingValue": 63536}, [0, 0, 128, 255]),
        (-1500, {"PixelPaddingValue": -2000, "PixelPaddingRangeLimit": -1000}, [0, 0, 128, 255]),
        (4000, {"PixelPaddingValue": 4000, "RescaleIntercept": -1024}, [0, 0, 128, 255]),
        (-2000, {"PixelPaddingValue": -2000, "photometric": "MONOCHROME1"}, [0, 255, 127, 0]),
    ],
)
def test_dicom_padding_is_black_and_outside_the_range(tmp_path, padding, tags, expected):
    assert read_bands(dicom_of(tmp_path / "a", bands(padding, 0, 100, 200, dtype="i2"), **tags)) == expected


@pytest.mark.parametrize("top", [255, 1023, 4095, 65535])
def test_a_voi_table_has_the_depth_of_its_entries(tmp_path, top):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [4, 0, 16])
    table.add_new("LUTData", "US", [0, top // 3, 2 * top // 3, top])
    path = dicom_of(tmp_path / "a", bands(0, 1, 2, 3, dtype="u2"), VOILUTSequence=[table])
    assert read_bands(path) == [0, 85, 170, 255]


def test_a_given_window_replaces_the_files_own(tmp_path):
    path = dicom_of(tmp_path / "a", bands(0, 100, 200, 300, dtype="i2"), WindowCenter=0, WindowWidth=9000)
    assert read_bands(path, window=(200, 201)) == [0, 1, 128, 255]


@pytest.mark.parametrize("marker", ["jfif", "adobe", "adobe rgb"])
def test_a_dicom_jpeg_is_converted_to_rgb_once(tmp_path, marker):
    stream, red = io.BytesIO(), np.full((32, 32, 3), (200, 60, 40), np.uint8)
    Image.fromarray(red).save(stream, "JPEG", quality=98, keep_rgb=marker == "adobe rgb")
    frame = stream.getvalue()
    if marker == "adobe":
        frame = frame[:2] + b"\xff\xee\0\x0eAdobe\0d\0\0\0\0\1" + frame[20:]
    dataset = pydicom.dcmread(dicom_of(tmp_path / "a", red, "RGB"))
    dataset.PhotometricInterpretation = "RGB" if marker == "adobe rgb" else "YBR_FULL_422"
    dataset.PixelData, dataset["PixelData"].VR = encapsulate([frame]), "OB"
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    dataset.save_as(tmp_path / "a")
    assert read_image(tmp_path / "a", Preprocessing(8))[4, 4].tolist() == pytest.approx([200, 60, 40], abs=2)


@pytest.mark.parametrize("fit", ["pad", "crop"])
@pytest.mark.parametrize("tag", ["PixelAspectRatio", "PixelSpacing", "ImagerPixelSpacing", "dpi"])
def test_tall_pixels_keep_a_square_square(tmp_path, tag, fit):
    values = np.full((16, 32), 60, np.uint8)
    values[4:12, 8:24] = 255
    if tag == "dpi":
        Image.fromarray(values).save(tmp_path / "a", "TIFF", dpi=(200, 100))
    else:
        dicom_of(tmp_path / "a", values, **{tag: [2, 1]})
    grey = read_image(tmp_path / "a", Preprocessing(32, fit))[..., 0]
    assert grey.min() > 0 and (grey[16] > 157).sum() == (grey[:, 16] > 157).sum() == 16


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("u2", 4095), ("f4", 1), ("f8", 1)])
def test_white_is_zero(tmp_path, dtype, white):
    values = bands(0, white / 3, 2 * white / 3, white, dtype=dtype)
    (tmp_path / "a").write_bytes(imagecodecs.tiff_encode(values, photometric="miniswhite"))
    assert read_bands(tmp_path / "a", bit_depth=12 if white == 4095 else None) == [255, 170, 85, 0]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize(
    "values", [(0, 0.25, 0.5, 1), (-0.02, 0.25, 0.5, 1.02), (0, 0.75, 1.5, 3), (0, 64, 128, 257)]
)
def test_floats(tmp_path, dtype, values):
    (tmp_path / "a").write_bytes(imagecodecs.tiff_encode(bands(*values, dtype=dtype)))
    keys = {3: {"window": (1.5, 3)}, 257: {"bit_depth": 8}}.get(values[-1], {})
    assert read_bands(tmp_path / "a", **keys) == [0, 64, 128, 255]
    assert describe(str(tmp_path / "a")) == (32, 32, f"{8 * int(dtype[1])}-bit grey")


@pytest.mark.parametrize(
    "content",
    [
        imagecodecs.tiff_encode(np.full((8, 8, 3), (1, 0.5, 0.25), "f4"), photometric="rgb"),
        imagecodecs.tiff_encode(np.full((8, 8, 3), (1, 0.5, 0.25), "f8"), photometric="rgb", bigtiff=True),
        imagecodecs.jpeg2k_encode(np.full((8, 8, 3), (4095, 2048, 1024), "u2"), level=0),
        imagecodecs.jpeg2k_encode(np.full((8, 8, 3), (4095, 2048, 1024), "u2"), level=0, bitspersample=12),
        imagecodecs.jpeg2k_encode(np.full((8, 8, 3), (255, 128, 64), "u1"), level=0),
    ],
    ids=["float", "big double", "12 in 16", "12", "8"],
)
def test_deep_colour(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    assert read_image(tmp_path / "a", Preprocessing(8, bit_depth=12))[4, 4].tolist() == [255, 128, 64]


def test_a_large_colour_profile(tmp_path):
    Image.new("RGB", (8, 8), (200, 60, 40)).save(tmp_path / "a.png", icc_profile=bytes(1_500_000))
    assert read_image(tmp_path / "a.png", Preprocessing(8))[4, 4].tolist() == [200, 60, 40]


def test_raw_files_and_slides_are_not_read_as_their_first_page(tmp_path):
    folder = class_folders(tmp_path, "a", "x", 1) / "a/x"
    for name in ("photo.dng", "photo.NEF", "slide.svs"):
        Image.new("RGB", (8, 8)).save(folder / name, "TIFF")
    assert len(federation(tmp_path).train["a"]) == 1 and "whole slides (.svs): 1" in said(tmp_path)
    Image.new("RGB", (8, 8)).save(folder / "renamed.tif", tiffinfo={254: 1})
    for name in ("slide.svs", "renamed.tif"):
        with pytest.raises(UserError, match=f"{name} cannot be read: it is a camera's raw file"):
            read_image(folder / name, Preprocessing())


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_without_being_opened(tmp_path):
    os.mkfifo(class_folders(tmp_path) / "a/benign/pipe.dcm")
    assert "pipe.dcm cannot be read: it is a pipe" in said(tmp_path)
    os.mkfifo(tmp_path / "manifest.csv")
    with pytest.raises(UserError, match=r"manifest\.csv is not an ordinary file"):
        federation(tmp_path)
