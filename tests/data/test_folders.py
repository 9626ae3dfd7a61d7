import os

import numpy as np
import pytest
from data.trees import class_folders, config, everything, federation, pixels, put, rows

from fedwin.data import Preprocessing, merge_classes, open_site, quick_problems
from fedwin.data.listing import Passed
from fedwin.data.walk import walk
from fedwin.errors import UserError


def test_junk_and_masks_change_nothing(tmp_path):
    clean = everything(federation(class_folders(tmp_path)), tmp_path)
    put(tmp_path, "a/benign/._0.png", "__MACOSX/a/benign/0.png", "a/.ipynb_checkpoints/0.png", "logo.png")
    put(tmp_path, "a/benign/0_mask.png", "a/benign/0_mask_1.png", "a/benign/1_seg.png", "b/masks/0.png")
    (tmp_path / "notes").mkdir()
    for name in (".DS_Store", "a/benign/Thumbs.db", "a/README.txt", "notes/plan.docx", "b/benign/x.nii.gz"):
        (tmp_path / name).write_text("not an image")
    opened = federation(tmp_path)
    assert everything(opened, tmp_path) == clean
    warnings = "\n".join(quick_problems(opened))
    assert all(text in warnings for text in ("masks: 3", "folders of masks: 1", "NIfTI files", "logo.png"))


def test_any_name_and_any_extension(tmp_path):
    names = [
        "benign (1).JPG",
        "[x] *.jpeg",
        "a.png.png",
        "眼底 عين.PNG",
        "no extension",
        "unmasked.png",
        "x_gt.png",
    ]
    put(tmp_path, *(f"Hôpital [2]/良性/{name}" for name in names))
    site = federation(tmp_path).train["Hôpital [2]"]
    assert rows(site, tmp_path, "label") == [(f"Hôpital [2]/良性/{name}", "良性") for name in sorted(names)]
    assert np.array_equal(site.images(Preprocessing(16)), [pixels(path) for (path,) in rows(site, tmp_path)])


def test_a_name_that_is_not_utf8(tmp_path):
    try:
        put(tmp_path, os.fsdecode(b"a/x/caf\xe9.png"))
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    site = federation(tmp_path).train["a"]
    assert len(site.images(Preprocessing(16))) == 1 and len(site.fingerprint()) == 64


def test_links_are_followed_but_not_in_circles(tmp_path):
    store, root = class_folders(tmp_path / "store"), put(tmp_path / "data", "a/benign/0.png")
    (root / "linked").symlink_to(store / "b")
    (root / "a/benign/1.png").symlink_to(store / "a/benign/1.png")
    (root / "a/benign/up").symlink_to(root)
    (root / "a/benign/self").symlink_to("self")
    assert {name: len(site) for name, site in federation(root).train.items()} == {"a": 2, "linked": 6}
    (root / "a/benign/2.png").symlink_to("gone.png")
    with pytest.raises(UserError, match=r"2\.png cannot be read: no such file"):
        federation(root).train["a"].images(Preprocessing(16))


def test_a_split_level_above_or_below_the_classes(tmp_path):
    put(tmp_path, "a/Train/x/0.png", "a/valid/x/1.png", "a/test/y/2.png", "b/x/train/0.png", "b/x/val/1.png")
    put(tmp_path, "c/control/0.png", "c/test/1.png", "c/control/visit 2/2.png")
    found = {
        name: [row[1::2] for row in site] for name, site in everything(federation(tmp_path), tmp_path).items()
    }
    assert found == {
        "a": [("x", "train"), ("y", "test"), ("x", "val")],
        "b": [("x", "train"), ("x", "val")],
        "c": [("control", ""), ("control", ""), ("test", "")],
    }


def test_case_may_differ_between_sites(tmp_path):
    put(tmp_path, "a/Benign/0.png", "a/MALIGNANT/0.png", "b/benign/0.png", "c/benign/0.png")
    assert merge_classes(site.classes for site in federation(tmp_path).train.values()) == [
        "benign",
        "MALIGNANT",
    ]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "holds no images"),
        (["benign/0.png", "malignant/0.png"], "not laid out as <site>/<class>/<image>"),
        (["train/benign/0.png", "test/benign/0.png"], "not laid out as"),
        (["a/images/0.png", "b/images/0.png"], "not laid out as"),
        (["a/x/0.png", "a/stray.png"], r"stray\.png is in no class folder"),
        (["a/train/x/0.png", "a/full/x/0.png"], "'full', which holds class folders"),
        (["st mary/x/0.png", "st_mary/x/0.png"], "Merge them"),
    ],
)
def test_an_ambiguous_tree_is_refused(tmp_path, names, cause):
    with pytest.raises(UserError, match=cause):
        federation(put(tmp_path, *names))


def test_sites_are_not_mistaken_for_classes_at_a_node(tmp_path):
    class_folders(tmp_path)
    assert open_site(config(tmp_path), "b").classes == ["benign", "malignant"]
    with pytest.raises(UserError, match="holds the sites a, b, and none is 'c'"):
        open_site(config(tmp_path), "c")
    assert open_site(config(tmp_path, layout="folders"), "c").classes == ["a", "b"]


def test_a_walk_finds_images_and_no_junk_or_masks(tmp_path):
    put(tmp_path, "b/2.png", "b/2_mask.png", "a/deep/1.JPG", "._0.png", "0.png")
    expected = [str(tmp_path / name) for name in ("0.png", "a/deep/1.JPG", "b/2.png")]
    assert list(walk(tmp_path, Passed())) == expected
