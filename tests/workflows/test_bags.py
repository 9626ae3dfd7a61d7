"""Bags: one label for a slide of which only some tiles show the finding."""

import math
import shutil
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from private_node import Node

import fedwin
from benchmarks.bags import draw_slides
from fedwin import evaluate, export, predict
from fedwin.configs.compose import compose
from fedwin.configs.data_schema import DataConfig
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.data import Preprocessing, open_federation, open_site, split_site
from fedwin.errors import UserError
from fedwin.federation.protocol import DESCRIBE
from fedwin.probes.bags import statistics_of
from fedwin.tasks.attention import Attention

SMALL = ["held_out=[new]", "workers=1", "device=cpu", "min_images=2"]
SMALL += ["data.image_size=24", "model.args.widths=[8,8,12]"]


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """Three sites of eight slides, of ten tiles each."""
    return draw_slides(tmp_path_factory.mktemp("slides"), 8, 10, ("a", "b", "new"))


@pytest.fixture(scope="module")
def run(manifest, backbone, tmp_path_factory):
    keys = f"data.path={manifest} data.columns.bag=slide method=fedwin_plus probe.model={backbone} rounds=2"
    return fedwin.run(*SMALL, *keys.split(), "example_images=2", out=tmp_path_factory.mktemp("run")).folder


def changed(manifest, tmp_path, change):
    """Data keys for a copy of the manifest, which `change` has edited in place."""
    table = pd.read_csv(manifest, dtype=str)
    change(table)
    table.to_csv(tmp_path / "changed.csv", index=False)
    path, root = str(tmp_path / "changed.csv"), str(manifest.parent)
    return DataConfig(path=path, image_root=root, columns={"bag": "slide"}, bags=True, image_size=24)


def test_attention_weighs_a_picture_by_its_odds_of_a_finding():
    logits = torch.tensor([[0, math.log(3)], [0, 0]])
    assert Attention("classification", 0).pooled(logits)[0].tolist() == pytest.approx([0, 0.75 * math.log(3)])
    assert Attention("classification", 1).weights(logits)[:, 0].tolist() == pytest.approx([0.25, 0.75])
    assert Attention("multilabel", 0).weights(logits).flatten().tolist() == pytest.approx(
        [0.5, 0.75, 0.5, 0.25]
    )
    assert Attention("regression", 0).pooled(torch.tensor([[1.0], [5.0]])).item() == 3
    assert Attention("ordinal", 0).weights(5 * torch.eye(3))[:, 0].argsort().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("classes", "positive", "normal"),
    [
        (["cancer", "normal"], None, 1),
        (["x", "y"], "x", 1),
        (["luad", "lusc", "normal"], None, 2),
    ],
)
def test_which_class_is_normal(classes, positive, normal):
    assert Attention.of(Plan(classes=classes, data=DataConfig(positive_class=positive))).normal == normal


def test_names_that_show_no_normal_class_must_be_put_in_order():
    with pytest.raises(UserError, match=r"first in data\.classes"):
        Attention.of(Plan(classes=["x", "y", "z"]))
    assert Attention.of(Plan(classes=["z", "x", "y"], data=DataConfig(classes=["z", "x", "y"]))).normal == 0


def test_the_probes_statistics_do_not_depend_on_the_chunks():
    found = statistics_of([torch.tensor([[1.0], [1.0], [-7.0]]), torch.tensor([[1.0]])])
    assert [one.item() for one in found] == pytest.approx([12**0.5, 1, -1])


def test_a_bag_is_one_row_from_a_manifest_or_from_folders(manifest, tmp_path):
    data = changed(manifest, tmp_path, lambda table: None)
    for site in open_site(data, "a"), open_site(DataConfig(path=str(manifest.parent), bags=True), "a"):
        assert site.counts() == {"normal": 4, "tumour": 4}
        assert [*map(len, split_site(site, val_fraction=0.25, seed=0))] == [6, 2]
    parts = open_federation(data, seed=0, num_clients=4, held_out=["new"]).train.values()
    for part in parts:
        bags = part.images(Preprocessing.of(data))
        owners = [{*part.pictures.table["bag"].iloc[rows]} for rows in bags.members]
        assert owners == [{name} for name in part.table["bag"]] and len(bags.pictures) == 40


@pytest.mark.parametrize(
    ("column", "others", "value", "said"),
    [
        ("label", None, "tumour", "the bag 'a00' must have one label, and has 'normal' .* and 'tumour'"),
        ("patient", "p1", "p2", "the bag 'a00' must have one patient"),
        ("split", "train", "test", "the bag 'a00' must have one split"),
        ("slide", None, "", "the bag is blank"),
    ],
)
def test_a_bag_that_disagrees_with_itself_is_an_error(manifest, tmp_path, column, others, value, said):
    def change(table):
        if others:
            table[column] = others
        table.loc[3, column] = value

    with pytest.raises(UserError, match=said):
        open_site(changed(manifest, tmp_path, change), "a")


def test_an_unreadable_picture_stops_a_run_or_is_skipped_alone(manifest, tmp_path):
    shutil.copytree(manifest.parent / "a", tmp_path / "a")
    (tmp_path / "a/normal/a00/0000.png").write_bytes(b"no picture")
    data = DataConfig(path=str(tmp_path / "a"), bags=True)
    with pytest.raises(UserError, match=r"0000\.png"):
        open_site(data, "a").images(Preprocessing.of(data))
    data.skip_bad = True
    site = open_site(data, "a")
    assert [*map(len, site.images(Preprocessing.of(data)).members)] == [9] + [10] * 7
    assert site.skipped == 1 and len(site.described()) == 8


def test_without_bags_a_slide_still_stays_on_one_side(manifest):
    site = open_site(DataConfig(path=str(manifest), columns={"bag": "slide"}), "a")
    assert len(site) == 80 and site.table["patient"].nunique() == 8


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("method=tent", "adapts"),
        ("task=segmentation", "neither masks"),
        ("method=win privacy.epsilon=3", "DP-SGD"),
    ],
)
def test_what_cannot_serve_bags_is_refused_at_the_start(keys, said):
    with pytest.raises(UserError, match=said):
        compose(RunConfig, ["data.columns.bag=slide", *keys.split()])


def test_a_node_counts_bags_when_the_server_asks_for_them(manifest, tmp_path):
    plan = Plan.of(compose(RunConfig, ["data.bags=true", "method=fedavg"]), ["normal", "tumour"])
    node = Node(tmp_path / "node", manifest.parent / "a", plan)
    assert node.ask(DESCRIBE) == "min_train_images"  # though it has 80 pictures
    node.agrees(min_train_images=6)
    facts = node.ask(DESCRIBE).header.sites["a"]
    assert (facts.train_images, facts.validation_images) == (6, 2)
    assert "bags" not in Plan().to_dict()["data"]


def test_the_run_evaluate_and_predict_agree_on_each_bag(run, manifest, tmp_path):
    own = pd.read_csv(run / "sites/new/scores.csv").set_index("bag")["p_tumour"]
    assert len(own) == 8 and "count of bags" in (run / "report.html").read_text()
    assert "on their validation bags" in (run / "report.html").read_text()
    common = [f"bundle={run / 'model'}", "site=new", "data.columns.bag=slide", "batch_size=3"]
    assert evaluate.main([*common, f"data.path={manifest}", f"out={tmp_path / 'scored'}"]) == 0
    assert predict.main([*common, f"images={manifest}", f"out={tmp_path / 'listed.csv'}"]) == 0
    assert (
        predict.main([common[0], f"images={manifest.parent / 'new'}", f"out={tmp_path / 'folders.csv'}"]) == 0
    )
    for name in ("scored/scores.csv", "listed.csv", "folders.csv"):
        assert pd.read_csv(tmp_path / name)["p_tumour"].tolist() == pytest.approx(own.tolist(), abs=1e-3)
    listed = pd.read_csv(tmp_path / "listed.csv")
    assert listed["path"].tolist() == own.index.tolist() and {*listed["pictures"]} == {10}
    assert (tmp_path / "listed.html").read_text().count("data:image/jpeg") == 8


def test_a_bag_with_an_unreadable_picture_gets_no_prediction(run, manifest, tmp_path):
    shutil.copytree(manifest.parent / "new/normal", tmp_path / "in")
    (tmp_path / "in/new02/0004.png").write_bytes(b"no picture")
    assert (
        predict.main([f"bundle={run / 'model'}", f"images={tmp_path / 'in'}", f"out={tmp_path / 'p.csv'}"])
        == 0
    )
    status = pd.read_csv(tmp_path / "p.csv")["status"]
    assert (status == "ok").tolist() == [True, False, True, True] and "0004.png" in status[1]


def test_commands_say_what_a_model_of_bags_needs(run, manifest, tmp_path, capsys):
    common = [f"bundle={run / 'model'}", f"out={tmp_path / 'out'}"]
    for command, keys, said in [
        (predict, [f"images={manifest}"], "data.columns.bag"),
        (predict, [f"images={manifest.parent}", "explain=true"], "Grad-CAM"),
        (evaluate, [f"data.path={manifest}", "site=new"], "data.columns.bag"),
        (export, [], "ONNX"),
    ]:
        assert command.main([*common, *keys]) != 0
        assert said in capsys.readouterr().err


def test_memory_follows_the_batch(run):
    bundle, picture, sizes, peaks = fedwin.load(run / "model"), np.zeros((24, 24, 3), np.uint8), [], []
    bundle.probed.backbone.network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    bundle.predict_bag([picture])
    for count in (64, 384):
        tracemalloc.start()
        bundle.predict_bag([picture] * count, batch_size=32)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert max(sizes) == 32 and peaks[1] - peaks[0] < 320 * picture.nbytes / 2


def test_private_probes_protect_bags(manifest, backbone, tmp_path):
    keys = f"data.path={manifest} data.columns.bag=slide method=probe probe.model={backbone}"
    keys += " privacy.epsilon=1000"  # more noise can drown the counts of so few bags
    folder = fedwin.run(*SMALL, *keys.split(), out=tmp_path).folder
    assert len(pd.read_csv(folder / "sites/new/scores.csv")) == 8


@pytest.mark.slow
def test_findings_in_bags_in_a_study(manifest, tmp_path):
    def change(table):
        table["dark"], table["odd"] = (table.pop("label") == "tumour") * 1, table["slide"].str[-1] > "3"

    data = changed(manifest, tmp_path, change)
    keys = f"data.path={data.path} data.image_root={data.image_root} data.columns.bag=slide task=multilabel"
    keys += " data.findings=[dark,odd] methods=[scaffold] seeds=[0] rounds=1"
    fedwin.run_study(*SMALL, *keys.split(), out=tmp_path / "study")
    assert "count of bags" in (tmp_path / "study/report.html").read_text()


@pytest.mark.slow
def test_the_network_finds_the_one_tile_in_ten(manifest, tmp_path):
    keys = f"data.path={manifest} data.columns.bag=slide method=fedavg rounds=20"
    bundle = fedwin.load(fedwin.run(*SMALL, *keys.split(), out=tmp_path).folder / "model")
    for slide in (manifest.parent / "new/tumour").iterdir():
        tiles = sorted(slide.iterdir())
        assert "lesion" in tiles[bundle.predict_bag(tiles).counted_most[0]].name
