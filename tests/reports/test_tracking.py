"""`track=`: what a tracker is told and when, and the files of TensorBoard and MLflow."""

import logging
import socket
from typing import ClassVar

import pytest
from support import write_sites

import fedwin
from fedwin.errors import UserError
from fedwin.reports.tracking import Tracking, by_round
from fedwin.store.checkpoint import Measurement
from fedwin.strategies import rounds

ODD, HELD_OUT = "St. Anne's (Malmö)", "faraway"


class Diary(fedwin.Tracker):
    calls: ClassVar[list] = []

    def log_round(self, number, metrics):
        self.calls.append((number, metrics))

    def finish(self, scores, summary):
        self.calls.append(("finish", scores))

    def close(self):
        self.calls.append(("close", {}))


class Broken(fedwin.Tracker):
    def log_round(self, number, metrics):
        raise OSError("no space left")


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    """A run that is cut short between saving round 2 and telling of it, and resumed."""
    root = tmp_path_factory.mktemp("tracked")
    write_sites(root / "data", {site: {"ill": 12, "well": 12} for site in (ODD, "north", HELD_OUT)})
    out, write, contacted = root / "what? 50%41", rounds.write_metrics, []
    keys = ["method=fedavg", "rounds=3", "workers=1", "model.args.widths=[8,8]", "data.image_size=16"]
    keys += [f"data.path={root / 'data'}", "data.val_fraction=0.5", f"held_out={HELD_OUT}", f"out={out}"]

    def interrupt(folder, state):
        if state.latest.round == 2:
            raise KeyboardInterrupt
        write(folder, state)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{root / 'elsewhere.db'}")
        patch.setattr(socket.socket, "connect", lambda _, address: contacted.append(address))
        patch.setattr(rounds, "write_metrics", interrupt)
        with pytest.raises(KeyboardInterrupt):
            fedwin.run(*keys, track=["tensorboard", "mlflow"])
        patch.setattr(rounds, "write_metrics", write)
        run = fedwin.run(resume=out)
    assert not contacted and {path.name for path in root.iterdir()} == {"data", out.name}
    return run


def losses_at(run, site):
    rows = run.metrics
    return rows[(rows.site == site) & (rows.metric == "train_loss")].value.tolist()


def test_a_rounds_figures_by_hand():
    history = [
        Measurement(1, "a", "", "train_loss", 1.0),
        Measurement(1, "b", "", "train_loss", 2.0),
        Measurement(1, "", "", "episode_loss", 7.0),
        Measurement(1, "a", "unseen", "auc", 0.75),
        Measurement(1, "b", "unseen", "auc", None),
    ]
    losses = {"train/loss": 1.5, "train/loss/a": 1, "train/loss/b": 2, "train/episode_loss": 7}
    assert by_round(history) == {1: losses | {"validation/auc": 0.75, "validation/auc/a": 0.75}}


def test_tensorboard_holds_each_round_once(tracked):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tracked.folder / "tensorboard")).Reload()
    found = events.Scalars(f"train/loss/{ODD}")
    assert [event.step for event in found] == [1, 2, 3]
    assert [event.value for event in found] == pytest.approx(losses_at(tracked, ODD))
    assert events.Scalars(f"final/unseen/{HELD_OUT}")[0].value == pytest.approx(
        tracked.summary["unseen_mean"]
    )


def test_mlflow_holds_one_run_with_each_round_once_and_sends_no_telemetry(tracked, monkeypatch):
    from mlflow import MlflowClient
    from mlflow.telemetry import utils

    monkeypatch.setattr(utils, "_IS_IN_CI_ENV_OR_TESTING", False)  # MLflow keeps quiet in tests anyway
    assert utils.is_telemetry_disabled() and (tracked.folder / "mlflow.db").is_file()
    client = MlflowClient(f"sqlite:///{tracked.folder.parent}/what%3F 50%2541/mlflow.db")
    [run] = client.search_runs([client.get_experiment_by_name("fedwin").experiment_id])
    [name] = [name for name in run.data.metrics if name.startswith("train/loss/St. Anne_s")]
    found = sorted((one.step, one.value) for one in client.get_metric_history(run.info.run_id, name))
    assert found == list(enumerate(losses_at(tracked, ODD), 1))
    assert (run.info.status, run.data.params["method.name"]) == ("FINISHED", "fedavg")
    assert run.data.metrics["final/unseen_mean"] == tracked.summary["unseen_mean"]


def test_ones_own_tracker_hears_of_held_out_sites_last_and_a_broken_one_stops_nothing(
    tracked, monkeypatch, caplog
):
    monkeypatch.setattr(Diary, "calls", [])
    monkeypatch.setattr(fedwin, "Diary", Diary, raising=False)
    monkeypatch.setattr(fedwin, "Broken", Broken, raising=False)
    with caplog.at_level(logging.WARNING):
        fedwin.run(resume=tracked.folder, track=["fedwin.Broken", "fedwin.Diary"])
    assert [when for when, _ in Diary.calls] == [1, 2, 3, "finish", "close"]
    assert [when for when, told in Diary.calls if any(HELD_OUT in name for name in told)] == ["finish"]
    assert caplog.text.count("track=fedwin.Broken failed") == 1 and "no space left" in caplog.text


@pytest.mark.parametrize(
    ("name", "cause"),
    [("wandb", "must be tensorboard, mlflow"), ("a.b", "cannot be imported"), ("pathlib.Path", "subclass")],
)
def test_an_unknown_tracker_is_refused_before_the_start(tiny, tmp_path, name, cause):
    with pytest.raises(UserError, match=cause):
        fedwin.run(*tiny, track=name, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_resume_brings_the_final_scores_that_a_kill_withheld_and_only_once(tiny, tmp_path, monkeypatch):
    def killed(tracking):
        raise KeyboardInterrupt

    monkeypatch.setattr(Diary, "calls", [])
    monkeypatch.setattr(fedwin, "Diary", Diary, raising=False)
    monkeypatch.setattr("fedwin.workflows.run.write_run_report", lambda *_, **__: None)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Tracking, "finish", killed)
        fedwin.run(*tiny, method="fedavg", rounds=1, track="fedwin.Diary", out=tmp_path)
    for _ in range(2):
        fedwin.run(resume=tmp_path)
        assert [when for when, _ in Diary.calls].count("finish") == 1
