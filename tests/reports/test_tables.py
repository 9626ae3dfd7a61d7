"""Tables and reports, from studies that were written and not trained."""

import base64
import csv
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from fedwin.analysis.study import Analysis
from fedwin.errors import UserError
from fedwin.files import plain_cell
from fedwin.reports.sections import read_history
from fedwin.reports.study_tables import study_tables
from fedwin.store.run_folder import RunFolder
from fedwin.store.study_folder import MANY_IMAGES, RunKey, chosen_runs, finished_runs
from fedwin.study import main

ODD = ["<script>", "=1+1", "a_b&c", "$x$", "_[x]|../\\{%"]


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def analyse(folder, group_by=None):
    return Analysis(folder.design(), finished_runs(folder, folder.design()), "fedavg", 400, group_by)


@pytest.fixture(scope="module")
def study(invented_study, tmp_path_factory):
    skills = {"deepall": 4, "tent": 3, "fedavg": 1, "strong": 3, "close": 1.01, "weak": -1}
    folder = invented_study(
        tmp_path_factory.mktemp("study"), skills, kinds={"tent": MANY_IMAGES}, synthetic=True
    )
    assert main([f"resume={folder.path}", "report_only=true", "group_by=sex"]) == 0
    return folder


def test_the_main_table_agrees_with_the_runs(study):
    scores = {
        (r["method"], r["held_out"], r["seed"]): float(r["score"]) for r in read(study.path / "results.csv")
    }
    rows = {row["method"]: row for row in read(study.path / "tables/unseen_sites.csv")}
    means = {m: np.array([np.mean([scores[m, site, seed] for site in "ab"]) for seed in "01"]) for m in rows}
    for method, row in rows.items():
        assert float(row["a"]) == pytest.approx(np.mean([scores[method, "a", seed] for seed in "01"]))
        assert float(row["mean"]) == pytest.approx(means[method].mean())
        assert float(row["mean sd"]) == pytest.approx(means[method].std(ddof=1))
    gain = float(rows["strong"]["difference from fedavg"])
    assert gain == pytest.approx((means["strong"] - means["fedavg"]).mean())

    metrics = next(row for row in read(study.path / "tables/metrics.csv") if row["method"] == "strong")
    ratios = [scores["strong", site, seed] / scores["deepall", site, seed] for site in "ab" for seed in "01"]
    assert float(metrics["m-cAUC"]) == pytest.approx(np.mean(ratios))
    assert (metrics["worst site"], metrics["lowest AUC"]) == ("b", rows["strong"]["b"])
    training = next(
        row for row in read(study.path / "tables/training_sites.csv") if row["method"] == "strong"
    )
    assert float(training["without a"]) == pytest.approx(float(rows["strong"]["b"]))


def test_only_a_clear_difference_is_a_win_and_references_stand_apart(study):
    rows = read(study.path / "tables/unseen_sites.csv")
    assert [(row["method"], row["verdict"], bool(row["section"])) for row in rows] == [
        ("fedavg", "", False),
        ("strong", "better", False),
        ("close", "no clear difference", False),
        ("weak", "worse", False),
        ("tent", "better", True),
        ("deepall", "", True),
    ]
    for suffix, bold in (("md", "**"), ("tex", r"\textbf")):
        lines = (study.path / f"tables/unseen_sites.{suffix}").read_text().splitlines()
        assert [bold in next(x for x in lines if f"{name} " in x) for name in ("strong", "close")] == [
            True,
            False,
        ]


def test_groups_are_scored_on_their_own_images(study):
    from sklearn.metrics import roc_auc_score

    aucs = []
    for path in (study.path / "runs/fedavg").glob("*/*/sites/*/scores.csv"):
        if path.parent.name == path.parents[3].name:
            rows = [row for row in read(path) if row["sex"] == "F"]
            aucs.append(roc_auc_score([r["label"] == "ill" for r in rows], [float(r["p_ill"]) for r in rows]))
    assert float(read(study.path / "tables/groups.csv")[0]["F"]) == pytest.approx(np.mean(aucs))


def test_everything_says_synthetic_and_the_page_stands_alone(study):
    for path in [study.path / "results.csv", study.path / "report.html", *(study.path / "tables").iterdir()]:
        assert "synthetic" in path.read_text(), path
    page = (study.path / "report.html").read_text()
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert not re.search(r"https?:|url\(|@import|/private/|image/png", page) and str(study.path) not in page
    with Image.open(study.path / "chart.png") as chart:
        assert chart.width > 1000


def test_odd_names_stay_text(invented_study, tmp_path):
    skills = {"fedavg": 1} | dict.fromkeys(ODD[:4], 2)
    folder = invented_study(tmp_path / "study", skills, sites=ODD, classes=ODD[:3], seeds=[0], images=12)
    assert main([f"resume={folder.path}", "report_only=true", "resamples=100"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["study"]
    assert not any(set("<>$&|\\") & set(path.name) for path in folder.path.rglob("*"))

    page = (folder.path / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "a_b&amp;c" in page
    pictures = [base64.b64decode(text) for text in re.findall(r'svg\+xml;base64,([^"]*)', page)]
    assert set(ODD) <= {text.strip() for text in ElementTree.fromstring(pictures[0]).itertext()}
    for path in [folder.path / "results.csv", *folder.path.glob("tables/*.csv")]:
        assert not any(
            cell.startswith("=") for row in csv.reader(path.read_text().splitlines()) for cell in row
        )
    assert {plain_cell(row["held_out"]) for row in read(folder.path / "results.csv")} == set(ODD)
    assert (
        r"| \<script\> | =1+1 | a_b\&c | \$x\$ | \_\[x\]\|../\\{% |"
        in (folder.path / "tables/unseen_sites.md").read_text()
    )
    latex = (folder.path / "tables/unseen_sites.tex").read_text()
    assert r"\textless{}script\textgreater{} & =1+1 & a\_b\&c & \$x\$ &" in latex
    assert r"& \_{[}x{]}\textbar{}../\textbackslash{}\{\% &" in latex


def test_a_site_may_have_the_name_of_a_heading(invented_study, tmp_path, capsys):
    invented_study(tmp_path, {"fedavg": 1, "fedwin": 2}, sites=["mean", "method"], seeds=[0])
    assert main([f"resume={tmp_path}", "report_only=true", "resamples=100"]) == 0
    assert re.search(r"method +mean +difference from fedavg", capsys.readouterr().out)
    assert "| method | mean | method | mean | seeds |" in (tmp_path / "tables/unseen_sites.md").read_text()
    assert "Method & mean & method & Mean &" in (tmp_path / "tables/unseen_sites.tex").read_text()


@pytest.mark.parametrize("text", ["", "round,site\n1,a\n", "round,site,view,metric,value\none,a,,auc,1\n"])
def test_a_damaged_history_is_named(tmp_path, text):
    (tmp_path / "metrics.csv").write_text(text)
    with pytest.raises(UserError, match=r"metrics\.csv is damaged"):
        read_history(RunFolder(tmp_path))


def test_a_sweep_chooses_on_validation_and_not_on_the_held_out_site(invented_study, tmp_path):
    settings = {"train.lr=1": (5, 0.6), "train.lr=2": (0, 0.7), "train.lr=3": (5, None)}
    folder = invented_study(tmp_path, {"fedavg": settings}, sweep={"train.lr": [1, 2, 3]})
    summary = folder.run(RunKey("fedavg", "train.lr=1", "b", 0)).path / "summary.json"
    summary.write_text(summary.read_text().replace('"validation_mean": 0.6', '"validation_mean": 0.9'))
    chosen = {(run.fold, run.job.setting) for run in chosen_runs(finished_runs(folder, folder.design()))}
    assert chosen == {("a", "train.lr=2"), ("b", "train.lr=1")}
    rows = study_tables(analyse(folder))["sweep"].cells.itertuples()
    assert {(row.fold, row.setting) for row in rows if row.chosen == "yes"} == chosen


def test_an_unfinished_study_reports_only_balanced_means(invented_study, tmp_path, capsys):
    folder = invented_study(tmp_path, {"fedavg": 1, "half": 2, "begun": 2})
    for job in (("half", "b", 1), ("begun", "b", 0), ("begun", "b", 1)):
        shutil.rmtree(folder.run(RunKey(job[0], "", *job[1:])).path)
    assert main([f"out={tmp_path}", "report_only=true"]) == 0
    rows = read(tmp_path / "tables/unseen_sites.csv")
    assert [(row["seeds"], bool(row["a"]), bool(row["mean"])) for row in rows] == [
        ("2", True, True),
        ("1", True, True),
        ("0", True, False),
    ]
    assert "Only 9 of 12 runs have finished" in (tmp_path / "report.html").read_text()
    assert main([f"out={tmp_path}", "report_only=true", "methods=[none]"]) == 1
    assert "It has fedavg, half, begun" in capsys.readouterr().err


def test_without_per_image_scores_the_means_remain(invented_study, tmp_path):
    folder = invented_study(tmp_path, {"fedavg": 1, "other": 3}, seeds=[0])
    before = analyse(folder).gain("other")
    for path in list(tmp_path.glob("runs/*/*/*/sites")):
        shutil.rmtree(path)
    after = analyse(folder).gain("other")
    assert after.value == pytest.approx(before.value) and (before.sign, after.sign) == (1, 0)


def test_columns_are_the_folds_or_the_sites_of_the_only_fold(invented_study, tmp_path):
    folds = {"from a": ["b", "c"], "from b": ["a", "c"]}
    both = analyse(invented_study(tmp_path / "both", {"fedavg": 2}, sites="abc", seeds=[0], folds=folds))
    one = analyse(
        invented_study(tmp_path / "one", {"fedavg": 2}, sites="abc", seeds=[0], folds={"x": ["b", "c"]})
    )
    assert (list(both.columns()), list(one.columns())) == (["from a", "from b"], ["b", "c"])
    assert both.score("fedavg", places=both.columns()["from a"]) == one.score("fedavg")
