from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from data.trees import everything, pixels, put

from fedwin.check import CheckConfig
from fedwin.configs.compose import compose, group_options
from fedwin.data import Preprocessing, open_federation, quick_problems
from fedwin.errors import UserError


def preset(name, *arguments):
    return compose(CheckConfig, [f"data={name}", *arguments]).data


def opened(name, path, num_clients=None, **keys):
    data = replace(preset(name, f"data.path={path}"), **keys)
    return open_federation(data, seed=0, num_clients=num_clients, held_out=[])


@pytest.mark.parametrize("name", group_options("data"))
def test_every_preset_composes(name):
    assert preset(name, "data.path=somewhere").path == "somewhere"


def test_modalities():
    xray, fundus, histology = map(preset, ("xray", "fundus", "histology"))
    assert not (xray.augment.flip or xray.augment.vertical_flip) and xray.augment.rotation < 15
    assert Preprocessing.of(xray) == Preprocessing(224, "pad", greyscale=True)
    assert Preprocessing.of(fundus) == Preprocessing(128, "pad", trim_border=True)
    assert (
        histology.augment.vertical_flip and preset("camelyon17", "data.path=x").augment == histology.augment
    )


@pytest.mark.parametrize(
    "argument",
    [
        "data.image_size=2",
        "data.fit=zoom",
        "data.val_fraction=1",
        "data.augment.crop=0",
        "data.augment.hue=nan",
        "data.synthetic.min_images=999",
        "data.columns.age=Age",
        "data.label_map.a.1=[x]",
        "data.label_map.1=true",
        "data.layout=pacs",
    ],
)
def test_an_impossible_value_is_named(argument):
    with pytest.raises(UserError, match=argument.partition("=")[0]):
        preset("default", argument)


def test_camelyon17(tmp_path):
    root = tmp_path / "camelyon17_v1.0"
    first = "patches/patient_004_node_4/patch_patient_004_node_4_x_3328_y_21792.png"
    second = "patches/patient_022_node_0/patch_patient_022_node_0_x_0_y_96.png"
    (put(root, first, second) / "metadata.csv").write_text(
        ",patient,node,x_coord,y_coord,tumor,slide,center,split\n0,004,4,3328,21792,1,0,0,0\n1,22,0,0,96,0,12,1,1\n"
    )
    assert everything(opened("camelyon17", tmp_path), root) == {
        "center_0": [(first, "tumor", "004", "train")],
        "center_1": [(second, "normal", "022", "val")],
    }
    (root / second).unlink()
    with pytest.raises(UserError, match=r"metadata\.csv, row 3: the file .* is missing"):
        opened("camelyon17", root)


@pytest.mark.parametrize(("prefix", "first"), [("", 1), ("/home/someone/PACS/kfold/", 0)])
def test_pacs_with_its_lists(tmp_path, prefix, first):
    images, lists = tmp_path / "pacs/images", tmp_path / "pacs/splits"
    put(images, "photo/dog/1.jpg", "photo/person/2.jpg", "photo/dog/3.jpg", "photo/dog/unlisted.jpg")
    train = f"{prefix}photo/dog/1.jpg {first}\n{prefix}photo/person/2.jpg {first + 6}\n"
    crossval = f"{prefix}photo/dog/3.jpg {first}\n"
    lists.mkdir()
    for name, text in {"train": train, "crossval": crossval, "test": train + crossval}.items():
        (lists / f"photo_{name}_kfold.txt").write_text(text)
    expected = [("photo/dog/1.jpg", "dog", "", "train"), ("photo/dog/3.jpg", "dog", "", "val")]
    for path in (tmp_path, images):
        assert everything(opened("pacs", path), images) == {
            "photo": [*expected, ("photo/person/2.jpg", "person", "", "train")]
        }
    (lists / "photo_crossval_kfold.txt").write_text("photo/dog/3.jpg 4\n")
    with pytest.raises(UserError, match=r"crossval_kfold\.txt has labels that disagree.*row 1"):
        opened("pacs", tmp_path)
    (lists / "photo_crossval_kfold.txt").write_text("")
    with pytest.raises(UserError, match=r"crossval_kfold\.txt.* no rows"):
        opened("pacs", tmp_path)


@pytest.mark.parametrize(
    ("name", "files", "expected"),
    [
        ("pacs", ["kfold/photo/dog/1.jpg", "kfold/sketch/dog/1.png"], {"photo": ["dog"], "sketch": ["dog"]}),
        ("vlcs", ["VLCS/SUN09/car/1.jpg", "VLCS/LabelMe/dog/1.jpg"], {"LabelMe": ["dog"], "SUN09": ["car"]}),
        (
            "vlcs",
            [f"VLCS/SUN/{part}/0/1.jpg" for part in ("train", "crossval", "test", "full")]
            + ["VLCS/PASCAL/full/4/1.jpg"],
            {"PASCAL": ["4 train"], "SUN": ["0 val", "0 test", "0 train"]},
        ),
        (
            "office_home",
            [
                f"OfficeHomeDataset_10072016/{domain}/Alarm_Clock/00001.jpg"
                for domain in ("Art", "Real World")
            ],
            {"art": ["Alarm_Clock"], "real_world": ["Alarm_Clock"]},
        ),
        (
            "office_home",
            [f"office_home_dg/real_world/{part}/Bed/1.jpg" for part in ("train", "val")],
            {"real_world": ["Bed train", "Bed val"]},
        ),
        (
            "digits_dg",
            [
                "digits_dg/mnist_m/train/0/1.jpg",
                "digits_dg/mnist_m/val/9/1.jpg",
                "digits_dg/syn/train/3/1.jpg",
            ],
            {"mnist_m": ["0 train", "9 val"], "syn": ["3 train"]},
        ),
    ],
)
def test_folder_layouts(tmp_path, name, files, expected):
    put(tmp_path, *files)
    for path in (tmp_path, tmp_path / files[0].split("/")[0]):
        federation = opened(name, path)
        found = everything(federation, tmp_path)
        assert {site: [f"{row[1]} {row[3]}".strip() for row in found[site]] for site in found} == expected
        assert any("`full`" in note for note in quick_problems(federation)) == ("SUN" in expected)


def write_medmnist(path, images, labels):
    parts = {"train": slice(0, 8), "val": slice(8, 10), "test": slice(10, 12)}
    arrays = {"images": images, "labels": labels}
    np.savez_compressed(
        path, **{f"{part}_{kind}": arrays[kind][parts[part]] for part in parts for kind in arrays}
    )
    return path


@pytest.mark.parametrize("colour", [True, False])
def test_medmnist(tmp_path, colour):
    images = np.stack(
        [pixels(n, 28) if colour else np.dstack([pixels(n, 28)[..., 0]] * 3) for n in range(12)]
    )
    labels = np.arange(12, dtype=np.uint8)[:, None]
    file = write_medmnist(tmp_path / "bloodmnist.npz", images if colour else images[..., 0], labels)
    federation = opened("medmnist", file, num_clients=2, decode_threads=2)
    assert {name: len(site) for name, site in federation.train.items()} == {
        "bloodmnist.1": 6,
        "bloodmnist.2": 6,
    }
    for site in federation.train.values():
        assert np.array_equal(site.images(Preprocessing(28)), images[site.table["label"].astype(int)])
        assert list(site.table["split"]) == ["test", *["train"] * 4, "val"]


def test_medmnist_with_findings_and_what_is_refused(tmp_path):
    file = write_medmnist(
        tmp_path / "chestmnist.npz", np.zeros((12, 28, 28), np.uint8), np.eye(12, 2, dtype=int)
    )
    table = opened("medmnist", tmp_path, findings=["mass", "edema"]).train["chestmnist"].table
    assert table.loc[table["split"] == "train", ["mass", "edema"]].values.tolist()[:3] == [
        [1, 0],
        [0, 1],
        [0, 0],
    ]
    with pytest.raises(UserError, match=r"2 columns.*data\.findings"):
        opened("medmnist", file)
    with pytest.raises(UserError, match="not uint8 2D images"):
        opened("medmnist", write_medmnist(file, np.zeros((12, 8, 8, 8), np.uint8), np.zeros((12, 1))))
    with pytest.raises(UserError, match="plain numbers"):
        opened("medmnist", write_medmnist(file, np.zeros((12, 8, 8), object), np.zeros((12, 1))))
    np.savez(file, other=[1])
    with pytest.raises(UserError, match="no array train_images"):
        opened("medmnist", file)


def test_the_docs_name_every_preset():
    page = (Path(__file__).parents[2] / "docs" / "data.md").read_text(encoding="utf-8")
    assert [name for name in set(group_options("data")) - {"default"} if f"`{name}`" not in page] == []
