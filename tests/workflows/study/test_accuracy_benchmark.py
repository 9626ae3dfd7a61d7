"""`python -m benchmarks.accuracy`."""

import contextlib
import csv

import numpy as np
import pytest
from PIL import Image

from benchmarks.accuracy import VARIANTS, main
from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig
from fedwin.runtime.pool import Pool, Worker


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_margins_are_means_of_sets_with_the_held_back_ones_apart(invented_study, tmp_path, monkeypatch):
    monkeypatch.setattr("fedwin.workflows.study.write_study_report", lambda *_: None)
    margins = {}
    for name, skill in {"wbc": 3, "skin": 2, "pacs": 0}.items():
        invented_study(tmp_path / name, {"fedwin": skill, "fedavg": 1})
    assert main(["--out", str(tmp_path), "--report-only", "resamples=200"]) == 0
    for name in ("wbc", "skin", "pacs"):
        runs = read(tmp_path / name / "results.csv")
        margins[name] = np.mean([float(r["score"]) * (2 if r["method"] == "fedwin" else -2) for r in runs])
    rows = {row["set"]: row for row in read(tmp_path / "accuracy.csv") if row["method"] == "fedwin"}
    assert {label: float(row["minus fedavg"]) for label, row in rows.items()} == pytest.approx(
        {
            "wbc": margins["wbc"],
            "skin (held back)": margins["skin"],
            "pacs (held back)": margins["pacs"],
            "mean, held back": (margins["skin"] + margins["pacs"]) / 2,
            "mean": sum(margins.values()) / 3,
        }
    )
    assert float(rows["wbc"]["minus fedavg low"]) > 0 > float(rows["pacs (held back)"]["minus fedavg high"])


def in_this_process(devices, configs):
    """Workers take longer to start than these runs take."""
    return contextlib.nullcontext(Pool([Worker("cpu")]))


def test_it_trains_and_then_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("fedwin.workflows.study.local_pool", in_this_process)
    monkeypatch.setattr("fedwin.workflows.study.write_study_report", lambda *_: None)
    rng = np.random.default_rng(0)
    for index in range(48):
        folder = tmp_path / "data/noise" / "ab"[index % 2] / "xy"[index // 24]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 255, (16, 16, 3), dtype=np.uint8)).save(folder / f"{index}.png")
    command = f"--data {tmp_path}/data --out {tmp_path}/out --sets noise --seeds 4 --methods fedprox".split()
    command += ["rounds=1", "data.image_size=32", "workers=1", "resamples=100"]
    assert main(command) == 0
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/noise/runs/*/*/*/summary.json")}
    table = read(tmp_path / "out/accuracy.csv")
    assert len(written) == 4 and [row["method"] for row in table] == ["fedprox", "fedavg"]
    assert main(command) == 0
    assert written == {path: path.stat().st_mtime_ns for path in written}
    assert read(tmp_path / "out/accuracy.csv") == table


def test_a_missing_set_is_named_before_any_training(tmp_path, capsys):
    (tmp_path / "wbc").mkdir()
    with pytest.raises(SystemExit):
        main(["--data", str(tmp_path), "--sets", "wbc", "skin"])
    assert "lacks skin" in capsys.readouterr().err


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_changes_the_default(name):
    assert compose(RunConfig, VARIANTS[name].split()) != compose(RunConfig)
