"""`fedwin.run_study`, and sweeps that have nothing to choose by."""

import importlib

import pytest
from support import write_sites

import fedwin
from fedwin.errors import UserError
from fedwin.store.study_folder import RunKey, chosen_runs, finished_runs
from fedwin.study import main

SWEEP = {"train.lr": [1, 2]}


def rescore(folder, key, validation):
    path = folder.run(key).path / "summary.json"
    before, after = path.read_text().split('"validation_mean": ')
    path.write_text(f'{before}"validation_mean": {validation},{after.partition(",")[2]}')


def test_it_returns_the_files_as_frames_and_leaves_the_module_alone(invented_study, tmp_path):
    invented_study(tmp_path, {"fedavg": 0.5, "fedwin": 4}, sites=("007", "NA", "=x"))
    study = fedwin.run_study(resume=tmp_path, report_only=True, resamples=100, seeds=range(2))
    assert importlib.import_module("fedwin.study").main is fedwin.study.main
    assert set(study.results["held_out"]) == set(study.estimates["site"]) - {""} == {"007", "NA", "=x"}
    table, means = study.tables["unseen_sites"].set_index("method"), study.results.groupby("method")["score"]
    assert table["mean"].to_dict() == pytest.approx(means.mean().to_dict())
    assert table["difference from fedavg"].dropna().to_dict() == {
        "fedwin": pytest.approx(table["mean"].diff().iloc[1])
    }
    assert "best method at unseen sites is fedwin" in study.verdict
    assert study.run("fedwin", "NA", 1).folder == tmp_path / "runs/fedwin/NA/seed_1"
    with pytest.raises(UserError, match="It has methods fedavg, fedwin; folds 007, NA"):
        study.run("fedwin", "north")


def test_a_sweep_without_any_validation_score_is_refused(invented_study, tmp_path, capsys):
    folder = invented_study(
        tmp_path, {"fedavg": {"train.lr=1": (5, None), "train.lr=2": (0, None)}}, sweep=SWEEP
    )
    assert main([f"resume={tmp_path}", "report_only=true"]) == 1
    assert "no validation score to choose" in capsys.readouterr().err
    assert len((tmp_path / "results.csv").read_text().splitlines()) == 1

    rescore(folder, RunKey("fedavg", "train.lr=2", "a", 0), 0.7)  # now one fold can choose
    with pytest.raises(UserError, match=r"lacks one for: fedavg in the fold b$"):
        fedwin.run_study(resume=tmp_path, report_only=True, resamples=100)
    assert "chose no setting for fedavg in the fold b" in (tmp_path / "report.html").read_text()
    assert len((tmp_path / "results.csv").read_text().splitlines()) == 3


def test_settings_are_compared_on_the_seeds_that_scored_both(invented_study, tmp_path):
    folder = invented_study(
        tmp_path, {"fedavg": {"train.lr=1": (1, 0.6), "train.lr=2": (1, 0.7)}}, sweep=SWEEP
    )
    rescore(folder, RunKey("fedavg", "train.lr=1", "a", 1), 1.0)
    rescore(folder, RunKey("fedavg", "train.lr=2", "a", 1), "null")
    assert {run.job.setting for run in chosen_runs(finished_runs(folder, folder.design()))} == {"train.lr=2"}


def test_too_few_validation_images_stop_a_sweep_before_it_trains_and_warn_a_run(tmp_path):
    data = write_sites(tmp_path / "data", {site: {"ill": 8, "well": 8} for site in "ab"})
    keys = {"data": {"path": data, "image_size": 16}, "model": {"args": {"widths": [8, 8]}}, "rounds": 2}
    with pytest.raises(UserError, match=r"raise data\.val_fraction"):
        fedwin.run_study(**keys, methods="fedavg", sweep={"train.lr": (0.1, 0.2)}, out=tmp_path / "study")
    assert not (tmp_path / "study").exists()
    run = fedwin.run(**keys, method="fedavg", workers=1, out=tmp_path / "run")
    assert any("no validation score to choose a round by" in note for note in run.summary["notes"])
