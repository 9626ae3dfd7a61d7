import dataclasses
import html
import json
import re
import shutil

import numpy as np
import pytest

from fedwin.analysis.intervals import estimates_of
from fedwin.errors import UserError
from fedwin.reports.run_page import write_run_report, write_site_report
from fedwin.reports.sections import worst_errors
from fedwin.simulate import main
from fedwin.store.image_scores import read_image_scores, scores_path
from fedwin.store.run_folder import RunFolder
from fedwin.tasks import Classification, Multilabel


@pytest.fixture(scope="module")
def run(simulate, tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("report") / "run")


def headings(folder):
    page = html.unescape((folder.path / "report.html").read_text())
    return re.findall(r"<h2>(.*?)(?: \(synthetic data\))?</h2>", page)


def test_a_simulation_reports_everything_but_images_and_paths(run, capsys):
    assert main([f"resume={run.path}", "group_by=cup_to_disc"]) == 0
    assert str(run.path / "report.html") in capsys.readouterr().out
    assert headings(run) == [
        "Scores by site",
        "By cup_to_disc",
        "The gap in AUC between groups",
        "Learning curves",
        "ROC curves",
        "Precision-recall curves",
        "Reliability diagrams",
        "Confusion matrices",
        "Distances between sites' statistics",
        "Domain-conditioned normalisation",
        "Images",
        "Settings",
    ]
    page = (run.path / "report.html").read_text()
    table = read_image_scores(scores_path(run, "hospital_04"), Classification(run.summary()["classes"]))
    found = estimates_of(table, "hospital_04")
    assert (
        f"{run.summary()['unseen_mean']:.3f}<small>[{found['auc'].low:.3f}, {found['auc'].high:.3f}]" in page
    )
    assert "synthetic data" in page and (run.path / "learning_curve.png").is_file()
    assert page.count("image/png") == 1
    assert not re.search(r"https?:|\d\.png|hospital_\d\d-\d", page) and str(run.path.parent) not in page


def test_images_appear_when_asked_for(run):
    write_run_report(run, example_images=2)
    page = (run.path / "report.html").read_text()
    assert page.count("image/png") == 3 and len(re.findall(r"hospital_04/\d+\.png", page)) == 2


def test_a_deployed_run_is_reported_from_aggregates(run, tmp_path):
    deployed = RunFolder(shutil.copytree(run.path, tmp_path / "run", ignore=shutil.ignore_patterns("sites")))
    roster = dataclasses.asdict(run.roster()) | {"simulated": False, "format": 1}
    (deployed.path / "run.json").write_text(json.dumps(roster))
    summary = run.summary()
    summary["sites"]["<script>"] = {
        "role": "unseen",
        "images": 0,
        "score": None,
        "reason": "no reply",
        "metrics": {},
    }
    (deployed.path / "summary.json").write_text(json.dumps(summary))
    write_run_report(deployed, group_by="cup_to_disc", example_images=2)
    page = (deployed.path / "report.html").read_text()
    assert f"{summary['sites']['hospital_01']['score']:.3f}</td>" in page
    assert "&lt;script&gt; has no score: no reply" in page
    assert not {"ROC curves", "Confusion matrices", "The worst errors"} & set(headings(deployed))


def test_an_unknown_column_is_refused_before_training(simulate, tmp_path):
    with pytest.raises(UserError, match=r"group_by=sex is not a column.*cup_to_disc"):
        simulate(tmp_path / "run", "group_by=sex")
    assert not (tmp_path / "run").exists()


def test_a_pooled_multilabel_run_and_one_of_its_sites(simulate, findings_data, tmp_path):
    run = simulate(tmp_path / "run", *findings_data, "num_clients=null", "method=fedavg", "pooled=true")
    write_run_report(run)
    assert {"By finding", "ROC curves", "Confusion matrices"} <= set(headings(run))
    task, scores = Multilabel(run.summary()["classes"]), scores_path(run, "b")
    found = read_image_scores(scores, task, 10).point_values()
    stated = run.summary()["sites"]["b"]["metrics"]
    withheld = {name for name in stated if stated[name] is None and found[name] is not None}
    assert withheld == {"sensitivity", "specificity", "sensitivity/mass", "specificity/mass"}
    assert found | dict.fromkeys(withheld) == pytest.approx(stated)

    write_site_report(
        tmp_path / "report.html",
        read_image_scores(scores, task),
        task,
        site="<b>",
        facts={"model": "a&b"},
        group_by="sex",
        examples=worst_errors(read_image_scores(scores, task), lambda path: np.zeros((8, 8, 3), np.uint8), 1),
    )
    expected = ["Metrics", "By finding", "By sex", "The gap in AUC between groups", "ROC curves"]
    expected += ["Precision-recall curves", "Reliability diagrams", "Confusion matrices", "The worst errors"]
    assert headings(RunFolder(tmp_path)) == expected
    page = (tmp_path / "report.html").read_text()
    assert "The model at &lt;b&gt;" in page and "a&amp;b" in page
