import shutil

import imagecodecs
import numpy as np
import pydicom
import pytest
from data.trees import BUNDLED_DICOM, config
from pydicom import uid
from pydicom.encaps import encapsulate

from fedwin.data import Preprocessing, instance_uid, open_site, read_image, split_site
from fedwin.data.images import dicom
from fedwin.data.listing import Passed
from fedwin.data.walk import walk
from fedwin.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def shown(path, frame):
    return np.asarray(dicom.open_frame(path, frame).picture)


def bundled(name, frame="middle"):
    return shown(BUNDLED_DICOM / f"{name}.dcm", frame).astype(int)


def changed(path, name, **values):
    dataset = pydicom.dcmread(BUNDLED_DICOM / f"{name}.dcm")
    for keyword, value in values.items():
        setattr(dataset, keyword, value)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path)
    return path


@pytest.mark.parametrize(
    "form", ["RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless", "padded"]
)
def test_lossless_syntaxes_agree(form):
    assert np.array_equal(bundled(f"MR_small_{form}"), bundled("MR_small"))


@pytest.mark.parametrize(
    "name",
    [
        "SC_rgb_jpeg_gdcm",
        "SC_rgb_jpeg_dcmtk",
        "SC_rgb_dcmtk_+eb+cr",
        "SC_rgb_jls_lossy_line",
        "SC_rgb_gdcm_KY",
        "SC_rgb_rle_16bit",
        "SC_ybr_full_422_uncompressed",
    ],
)
def test_colour_bars_come_out_as_rgb(name):
    assert np.abs(bundled(name) - bundled("SC_rgb_rle")).mean() < 2
    assert bundled(name)[4, 50].tolist() == pytest.approx([255, 0, 0], abs=5)


def test_sixteen_bit_lossless_jpeg(tmp_path):
    dataset = pydicom.dcmread(BUNDLED_DICOM / "MR_small.dcm")
    frame = imagecodecs.jpeg8_encode(dataset.pixel_array.view(np.uint16), lossless=True, bitspersample=16)
    dataset.PixelData = encapsulate([bytes(frame)])
    dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = uid.JPEGLosslessSV1
    dataset.save_as(tmp_path / "a.dcm")
    assert np.array_equal(shown(tmp_path / "a.dcm", "middle"), bundled("MR_small"))


def test_twelve_bit_jpeg_shows_the_scan_that_jpeg_2000_does():
    assert np.corrcoef(bundled("JPGExtended").ravel(), bundled("JPEG2000").ravel())[0, 1] > 0.85


def test_palette_and_deflate():
    dataset = pydicom.dcmread(BUNDLED_DICOM / "examples_palette.dcm")
    blue = np.frombuffer(dataset.BluePaletteColorLookupTableData, "<u2")[dataset.pixel_array]
    assert np.abs(bundled("examples_palette")[..., 2] - blue / 257).max() <= 0.5
    assert np.array_equal(bundled("image_dfl"), pydicom.dcmread(BUNDLED_DICOM / "image_dfl.dcm").pixel_array)


def test_rescale_then_the_first_window(tmp_path):
    path = changed(tmp_path / "a", "CT_small", WindowCenter=[40, 700], WindowWidth=[400, 3000])
    hounsfield = pydicom.dcmread(path).pixel_array - 1024.0
    expected = np.clip((hounsfield - 39.5) / 399 + 0.5, 0, 1) * 255
    assert np.abs(shown(path, "middle") - expected).max() <= 0.51


def test_a_window_in_an_enhanced_file(tmp_path):
    window, group = pydicom.Dataset(), pydicom.Dataset()
    window.WindowCenter, window.WindowWidth, group.FrameVOILUTSequence = 40, 400, [window]
    enhanced = changed(tmp_path / "a", "CT_small", SharedFunctionalGroupsSequence=[group])
    plain = changed(tmp_path / "b", "CT_small", WindowCenter=40, WindowWidth=400)
    assert np.array_equal(shown(enhanced, "middle"), shown(plain, "middle"))


def test_a_voi_table(tmp_path):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [2, 500, 8])
    table.add_new("LUTData", "US", [10, 200])
    path = changed(tmp_path / "a", "MR_small", VOILUTSequence=[table])
    assert np.array_equal(shown(path, "middle"), np.where(pydicom.dcmread(path).pixel_array > 500, 200, 10))


def test_with_no_window_the_whole_range_is_kept():
    assert (bundled("CT_small").min(), bundled("CT_small").max()) == (0, 255)
    assert (bundled("CT_small") == 255).mean() < 0.001


def test_monochrome1_is_inverted(tmp_path):
    path = changed(tmp_path / "a", "MR_small", PhotometricInterpretation="MONOCHROME1")
    assert np.array_equal(shown(path, "middle"), 255 - bundled("MR_small"))


def test_frames():
    frames = pydicom.dcmread(BUNDLED_DICOM / "examples_ybr_color.dcm").pixel_array
    assert np.array_equal(bundled("examples_ybr_color"), frames[15])
    assert np.array_equal(bundled("examples_ybr_color", "first"), frames[0])
    with pytest.raises(UserError, match="30 frames"):
        read_image(BUNDLED_DICOM / "examples_ybr_color.dcm", Preprocessing(frame="refuse"))


def test_a_file_with_no_preamble_or_meta(tmp_path):
    dataset = pydicom.dcmread(BUNDLED_DICOM / "MR_small_implicit.dcm")
    dataset.preamble, dataset.file_meta = None, pydicom.dataset.FileMetaDataset()
    dataset.save_as(tmp_path / "IM1", implicit_vr=True, little_endian=True)
    assert list(walk(tmp_path, Passed())) == [str(tmp_path / "IM1")]
    assert np.array_equal(shown(tmp_path / "IM1", "middle"), bundled("MR_small"))


@pytest.mark.parametrize(
    ("name", "cause"), [("MR_truncated", "less than expected"), ("rtplan", "no image in it")]
)
def test_bad_files(name, cause):
    with pytest.raises(UserError, match=rf"{name}\.dcm cannot be read: .*{cause}"):
        read_image(BUNDLED_DICOM / f"{name}.dcm", Preprocessing())


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    with pytest.raises(UserError, match="megapixels"):
        read_image(changed(tmp_path / "a", "MR_small", Rows=60000, Columns=60000), Preprocessing())


@pytest.mark.parametrize("name", ["SC_rgb_jpeg_gdcm", "MR_small_jpeg_ls_lossless", "MR_small_jp2klossless"])
def test_a_damaged_stream_is_an_error_and_not_a_crash(tmp_path, name):
    content = bytearray((BUNDLED_DICOM / f"{name}.dcm").read_bytes())
    start = content.index(b"\xe0\x7f\x10\x00") + 36
    content[start : start + 60] = bytes(60)
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(UserError, match="cannot be read"):
        read_image(tmp_path / "a", Preprocessing())


def test_patient_ids_group_a_folder(tmp_path):
    for n in range(12):
        name = [f"IM{n}", f"{n}.DCM", f"1.2.840.{n}"][n % 3]
        changed(tmp_path / "ab"[n % 2] / name, "MR_small", PatientID=f"00{n // 3}", SOPInstanceUID=f"1.2.{n}")
    changed(tmp_path / "a" / "other", "MR_small", PatientID="Anonymous")
    shutil.copy(BUNDLED_DICOM / "dicomdirtests" / "DICOMDIR", tmp_path)
    site = open_site(config(tmp_path), "here")
    assert sorted(site.table["patient"]) == ["", *(f"00{n // 3}" for n in range(12))]
    train, val = split_site(site, val_fraction=0.25, seed=0)
    assert len(val) and not set(site.table["patient"][train]) & set(site.table["patient"][val])
    assert instance_uid(tmp_path / "a" / "IM0") == "1.2.0"
