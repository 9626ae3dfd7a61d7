"""One seed gives the same bits, whatever the order of replies and wherever a run is cut short."""

import itertools
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import identical, shuffle_arrivals, weights_of, write_sites

from fedwin import simulate as command
from fedwin.store.checkpoint import LATEST, load_checkpoint
from fedwin.store.run_folder import RunFolder


def resume(folder, *arguments):
    return command.main([f"resume={folder}", *arguments])


@pytest.fixture(scope="module")
def undisturbed(simulate, tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("run"), "rounds=3")


def test_the_order_of_replies_does_not_matter(simulate, undisturbed, tmp_path, monkeypatch):
    shuffle_arrivals(monkeypatch, seed=1)
    folder = simulate(tmp_path, "rounds=3")
    assert identical(weights_of(folder), weights_of(undisturbed))
    assert folder.summary() == undisturbed.summary()


def test_another_seed_gives_other_weights(simulate, undisturbed, tmp_path):
    assert not identical(weights_of(simulate(tmp_path, "rounds=3", "seed=1")), weights_of(undisturbed))


class Killed(BaseException):
    pass


def test_a_stop_before_any_file_is_replaced_loses_nothing(simulate, undisturbed, tmp_path, monkeypatch):
    """Files change only by renaming, so these are the states that a kill can leave. Every fifth is tried."""
    from fedwin.configs.resume import compose_run
    from fedwin.configs.schema import RunConfig
    from fedwin.workflows.run import run_simulation

    replace = Path.replace
    for moment in itertools.count(0, 5):
        out, renames = tmp_path / str(moment), itertools.count()

        def dying(path, target, out=out, renames=renames, moment=moment):
            if path.is_relative_to(out) and next(renames) == moment:
                raise Killed
            return replace(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", dying)
            try:
                simulate(out, "rounds=3")
                break
            except Killed:
                pass
        if RunFolder(out).started:
            folder = run_simulation(compose_run(RunConfig, {"resume": str(out)}), plots=False)
        else:
            folder = simulate(out, "rounds=3")
        assert identical(weights_of(folder), weights_of(undisturbed)), moment
        assert folder.summary() == undisturbed.summary(), moment
    assert moment > 24


def test_kill_9_then_resume(simulate, tiny, tmp_path):
    arguments = ["rounds=10", "select=last"]
    out = tmp_path / "killed"
    process = subprocess.Popen([sys.executable, "-m", "fedwin.simulate", *tiny, *arguments, f"out={out}"])
    try:
        while not (out / "metrics.csv").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        assert resume(out) == 1  # while it lives, the folder is its own
    finally:
        process.kill()
        process.wait()
    assert 1 <= load_checkpoint(out).latest.round < 10
    assert resume(out) == 0
    whole = simulate(tmp_path / "whole", *arguments)
    assert identical(weights_of(RunFolder(out)), weights_of(whole))
    assert (out / "metrics.csv").read_text() == (whole.path / "metrics.csv").read_text()


def test_a_damaged_checkpoint_is_named_and_the_one_before_still_serves(
    simulate, undisturbed, tmp_path, capsys
):
    folder = simulate(tmp_path, "rounds=3")
    (tmp_path / "summary.json").unlink()
    (tmp_path / LATEST).write_bytes((tmp_path / LATEST).read_bytes()[:-100])
    assert resume(tmp_path) == 1
    assert f"{LATEST} is damaged or cut short. Delete it" in capsys.readouterr().err
    (tmp_path / LATEST).unlink()
    assert resume(tmp_path) == 0
    assert identical(weights_of(folder), weights_of(undisturbed))


def test_resume_refuses_other_settings_or_data(simulate, tmp_path, capsys):
    root = write_sites(tmp_path / "data", {site: {"x": 8, "y": 8} for site in "abc"})
    folder = simulate(tmp_path / "run", f"data.path={root}", "method=fedavg")
    (folder.path / "summary.json").unlink()
    assert resume(folder.path, "train.lr=0.5") == 1
    assert "train.lr was" in capsys.readouterr().err
    (root / "b" / "x" / "scan0.png").rename(root / "b" / "y" / "moved.png")
    assert resume(folder.path) == 1
    assert "images or labels have changed: b" in capsys.readouterr().err
    assert resume(tmp_path / "nowhere") == 1
    assert "holds no run" in capsys.readouterr().err
