from collections import Counter

import numpy as np
import pytest

from fedwin.configs.data_schema import DataConfig
from fedwin.data import Site, split_site
from fedwin.data.listing import Listing, text_table
from fedwin.errors import UserError


def site_of(labels, name="a", **columns):
    paths = [f"{n}.png" for n in range(len(labels))]
    return Site(name, Listing(text_table({"path": paths, "label": list(labels), **columns})), DataConfig())


def split(site, seed=0, fraction=0.2):
    return [side.tolist() for side in split_site(site, val_fraction=fraction, seed=seed)]


def test_each_class_gives_its_share():
    labels = "x" * 80 + "y" * 15 + "z" * 2 + "w"
    train, val = split(site_of(labels))
    assert Counter(labels[row] for row in val) == {"x": 16, "y": 3, "z": 1}
    assert sorted(train + val) == list(range(98))


def test_the_draw_is_keyed_by_seed_and_name():
    labels = "xy" * 30
    assert split(site_of(labels)) == split(site_of(labels))
    assert split(site_of(labels), seed=1) != split(site_of(labels)) != split(site_of(labels, "b"))


@pytest.mark.parametrize("seed", range(10))
def test_a_patient_is_on_one_side(seed):
    rng = np.random.default_rng(seed)
    patients, labels = rng.integers(0, 30, 150).astype(str), rng.choice(["x", "y"], 150, p=[0.8, 0.2])
    train, val = split(site_of(labels.tolist(), patient=patients.tolist()), seed)
    assert not set(patients[train]) & set(patients[val])
    assert set(labels[val]) == set(labels[train]) == {"x", "y"} and 20 <= len(val) <= 40


@pytest.mark.parametrize(
    ("labels", "patients", "sizes"),
    [
        ("x", "1", [1, 0]),
        ("xx", "12", [1, 1]),
        ("xy", "12", [2, 0]),
        ("xxyy", "1111", [4, 0]),
        ("x" * 8, "11112222", [4, 4]),
    ],
)
def test_tiny_sites(labels, patients, sizes):
    assert [len(side) for side in split(site_of(labels, patient=list(patients)))] == sizes


def test_a_given_split_is_kept():
    site = site_of("xxxxxx", split=["train", "val", "test", "", "", ""], patient=list("123234"))
    assert split(site) == [[0, 5], [1, 3]]


def test_validation_comes_from_train_where_only_test_is_given():
    train, val = split(site_of("x" * 15, split=["train"] * 10 + ["test"] * 5))
    assert len(val) == 2 and sorted(train + val) == list(range(10))


def test_no_validation_and_no_training():
    assert split(site_of("xxx"), fraction=0) == [[0, 1, 2], []]
    with pytest.raises(UserError, match="Site a has no training images"):
        split(site_of("xx", split=["test", "val"]))


def test_a_rare_finding_reaches_both_sides():
    table = text_table({"path": [f"{n}.png" for n in range(100)]})
    table = table.assign(common=np.arange(100) % 2, rare=(np.arange(100) < 5).astype(int))
    _, val = split(Site("a", Listing(table), DataConfig(findings=["common", "rare"])))
    assert table["rare"][val].sum() == 1 and len(val) == 20
