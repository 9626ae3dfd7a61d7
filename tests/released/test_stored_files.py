import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

import fedwin
from fedwin import migrations, predict, simulate, study
from fedwin.configs.command_schema import StudyConfig
from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.resume import compose_study
from fedwin.configs.schema import RunConfig
from fedwin.data import open_site, split_site
from fedwin.store.run_folder import RunFolder
from fedwin.store.study_folder import StudyFolder
from fedwin.trees import flatten
from fedwin.workflows.study.design import Planner

pytestmark = pytest.mark.usefixtures("released")


def settings(run):
    return flatten(yaml.safe_load(Path(run, "config.yaml").read_text()))


@pytest.mark.parametrize("name", ["fedwin", "fedavg", "segmentation", "fedwin-site"])
def test_a_bundle_predicts_what_it_did(name):
    bundle, _, site = name.partition("-")
    keys = [f"bundle=bundles/{bundle}", "images=images", f"out={name}.csv", "device=cpu"]
    assert predict.main(keys + ["site_state=site"] * bool(site)) == 0
    found, expected = pd.read_csv(f"{name}.csv"), pd.read_csv(f"expected/{name}.csv")
    for column in expected:
        tolerance = 0.002 if column.startswith("area_") else 1e-5
        pd.testing.assert_series_equal(found[column], expected[column], rtol=0, atol=tolerance)
    for mask in expected.get("mask", []):
        assert np.mean(np.array(Image.open(mask)) != np.array(Image.open(f"expected/{mask}"))) <= 0.002


def test_a_segmentation_bundle_gives_the_same_probabilities():
    from fedwin.data import read_image

    bundle = fedwin.load("bundles/segmentation", device="cpu")
    images = np.stack([read_image(Path(f"images/{n}.png"), bundle.preprocessing) for n in (0, 2)])
    expected = np.load("expected/segmentation-probabilities.npy")
    np.testing.assert_allclose(bundle.probabilities(images), expected, atol=1e-5)


def test_an_interrupted_run_trains_only_its_last_two_rounds():
    before, log = settings("interrupted"), Path("interrupted/sites/a/audit.jsonl")
    earlier = log.read_text()
    assert simulate.main(["resume=interrupted", "data.path=data", "device=cpu", "train.graph=false"]) == 0
    assert log.read_text().startswith(earlier)
    added = [json.loads(line) for line in log.read_text().removeprefix(earlier).splitlines()]
    assert [entry["round"] for entry in added if entry["kind"] == "train"] == [2, 3]
    assert {key for key in before if before[key] != settings("interrupted")[key]} == {"data.path", "device"}

    found = json.loads(Path("interrupted/summary.json").read_text())
    for name, site in json.loads(Path("expected/resumed-summary.json").read_text())["sites"].items():
        assert found["sites"][name]["score"] == pytest.approx(site["score"], abs=0.05)
        assert found["sites"][name]["loss"] == pytest.approx(site["loss"], abs=0.1)
    tables = (pd.read_csv(path) for path in ("expected/resumed-metrics.csv", "interrupted/metrics.csv"))
    both = pd.merge(*tables, on=["round", "site", "view", "metric"], how="left")
    np.testing.assert_allclose(both["value_y"], both["value_x"], atol=0.1)


def test_a_stored_run_reads_and_splits_its_images_as_it_did():
    """Now a repeated `lesion_id` is the patient, and copies stay together. Either would change its data."""
    files = sorted(Path("data/a").rglob("*.png"))
    for file in files[1::2]:
        file.write_bytes(files[0].read_bytes())
    rows = [(file, "a", file.parent.name, number // 2) for number, file in enumerate(files)]
    pd.DataFrame(rows, columns=["path", "site", "label", "lesion_id"]).to_csv("rows.csv", index=False)
    for keys, as_released in ((["config=interrupted/config.yaml"], True), ([], False)):
        listed, found = (
            open_site(compose(RunConfig, [*keys, f"data.path={path}"]).data, "a")
            for path in ("rows.csv", "data/a")
        )
        assert (set(listed.table["patient"]) == {""}) is as_released
        copies = {0, *range(1, len(files), 2)}
        assert all(copies & {*side} for side in split_site(found, val_fraction=0.4, seed=0)) is as_released


def test_a_study_reports_the_same_results():
    expected = pd.read_csv("study/results.csv")
    Path("study/results.csv").unlink()
    assert study.main(["resume=study", "report_only=true"]) == 0
    pd.testing.assert_frame_equal(pd.read_csv("study/results.csv")[expected.columns], expected)


def test_a_study_gains_seeds_and_methods_with_its_stored_settings(capsys):
    assert study.main(["resume=study", "seeds=[0,1]", "train.precision=auto"]) == 1
    assert "train.precision was float32, and cannot become auto" in capsys.readouterr().err

    first = {path: path.stat().st_mtime_ns for path in Path("study/runs").rglob("*.*")}
    more = ["seeds=[0,1]", "methods=[fedavg,fedwin,fedbn]", "device=cpu", "train.graph=false"]
    assert study.main(["resume=study", *more]) == 0
    assert {path: path.stat().st_mtime_ns for path in first} == first
    assert len(pd.read_csv("study/results.csv")) == 6
    for method, like in (("fedavg", "fedavg"), ("fedwin", "fedwin"), ("fedbn", "fedavg")):
        old, new = settings(f"study/runs/{like}/d/seed_0"), settings(f"study/runs/{method}/d/seed_1")
        changed = {key for key in old if old[key] != new[key] and (method == like or "method." not in key)}
        assert changed - {"device"} == {"seed", "data.path"}
        assert all(
            new[key] == value
            for key, value in flatten(migrations.AS_RELEASED).items()
            if "graph" not in key and method == like
        )


@pytest.mark.parametrize(
    ("run", "digest"),
    [
        ("interrupted", "46d5b0d28c6f4c4700f86a4a9b2f27ca1b2f1412d1df1f7571c8249befcf996e"),
        ("study/runs/fedavg/d/seed_0", "f9719877521d17c79c140f68429c29f47334d3d549082a3aa03e91c84b3e8b20"),
    ],
)
def test_the_same_settings_have_the_digest_that_a_site_approved(run, digest):
    plan = Plan.of(compose(RunConfig, [f"config={run}/config.yaml"]))
    assert plan.digest() == Plan.from_dict(plan.to_dict(), "the server").digest() == digest


def test_an_added_key_has_its_released_value_only_in_what_was_stored(monkeypatch):
    monkeypatch.setitem(migrations.AS_RELEASED["train"], "graph", False)
    architecture = json.loads(Path("bundles/fedwin/bundle.json").read_text())["architecture"]
    plan = Plan.from_dict(architecture, "a bundle")
    assert plan.train.graph is False
    assert plan.to_dict() == architecture | {"classes": []}
    assert RunFolder(Path("interrupted")).config().train.graph is False
    assert compose(RunConfig, ["config=interrupted/config.yaml"]).train.graph is False
    Path("own.yaml").write_text("rounds: 2")
    assert Plan.of(compose(RunConfig, ["config=own.yaml"])).to_dict()["train"]["graph"] == "auto"


def test_stored_settings_outlast_a_change_of_the_groups_defaults():
    Path("later/method").mkdir(parents=True)
    Path("later/method/fedwin.yaml").write_text("{name: fedwin, keep_last: 1, args: {new: 1}}")
    Path("later/model").mkdir()
    Path("later/model/small.yaml").write_text("# @package _global_\ntrain: {lr: 0.5}")
    run = "study/runs/fedwin/d/seed_0"
    stored = RunFolder(Path(run)).config()
    assert compose(RunConfig, [f"config={run}/config.yaml", "config_dir=later"]) == stored
    config = compose_study(StudyConfig, {"resume": "study", "config_dir": "later"})
    resumed = Planner(config, StudyFolder(Path("study")).design()).configs["fedwin"][""]
    assert (resumed.method, resumed.train) == (stored.method, stored.train)
