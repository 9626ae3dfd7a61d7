import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from data.trees import class_folders, config, federation, pixels, put, rows, write_manifest

from fedwin.data import (
    Preprocessing,
    default_positive,
    match_classes,
    merge_classes,
    open_site,
    quick_problems,
    read_image,
    split_site,
)
from fedwin.errors import UserError

AS_IS = Preprocessing(16)


def test_a_site_is_the_same_however_it_is_reached(tmp_path):
    root = class_folders(tmp_path / "data", each=12)
    found = [federation(root).train["b"], open_site(config(root / "b"), "b")]
    listed = [f"{path},b,{label}" for path, label in reversed(rows(found[0], root, "label"))]
    found.append(
        open_site(config(write_manifest(root, "path,site,label", "a/benign/0.png,a,x", *listed)), "b")
    )
    write_manifest(root / "b", "path,label", *(line[2:].replace(",b,", ",") for line in listed))
    found.append(open_site(config(root / "b"), "b"))
    assert all(site.table.equals(found[0].table) for site in found)
    assert len({site.fingerprint() for site in found}) == 1
    assert len({tuple(split_site(site, val_fraction=0.2, seed=1)[1]) for site in found}) == 1


def test_the_fingerprint_follows_the_data_and_not_the_place(tmp_path):
    def fingerprint(root):
        return federation(root).train["a"].fingerprint()

    original = fingerprint(class_folders(tmp_path / "one"))
    copy = shutil.copytree(tmp_path / "one", tmp_path / "two", copy_function=shutil.copyfile)
    assert fingerprint(copy) == original
    (copy / "a/benign/0.png").rename(copy / "a/malignant/9.png")
    (tmp_path / "one/a/benign/0.png").write_bytes(b"other")
    assert len({original, fingerprint(copy), fingerprint(tmp_path / "one")}) == 3


def test_unreadable_images_stop_a_run_or_leave_table_and_pixels_in_line(tmp_path):
    class_folders(tmp_path)
    for name in ("a/benign/1.png", "a/malignant/0.png"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:100])
    with pytest.raises(UserError, match=r"(?s)skip_bad.*benign.1\.png.*truncated.*malignant.0\.png"):
        federation(tmp_path).train["a"].images(AS_IS)
    site = federation(tmp_path, skip_bad=True).train["a"]
    assert (len(site), site.skipped) == (4, 2)
    assert np.array_equal(site.images(AS_IS), [pixels(path) for (path,) in rows(site, tmp_path)])
    put(tmp_path, "a/benign/1.png")
    small = Preprocessing(8)
    assert np.array_equal(site.images(small), [read_image(path, small) for path in site.table["path"]])


def test_a_site_travels_to_another_process_without_its_pixels(tmp_path):
    site, large = federation(class_folders(tmp_path)).train["a"], Preprocessing(128)
    images = site.images(large)
    assert len(pickle.dumps(site)) < images.nbytes / 10
    assert np.array_equal(pickle.loads(pickle.dumps(site)).images(large), images)


def test_choosing_sites(tmp_path):
    class_folders(tmp_path, "abcd", each=1)
    opened = federation(tmp_path, held_out=["C"], sites=["c", "b", "a"])
    assert (list(opened.train), list(opened.unseen)) == (["a", "b"], ["c"])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"held_out": ["x"]}, "held_out names x, but the sites are a, b"),
        ({"sites": ["x"]}, "data.sites names x"),
        ({"held_out": ["a", "b"]}, "every site"),
        ({"num_clients": 1}, "Name the sites"),
        ({"num_clients": 13}, "more than the 12 patients"),
        ({"label_map": {"a": {"benign": None, "malignant": None}}}, "Site a has no usable image"),
    ],
)
def test_impossible_federations(tmp_path, keys, cause):
    with pytest.raises(UserError, match=cause):
        federation(class_folders(tmp_path), **keys)


def test_more_clients_than_sites_divides_them_by_patient(tmp_path):
    sites = "a" * 24 + "b" * 8 + "c" * 4
    put(tmp_path, *(f"{n}.png" for n in range(36)))
    lines = (f"{n}.png,{site},{n // 2 % 2},p{n // 2}" for n, site in enumerate(sites))
    opened = federation(
        write_manifest(tmp_path, "path,site,label,patient", *lines), num_clients=4, held_out="c"
    )
    assert {name: len(site) for name, site in opened.train.items()} == {"a.1": 8, "a.2": 8, "a.3": 8, "b": 8}
    assert len({patient for site in opened.train.values() for patient in site.table["patient"]}) == 16
    for site in opened.train.values():
        assert site.table["patient"].nunique() == 4 and site.classes == ["0", "1"]
        assert np.array_equal(site.images(AS_IS), [pixels(path) for (path,) in rows(site, tmp_path)])


def test_a_held_out_site_changes_nothing_at_a_training_site(tmp_path):
    put(tmp_path, *(f"{n}.png" for n in range(9)))
    training = ["path,site,label", "0.png,a,Benign", "1.png,a,benign/other", "2.png,a,Malignant"]
    tables = []
    for unseen in (
        ["3.png,z,x"],
        ["0.png,z,other", "gone.png,z,x", *(f"{n}.png,z,BENIGN" for n in range(3, 9))],
    ):
        opened = federation(write_manifest(tmp_path, *training, *unseen), held_out="z", skip_bad=True)
        tables.append(opened.train["a"].table)
    assert tables[0].equals(tables[1]) and len(tables[0]) == 3


def test_quick_problems(tmp_path):
    write_manifest(
        put(tmp_path, *(f"{n}.png" for n in range(6))),
        "path,site,label,patient,split",
        *("0.png,a,x,p1,train", "1.png,a,rare,p1,val", "2.png,a,NA,p2,", "3.png,b,X,p2,", "0.png,c,new,p3,"),
    )
    found = "\n".join(quick_problems(federation(tmp_path, held_out="c")))
    for text in (
        "a: a patient is in two splits",
        "A patient is at both a and b",
        "rare is only at a",
        "c: no training site has the class new",
        "The same file is listed at a and c",
        "b: every image is X",
    ):
        assert text in found
    assert "class x is only" not in found.lower() and "p1" not in found and "p2" not in found


def test_classes():
    lists = [["Malignant", "benign"], ["malignant", "Benign "], ["Malignant", "benign", "10", "2.0"]]
    assert merge_classes(lists) == merge_classes(lists[::-1]) == ["2", "10", "benign", "Malignant"]
    assert match_classes(["MALIGNANT ", "2", "ER-", ""], ["2", "ER+", "Malignant"]).tolist() == [2, 0, -1, -1]


@pytest.mark.parametrize(
    "classes",
    ["glaucoma normal", "1 0", "Glaucoma Non-Glaucoma", "DR No_DR", "yes no", "nodule none"],
)
def test_default_positive(classes):
    assert default_positive(sorted(classes.split())) == classes.split()[0]


def test_real_folders_and_their_manifest_agree(real_data):
    listed, walked = (federation(real_data("wbc"), layout=layout) for layout in ("auto", "folders"))
    assert [len(site) for site in listed.train.values()] == [700, 315, 97, 295]
    assert all(site.table.equals(walked.train[name].table) for name, site in listed.train.items())
    assert quick_problems(listed) == []


def test_importing_stays_light():
    heavy = {"pydicom", "imagecodecs", "openpyxl", "sklearn", "scipy", "matplotlib", "torchvision", "flwr"}
    code = f"import sys, fedwin.data; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
