"""Mistakes and gaps that a new user meets through the commands."""

import json
import os

import numpy as np
import pytest
from PIL import Image

from fedwin import check, evaluate, simulate
from fedwin.data.layouts.public import CORRUPTIONS

TINY = ["method=fedavg", "model.args.widths=[8,8,8]", "data.image_size=16", "rounds=1", "workers=1"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """With images in `data`, and a run on them in `runs/first`."""
    home, rng = tmp_path_factory.mktemp("home"), np.random.default_rng(0)
    for name in (f"data/{site}/{label}/{n}.png" for site in "ab" for label in "01" for n in range(6)):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(home / name)
    assert simulate.main([*TINY, f"data.path={home}/data", f"out={home}/runs/first"]) == 0
    return home


def evaluated(home, path, out):
    return evaluate.main([f"bundle={home}/runs/first/model", f"data.path={path}", f"out={out}"])


def test_new_folders_are_their_owners_alone(home):
    assert check.main([f"data.path={home}/data", f"out={home}/sheets/sheet.png"]) == 0
    assert evaluated(home, home / "data/a", home / "scores/a") == 0
    assert not any(
        (home / name).stat().st_mode & 0o077 for name in ("runs", "runs/first", "sheets", "scores")
    )


@pytest.mark.parametrize(("count", "metric"), [(15, "mce"), (14, "partial_error")])
def test_only_all_corruptions_give_an_mce(home, tmp_path, count, metric):
    np.save(tmp_path / "labels.npy", np.arange(5) % 2)
    for name in CORRUPTIONS[:count]:
        np.save(tmp_path / f"{name}.npy", np.zeros((5, 16, 16, 3), np.uint8))
    assert evaluated(home, tmp_path, tmp_path / "out") == 0
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["metric"], [*summary["metrics"]]) == (metric, [metric])


def test_a_pipe_among_the_corruptions_is_refused(home, tmp_path, capsys):
    np.save(tmp_path / "labels.npy", np.arange(5) % 2)
    os.mkfifo(tmp_path / "fog.npy")
    assert evaluated(home, tmp_path, tmp_path / "out") == 1
    assert "fog.npy: it is a folder, a pipe or a device" in capsys.readouterr().err


def test_far_more_threads_than_cores_stop_a_new_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    assert simulate.main([*TINY, "threads=64", f"out={tmp_path}/run"]) == 1
    assert "Set threads=2." in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_the_card_opens_with_patients_on_both_sides(home, tmp_path):
    rows = [f"{path},{path.parts[-3]},{path.parts[-2]},MRN{path.stem}" for path in home.glob("data/*/*/*")]
    (tmp_path / "manifest.csv").write_text("\n".join(["path,site,label,patient", *rows]))
    assert (
        simulate.main([*TINY, f"data.path={tmp_path}/manifest.csv", "held_out=[b]", f"out={tmp_path}/run"])
        == 0
    )
    top = (tmp_path / "run/model/MODEL_CARD.md").read_text().partition("## Model")[0]
    assert "patient ids of the held-out b (6)" in top and "MRN" not in top
