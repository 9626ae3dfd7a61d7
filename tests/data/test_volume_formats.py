"""Synthetic volumes in the formats and layouts that researchers bring, against what they mean."""

import csv
import gzip
import json
import sys

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from phantoms import save, save_series
from PIL import Image
from pydicom import uid

from fedwin import predict
from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig
from fedwin.data import Preprocessing, warn_of_data
from fedwin.data.checks import decoded_notes, decoded_problems
from fedwin.data.federation import open_federation
from fedwin.errors import UserError
from fedwin.workflows.run import run_simulation

SHAPE = (10, 12, 8)
AFFINE = np.array([[1.0, 0, 0, -9], [0, 1, 0, -14], [0, 0, 3, 30], [0, 0, 0, 1]])
LPS = np.diag([-1.0, -1, 1, 1])
MIRRORED = AFFINE @ nibabel.affines.from_matvec(np.diag([-1, 1, 1]), [9, 0, 0])
MASK = np.zeros(SHAPE, "u1")
MASK[1:4, 2:7, 2:6], MASK[5:7, 3:5, [1, 6]] = 1, 2
IMAGE = (100 + np.random.default_rng(0).integers(0, 60, SHAPE) + np.choose(MASK, [0, 600, 150])).astype("i2")
LABELS = {"background": 0, "organ": 1, "lesion": 2}


def seen(values):
    """As the network gets MRI: [z, y, x], with its 0.5th and 99.5th percentiles at 0 and 1."""
    low, high = np.percentile(values, [0.5, 99.5])
    return ((values.T - low) / (high - low)).clip(0, 4)


class Opened:
    def __init__(self, root, *keys):
        keys = f"data.path={root}", "task=segmentation", "data.volumes.enabled=true", *keys
        self.data = compose(RunConfig, [*keys]).data
        self.federation = open_federation(self.data, seed=0, num_clients=None, held_out=[])
        self.sites = [*self.federation.train.values()]
        self.volumes = [one for site in self.sites for one in site.images(Preprocessing.of(self.data))]
        self.said = " ".join([*decoded_notes(self.sites), *decoded_problems(self.sites)])

    def is_plain(self, count=1, image=IMAGE, mask=MASK):
        assert len(self.volumes) == count
        for volume in self.volumes:
            np.testing.assert_allclose(volume.image[0], seen(image), atol=2e-3)
            np.testing.assert_array_equal(volume.mask, mask.T)
        return True


def write(path, values, affine=AFFINE, **keys):
    """In the format of its name. A fourth axis holds layers or channels."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix not in (".nrrd", ".nhdr", ".mha", ".mhd"):
        kind = nibabel.MGHImage if path.suffix in (".mgz", ".mgh") else nibabel.Nifti1Image
        nibabel.save(kind(values, affine), path)
        return path
    image = SimpleITK.GetImageFromArray(values.swapaxes(0, 2), isVector=values.ndim == 4)
    placed = (LPS @ affine)[:3]
    spacing = np.linalg.norm(placed[:, :3], axis=0)
    image.SetSpacing(spacing), image.SetOrigin(placed[:, 3])
    image.SetDirection((placed[:, :3] / spacing).ravel())
    for key, value in keys.items():
        image.SetMetaData(key, str(value))
    SimpleITK.WriteImage(image, path, useCompression=path.suffix in (".nrrd", ".mha"))
    return path


def slicer(*segments):
    keys = "Name", "Layer", "LabelValue"
    return {
        f"Segment{place}_{key}": value
        for place, segment in enumerate(segments)
        for key, value in {"ID": place, **dict(zip(keys, segment, strict=False))}.items()
    }


@pytest.fixture
def site(tmp_path):
    return tmp_path / "north"


@pytest.fixture
def masked(site):
    """A site that lacks only the image of `masks/c`."""
    write(site / "masks/c.nii", MASK)
    return site


@pytest.mark.parametrize("suffix", ["nrrd", "nhdr", "mha", "mhd", "img", "img.gz", "mgz", "mgh"])
def test_each_format_gives_the_same_voxels(tmp_path, site, suffix):
    turn = np.array([[2, 1], [0, -1], [1, 1]])
    stored = nibabel.Nifti1Image(IMAGE, AFFINE).as_reoriented(turn)
    write(site / f"images/c.{suffix}", np.asarray(stored.dataobj), stored.affine)
    write(site / f"masks/c.{suffix}", MASK)
    found = Opened(tmp_path)
    assert found.is_plain() and not found.said and not found.federation.notes
    np.testing.assert_allclose(found.volumes[0].stored.affine, stored.affine, atol=1e-4)
    assert compose(RunConfig, [f"data.path={tmp_path}"]).data.volumes.enabled


def test_analyze_has_no_orientation(tmp_path, site):
    for name, values in (("images", IMAGE), ("masks", MASK)):
        (site / name).mkdir(parents=True)
        nibabel.AnalyzeImage(values, AFFINE).to_filename(site / name / "c.img")
    found = Opened(tmp_path)
    assert found.is_plain(1, IMAGE[::-1], MASK[::-1]) and "gives no orientation" in found.said


def test_new_voxels_beside_an_old_header_are_read_again(tmp_path, site):
    write(site / "images/c.mhd", IMAGE), write(site / "masks/c.mhd", MASK)
    assert Opened(tmp_path).is_plain()
    (site / "masks/c.raw").write_bytes(MASK[::-1].tobytes("F"))
    assert Opened(tmp_path).is_plain(mask=MASK[::-1])
    (site / "images/c.raw").write_bytes(IMAGE[::-1].tobytes("F"))
    assert Opened(tmp_path).is_plain(1, IMAGE[::-1], MASK[::-1])


@pytest.mark.parametrize("suffix", ["mhd", "nhdr"])
def test_a_header_names_no_file_outside_its_folder(tmp_path, masked, suffix):
    header = write(masked / f"images/c.{suffix}", IMAGE)
    text, outside = header.read_text(), (masked / "images/c.raw").rename(masked / "other.txt")
    (masked / "images/link.txt").symlink_to(outside)
    causes = dict.fromkeys([str(outside), "../other.txt", "link.txt"], "outside its own folder")
    causes |= {"LIST": "a list of files", "c%d.raw 1 8 1": "a list of files", "c.raw": "c.raw is missing"}
    for name, cause in causes.items():
        for file in (header, header.with_suffix(".mha" if suffix == "mhd" else ".nrrd")):
            file.write_text(text.replace("c.raw", name))
            with pytest.raises(UserError, match=cause):
                Opened(tmp_path)
            file.unlink()
    if suffix == "mhd":
        header.write_text("Comment = ElementDataFile = LOCAL\n" + text.replace("c.raw", str(outside)))
        with pytest.raises(UserError, match="ElementDataFile twice"):
            Opened(tmp_path)


@pytest.mark.parametrize("suffix", ["nrrd", "mha", "mhd", "nhdr", "img", "mgz"])
def test_a_truncated_file(tmp_path, masked, suffix):
    file = write(masked / f"images/c.{suffix}", IMAGE)
    file = file.with_suffix(".raw") if suffix in ("mhd", "nhdr") else file
    file.write_bytes(file.read_bytes()[:-300])
    with pytest.raises(UserError, match="truncated or damaged; copy it again"):
        Opened(tmp_path)


@pytest.mark.parametrize("suffix", ["nrrd", "mha", "mgz"])
def test_an_oversized_file_is_refused_from_its_header(tmp_path, masked, suffix):
    file = write(masked / f"images/c.{suffix}", IMAGE)
    if suffix == "mgz":
        content = gzip.decompress(file.read_bytes())
        file.write_bytes(content[:4] + np.array([2000] * 3, ">i4").tobytes() + content[16:])
    else:
        file.write_bytes(file.read_bytes().replace(b"10 12 8", b"2000 2000 2000"))
    with pytest.raises(UserError, match="2000 x 2000 x 2000 voxels, past the limit"):
        Opened(tmp_path)


def test_a_compressed_meta_image_that_is_damaged(tmp_path, masked):
    content = write(file := masked / "images/c.mha", IMAGE).read_bytes()
    for spoilt in (content[:-200] + bytes(40) + content[-160:], content.replace(b"10 12 8", b"10 12 9")):
        file.write_bytes(spoilt)
        with pytest.raises(UserError, match="truncated or damaged"):
            Opened(tmp_path)


def test_a_missing_library_gives_the_command(tmp_path, masked, monkeypatch):
    write(masked / "images/c.mha", IMAGE)
    monkeypatch.setitem(sys.modules, "SimpleITK", None)
    with pytest.raises(UserError, match=r"needs SimpleITK. Run: pip install 'fedwin\[volumes\]'"):
        Opened(tmp_path)


@pytest.mark.parametrize("odd", ["images", "masks"])
def test_a_mask_follows_the_affine_that_it_shares_with_its_image(tmp_path, site, odd):
    for name, values in (("images", IMAGE), ("masks", MASK)):
        image = nibabel.Nifti1Image(values, MIRRORED if name == odd else AFFINE)
        image.header.set_qform(AFFINE, "scanner")
        (site / name).mkdir(parents=True)
        image.to_filename(site / name / "c.nii")
    found, order = Opened(tmp_path), -1 if odd == "images" else 1
    assert found.is_plain(1, IMAGE[::order], MASK[::order])
    assert "two affines, the qform and the sform, differ" in found.said


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_a_quaternion_that_is_a_little_too_long(tmp_path, masked, kind):
    image = kind(IMAGE[::-1, ::-1], None)
    image.header.set_qform(AFFINE @ nibabel.affines.from_matvec(np.diag([-1, -1, 1]), [9, 11, 0]), "scanner")
    image.header["quatern_d"] = 1 + 3e-5
    (masked / "images").mkdir()
    image.to_filename(masked / "images/c.nii")
    assert Opened(tmp_path).is_plain()


def test_a_mask_with_a_slope(tmp_path, site):
    def with_bytes(stored, slope, intercept=0):
        image = nibabel.Nifti1Image(np.array(stored, "u1")[MASK], AFFINE)
        image.header.set_slope_inter(slope, intercept)
        image.to_filename(site / "c_seg.nii")
        return Opened(tmp_path)

    write(site / "c.nii", IMAGE)
    assert with_bytes([0, 21, 43], 12 / 255).is_plain()
    assert with_bytes([1, 6, 11], 0.2, -0.15).is_plain()  # 0.05, 1.05 and 2.05
    for stored, slope, intercept in (([0, 10, 21], 12 / 255, 0), ([0, 1, 2], 1, -1024)):
        with pytest.raises(UserError, match=r"header's slope .* save its classes with no scaling"):
            with_bytes(stored, slope, intercept)


def test_slicers_segments(tmp_path, site):
    write(site / "c.nrrd", IMAGE)
    box = AFFINE @ nibabel.affines.from_matvec(np.eye(3), [1, 2, 1])
    layers = np.stack([MASK > 0, MASK == 2], -1).astype("u1")
    for values, affine, keys in (
        (MASK[1:7, 2:7, 1:7], box, slicer(("lesion", 0, 2), ("organ", 0, 1))),
        (layers, AFFINE, slicer(("organ", 0, 1), ("lesion", 1, 1))),
        (layers[1:7, 2:7, 1:7], box, slicer(("organ",), ("lesion",))),
    ):
        write(site / "c.seg.nrrd", values, affine, **keys)
        found = Opened(tmp_path)
        assert found.is_plain() and not found.said


def test_segments_in_another_order_stop_a_run_until_they_are_named(tmp_path, site):
    for case, names, numbers in (
        ("a", ("organ", "lesion"), [0, 1, 2]),
        ("b", ("Lesion", "organ"), [0, 2, 1]),
    ):
        write(site / f"images/{case}.nii", IMAGE)
        keys = slicer((names[0], 0, 1), (names[1], 0, 2))
        write(site / f"masks/{case}.seg.nrrd", np.array(numbers, "u1")[MASK], **keys)
    with pytest.raises(UserError, match=r"organ is class 1 at north, and class 2 at north.*dataset\.json"):
        warn_of_data(Opened(tmp_path).federation)
    (site / "dataset.json").write_text(json.dumps({"labels": LABELS}))
    found = Opened(tmp_path)
    assert found.is_plain(2) and not found.said


def item(**keys):
    data = pydicom.Dataset()
    data.update(keys)
    return data


def rewrite(folder, change):
    """Call `change(slice, its height in slices)` on each file of a series."""
    for file in sorted(folder.iterdir()):
        one = pydicom.dcmread(file)
        change(one, round((one.ImagePositionPatient[2] - 30) / 3))
        one.save_as(file)


def test_a_negative_and_padding(tmp_path, masked):
    def pad(one, _):
        one.add_new("PixelPaddingValue", "US", 4000)
        one.add_new("PixelPaddingRangeLimit", "US", 4010)

    edge = np.indices(SHAPE)[0] > 7
    plain = np.where(edge, IMAGE[~edge].min(), IMAGE)
    for shade, values in (("MONOCHROME2", IMAGE), ("MONOCHROME1", 1100 - IMAGE)):
        padded = np.where(edge, 4005 - 1024, values)
        save_series(masked / "images/c", padded, AFFINE, PhotometricInterpretation=shade)
        rewrite(masked / "images/c", pad)
        found = Opened(tmp_path)
        assert found.is_plain(image=plain) and not found.said
    save_series(masked / "images/c", IMAGE - 400, AFFINE, "CT", PhotometricInterpretation="MONOCHROME1")
    found = Opened(tmp_path, "data.volumes.channels=[ct]")
    np.testing.assert_allclose(found.volumes[0].image[0], (IMAGE.T + 600) / 2000, atol=1e-3)
    assert "MONOCHROME1" in found.said


def test_a_localiser_is_left_out_and_a_mosaic_refused(tmp_path, masked):
    save_series(folder := masked / "images/c", IMAGE, AFFINE)
    save_series(folder, IMAGE[:5, :, :1], series="1.1", ImageType=["DERIVED", "SECONDARY", "LOCALIZER"])
    found = Opened(tmp_path)
    assert found.is_plain() and "localiser, which is left out" in found.said
    save_series(folder, IMAGE, AFFINE, ImageType=["ORIGINAL", "PRIMARY", "M", "MOSAIC"])
    with pytest.raises(UserError, match=r"is a mosaic.*dcm2niix"):
        Opened(tmp_path)


def uneven(folder, heights, numbers=None):
    """A series whose values grow by 10 a millimetre upwards."""

    def move(one, place):
        one.ImagePositionPatient[2] = 30 + heights[place]
        one.InstanceNumber = numbers[place] if numbers else None

    save_series(folder, IMAGE[..., :1] + 10 * np.array(heights), AFFINE)
    rewrite(folder, move)


@pytest.mark.parametrize(
    ("heights", "numbers"),
    [
        ([0, 1.5, 3, 4.5, 6, 9, 12, 15, 18, 21], None),
        ([0, 1.5, 3, 4.5, 7, 11, 15, 18, 21], None),
        ([0, 1.5, 3, 6, 9, 12, 15, 18, 19.5, 21], range(10)),
    ],
)
def test_several_spacings_are_resampled(tmp_path, masked, heights, numbers):
    uneven(masked / "images/c", heights, numbers)
    found = Opened(tmp_path, "data.volumes.spacing=[1,1,1.5]")
    assert found.volumes[0].grid.spacing == pytest.approx((1.5, 1, 1)) and "finer" in found.said
    np.testing.assert_allclose(
        found.volumes[0].image[0], seen(IMAGE[..., :1] + 15 * np.arange(15)), atol=2e-3
    )


@pytest.mark.parametrize(
    ("heights", "numbers"),
    [
        ([0, 1.5, 3, 6, 9, 15, 18, 21], None),
        ([0, 1.5, 4.5, 6, 9, 12], None),
        ([0, 3, 6, 12, 18, 21], None),
        ([0, 3, 6, 9, 15, 21], [1, 2, 3, 4, 6, 8]),
        ([0, 1.5, 3, 6, 9, 12], [1, 2, 3, 5, 6, 7]),
    ],
)
def test_a_missing_slice_is_no_change_of_spacing(tmp_path, masked, heights, numbers):
    uneven(masked / "images/c", heights, numbers)
    with pytest.raises(UserError, match="a slice is missing"):
        Opened(tmp_path)


def frames(pixels, heights, kind, **keys):
    data = item(SOPClassUID=kind, SOPInstanceUID="1.5", StudyInstanceUID="1.6", FrameOfReferenceUID="1.7")
    data.set_pixel_data(np.ascontiguousarray(pixels, "u2"), "MONOCHROME2", 16)
    plane = item(ImageOrientationPatient=[-1, 0, 0, 0, -1, 0])
    measures = item(PixelSpacing=[1, 1], SliceThickness=3)
    shared = item(PlaneOrientationSequence=[plane], PixelMeasuresSequence=[measures])
    places = (item(ImagePositionPatient=[9, 14, 30 + float(height)]) for height in heights)
    data.SharedFunctionalGroupsSequence = [shared]
    data.PerFrameFunctionalGroupsSequence = [item(PlanePositionSequence=[place]) for place in places]
    data.update(keys)
    return data


def store(data, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    data.save_as(file, enforce_file_format=True)


@pytest.mark.parametrize("name", ["images/{}/frames.dcm", "images/{}.dcm"])
def test_enhanced_dicom_with_frames_in_any_order(tmp_path, site, name):
    order = np.array([3, 0, 7, 1, 6, 2, 5, 4])
    pixels = [(IMAGE[..., z].T + z) * (1 + z % 2) for z in order]
    for case in (1, 2):
        data = frames(pixels, 3 * order, uid.EnhancedMRImageStorage, SeriesInstanceUID=f"1.{case}")
        for z, frame in zip(order.tolist(), data.PerFrameFunctionalGroupsSequence, strict=True):
            rescale = item(RescaleSlope=1 / (1 + z % 2), RescaleIntercept=-z)
            frame.PixelValueTransformationSequence = [rescale]
        store(data, site / name.format(f"c{case}"))
        write(site / f"masks/c{case}.nii", MASK)
    assert Opened(tmp_path).is_plain(2)


def segmentation(file, layers, heights=range(0, 24, 3), series="1.2.3", kind="BINARY"):
    """`layers` are the segments' masks. Frames that show nothing are left out."""
    drawn = [(n, z) for n, layer in enumerate(layers, 1) for z in range(len(heights)) if layer[..., z].any()]
    pixels = np.stack([layers[n - 1][..., z].T for n, z in drawn]).astype("u1")
    data = frames(pixels, [heights[z] for _, z in drawn], uid.SegmentationStorage, Modality="SEG")
    for (n, z), frame in zip(drawn, data.PerFrameFunctionalGroupsSequence, strict=True):
        frame.SegmentIdentificationSequence = [item(ReferencedSegmentNumber=n)]
        frame.FrameContentSequence = [item(DimensionIndexValues=[n, z + 1])]
    data.DimensionIndexSequence = [
        item(DimensionIndexPointer="ReferencedSegmentNumber", FunctionalGroupPointer=0x0062000A),
        item(DimensionIndexPointer="ImagePositionPatient", FunctionalGroupPointer=0x00209113),
    ]
    tissue = [item(CodeValue="85756007", CodingSchemeDesignator="SCT", CodeMeaning="Tissue")]
    keys = {"SegmentedPropertyCategoryCodeSequence": tissue, "SegmentedPropertyTypeCodeSequence": tissue}
    data.SegmentSequence = [
        item(SegmentNumber=n, SegmentLabel=f"Segment {n}", SegmentAlgorithmType="MANUAL", **keys)
        for n in range(1, len(layers) + 1)
    ]
    data.SeriesInstanceUID, data.ReferencedSeriesSequence = "1.9", [item(SeriesInstanceUID=series)]
    bits = 1 if kind == "BINARY" else 8
    data.update({"SegmentationType": kind, "BitsAllocated": bits, "BitsStored": bits, "HighBit": bits - 1})
    if kind == "FRACTIONAL":
        data.SegmentationFractionalType, data.MaximumFractionalValue = "PROBABILITY", 255
    data.PixelData = pydicom.pixels.pack_bits(pixels) if bits == 1 else pixels.tobytes()
    store(data, file)


@pytest.mark.parametrize("name", ["masks/c.dcm", "images/c/drawn.dcm", "SEG/7/1-1.dcm"])
def test_a_dicom_segmentation_finds_its_series(tmp_path, site, name):
    save_series(site / "images/c", IMAGE, AFFINE)
    segmentation(site / name, [MASK > 0, MASK == 2])
    found = Opened(tmp_path)
    assert found.is_plain() and not found.said


def test_a_segmentation_of_distant_slices_of_one_slice_or_of_fractions(tmp_path, site):
    save_series(site / "images/c", IMAGE, AFFINE)
    for mask in (MASK == 2, (MASK == 2) & (np.arange(8) == 6)):
        segmentation(site / "masks/c.dcm", [mask])
        assert Opened(tmp_path).is_plain(mask=mask)
    segmentation(site / "masks/c.dcm", [np.choose(MASK, [0, 200, 100])], kind="FRACTIONAL")
    assert Opened(tmp_path).is_plain(mask=MASK == 1)
    (site / "masks/c.dcm").write_bytes((site / "masks/c.dcm").read_bytes()[:-20])
    with pytest.raises(UserError, match="it is truncated"):
        Opened(tmp_path)
    segmentation(site / "masks/c.dcm", [MASK == 2], heights=[0, 0, 0, 0, 0, 0, 3e7, 0])
    with pytest.raises(UserError, match="past the limit"):
        Opened(tmp_path)


@pytest.mark.parametrize("name", ["c.dcm", "c.nii"])
def test_a_mask_that_was_drawn_on_uneven_slices(tmp_path, site, name):
    uneven(site / "images/c", heights := [0, 1, 2, 3, 6, 9, 12, 15])
    if name == "c.dcm":
        segmentation(site / "masks" / name, [MASK == 1, MASK == 2], heights)
    else:
        write(site / "masks" / name, MASK)
    nearest = [0, 1, 2, 3, 3, 4, 4, 4, 5, 5, 5, 6, 6, 6, 7, 7]
    np.testing.assert_array_equal(Opened(tmp_path).volumes[0].own_mask, MASK[..., nearest].T)


def test_contours_are_named_as_such(tmp_path, site):
    save_series(site / "images/c", IMAGE, AFFINE)
    store(frames(IMAGE.T, [], uid.RTStructureSetStorage), site / "masks/c.dcm")
    with pytest.raises(UserError, match=r"RTSTRUCT.*plastimatch"):
        Opened(tmp_path)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("case_{}/imaging.nii.gz", "case_{}/segmentation.nii.gz"),
        ("volume-{}.nii", "segmentation-{}.nii"),
        ("volumes/volume-{}.nii", "segmentations/segmentation-{}.nii"),
        ("img/img000{}.nii", "label/label000{}.nii"),
        ("p{0}/p{0}_scan.mha", "p{0}/p{0}_gt.mha"),
        ("p{}/3 t2 axial.nrrd", "p{}/Segmentation.seg.nrrd"),
        ("p{}.nrrd", "p{}-label.nrrd"),
    ],
)
def test_public_layouts(tmp_path, site, image, mask):
    for case, order in enumerate((1, -1)):
        write(site / image.format(case), IMAGE[::order]), write(site / mask.format(case), MASK[::order])
    if "imaging" in image:
        write(site / "case_0/instances/kidney_instance-1_annotation-1.nii.gz", MASK)
    for volume, order in zip(Opened(tmp_path).volumes, (1, -1), strict=True):
        np.testing.assert_allclose(volume.image[0], seen(IMAGE[::order]), atol=2e-3)
        np.testing.assert_array_equal(volume.mask, MASK[::order].T)


def test_another_cases_mask_is_not_taken(tmp_path, site):
    write(site / "c10.nii", IMAGE), write(site / "c1_seg.nii", MASK)
    with pytest.raises(UserError, match=r"c10\.nii has no mask"):
        Opened(tmp_path)


def test_brats_sequences_are_channels_in_one_order(tmp_path):
    names = {
        "north/B_0{0}/B_0{0}_": ["flair", "t1", "t1ce", "t2"],
        "south/B-0{0}-000/B-0{0}-000-": ["t2f", "t1n", "t1c", "t2w"],
        "west/p{0}/": ["FLAIR", "T1", "T1Gd", "T2"],
    }
    for start, sequences in names.items():
        for case in range(2):
            write(tmp_path / f"{start.format(case)}seg.nii", MASK)
            for place, name in enumerate(sequences):
                write(tmp_path / f"{start.format(case)}{name}.nii", np.roll(IMAGE, place, 0))
    found = Opened(tmp_path)
    assert found.is_plain(6) and found.data.volumes.channels == ["mr"] * 4 and not found.said
    for volume in found.volumes:
        np.testing.assert_allclose(volume.image, [seen(np.roll(IMAGE, n, 0)) for n in range(4)], atol=2e-3)
    (tmp_path / "west/p1/T1.nii").unlink()
    with pytest.raises(UserError, match="it has 3 files"):
        Opened(tmp_path)


def nnunet(site, channels, labels=LABELS, mask=MASK, images=(IMAGE, IMAGE[::-1])):
    for case in range(2):  # the second mask's name is that of a second channel
        save(site / f"labelsTr/c_000{case}.nii", mask, AFFINE)
        for place in range(len(channels)):
            save(site / f"imagesTr/c_000{case}_000{place}.nii", images[place], AFFINE)
    names = channels if isinstance(channels, dict) else dict(enumerate(channels))
    (site / "dataset.json").write_text(json.dumps({"channel_names": names, "labels": labels}))


@pytest.mark.parametrize(
    "labels", [{"Organ": 2, "lesion": 1}, {"0": "background", "1": "lesion", "2": "organ"}]
)
def test_labels_in_another_order_stop_a_run_and_the_advice_mends_them(tmp_path, labels):
    nnunet(tmp_path / "north", ["T1"])
    nnunet(tmp_path / "south", ["T1"], labels, np.array([0, 2, 1], "u1")[MASK])
    with pytest.raises(UserError, match="organ is class 1 at north, and class 2 at south") as error:
        warn_of_data(Opened(tmp_path).federation)
    found = Opened(tmp_path, str(error.value).split()[-1].rstrip("."))
    assert found.is_plain(4) and not found.said


def test_channels_in_another_order_or_of_other_names(tmp_path):
    nnunet(tmp_path / "north", ["T1", "T2"])
    nnunet(tmp_path / "south", ["t2w", "T1"], images=(IMAGE[::-1], IMAGE))
    with pytest.raises(UserError, match="T1 is channel 0 at north, and channel 1 at south"):
        warn_of_data(Opened(tmp_path).federation)
    row = "imagesTr/c_0000_0001.nii;imagesTr/c_0000_0000.nii,labelsTr/c_0000.nii"
    (tmp_path / "south/list.csv").write_text(f"path,mask\n{row}\n")
    found = Opened(tmp_path, f"data.sites.south.path={tmp_path}/south/list.csv")
    assert found.is_plain(3) and not found.said
    nnunet(tmp_path / "south", ["T1", "ADC"])
    assert "The channel 1 is called T2 at north, and ADC at south" in Opened(tmp_path).said


@pytest.mark.parametrize("lowest", [2, -0.5])
def test_pet_that_is_called_ct(tmp_path, site, lowest):
    images = IMAGE - np.float32(400), (IMAGE - 100) / np.float32(60) + np.float32(lowest)
    nnunet(site, {"uptake": "CT", "anatomy": "SUV"}, images=images)
    found = Opened(tmp_path)
    assert found.data.volumes.channels == ["ct", "mr"] and not found.said
    nnunet(site, ["CT", "CT"], images=images)
    assert "call it other in data.volumes.channels" in Opened(tmp_path).said
    mended = Opened(tmp_path, "data.volumes.channels=[ct,other]")
    np.testing.assert_allclose(mended.volumes[0].image[1], seen(IMAGE), atol=2e-3)
    assert not mended.said


def test_an_ignore_label_is_void_and_regions_are_structures(tmp_path, site):
    unseen = np.indices(SHAPE)[2] == 0
    labels = {"background": 0, "whole tumour": [1, 2], "core": 2, "ignore": 3}
    nnunet(site, ["T1"], labels, np.where(unseen, 3, MASK).astype("u1"))
    found = Opened(tmp_path)
    assert found.is_plain(2, mask=np.where(unseen, 255, MASK)) and found.sites[0].classes == ["0", "1", "2"]
    assert found.data.structures == {"whole_tumour": [1, 2], "core": [2]}
    assert Opened(tmp_path, "data.structures={all:[1,2]}").data.structures == {"all": [1, 2]}
    assert "data.structures={whole_tumour:[1,2],core:[2]}" in Opened(tmp_path, "data.structures={}").said
    held_out = compose(RunConfig, [f"data.path={tmp_path}", "task=segmentation", "held_out=[north]"])
    assert not held_out.data.structures


def test_pictures_have_an_ignore_label_too(tmp_path, site):
    mask = np.where(np.indices(SHAPE[:2])[0] == 0, 2, MASK[..., 3]).astype("u1")
    for name, values in (("imagesTr/c_0000.png", IMAGE[..., 3] // 4), ("labelsTr/c.png", mask)):
        (site / name).parent.mkdir(parents=True)
        Image.fromarray(values.astype("u1")).save(site / name)
    (site / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "organ": 1, "ignore": 2}}))
    found = Opened(tmp_path, "data.volumes.enabled=false", "data.image_size=[10,12]")
    masks = found.sites[0].masks_with_void(Preprocessing.of(found.data))
    np.testing.assert_array_equal(masks[0], np.where(mask == 2, 255, mask))


def test_predict_writes_each_formats_mask_on_its_own_grid(tmp_path):
    for seed, name in enumerate("aabb"):
        write(tmp_path / f"data/{name}/c{seed}.mha", np.roll(IMAGE, seed, 1))
        write(tmp_path / f"data/{name}/c{seed}_seg.nrrd", np.roll(MASK, seed, 1))
    keys = ["task=segmentation", "method=fedavg", "rounds=2", "train.epochs=20", "workers=1", "min_images=1"]
    keys.append("model.args.widths=[8,8]")
    run = run_simulation(compose(RunConfig, [*keys, f"data.path={tmp_path}/data", f"out={tmp_path}/run"]))
    turn = np.array([[2, 1], [0, -1], [1, 1]])
    stored = nibabel.Nifti1Image(IMAGE, AFFINE).as_reoriented(turn)
    for suffix in ("nii", "nrrd", "mhd", "img", "mgz"):
        write(tmp_path / f"in/{suffix}.{suffix}", np.asarray(stored.dataobj), stored.affine)
    store(frames(IMAGE.T, range(0, 24, 3), uid.EnhancedMRImageStorage), tmp_path / "in/frames.dcm")
    assert not predict.main([f"bundle={run.bundle}", f"images={tmp_path}/in", f"out={tmp_path}/p.csv"])
    with (tmp_path / "p.csv").open() as file:
        upright, *turned = (nibabel.load(tmp_path / row["mask"]) for row in csv.DictReader(file))
    assert len(turned) == 5 and upright.shape == SHAPE and np.ptp(upright.get_fdata())
    np.testing.assert_allclose(upright.affine, AFFINE, atol=1e-4)
    for mask in turned:
        np.testing.assert_allclose(mask.affine, stored.affine, atol=1e-4)
        np.testing.assert_array_equal(mask.get_fdata(), upright.as_reoriented(turn).get_fdata())
