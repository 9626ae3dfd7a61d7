"""The gain, p-values, predictive values and gaps, in a study's tables and on every page."""

import csv
import json

import pandas as pd
import pytest
from browser import MARKUP, open_page

from fedwin import evaluate, simulate, study
from fedwin.store.study_folder import ALONE

CURVES = ["ROC curves", "Precision-recall curves", "Reliability diagrams"]


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def folder(invented_study, tmp_path_factory):
    skills = {"local": 0.2, "fedavg": 1, MARKUP: 3, "same": 1, "other_split": 2}
    folder = invented_study(
        tmp_path_factory.mktemp("study"),
        skills,
        sites=["a", "$b$"],
        classes=("healthy", "ill"),
        kinds={"local": ALONE},
    )
    for path in folder.path.glob("runs/other_split/*/*/config.yaml"):
        path.write_text(json.dumps({"data": {"val_fraction": 0.5}}))
    design = folder.design()
    design.arms["same"].settings[""]["probe.enabled"] = True
    folder.store(design)
    keys = ["report_only=true", "group_by=[sex,label]", "prevalence=0.02", "resamples=1000"]
    assert study.main([f"resume={folder.path}", *keys]) == 0
    return folder.path


def test_the_gain_is_paired_and_says_what_else_differs(folder):
    rows = {(row["site"], row["method"]): row for row in read(folder / "tables/gain.csv")}
    assert {method for _, method in rows} == {"fedavg", MARKUP, "same"}
    at_a = rows["a", "fedavg"]
    assert float(at_a["gain"]) == pytest.approx(float(at_a["federated"]) - float(at_a["alone"]))
    assert float(at_a["gain low"]) > 0
    assert float(at_a["federated low"]) - float(at_a["alone high"]) < 0  # unpaired, it would be unclear
    mean = (float(at_a["gain"]) + float(rows["$b$", "fedavg"]["gain"])) / 2
    assert float(rows["mean over sites", "fedavg"]["gain"]) == pytest.approx(mean)
    note = (folder / "tables/gain.md").read_text()
    assert "other_split is left out" in note and "same also differs from local in probe.enabled." in note
    assert "fedavg also differs" not in note
    for name in ("unseen_sites", "estimates", "metrics", "p_values"):
        assert "local" not in {row["method"] for row in read(folder / f"tables/{name}.csv")}


def test_p_values_are_corrected_for_the_methods(folder):
    rows = {row["method"]: row for row in read(folder / "tables/p_values.csv")}
    assert (rows["same"]["p"], rows["same"]["p (Holm)"], rows["same"]["a: p (Holm)"]) == ("1.0",) * 3
    least = min(rows.values(), key=lambda row: float(row["p"]))
    assert float(least["p (Holm)"]) == pytest.approx(3 * float(least["p"])) and float(least["p"]) < 0.05


def test_predictive_values_and_gaps_follow_from_the_estimates(folder):
    rows = pd.read_csv(folder / "tables/estimates.csv").dropna(subset="site").query("method == 'fedavg'")
    values = rows.pivot(index="site", columns="metric", values="value")
    found, alarmed = 0.02 * values["sensitivity"], 0.98 * (1 - values["specificity"])
    stated = read(folder / "tables/predictive_values.csv")[0]
    assert float(stated["PPV"]) == pytest.approx((found / (found + alarmed)).mean(), abs=0.003)
    by_sex, by_label = read(folder / "tables/gaps.csv")[:2]
    gap = values[f"group/sex: {by_sex['higher']}"] - values[f"group/sex: {by_sex['lower']}"]
    assert float(by_sex["gap"]) == pytest.approx(gap.mean()) and float(by_sex["gap low"]) < gap.mean()
    assert (by_label["column"], by_label["gap"]) == ("label", "")  # one class has no AUC


def test_a_studys_page(folder):
    text = open_page(folder / "report.html").text
    titles = ["over training alone", "p-values against fedavg", "prevalence of 2%", "gap in AUC", *CURVES]
    assert [title for title in [*titles, MARKUP] if title not in text] == []
    assert {"roc", "precision_recall", "reliability"} <= {path.stem for path in folder.glob("figures/*.svg")}


def test_the_pages_of_a_run_and_of_evaluate(tiny, findings_data, tmp_path, capsys):
    source = findings_data[0].removeprefix("data.path=")
    rows = pd.read_csv(f"{source}/manifest.csv")
    rows["path"], rows["<b>"] = f"{source}/" + rows["path"], rows["sex"].replace("F", MARKUP)
    rows.to_csv(tmp_path / "manifest.csv", index=False)
    data, keys = f"data.path={tmp_path}/manifest.csv", ["group_by=[sex,<b>]", "prevalence=0.1"]
    run = [*tiny, data, *findings_data[1:], "num_clients=null", "held_out=[b]", "method=fedavg", "rounds=1"]
    assert simulate.main([*run, "prevalence=10", f"out={tmp_path}/run"]) == 1
    assert "such as 0.02 for 2%" in capsys.readouterr().err
    assert simulate.main([*run, *keys, f"out={tmp_path}/run"]) == 0
    assert evaluate.main([f"bundle={tmp_path}/run/model", data, "site=b", *keys, f"out={tmp_path}/b"]) == 0
    for name in ("run", "b"):
        text = open_page(tmp_path / name / "report.html").text
        titles = ["prevalence of 10%", "By sex and <b>", f"<b>: {MARKUP}", "gap in AUC", "PPV", *CURVES]
        assert [title for title in titles if title not in text] == []
