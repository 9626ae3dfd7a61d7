"""Grades and numbers in a study at real nodes, beside training alone."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from forking import Forks
from PIL import Image

from fedwin import check, study
from fedwin.store.run_folder import RunFolder
from fedwin.strategies import rounds

pytestmark = pytest.mark.slow

LEVELS = {"a": (0, 0.75), "b": (0.25, 0.75), "c": (0.25, 0.75)}  # so only a has the grade 0
KEYS = ["rounds=1", "device=cpu", "data.image_size=16", "data.val_fraction=0.4", "model.args.widths=[8,8,8]"]
KEYS += ["min_contributors=2", "methods=[local,fedavg]", "seeds=[0]", "held_out=[c]"]
LABELS = {"ordinal": lambda level: int(4 * level), "regression": lambda level: round((3 + 3 * level) * 1e11)}


@pytest.fixture(params=LABELS)
def nodes(request, make_kits, tmp_path):
    """Three running nodes. The numbers are as large as platelets in a litre."""
    kits, rng, rows = make_kits(tmp_path / "kits", *LEVELS), np.random.default_rng(0), []
    for site, (low, high) in LEVELS.items():
        for number, level in enumerate(rng.uniform(low, high, 40)):
            pixels = rng.normal(40 + 170 * level, 6, (16, 16, 3)).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / f"{site}{number}.png")
            rows.append([f"{site}{number}.png", site, LABELS[request.param](level)])
    pd.DataFrame(rows, columns=["path", "site", "label"]).to_csv(tmp_path / "m.csv", index=False)
    with Forks(tmp_path) as processes:

        def start(name):
            keys = f"kit={kits.site(name)}", f"data.path={tmp_path}/m.csv", "device=cpu"
            running[name] = processes.fedwin("node", *keys)

        running = {}
        for name in LEVELS:
            start(name)
        yield SimpleNamespace(task=request.param, kits=kits, running=running, start=start)


def test_a_study_has_intervals_and_a_resume_brings_home_what_was_missed(nodes, tmp_path, monkeypatch, capsys):
    task, kits, out = nodes.task, nodes.kits, tmp_path / "study"
    at_nodes = [f"kit={kits.server}", "wait=100", f"task={task}"]
    with monkeypatch.context() as patch:
        patch.setattr(rounds, "deliver", lambda server, folder: None)
        assert study.main([*at_nodes, *KEYS, f"out={out}"]) == 0, capsys.readouterr().err
    gain = pd.read_csv(out / "tables/gain.csv")
    assert len(gain) == 3 and (gain["gain low"] <= gain["gain high"]).all()
    alone, together = (RunFolder(out / f"runs/{name}/seed_0") for name in ("local/all", "fedavg/c"))
    assert (alone.undelivered(), together.undelivered()) == (["a", "b"], ["a", "b", "c"])

    nodes.running["c"].kill()
    assert study.main([f"resume={out}", "wait=0"]) == 0
    assert "c" in together.undelivered() and "Not every model has reached" in capsys.readouterr().err
    nodes.start("c")
    assert study.main([f"resume={out}", "wait=100"]) == 0
    assert alone.undelivered() == together.undelivered() == []
    for run in (alone, together):
        assert (kits.site("a") / "models" / run.roster().run_id / "bundle.json").is_file()
    page = (kits.site("a") / "report.html").read_text()
    assert "gain over training alone" in page
    assert ("mean and deviation of the labels" in page) == (task == "regression")

    for name in LEVELS:
        kits.set_policy(name, approved_config="0" * 64)
    capsys.readouterr()
    assert check.main([*at_nodes, "format=json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert not [problem for problem in report["problems"] if "class name" in problem]
    assert [*report["sites"]["b"]["classes"]] == (["1", "2"] if task == "ordinal" else [])


@pytest.mark.parametrize("nodes", ["ordinal"], indirect=True)
def test_a_study_in_which_a_held_out_site_would_refuse_to_score_never_starts(nodes, tmp_path, capsys):
    table = pd.read_csv(tmp_path / "m.csv")
    table.loc[table["site"] == "c", "label"] += 1
    table.to_csv(tmp_path / "m.csv", index=False)
    keys = [f"kit={nodes.kits.server}", "wait=100", "task=ordinal", *KEYS, f"out={tmp_path / 'study'}"]
    assert study.main(keys) == 1
    assert "c would refuse to score: it has 2, 3, and the model would have 0, 1, 2" in capsys.readouterr().err
    assert not (tmp_path / "study/runs").exists()
