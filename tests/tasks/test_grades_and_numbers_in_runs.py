"""Grades and numbers through the commands. An image's brightness is its label."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import cohen_kappa_score, r2_score

import fedwin
from fedwin import check, evaluate, export, predict, provision
from fedwin.clients.audit import read_audit
from fedwin.clients.folder import SiteFolder
from fedwin.clients.policy import POLICY, Policy
from fedwin.clients.setup import Setup
from fedwin.configs.command_schema import NodeConfig
from fedwin.configs.compose import compose
from fedwin.configs.data_schema import DataConfig
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.data import open_site, split_site
from fedwin.errors import UserError
from fedwin.federation.classes import scale_at
from fedwin.runtime.grid import SimulationGrid
from fedwin.runtime.grpc.vouching import certify_simulated
from fedwin.runtime.pool import Pool, Worker
from fedwin.store.run_folder import Roster, RunFolder
from fedwin.strategies import rounds
from fedwin.strategies.attendance import Attendance
from fedwin.workflows import node
from fedwin.workflows.dry_run import dry_run
from fedwin.workflows.export import open_session

LEVELS = {"a": (0, 0.75), "b": (0.25, 0.75), "c": (0.25, 1), "new": (0, 1)}  # so a alone has 8, and c 11
COLUMNS = {"ordinal": "grade", "regression": "age"}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """It is saved as a German spreadsheet does. The held-out site's ages are 100 more."""
    root, rng, rows = tmp_path_factory.mktemp("levels"), np.random.default_rng(0), []
    for site, (low, high) in LEVELS.items():
        for number, level in enumerate(rng.uniform(low, high, 36)):
            pixels = rng.normal(40 + 170 * level, 6, (16, 16, 3)).astype(np.uint8)
            Image.fromarray(pixels).save(root / f"{site}{number}.png")
            age = round(20 + 60 * level + 100 * (site == "new"), 3)
            rows.append([f"{site}{number}.png", site, age, 8.0 + int(4 * level)])
    table = pd.DataFrame(rows, columns=["path", "site", "age", "grade"])
    table.assign(age=table["age"] + 1e-4).round(4).to_csv(root / "m.csv", sep=";", decimal=",", index=False)
    return root / "m.csv"


@pytest.fixture(scope="module")
def keys(manifest, backbone):
    def of(task):
        small = "rounds=1 workers=1 device=cpu data.image_size=16 data.val_fraction=0.35"
        data = f"data.path={manifest} data.columns.label={COLUMNS[task]} probe.model={backbone}"
        return f"task={task} {data} {small} model.args.widths=[8,8,8]".split()

    return of


@pytest.fixture(scope="module")
def runs(keys, tmp_path_factory):
    more = "method=fedwin_plus", "held_out=[new]", "example_images=1"
    return {
        task: fedwin.run(*keys(task), *more, out=tmp_path_factory.mktemp(task)).folder for task in COLUMNS
    }


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def test_grades_that_sites_lack_are_learnt_in_their_order(runs):
    summary, own = summary_of(runs["ordinal"]), pd.read_csv(runs["ordinal"] / "sites/new/scores.csv")
    assert (summary["metric"], summary["classes"]) == ("kappa", ["8", "9", "10", "11"])
    kappa = cohen_kappa_score(own["label"], own["prediction"], labels=range(8, 12), weights="quadratic")
    assert summary["unseen_mean"] == pytest.approx(kappa) and kappa > 0.7
    assert "Confusion matrices" in (runs["ordinal"] / "report.html").read_text()


def test_a_number_is_learnt_on_the_training_sites_scale(runs):
    folder = runs["regression"]
    summary, own = summary_of(folder), pd.read_csv(folder / "sites/new/scores.csv")
    assert summary["metric"] == "r2" and summary["train_mean"] > 0.5
    assert summary["unseen_mean"] == pytest.approx(r2_score(own["label"], own["prediction"]), rel=1e-5)
    assert summary["unseen_mean"] < -10 and summary["sites"]["new"]["metrics"]["mae"] == pytest.approx(
        100, abs=8
    )
    scale = json.loads((folder / "model/bundle.json").read_text())["architecture"]["label_scale"]
    assert scale == pytest.approx({"mean": 50, "deviation": 14}, abs=3)
    report = (folder / "report.html").read_text()
    assert "Bland-Altman" in report and "ROC curves" not in report


@pytest.mark.parametrize("task", COLUMNS)
def test_predict_and_evaluate_repeat_the_run(runs, manifest, task, tmp_path):
    bundle, own = f"bundle={runs[task]}/model", pd.read_csv(runs[task] / "sites/new/scores.csv")
    assert predict.main([bundle, f"images={own['path'][0]}", f"out={tmp_path}/p.csv"]) == 0
    said = pd.read_csv(tmp_path / "p.csv")
    assert said["prediction"][0] == pytest.approx(own["prediction"][0], abs=1e-3)
    assert len(said.filter(regex="^p_").columns) == (4 if task == "ordinal" else 0)
    data = f"data.path={manifest}", f"data.columns.label={COLUMNS[task]}", "site=new"
    assert evaluate.main([bundle, *data, f"out={tmp_path}/e"]) == 0
    assert summary_of(tmp_path / "e")["score"] == pytest.approx(
        summary_of(runs[task])["unseen_mean"], rel=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("task", COLUMNS)
def test_the_exported_graph_gives_probabilities_or_the_number(runs, task, tmp_path):
    pytest.importorskip("onnxruntime")
    assert export.main([f"bundle={runs[task]}/model", f"out={tmp_path}/m.onnx"]) == 0
    session = open_session((tmp_path / "m.onnx").read_bytes())
    grey = {"images": np.full((1, 3, 28, 28), 0.5, np.float32)}
    name, total = {
        "ordinal": ("probabilities", pytest.approx(1)),
        "regression": ("value", pytest.approx(50, abs=15)),
    }[task]
    assert session.run([name], grey)[0].sum() == total


@pytest.mark.parametrize("task", COLUMNS)
def test_at_nodes_under_secure_sums_no_number_leaves(keys, manifest, task, tmp_path):
    shared = [key for key in keys(task) if not key.startswith(("data.path", "data.columns"))]
    config = compose(RunConfig, [*shared, "method=fedwin_plus", "privacy.secure_aggregation=true"])
    folder, data = (
        RunFolder(tmp_path / "run"),
        DataConfig(path=str(manifest), columns={"label": COLUMNS[task]}),
    )
    folder.start(config, Roster({name: [name] for name in "abc"}, ["new"], simulated=False))
    for name in LEVELS:
        policy = Policy(approved_config=Plan.of(config).digest(), summaries=name != "c")
        SiteFolder(folder.site(name)).write(POLICY, policy.to_yaml().encode())
        assert f"{name} has 36 images" in node.check_data(data, name)  # it does not know the task yet
    certify_simulated(folder)
    setups = [Setup(name, str(folder.site(name)), data, device="cpu") for name in LEVELS]
    rounds.run_rounds(SimulationGrid(setups, Pool([Worker("cpu")])), folder, Attendance())
    assert folder.summary()["train_mean"] > 0.3 and folder.summary()["probes"]

    logs = {name: read_audit(SiteFolder(folder.site(name))) for name in LEVELS}
    told = {name: logs[name][0]["header"]["sites"][name]["label_scale"] for name in "abc"}
    assert [name for name in told if told[name]] == (["a", "b"] if task == "regression" else [])
    sent = json.dumps([logs, folder.summary()])
    ages = pd.read_csv(manifest, sep=";", decimal=",")["age"]
    assert not [age for age in ages if f'{age}"' in sent or f"{age}," in sent]


@pytest.mark.slow
@pytest.mark.parametrize("task", COLUMNS)
def test_a_private_run_tells_no_scale_and_still_learns(keys, task, tmp_path):
    more = ["data.label_range=[20,80]"] if task == "regression" else []
    private = "method=win", "probe.enabled=true", "privacy.epsilon=500", "held_out=[new]", "min_images=5"
    folder = fedwin.run(*keys(task), *private, *more, out=tmp_path / "run").folder
    assert summary_of(folder)["train_mean"] > 0.2
    assert read_audit(SiteFolder(folder / "sites/a"))[0]["header"]["sites"]["a"]["label_scale"] is None


@pytest.mark.slow
@pytest.mark.parametrize("task", COLUMNS)
def test_a_study(keys, task, tmp_path):
    fedwin.run_study(
        *keys(task), "methods=[fedavg,probe]", "seeds=[0]", "held_out=[b,new]", out=tmp_path / "s"
    )
    results = pd.read_csv(tmp_path / "s/results.csv")
    assert len(results) == 4 and set(results["metric"]) == {"kappa" if task == "ordinal" else "r2"}
    assert ("Bland-Altman" in (tmp_path / "s/report.html").read_text()) == (task == "regression")


@pytest.mark.slow
@pytest.mark.parametrize("task", COLUMNS)
def test_a_nodes_dry_run(tiny, task, tmp_path):
    assert provision.main(["sites=[a]", "host=127.0.0.1", f"out={tmp_path}"]) == 0
    plan = Plan.of(compose(RunConfig, [*tiny, f"task={task}", "privacy.secure_aggregation=true"]))
    (tmp_path / "s.json").write_text(plan.to_json())
    own = [key for key in tiny if key.startswith("data.synthetic.m")]
    found = dry_run(
        compose(NodeConfig, [*own, f"kit={tmp_path}/sites/a", "dry_run=true", f"settings={tmp_path}/s.json"])
    )
    assert found.unseen and not [entry for entry in found.training + found.unseen if "error" in entry]


def relabelled(manifest, folder, labels, patients=None, **keys):
    """The first images of site a, with these labels."""
    paths = [manifest.parent / f"a{number}.png" for number in range(len(labels))]
    table = pd.DataFrame({"path": paths, "site": "a", "label": labels, "patient": patients})
    table.to_csv(folder / "own.csv", index=False)
    return open_site(DataConfig(path=str(folder / "own.csv"), **{"label_kind": "numbers"} | keys), "a")


def test_a_label_that_is_no_number_is_named_with_its_row(manifest, tmp_path):
    labels = ["54,5", "-1", "0", "n/a", "", ">89"]
    with pytest.raises(
        UserError, match=r"(?s)row 6: the label is blank.*row 5: the label 'n/a' is not a number"
    ):
        relabelled(manifest, tmp_path, labels)
    site = relabelled(manifest, tmp_path, labels, skip_bad=True, label_map={">89": 90, "n/a": None})
    assert (site.table["label"].tolist(), site.skipped, site.classes) == (["54.5", "-1", "0", "90"], 1, [])
    with pytest.raises(UserError, match="mark of thousands"):
        relabelled(manifest, tmp_path, ["980", "1,250"])
    assert relabelled(manifest, tmp_path, ["0,5", "0.50", "2.0", "2"], label_kind="grades").counts() == {
        "0.5": 2,
        "2": 2,
    }


def test_a_scale_needs_enough_images_and_patients_and_is_rounded(manifest, tmp_path):
    ages, rows = [30.123, 51.456] * 5, np.arange(10)
    scale = scale_at(relabelled(manifest, tmp_path, ages), rows, 10)
    assert (scale.mean, scale.deviation) == (41, 11)
    assert scale_at(relabelled(manifest, tmp_path, ages), rows, 11) is None
    assert scale_at(relabelled(manifest, tmp_path, ages, [*"xy"] * 5), rows, 10) is None
    assert scale_at(relabelled(manifest, tmp_path, [30.123] * 10), rows, 10) is None


def test_validation_takes_from_each_quarter_of_the_labels(manifest, tmp_path):
    site = relabelled(manifest, tmp_path, np.arange(20) + 0.5, join_copies=False)
    _, validation = split_site(site, val_fraction=0.2, seed=0)
    assert sorted(site.table["label"].astype(float)[validation] // 5) == [0, 1, 2, 3]


def test_check_gives_the_range_and_finds_a_code_and_another_unit(manifest, tmp_path, capsys):
    table = pd.read_csv(manifest, sep=";", decimal=",").rename(columns={"age": "label"})
    table.loc[0, "label"] = 999
    table.loc[table["site"] == "b", "label"] *= 12
    table.to_csv(tmp_path / "m.csv", index=False)
    keys = [f"data.path={tmp_path}/m.csv", f"data.image_root={manifest.parent}", "format=json"]
    assert check.main([*keys, "task=regression"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["sites"]["a"]["classes"] == {} and report["sites"]["a"]["values"]["highest"] == 999
    far, unit = (text for text in report["problems"] if "Duplicate" not in text)
    assert "a0.png" in far and "at b are over" in unit


def test_grades_can_be_refitted_and_numbers_cannot(runs, manifest, tmp_path, capsys):
    def refit(task):
        data = f"data.path={manifest}", f"data.columns.label={COLUMNS[task]}", "site=new"
        return evaluate.main([f"bundle={runs[task]}/model", *data, "refit=true", f"out={tmp_path}/{task}"])

    assert refit("ordinal") == 0 and summary_of(tmp_path / "ordinal")["refit"]["metrics"]["kappa"] > 0.7
    assert refit("regression") != 0 and "task=regression does not have" in capsys.readouterr().err


def test_a_patients_numbers_differ_without_raising_a_doubt(runs, manifest, tmp_path):
    paths = [manifest.parent / f"a{number}.png" for number in range(3)]
    pd.DataFrame({"path": paths, "patient": "x"}).to_csv(tmp_path / "m.csv", index=False)
    keys = [f"bundle={runs['regression']}/model", f"images={tmp_path}/m.csv", f"out={tmp_path}/p.csv"]
    assert predict.main(keys) == 0
    (patients,) = (pd.read_csv(path) for path in tmp_path.glob("p*patients.csv"))
    assert patients["prediction"][0] == pytest.approx(pd.read_csv(tmp_path / "p.csv")["prediction"].mean())
    assert patients["images_disagree"].isna().all()
    page = (tmp_path / "p.html").read_text()
    assert "disagree" not in page and "Other results" not in page


@pytest.mark.slow
@pytest.mark.parametrize("task", COLUMNS)
def test_a_site_alone_with_probes_gets_its_report(keys, task, tmp_path):
    folder = fedwin.run(*keys(task), "method=local", "probe.enabled=true", out=tmp_path / "run").folder
    assert summary_of(folder)["train_mean"] > 0.3
    page = (folder / "sites/a/report.html").read_text()
    assert {"ordinal": "How well the grades agree", "regression": "It can be below 0"}[task] in page


def test_no_score_leaves_that_would_give_a_few_patients_numbers_away(keys, manifest, tmp_path):
    """The loss and R² give the labels' variance, and of two patients that is their difference."""
    table = pd.read_csv(manifest, sep=";", decimal=",")
    few = table["site"] == "new"
    table["patient"] = table.index.where(~few, -1 - table.index % 2)
    table.loc[few, "age"] = table["patient"].map({-1: 47, -2: 83})
    table.to_csv(tmp_path / "m.csv", index=False)
    own = f"data.path={tmp_path}/m.csv", f"data.image_root={manifest.parent}"
    shared = [key for key in keys("regression") if not key.startswith(("data.path", "probe."))]
    folder = fedwin.run(*shared, *own, "method=fedavg", "held_out=[new]", out=tmp_path / "run").folder
    sent = read_audit(SiteFolder(folder / "sites/new"))[-1]["header"]["sites"]["new"]["unseen"]
    assert (sent["images"], sent["score"], sent["loss"], sent["metrics"]) == (36, None, None, {})
    assert summary_of(folder)["train_mean"] is not None
