"""What a study says in words."""

import shutil

import numpy as np
import pandas as pd

from fedwin.analysis.intervals import difference, estimate
from fedwin.analysis.study import Analysis
from fedwin.files import write_json
from fedwin.reports.study_page import study_verdict
from fedwin.store.image_scores import scores_path
from fedwin.store.study_folder import MANY_IMAGES, RunKey, finished_runs
from fedwin.strategies.checks import divergence
from fedwin.study import main

BEHIND = "FedWIN is not ahead on these data."


def analyse(folder):
    return Analysis(folder.design(), finished_runs(folder, folder.design()), "fedavg", 400, None)


def test_the_terminal_and_the_page_name_the_method_that_beats_fedwin(invented_study, tmp_path, capsys):
    folder = invented_study(tmp_path, {"fedwin": 0, "fedavg": 1, "<b>[red]": 3}, seeds=(0, 1, 2))
    assert main([f"resume={tmp_path}", "report_only=true", "resamples=400"]) == 0
    analysis = analyse(folder)
    best, second, behind = map(analysis.score, ["<b>[red]", "fedavg", "fedwin"])
    said = (
        f"The best method at unseen sites is <b>[red], with a mean AUC of {best.value:.3f} "
        f"[{best.low:.3f}, {best.high:.3f}]. Its lead over fedavg is {best.value - second.value:+.3f} ["
    )
    terminal, page = " ".join(capsys.readouterr().out.split()), (tmp_path / "report.html").read_text()
    assert f"{BEHIND} {said}" in terminal and "use <b>[red]." in terminal
    assert BEHIND in page and said.replace("<b>", "&lt;b&gt;") in page
    assert f"Its lead over fedwin is {best.value - behind.value:+.3f} [" in terminal


def test_methods_that_use_more_than_one_image_do_not_compete(invented_study, tmp_path):
    skills = {"deepall": 5, "tent": 5, "fedwin": 3, "fedavg": 0}
    verdict = study_verdict(analyse(invented_study(tmp_path, skills, kinds={"tent": MANY_IMAGES})))
    assert len(verdict) == 2 and verdict[0].startswith("The best method at unseen sites is fedwin,")
    assert verdict[1].startswith("Its lead over fedavg") and verdict[1].endswith("use fedwin.")


def test_a_tie_is_not_a_win_for_fedwin(invented_study, tmp_path):
    verdict = study_verdict(analyse(invented_study(tmp_path, {"fedwin": 1, "fedavg": 1})))
    assert verdict[0] == BEHIND and "may be chance" in verdict[2]


def test_an_unfinished_study_says_how_little_it_rests_on(invented_study, tmp_path):
    folder = invented_study(tmp_path, {"fedwin": 3, "fedavg": 0})
    shutil.rmtree(folder.run(RunKey("fedavg", "", "a", 1)).path)
    assert study_verdict(analyse(folder))[2:] == [
        "That rests on one seed, and another may change the order.",
        "Not every run has finished, so this may change.",
    ]
    shutil.rmtree(folder.run(RunKey("fedwin", "", "a", 0)).path)
    assert "cannot be compared yet" in study_verdict(analyse(folder))[1]
    shutil.rmtree(folder.run(RunKey("fedavg", "", "b", 0)).path)
    assert study_verdict(analyse(folder)) == []


def collapse(folder, method, sites=("a", "b"), setting="", seeds=(0, 1), folds=("a", "b")):
    for run in (folder.run(RunKey(method, setting, fold, seed)) for fold in folds for seed in seeds):
        for path in (scores_path(run, site) for site in sites):
            pd.read_csv(path).assign(prediction="well").to_csv(path, index=False)


def test_a_collapsed_or_diverged_method_is_not_ranked_whatever_its_score(invented_study, tmp_path, capsys):
    folder = invented_study(tmp_path, {"flat": 9, "wild": 9, "fedwin": 3, "fedavg": 0})
    collapse(folder, "flat", seeds=[1], folds=["a"])
    collapse(folder, "fedavg", sites=["a"], seeds=[0], folds=["a"])  # as a shift does to a sound model
    run = folder.run(RunKey("wild", "", "b", 0))
    write_json(run.path / "summary.json", run.summary() | {"notes": [*divergence(1, {"a": 1e9}, [])]})
    assert main([f"resume={tmp_path}", "report_only=true", "resamples=100"]) == 0
    terminal, page = " ".join(capsys.readouterr().out.split()), (tmp_path / "report.html").read_text()
    for text in (terminal, page):
        flat = text.index("flat is not ranked: its model predicts one class for every image in 1 of 4 runs.")
        wild = text.index("wild is not ranked: training diverged in 1 of 4 runs.")
        assert flat < wild < text.index("best method at unseen sites is fedwin") < text.index("AUC at unseen")
    assert "A model of fedavg predicts one class for every image at a." in page
    rows = (tmp_path / "tables/unseen_sites.md").read_text().splitlines()
    assert [row[-12:] for row in rows if row.startswith(("| flat", "| wild")) and "**" not in row] == [
        "not ranked |"
    ] * 2


def test_no_method_is_best_where_all_predict_one_class(invented_study, tmp_path):
    folder = invented_study(tmp_path, {"fedwin": 3, "fedavg": 0})
    collapse(folder, "fedwin")
    for site in "ab":
        collapse(folder, "fedavg", sites=[site], folds=[site])
    verdict = " ".join(study_verdict(analyse(folder)))
    assert verdict.count("is not ranked") == 2 and "best" not in verdict


def test_a_sweep_passes_over_a_setting_that_collapsed_at_the_training_sites(invented_study, tmp_path):
    folder = invented_study(tmp_path, {"fedavg": {"x=1": (1, 0.9), "x=2": (1, 0.6)}})
    collapse(folder, "fedavg", sites=["b"], setting="x=1")
    chosen = {one.fold: one.setting for one in finished_runs(folder, folder.design()) if one.chosen}
    assert chosen == {"a": "x=2", "b": "x=1"}  # where b is held out, it decides nothing


def test_a_difference_of_two_aucs_stays_within_one():
    gain = estimate(
        difference({0: np.full(200, 0.9), 1: np.full(200, 0.4)}, dict.fromkeys([0, 1], np.full(200, 0.5)))
    )
    assert (gain.low, gain.high) == (-1, 1)
