"""Reading synthetic CT and MRI volumes."""

import gzip
import itertools
import json
import struct
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import torch
from phantoms import AFFINE, phantom, save, save_series

from fedwin.configs.compose import compose
from fedwin.configs.data_schema import AugmentConfig
from fedwin.configs.schema import RunConfig
from fedwin.data import Federation, Preprocessing, open_site, warn_of_data
from fedwin.data.augmentation import apply_changes, draw_changes, move_masks
from fedwin.data.remarks import Flag, Marked
from fedwin.data.volumes.grid import VolumeSteps
from fedwin.data.volumes.reader import mask_file
from fedwin.data.volumes.volume import Volume, cut, draw_region
from fedwin.errors import UserError

IMAGE, MASK = phantom()
TURNS = [[[0, -1], [1, 1], [2, -1]], [[2, 1], [0, -1], [1, 1]], [[1, -1], [0, -1], [2, 1]]]


@pytest.fixture
def read(tmp_path):
    numbers = itertools.count()

    def opened(path, mask="", channels=("mr",), spacing=(3, 1.5, 2), window=(0, 2000), values=None):
        steps = VolumeSteps(channels, spacing, (4, 8, 8), True, window)
        volume = Volume(str(path), steps, tmp_path / f"cache{next(numbers)}", mask, values or {})
        assert volume.shape  # which reads it
        return volume

    return opened


def standard(values):
    """From the phantoms' left, front, up to up, front, right."""
    return values[::-1].T


def site_at(path, *keys):
    config = compose(RunConfig, [f"data.path={path}", *keys])
    site = open_site(config.data, "a")
    return site, list(site.images(Preprocessing.of(config.data)))


@pytest.mark.parametrize("turn", TURNS)
def test_the_order_of_a_files_axes_changes_nothing(tmp_path, read, turn):
    plain = read(save(tmp_path / "a.nii", IMAGE), save(tmp_path / "m.nii", MASK), spacing=(2, 2.2, 1.3))
    turned = read(save(tmp_path / "b.nii.gz", IMAGE, turn=turn), plain.masks, spacing=(2, 2.2, 1.3))
    assert plain.shape == (6, 11, 22)  # 12, 24 and 28 mm
    np.testing.assert_array_equal(plain.image, turned.image)
    np.testing.assert_array_equal(plain.mask, turned.mask)
    stored = nibabel.load(save(tmp_path / "n.nii", MASK, turn=turn)).get_fdata()
    np.testing.assert_array_equal(turned.as_stored(turned.own_mask), stored)


def test_ct_keeps_its_units_and_mri_is_scaled_for_each_volume(tmp_path, read):
    units = np.resize(np.array([-1000, -160, 40, 140, 3000], np.int16), IMAGE.shape)
    ct = read(save(tmp_path / "ct.nii", units), channels=("ct",), window=(40, 400))
    np.testing.assert_array_equal(ct.image[0], standard(np.resize([0, 0, 0.5, 0.75, 1], IMAGE.shape)))
    assert read(ct.path).remarks == [Flag.LIKE_CT]
    dim, bright = read(save(tmp_path / "a.nii", IMAGE)), read(save(tmp_path / "b.nii", IMAGE * 30 + 100))
    np.testing.assert_allclose(dim.image, bright.image, atol=1e-3)


def test_a_header_in_metres(tmp_path, read):
    image = nibabel.Nifti1Image(IMAGE, np.diag([0.002, 0.0015, 0.003, 1]))
    image.header.set_xyzt_units("meter")
    image.to_filename(tmp_path / "a.nii")
    assert read(tmp_path / "a.nii").grid.spacing == pytest.approx((3, 1.5, 2))


def test_a_series_is_ordered_by_position_and_equals_its_nifti(tmp_path, read):
    tilt = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2, 0.1, -0.3)) @ AFFINE
    series = read(save_series(tmp_path / "s", IMAGE - 600, tilt, "CT"), channels=("ct",))
    nifti = read(save(tmp_path / "a.nii", IMAGE - 600, tilt), channels=("ct",))
    np.testing.assert_array_equal(series.image, nifti.image)
    np.testing.assert_allclose(series.grid.affine, nifti.grid.affine, atol=1e-4)
    with pytest.raises(UserError, match=r"it is CT, and data.volumes.channels=\[mr\]"):
        read(series.path)


def test_a_spoilt_series_is_refused(tmp_path, read):
    def refused(name, cause, spoil):
        save_series(folder := tmp_path / name, phantom(shape=(6, 6, 6))[0])
        spoil(
            folder, sorted(folder.iterdir(), key=lambda file: pydicom.dcmread(file).ImagePositionPatient[2])
        )
        with pytest.raises(UserError, match=cause):
            read(folder)

    refused("gap", "a slice is missing.* 6 mm apart, and others 3 mm", lambda _, files: files[2].unlink())
    refused("two", "it holds 2 series", lambda folder, _: save_series(folder, IMAGE, series="1.2.4"))
    refused("time", "at one position", lambda folder, f: (folder / "again").write_bytes(f[1].read_bytes()))
    for end in (0, 300, -20):  # the last slice leaves no gap
        refused(f"cut{end}", "truncated", lambda _, f, end=end: f[-1].write_bytes(f[-1].read_bytes()[:end]))


def test_a_series_among_other_files(tmp_path):
    folder = Path(save_series(tmp_path / "ill/study/ct", IMAGE, PatientID="P7"))
    for number, file in enumerate(sorted(folder.iterdir())):
        file.rename(folder / f"IM{number}")
    dose = pydicom.dcmread(folder / "IM0")
    dose.SOPClassUID, dose.SeriesInstanceUID = pydicom.uid.RTDoseStorage, "1.2.9"
    for place in (folder, folder.parent):
        dose.save_as(place / "dose.dcm", enforce_file_format=True)
    for name in ("._IM0", "About.txt"):
        (folder / name).write_bytes(b"")
    site, (volume,) = site_at(tmp_path, "data.volumes.enabled=true")
    assert (list(site.table["patient"]), volume.grid.shape) == (["P7"], (4, 16, 14))
    (folder / "IM4").write_bytes(b"")
    with pytest.raises(UserError, match="its slice IM4 is truncated"):
        site_at(tmp_path, "data.volumes.enabled=true")


def test_the_mask_of_a_tilted_series_has_no_qform_to_contradict_it(tmp_path, read):
    for shear, code in ((0, 1), (1, 0)):
        affine = AFFINE + np.outer([0, shear, 0, 0], [0, 0, 1, 0])
        affine[0] *= -1  # so that its slices are in the order of their positions
        stored = read(save_series(tmp_path / str(shear), IMAGE, affine)).stored
        mask = nibabel.Nifti1Image.from_bytes(gzip.decompress(mask_file(MASK, stored.affine, None)))
        np.testing.assert_allclose(mask.affine, affine, atol=1e-4)
        assert mask.header["qform_code"] == code


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize(
    ("name", "pack"), [("a.Nii.GZ", gzip.compress), ("a.nii", gzip.compress), ("a.nii.gz", bytes)]
)
def test_the_content_says_how_a_file_is_stored(tmp_path, read, kind, name, pack):
    (tmp_path / name).write_bytes(pack(kind(IMAGE[..., None], AFFINE).to_bytes()))
    np.testing.assert_array_equal(read(tmp_path / name).image, read(save(tmp_path / "b.nii", IMAGE)).image)


def test_a_thin_structure_survives_shrinking(tmp_path, read):
    units = np.full((64, 8, 4), -1000, np.int16)
    units[8] = 1000
    volume = read(save(tmp_path / "a.nii", units), channels=("ct",), spacing=None)
    assert volume.image[0, 0, 0].tolist() == [0, 0, 0, 0, 0, 0, 1 / 8, 0]


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("end", [0, 60, -400, -4])
def test_a_truncated_file(tmp_path, read, name, end):
    path = Path(save(tmp_path / name, IMAGE))
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(UserError, match=f"{name} cannot be read: .*truncated"):
        read(path)


def test_a_time_series_and_sizes_past_the_limit(tmp_path, read):
    with pytest.raises(UserError, match=r"it is 4D \(14 x 16 x 4 x 3\). If it is a time series"):
        read(save(tmp_path / "time.nii", np.stack([IMAGE] * 3, -1)))
    with pytest.raises(UserError, match=r"would be resampled to 2800 x 2400 x 1200 x 1 voxels"):
        read(path := save(tmp_path / "a.nii", IMAGE), spacing=(0.01, 0.01, 0.01))
    with Path(path).open("r+b") as file:  # only the header says so
        file.seek(42)
        file.write(struct.pack("=3h", 1024, 1024, 257))
    with pytest.raises(UserError, match="it is 1024 x 1024 x 257 voxels, past the limit"):
        read(path)


def test_a_mask_on_another_grid_is_resampled_or_refused(tmp_path, read):
    image = save(tmp_path / "a.nii", IMAGE)
    finer = AFFINE @ nibabel.affines.from_matvec(np.diag([1 / 3, 1, 1]), [-1 / 3, 1, 0])
    volume = read(image, save(tmp_path / "fine.nii", MASK.repeat(3, 0)[:, 1:] * 255, finer, TURNS[1]))
    np.testing.assert_array_equal(volume.own_mask, standard(MASK))
    assert volume.remarks == [Flag.RESAMPLED, Marked(1)]
    far = AFFINE + np.outer([0, 0, 90, 0], [0, 0, 0, 1])
    for affine, cause in ((far, "100% of its structure outside"), (np.eye(4), "no place in the patient")):
        with pytest.raises(UserError, match=f"another grid .*{cause}"):
            read(image, save(tmp_path / "m.nii", MASK, affine))
    with pytest.raises(UserError, match="not whole numbers"):
        read(image, save(tmp_path / "m.nii", MASK / 2))
    assert read(image, save(tmp_path / "m.nii", MASK * np.int16(420)), values={420: 2}).classes == [2]
    with_nan = read(image, save(tmp_path / "nan.nii", np.where(MASK, 1.0, np.nan)))
    np.testing.assert_array_equal(with_nan.own_mask, standard(MASK))
    with pytest.raises(UserError, match=r"4D.*one class number for each voxel"):
        read(image, save(tmp_path / "m.nii", np.stack([1 - MASK, MASK], -1)))


def test_sequences_are_channels_in_every_layout(tmp_path):
    both = [IMAGE, 900 - IMAGE]
    for layout, key in (("nnunet", "channel_names"), ("decathlon", "modality")):
        save(tmp_path / layout / "labelsTr/c_001.nii.gz", MASK)
        save(tmp_path / layout / "imagesTs/c_002_0000.nii.gz", IMAGE)
        (tmp_path / layout / "dataset.json").write_text(json.dumps({key: {"0": "T2", "1": "CT"}}))
    files = [save(tmp_path / f"nnunet/imagesTr/c_001_000{n}.nii.gz", both[n]) for n in range(2)]
    save(tmp_path / "decathlon/imagesTr/c_001.nii.gz", np.stack(both, -1))
    (tmp_path / "decathlon/imagesTr/._c_001.nii.gz").write_bytes(b"left by macOS")
    (tmp_path / "list.csv").write_text(f"path,mask\n{';'.join(files)},nnunet/labelsTr/c_001.nii.gz\n")
    keys = "task=segmentation", "data.volumes.spacing=[2,1.5,3]"
    found = [site_at(tmp_path / name, *keys)[1] for name in ("nnunet", "decathlon")]
    found.append(site_at(tmp_path / "list.csv", *keys, "data.volumes.channels=[mr,ct]")[1])
    for (volume,) in found:
        np.testing.assert_array_equal(volume.image[0], found[0][0].image[0])
        np.testing.assert_allclose(volume.image[1], standard(both[1] + 1000) / 2000, atol=1e-3)
    with pytest.raises(UserError, match=r"calls for data.volumes.channels=\[mr,ct\]"):
        site_at(tmp_path / "decathlon", *keys, "data.volumes.channels=[mr,mr]")


def test_series_in_class_folders_and_in_a_manifest(tmp_path):
    for seed, label in enumerate(("ill", "well")):
        save_series(tmp_path / "a" / label / f"scan{seed}", phantom(seed)[0], PatientID=f"P{seed}")
    (tmp_path / "list.csv").write_text("path,label\na/ill/scan0,ill\na\\well\\scan1\\,well\n")
    for path in ("a", "list.csv"):
        site, volumes = site_at(tmp_path / path, "data.volumes.enabled=true", "data.volumes.patch=[8,6,4]")
        assert site.table[["label", "patient"]].to_numpy().tolist() == [["ill", "P0"], ["well", "P1"]]
        assert volumes[0].image.shape == (1, 4, 6, 8)
    assert len(site_at(tmp_path / "a")[0]) == 8  # unasked, DICOM files are images


def test_a_bad_volume_can_be_skipped_and_a_copy_is_noticed(tmp_path, caplog):
    for name, turn in (("x", None), ("y", TURNS[1])):
        save(tmp_path / f"ill/{name}.nii", IMAGE, turn=turn)
    (tmp_path / "ill/bad.nii.gz").write_bytes(b"")
    site, volumes = site_at(tmp_path, "data.skip_bad=true")
    assert ([Path(volume.path).name for volume in volumes], site.skipped) == (["x.nii", "y.nii"], 1)
    assert "Duplicate images within a: 2 files show 1 picture." in warn_of_data(Federation({"a": site}, {}))


@pytest.mark.parametrize("has_own_path", [False, True])
def test_a_held_out_site_sets_no_default(tmp_path, has_own_path):
    for name, kind in (("Site A", "CT"), ("b", "FLAIR")):
        save(tmp_path / name / "imagesTr/c.nii", IMAGE)
        (tmp_path / name / "dataset.json").write_text(json.dumps({"modality": {"0": kind}}))
    keys = [f"data.path={tmp_path}"]
    if has_own_path:
        keys = [f"data.sites.{name}.path={tmp_path / name}" for name in ("Site A", "b")]
    volumes = compose(RunConfig, [*keys, "task=segmentation", "held_out=[site_a]"]).data.volumes
    assert vars(volumes) == vars(RunConfig().data.volumes) | {"enabled": True}


def test_a_patch_finds_a_lone_voxel_and_moves_with_its_mask(tmp_path, read):
    mask = np.zeros((40, 40, 3), np.uint8)
    mask[30:34, 5:9, 1] = 1
    volume = read(save(tmp_path / "a.nii", mask * np.int16(1000)), save(tmp_path / "m.nii", mask), ("ct",))
    rng, shape = np.random.RandomState(0), (4, 10, 10)
    regions = [draw_region(volume, shape, 1, rng) for _ in range(6)]
    images, masks = (
        torch.tensor(np.stack([cut(array, region, shape) for region in regions]))
        for array in (volume.image, volume.mask)
    )
    assert masks.sum((1, 2, 3)).tolist() == [16] * 6
    keys = AugmentConfig(crop=1, rotation=0, vertical_flip=True, brightness=0, contrast=0, channel_gain=0)
    changes = draw_changes(6, keys, torch.Generator().manual_seed(0))
    moved = move_masks(masks, changes, keys)
    assert not moved.equal(masks.long())
    torch.testing.assert_close(apply_changes(images, changes, keys)[:, 0], 2.0 * moved, atol=1e-4, rtol=0)
