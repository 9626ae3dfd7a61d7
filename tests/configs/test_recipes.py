"""Each recipe trains for a few steps, pooled and federated, on a generated tree in its data set's layout."""

import json
from dataclasses import replace

import numpy as np
import pytest
from data.trees import pixels, put
from PIL import Image
from support import slow_but

from fedwin import study
from fedwin.configs.command_schema import StudyConfig
from fedwin.configs.compose import compose, group_options, read_arguments
from fedwin.configs.resume import compose_study
from fedwin.configs.schema import RunConfig
from fedwin.workflows.run import run_simulation
from fedwin.workflows.study.design import arm_configs

# The recipes' own networks, sizes and downloads would take minutes each.
BRIEF = [
    "rounds=1",
    "data.image_size=32",
    "model.pretrained=false",
    "min_images=2",
    "workers=1",
    "device=cpu",
]
SMALL = ["model.name=small", "model.args.widths=[8,8,8,8,8]", "data.image_size=64"]


def folders(top, sites, classes, splits=("",)):
    def write(root):
        names = (
            f"{s}/{part}/{c}/{n}.jpg" for s in sites for part in splits for c in classes for n in range(3)
        )
        put(root / top, *names)
        return [f"held_out=[{sites[-1]}]"]

    return write


def camelyon(root):
    rows = [",patient,node,x_coord,y_coord,tumor,slide,center,split"]
    for n in range(18):
        put(root, f"patches/patient_{n:03}_node_0/patch_patient_{n:03}_node_0_x_0_y_0.png")
        rows.append(f"{n},{n:03},0,0,0,{n % 2},{n},{n // 6},0")
    (root / "metadata.csv").write_text("\n".join(rows))
    return ["held_out=[center_2]"]


def cifar(root):
    rng = np.random.default_rng(0)
    for name in ("data_batch_1", "test_batch"):
        np.c_[np.arange(12) % 3, rng.integers(0, 256, (12, 3072))].astype(np.uint8).tofile(
            root / f"{name}.bin"
        )
    (root / "CIFAR-10-C").mkdir()
    np.save(root / "CIFAR-10-C/labels.npy", np.arange(15) % 3)
    np.save(root / "CIFAR-10-C/fog.npy", rng.integers(0, 256, (15, 32, 32, 3), np.uint8))
    return ["num_clients=2", f"evaluate_on={root / 'CIFAR-10-C'}"]


def dofe(root):
    mask = np.full((16, 16, 3), 255, np.uint8)
    mask[4:12, 4:12], mask[6:10, 6:10] = 128, 0
    for name in (
        f"Fundus/Domain{d}/{part}/ROIs/{{}}/{part}{n}.png"
        for d in (1, 2, 3)
        for part in ("train", "test")
        for n in range(5)
    ):
        for kind, values in (("image", pixels(name)), ("mask", mask)):
            (root / name.format(kind)).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(root / name.format(kind))
    (root / "Fundus/Domain2/test_file_list.txt").write_text("notes")
    return ["held_out=[Domain3]"]


def market(root):
    parts = ("bounding_box_train", "query", "bounding_box_test")
    put(root, *(f"{part}/000{p}_c{c}s1_000001_00.jpg" for part in parts for p in (1, 2, 3) for c in (1, 2)))
    return [f"evaluate_on={root}"]


GLAUCOMA = folders("", ["lag", "origa", "refuge"], ["glaucoma", "normal"])
PACS = folders("kfold", ["cartoon", "photo", "sketch"], ["dog", "horse", "house"])
TREES = {
    "win_table1": GLAUCOMA,
    "win_table2": camelyon,
    "win_table4": cifar,
    "win_table5": folders("digits_dg", ["mnist", "svhn", "syn"], "012", ("train", "val")),
    "win_table6": dofe,
    "win_table7": market,
    "win_table8": GLAUCOMA,
    "win_figure4": GLAUCOMA,
    "dcn_table1": PACS,
    "dcn_table2": folders("VLCS", ["CALTECH", "PASCAL", "SUN"], "012", ("train", "crossval", "test")),
    "dcn_table3": folders("office_home", ["art", "clipart", "product"], ["bed", "fan", "mug"]),
    "dcn_table4": PACS,
    "dcn_table5": PACS,
}


@pytest.mark.parametrize("pooled", slow_but([True, False], True), ids=["pooled", "federated"])
@pytest.mark.parametrize("name", group_options("experiment"))
def test_a_recipe_runs(tmp_path, name, pooled):
    (data := tmp_path / "data").mkdir()
    own_network = name == "win_table6" or (name == "dcn_table1" and pooled)
    keys = [f"experiment={name}", f"data.path={data}", *TREES[name](data), *BRIEF, *SMALL * (not own_network)]
    folder = run_simulation(
        compose(RunConfig, [*keys, f"pooled={pooled}", f"out={tmp_path / 'run'}"]), plots=False
    )
    summary = folder.summary()
    assert len(folder.roster().clients) == (1 if pooled else 2)
    assert not any("goes on without" in note for note in summary["notes"])
    if measure := {"win_table4": "partial_error", "win_table7": "mAP"}.get(name):
        found = json.loads((folder.evaluation / "summary.json").read_text())
        assert found["metric"] == measure and 0 <= found["score"] <= 1
    else:
        assert 0 <= summary["unseen_mean"] <= 1


def arms(*arguments):
    configs = arm_configs(
        compose_study(StudyConfig, read_arguments(StudyConfig, ["data.path=x", *arguments]))
    )
    return {name: own[""] for name, own in configs.items()}


@pytest.mark.parametrize("name", group_options("experiment"))
def test_a_recipes_methods_differ_in_the_method_or_an_augmentation_alone(name):
    found = arms(f"experiment={name}").values()
    assert (
        len({repr((one.train, replace(one.data, augment=None), one.model, one.rounds)) for one in found}) == 1
    )
    assert len({repr((one.method, one.select, one.data.augment)) for one in found}) == len(found)
    assert len({repr(one.data.augment) for one in found if one.method.name != "fedavg"}) == 1


def test_your_keys_and_groups_win_over_a_recipe():
    found = arms("experiment=dcn_table1", "model=resnet50", "rounds=3")["dcn"]
    assert (found.model.name, found.rounds, found.method.keep_last) == ("resnet50", 3, 1)
    assert (found.train.optimizer, found.train.lr, found.train.autoencoder_lr) == ("sgd", 0.001, 0.0001)


def test_a_table_is_one_command(tmp_path):
    keys = [
        "experiment=dcn_table4",
        f"data.path={tmp_path / 'data'}",
        *PACS(tmp_path / "data"),
        *BRIEF,
        *SMALL,
    ]
    assert study.main([*keys, "seeds=[0]", "resamples=100", f"out={tmp_path / 'study'}"]) == 0
    table = (tmp_path / "study/tables/unseen_sites.md").read_text()
    assert all(f"| {name} |" in table for name in ("fedavg", "rescaling", "standardisation", "dcn"))
