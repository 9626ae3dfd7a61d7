"""Where reading would have to guess, it stops and names a key. That key then settles it."""

import re

import numpy as np
import pytest
import torch
from data.trees import BUNDLED_DICOM, class_folders, config, pixels, put, said, write_manifest
from phantoms import phantom, save
from PIL import Image

from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.data import Federation, Preprocessing, open_site, read_image, split_site, warn_of_data
from fedwin.errors import UserError
from fedwin.tasks import build_task

IMAGE, MASK = phantom()


def start(path, *keys):
    """The site, once it has passed all that a run checks of it."""
    site = open_site(compose(RunConfig, [f"data.path={path}", "data.image_size=16", *keys]).data, "a")
    site.images(Preprocessing.of(site.data))
    warn_of_data(Federation({"a": site}, {}))
    return site


def settled(path, key, value, *keys):
    with pytest.raises(UserError, match=key):
        start(path, "data.skip_bad=true", *keys)
    start(path, "data.strict=false", *keys)
    return start(path, *keys, f"{key}={value}")


def picture(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path, **options)


def listed(root, heading, *rows):
    put(root, *(f"{n}.png" for n in range(len(rows))))
    return write_manifest(root, f"path,{heading}", *(f"{n}.png,{row}" for n, row in enumerate(rows)))


def test_one_value_is_one_brightness(tmp_path):
    for hot in (800, 4000, 65535):
        values = np.full((16, 16), 800, np.uint16)
        values[0, 0] = hot
        picture(path := tmp_path / f"x/{hot}.png", values)
        with pytest.raises(UserError, match="bit_depth= for predict"):
            read_image(path, Preprocessing(16))
    site = settled(tmp_path, "data.bit_depth", 12)
    assert site.images(Preprocessing(16))[:, 8, 8, 0].tolist() == [50] * 3
    assert "data.bit_depth" in said(tmp_path) and "data.bit_depth" not in said(tmp_path, bit_depth=12)
    with pytest.raises(UserError, match="far above the given depth"):
        start(tmp_path, "data.bit_depth=8")


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp", "dcm"])
def test_a_file_of_several_pages(tmp_path, suffix):
    later = [Image.fromarray(pixels(page)) for page in (1, 2)]
    if suffix == "dcm":
        (put(tmp_path, "x/a.dcm") / "x/a.dcm").write_bytes((BUNDLED_DICOM / "rtdose.dcm").read_bytes())
    else:
        picture(tmp_path / f"x/a.{suffix}", pixels(0), save_all=True, append_images=later)
    with pytest.raises(UserError, match="it has several"):
        read_image(tmp_path / f"x/a.{suffix}", Preprocessing(16))
    settled(tmp_path, "data.frame", "first")


@pytest.mark.parametrize("label", ["unknown", "N/A", "Unlabelled", "?", "not graded", "-1"])
def test_a_label_that_means_none(tmp_path, label):
    listed(tmp_path, "label", "0", "1", label)
    with pytest.raises(UserError, match="no label") as refusal:
        start(tmp_path, "data.skip_bad=true")
    dropped, kept = re.findall(r"'(data\.label_map=.*?)'", str(refusal.value))
    assert start(tmp_path, dropped).classes == ["0", "1"] and len(start(tmp_path, kept).classes) == 3


@pytest.mark.parametrize("mark", ".,")
def test_decimal_labels_are_not_taken_for_patients(tmp_path, mark):
    listed(tmp_path, "label", *(f'"0{mark}{n}5"' for n in range(9)))
    with pytest.raises(UserError, match=r"decimal numbers.*data\.label_map"):
        start(tmp_path)
    assert "decimal numbers" in said(tmp_path) and "patients" not in said(tmp_path)


def test_a_manifest_is_not_taken_for_a_damaged_image(tmp_path):
    with pytest.raises(UserError, match=r"it is a table.*fedwin\.evaluate"):
        read_image(listed(tmp_path, "label", "x") / "manifest.csv", Preprocessing(16))


def test_a_split_that_would_go_unused(tmp_path):
    listed(tmp_path, "label,fold", "x,train", "x,test", "x,other")
    settled(tmp_path, "data.columns.split", "''")


def test_no_patient_is_in_two_splits(tmp_path):
    rows = "x,a,train", "x,a,val", "x,b,val", "x,c,train", "x,c,test", "x,d,train"
    for keys, sides in (([], [[0, 1, 5], [2]]), (["data.strict=false"], [[0, 3, 5], [1, 2]])):
        site = start(listed(tmp_path, "label,patient,split", *rows), *keys)
        assert [side.tolist() for side in split_site(site, val_fraction=0.2, seed=0)] == sides


def test_ids_in_paths_keep_a_patient_on_one_side_and_are_never_logged(tmp_path, caplog):
    put(tmp_path, *(f"x/patient_{n // 4}/{n}.png" for n in range(20)))
    train, val = split_site(start(tmp_path), val_fraction=0.2, seed=0)
    assert len(val) == 4 and not {*train // 4} & {*val // 4} and "patient_" not in caplog.text
    caplog.clear()
    put(tmp_path, *(f"y/patient_{n}/0.png" for n in range(5, 9)))
    start(tmp_path, "data.pattern='{patient}/*'")
    assert not caplog.records


def test_ct_is_not_taken_for_mri_nor_the_reverse(tmp_path):
    for name, values in (("air", IMAGE - 1200), ("clipped", np.maximum(IMAGE - 600, -200))):
        save(tmp_path / name / "x/a.nii", values)
        settled(tmp_path / name, "data.volumes.channels", "[ct]")
    start(tmp_path / "air", "data.volumes.channels=[other]")
    save(tmp_path / "mri/x/a.nii", IMAGE)
    settled(tmp_path / "mri", "data.window", "[500,1000]", "data.volumes.channels=[ct]")


def test_a_spacing_or_size_that_erases_a_structure(tmp_path):
    mask = MASK.copy()
    mask[1, 1, 1] = 2
    save(tmp_path / "v/images/a.nii", IMAGE, fine := np.diag([0.4, 0.4, 1, 1]))
    save(tmp_path / "v/masks/a.nii", mask, fine)
    settled(tmp_path / "v", "data.volumes.spacing", "[0.4,0.4,1]", "task=segmentation")
    picture(tmp_path / "p/images/a.png", pixels(0, 64))
    picture(tmp_path / "p/masks/a.png", np.pad(np.ones((1, 1), np.uint8), (0, 63)))
    settled(tmp_path / "p", "data.image_size", 64, "task=segmentation")


@pytest.mark.parametrize("volumes", [False, True])
def test_void_is_neither_trained_on_nor_scored(tmp_path, volumes):
    mask = MASK.copy()
    mask[:2] = 255
    if volumes:
        save(tmp_path / "imagesTr/a.nii", IMAGE)
        save(tmp_path / "labelsTr/a.nii", np.minimum(mask, 2))
        (tmp_path / "dataset.json").write_text('{"labels": {"background": 0, "organ": 1, "ignore": 2}}')
        keys = "task=segmentation", "data.volumes.spacing=[2,1.5,3]"
        site = start(tmp_path, *keys)
    else:
        picture(tmp_path / "images/a.png", pixels(0)[:14])
        picture(tmp_path / "masks/a.png", mask[..., 1])
        site = start(tmp_path, "task=segmentation")
    task = build_task(Plan(task="segmentation", data=site.data, classes=site.classes))
    targets = task.targets(site)
    truth = torch.tensor(np.array([targets.members[0].mask] if volumes else targets)).long()
    logits = torch.stack([truth == 0, truth > 0], 1).float().mul(20).requires_grad_()  # void is called organ
    assert site.classes == ["0", "1"] and (truth == 255).any() and task.known(targets).all()
    scores = task.score(task.collect([logits.detach()], targets), targets)
    assert scores.score == 1 and scores.loss < 1e-6
    for balance in (False, True):
        loss = task.loss(targets, balance)
        assert loss(logits, truth) < 1e-6 and loss(logits, torch.full_like(truth, 255)) == 0


def test_masks_that_mean_other_things_at_two_sites(tmp_path):
    for name, middle in (("a", 128), ("b", 0)):
        mask = np.pad(np.pad(np.full((4, 4), 255, np.uint8), 4, constant_values=middle), 2)
        picture(tmp_path / name / "images/a.png", pixels(name))
        picture(tmp_path / name / "masks/a.png", mask)
    sites = {name: open_site(config(tmp_path / name, masks=True), name) for name in "ab"}
    with pytest.raises(UserError, match=r"255 is class 2 at a, and class 1 at b.*data\.mask_values"):
        warn_of_data(Federation(sites, {}))


@pytest.mark.parametrize("content", [b"[" * 100_000, b" " * (2**24 + 1), b"{"], ids=["deep", "long", "cut"])
def test_a_dataset_file_that_cannot_be_read(tmp_path, content):
    (class_folders(tmp_path) / "dataset.json").write_bytes(content)
    with pytest.raises(UserError, match=r"dataset\.json.*remove it"):
        start(tmp_path, "data.volumes.enabled=true")
