"""Studies that train, in worker processes."""

import csv
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import identical, weights_of, write_sites

from fedwin.store.study_folder import RunKey, StudyFolder
from fedwin.study import main

HERE = Path(__file__).parent


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def faulty(name, marker, fault, after=1):
    keys = f"method.args.fault={fault} method.args.marker='{marker}' method.args.after={after}"
    return f"variants.{name}=method=fedavg method._target_=faulty_methods.Faulty {keys}"


@pytest.fixture
def small(tiny):
    return [*tiny, "num_clients=2", "held_out=[hospital_01]", "seeds=[0]", "resamples=100"]


def test_a_study_grows_and_its_runs_are_ordinary(small, simulate, tmp_path, capsys):
    folder = StudyFolder(tmp_path / "study")
    assert main([*small, "methods=[fedavg,fedwin]", "workers=2", f"out={folder.path}"]) == 0
    shown = capsys.readouterr()
    assert "AUC at unseen sites (synthetic data)" in shown.out and "First estimate" in shown.err
    first = folder.run(RunKey("fedwin", "", "hospital_01", 0))
    alone = simulate(tmp_path / "run", "num_clients=2", "held_out=[hospital_01]")
    assert identical(weights_of(first), weights_of(alone))
    page = (folder.path / "report.html").read_text()
    for heading in (
        "ROC curves",
        "Confusion matrices",
        "Distances between",
        "first layer",
        "Domain-conditioned",
    ):
        assert heading in page

    written = (first.path / "summary.json").stat().st_mtime_ns
    assert main([f"resume={folder.path}", "methods=[fedwin,deepall]", "seeds=[0,1]", "example_images=1"]) == 0
    assert "1 finished, 3 to do" in capsys.readouterr().err
    assert (first.path / "summary.json").stat().st_mtime_ns == written
    rows = read(folder.path / "results.csv")
    assert list(rows[0])[:5] == ["method", "held_out", "seed", "metric", "score"]
    assert [(row["method"], row["seed"]) for row in rows] == [
        (m, s) for m in ("fedwin", "deepall") for s in "01"
    ]
    assert float(rows[0]["score"]) == alone.summary()["unseen_mean"]
    deepall = folder.run(RunKey("deepall", "", "all", 0)).summary()["sites"]["hospital_01"]
    assert float(rows[2]["score"]) == deepall["score"]
    assert deepall["images"] + deepall["train_images"] == folder.design().sites["hospital_01"]["images"]
    assert "hospital_01/0000" in (folder.path / "report.html").read_text()
    assert list(folder.design().arms) == ["fedavg", "fedwin", "deepall"]


def test_failures_lose_nothing_else_and_resume(small, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(HERE)
    folder, marker = StudyFolder(tmp_path / "study"), tmp_path / "marker"
    variants = faulty("dies", marker, "die", after=3), faulty("raises", marker, "raise")
    arguments = [*small, "methods=[dies,raises,fedavg]", *variants, f"out={folder.path}"]
    marker.touch()
    assert main(arguments) == 1
    errors = capsys.readouterr().err
    assert (
        "dies, hospital_01, seed 0: its worker was killed by signal 9" in errors
        and "a fault on purpose" in errors
    )
    assert [row["method"] for row in read(folder.path / "results.csv")] == ["fedavg"]
    assert "These runs failed: dies" in (folder.path / "report.html").read_text()
    dies, _, fedavg = (folder.run(job) for job in folder.design().jobs())
    assert {row["round"] for row in read(dies.path / "metrics.csv")} == {"1"}

    marker.unlink()
    run_id = dies.roster().run_id
    assert main(arguments) == 0
    assert dies.roster().run_id == run_id and identical(weights_of(dies), weights_of(fedavg))
    assert len(read(folder.path / "results.csv")) == 3 and not list(folder.path.rglob("*.error.txt"))


@pytest.mark.skipif(sys.platform != "linux", reason="it looks for the worker in /proc")
def test_workers_die_with_the_driver(small, tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    marker, pid = tmp_path / "marker", tmp_path / "marker.pid"
    marker.touch()
    arguments = [*small, "methods=[hangs]", faulty("hangs", marker, "hang"), f"out={tmp_path / 'study'}"]
    script = tmp_path / "script.py"  # with no `__main__` guard
    script.write_text("import sys, fedwin.study\nfedwin.study.main(sys.argv[1:])")
    command = [sys.executable, script, *arguments]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": f"{HERE}:{HERE.parents[1]}"}) as driver:
        try:
            while not (pid.exists() and pid.read_text().endswith("\n")):
                assert driver.poll() is None
                time.sleep(0.1)
            assert main(arguments) == 1
            assert "Another process is working" in capsys.readouterr().err
        finally:
            driver.kill()

    def alive():
        try:
            return Path(f"/proc/{pid.read_text().strip()}/stat").read_text().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False

    for _ in range(1200):
        if not alive():
            break
        time.sleep(0.1)
    assert not alive()


@pytest.mark.slow
def test_a_multilabel_study(small, findings_data, tmp_path):
    keys = [key for key in small if not key.startswith(("held_out", "num_clients"))]
    arguments = [*keys, *findings_data, "protocol=train_on_one", "sources=[a]", "sweep.train.lr=[0.01,0.02]"]
    assert main([*arguments, "methods=[fedavg]", "group_by=sex", f"out={tmp_path}"]) == 0
    (result,) = read(tmp_path / "results.csv")
    assert [row["setting"] for row in read(tmp_path / "tables/sweep.csv") if row["chosen"]] == [
        result["setting"]
    ]
    folder = StudyFolder(tmp_path)
    stated = folder.run(RunKey("fedavg", result["setting"], "from a", 0)).summary()["sites"]["b"]["metrics"]
    found = {
        r["metric"]: float(r["value"]) for r in read(tmp_path / "tables/estimates.csv") if r["site"] == "b"
    }
    assert {"group/F", "auc/mass", "sensitivity"} <= found.keys() and "auc/rare" not in found
    shared = found.keys() & stated.keys()
    assert {name: found[name] for name in shared} == pytest.approx({name: stated[name] for name in shared})
    assert "AUC by finding" in (tmp_path / "report.html").read_text()


def test_a_method_may_be_mended_until_it_has_trained(small, tmp_path, monkeypatch, capsys):
    def study_of(loss, *more):
        source = "from fedwin.methods import Method\nclass Mine(Method):\n    def loss(self, m, x, c):\n"
        (tmp_path / "edited_method.py").write_text(f"{source}        return {loss}\n")
        monkeypatch.delitem(sys.modules, "edited_method", raising=False)
        variant = "variants.mine=method=fedavg method._target_=edited_method.Mine"
        return main([*small, "rounds=1", "methods=[mine]", variant, f"out={tmp_path / 'study'}", *more])

    monkeypatch.syspath_prepend(tmp_path)
    assert study_of("misspelt") == 1
    assert study_of("c(m(x))") == 0
    assert study_of("2 * c(m(x))") == 1
    assert "edited_method.Mine was edited after mine ran" in capsys.readouterr().err
    assert study_of("2 * c(m(x))", "report_only=true") == 0


def test_a_failed_evaluation_is_tried_again(small, tmp_path, capsys):
    folder, other = StudyFolder(tmp_path / "study"), tmp_path / "other"
    other.mkdir()
    keys = [*small, "methods=[fedavg]", f"evaluate_on={other}", f"out={folder.path}"]
    assert main(keys) == 1 and "tries these again" in capsys.readouterr().err
    job = RunKey("fedavg", "", "hospital_01", 0)
    write_sites(tmp_path, {"other": dict.fromkeys(folder.run(job).summary()["classes"], 3)})
    assert main(keys) == 0
    assert (folder.run(job).evaluation / "summary.json").is_file() and not folder.error_file(job).exists()
