"""Dealing one folder out to sites, with `data.partition`."""

import json
import shutil
from collections import Counter

import pandas as pd
import pytest
from support import write_sites

import fedwin
from fedwin import check
from fedwin.configs.data_schema import DataConfig
from fedwin.data import open_federation, open_site
from fedwin.errors import UserError

SHORT = ["rounds=1", "workers=1", "data.image_size=16", "model.args.widths=[8,8,8]"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("one"), {"all": dict.fromkeys("abcd", 50)}) / "all"


def deal(path, clients, partition="iid", seed=0, held_out=(), **keys):
    data = DataConfig(path=str(path), partition=partition, image_size=16, **keys)
    found = open_federation(data, seed=seed, num_clients=clients, held_out=[*held_out])
    assert [*found.unseen] == ["test"]
    return {name: site.table for name, site in (found.train | found.unseen).items()}


def paths(tables):
    return {name: [*table["path"]] for name, table in tables.items()}


def manifest(folder, path, **columns):
    files = sorted(folder.glob("*/*.png"))
    pd.DataFrame({"path": files, "label": [file.parent.name for file in files], **columns}).to_csv(
        path, index=False
    )
    return path


def test_iid_sites_are_alike_and_a_fifth_is_held_out(folder):
    tables = deal(folder, 4)
    assert [*tables] == ["client_1", "client_2", "client_3", "client_4", "test"]
    assert all(Counter(table["label"]) == dict.fromkeys("abcd", 10) for table in tables.values())
    assert len({path for table in tables.values() for path in table["path"]}) == 200


def test_alpha_sets_the_skew_and_no_site_is_tiny(folder):
    def commonest_share(alpha):
        *sites, _ = deal(folder, 5, "dirichlet", alpha=alpha).values()
        assert min(map(len, sites)) >= 16 and sum(map(len, sites)) == 160
        return sum(site["label"].value_counts().max() for site in sites) / 160

    assert commonest_share(0.01) > 0.6 and commonest_share(100_000) == 0.25


def test_only_the_partitions_own_seed_changes_the_test_site(folder):
    first = paths(deal(folder, 4))
    assert paths(deal(folder, 4, seed=1)) == first
    assert paths(deal(folder, 7, "dirichlet"))["test"] == first["test"]
    assert paths(deal(folder, 4, partition_seed=1))["test"] != first["test"]


@pytest.mark.parametrize("partition", ["iid", "dirichlet"])
def test_patients_and_copies_stay_whole(folder, tmp_path, partition):
    folder = shutil.copytree(folder, tmp_path / "images")
    for number in range(10):
        shutil.copy(folder / f"a/scan{number}.png", folder / f"a/scan{number + 30}.png")
    path = manifest(folder, tmp_path / "m.csv", patient=[f"p{row % 100 // 2}" for row in range(200)])
    rows = pd.concat(table.assign(site=name) for name, table in deal(path, 4, partition).items())
    assert len(rows) == 200 and (rows.groupby("patient")["site"].nunique() == 1).all()
    at = dict(zip(rows["path"], rows["site"], strict=True))
    assert all(at[f"{folder}/a/scan{n}.png"] == at[f"{folder}/a/scan{n + 30}.png"] for n in range(10))


def test_a_given_split_is_kept(folder, tmp_path):
    path = manifest(folder, tmp_path / "m.csv", split=(["train"] * 7 + ["val"] * 2 + ["test"]) * 20)
    *sites, test = deal(path, 3, "dirichlet").values()
    assert {*test["path"]} == {*pd.read_csv(path).query("split == 'test'")["path"]}
    assert Counter(pd.concat(sites)["split"]) == {"train": 140, "val": 40}


def test_a_mistake_is_named(folder, tmp_path):
    with pytest.raises(UserError, match="more than the 160 patients"):
        deal(folder, 161)
    with pytest.raises(UserError, match="Leave held_out out"):
        deal(folder, 2, held_out=["client_1"])
    with pytest.raises(UserError, match=r"add data\.partition=iid"):
        deal(folder, 2, None)
    with pytest.raises(UserError, match="holds north, south"):
        deal(manifest(folder, tmp_path / "m.csv", site=["north", "south"] * 100), 2)
    with pytest.raises(UserError, match="for a simulation or a study"):
        open_site(DataConfig(path=str(folder), partition="iid"), "north")
    with pytest.raises(UserError, match="needs num_clients"):
        fedwin.run(f"data.path={folder}", "data.partition=iid", method="fedavg")
    with pytest.raises(UserError, match="deepall"):
        fedwin.run_study(f"data.path={folder}", "data.partition=iid", num_clients=2, methods="deepall")


def test_check_shows_the_deal_and_a_file_that_cannot_be_read(folder, tmp_path, capsys):
    folder = shutil.copytree(folder, tmp_path / "images")
    (folder / "a/broken.png").write_text("no image")
    assert check.main([f"data.path={folder}", "data.partition=iid", "num_clients=4", "format=json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [site["images"] for site in report["sites"].values()] == [40] * 5
    assert ["broken.png" in problem for problem in report["problems"]] == [True]
    assert "not real hospitals" in report["notes"][0]


def test_a_study_of_skewed_sites_scores_the_test_site_and_says_that_they_are_dealt(folder, tmp_path):
    keys = [f"data.path={folder}", "data.partition=dirichlet", "data.alpha=0.01", "num_clients=4", *SHORT]
    study = fedwin.run_study(*keys, methods=["fedavg", "pooled"], seeds=[0], resamples=100, out=tmp_path)
    assert [*study.results["held_out"]] == ["test", "test"] and study.results["score"].notna().all()
    assert study.run("fedavg", "test").summary["sites"]["test"]["images"] == 40
    assert "not real hospitals" in (tmp_path / "report.html").read_text()


def test_numbers_that_are_dealt_out_are_no_classes(folder, tmp_path):
    files = sorted(folder.glob("*/*.png"))
    pd.DataFrame({"path": files, "label": [n / 8 for n in range(200)]}).to_csv(
        tmp_path / "m.csv", index=False
    )
    data = DataConfig(path=str(tmp_path / "m.csv"), partition="iid", image_size=16, label_kind="numbers")
    sites = open_federation(data, seed=0, num_clients=2, held_out=[]).train
    assert [site.classes for site in sites.values()] == [[], []]
