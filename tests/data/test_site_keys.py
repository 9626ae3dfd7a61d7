"""Sites that each have their own source and keys, from the command line to a study's tables."""

import csv
import json
import shutil

import numpy as np
import openpyxl
import pytest
from data.trees import class_folders, config, put, rows, write_manifest
from PIL import Image

from fedwin.__main__ import main
from fedwin.check import CheckConfig
from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.data import Preprocessing, open_federation, open_site
from fedwin.errors import UserError

QUICK = ["rounds=1", "method=fedavg", "data.image_size=16", "model.args.widths=[8,8]", "workers=1"]


def opened(*arguments):
    return open_federation(compose(CheckConfig, arguments).data, seed=0, num_clients=None, held_out=[]).train


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """North's labels and patients are in its files' names. South has a workbook, and an image of north's."""
    monkeypatch.chdir(tmp_path)
    put(tmp_path, *(f"A/P{n // 2}_{('mole', 'tumour')[n // 2 % 2]}_{n}.png" for n in range(24)))
    book = openpyxl.Workbook()
    book.active.append(["file", "Befund", "mrn"])
    for n in range(24):
        book.active.append([f"B/{n}.png", ("Mole", "2")[n // 2 % 2], n // 2])
    book.save(put(tmp_path, *(f"B/{n}.png" for n in range(24))) / "B.xlsx")
    shutil.copy(tmp_path / "A/P0_mole_0.png", tmp_path / "B/0.png")
    return [
        *("data.sites.north.path=A", "data.sites.north.pattern={patient}_{label}_*"),
        *("data.sites.south.path=B.xlsx", "data.sites.south.columns.label=Befund"),
        "data.sites.south.label_map={2:tumour}",
    ]


def test_each_site_is_read_by_its_own_keys_in_a_simulation_as_at_a_node(sources):
    sites = opened(*sources)
    assert {name: site.counts() for name, site in sites.items()} == {
        "north": {"mole": 12, "tumour": 12},
        "south": {"Mole": 12, "tumour": 12},
    }
    for name, site in sites.items():
        assert site.table["patient"].nunique() == 12
        assert open_site(compose(CheckConfig, sources).data, name).table.equals(site.table)
    with pytest.raises(UserError, match="none for 'west'"):
        open_site(compose(CheckConfig, sources).data, "west")


def test_a_list_still_chooses_sites_beside_the_mapping(sources, tmp_path):
    assert (
        list(opened(*sources, "data.sites=[south]"))
        == list(opened("data.sites=[south]", *sources))
        == ["south"]
    )
    (tmp_path / "c.yaml").write_text(
        "data: {sites: {north: {path: A, pattern: '*_{label}_*'}, x: {path: B}}}"
    )
    assert list(opened("config=c.yaml", "data.sites=[north]")) == ["north"]


def test_own_keys_lie_over_the_common_ones_at_a_common_path(tmp_path):
    put(tmp_path, *(f"{n}.png" for n in range(3)))
    write_manifest(tmp_path, "path,site,label,second", "0.png,a,0,x", "1.png,b,0,0", "2.png,b,0,1")
    class_folders(tmp_path / "more", "c", "0", 1)
    own = (
        "data.sites.B.columns.label=second",
        "data.sites.B.label_map={1:ill}",
        f"data.sites.c.path={tmp_path / 'more/c'}",
    )
    sites = opened(f"data.path={tmp_path}", "data.label_map={0:well,1:well}", *own)
    assert {name: rows(site, tmp_path, "label") for name, site in sites.items()} == {
        "a": [("0.png", "well")],
        "b": [("1.png", "well"), ("2.png", "ill")],
        "c": [("more/c/0/0.png", "well")],
    }
    with pytest.raises(UserError, match=r"data\.sites names d, but the sites are a, b"):
        opened(f"data.path={tmp_path}", "data.sites.d.skip_bad=true")


def test_a_sites_own_depth_wins_over_the_federations(tmp_path):
    for site in "ab":
        (tmp_path / site / "x").mkdir(parents=True)
        Image.fromarray(np.full((8, 8), 1023, np.uint16)).save(tmp_path / site / "x/0.png")
    arguments = [f"data.path={tmp_path}", "data.bit_depth=12", "data.sites.b.bit_depth=10"]
    steps = Preprocessing.of(compose(RunConfig, arguments).data)
    assert [site.images(steps).max() for site in opened(*arguments).values()] == [64, 255]
    sent = Plan.from_dict(Plan.of(compose(RunConfig, arguments)).to_dict(), "the server")
    assert [sent.site_data(config(tmp_path, bit_depth=own)).bit_depth for own in (None, 10)] == [12, 10]
    assert Preprocessing.from_dict(Preprocessing(window=(40, 400)).to_dict()).window == (40, 400)


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("data.sites.a.image_size=9", "cannot differ between sites"),
        ("data.sites.a.patern=x", "data.sites.a.patern is not a key"),
        ("data.sites.a.window=[40,0]", r"data\.sites\.a\.window=.* must be \[centre,width\]"),
        ("data.sites.a.columns.lable=x", r"data\.sites\.a\.columns\.lable is not"),
        ("data.sites.a.pattern=*.png", "must hold {patient} or {label}"),
        ("data.sites.b.skip_bad=true", r"data\.sites\.b\.path is needed"),
    ],
)
def test_a_mistake_in_a_sites_keys_is_named(argument, cause):
    with pytest.raises(UserError, match=cause):
        compose(CheckConfig, ["data.sites.a.path=A", argument])


def test_a_run_reports_copies_patients_and_recalls(sources, tmp_path, capsys):
    assert main(["simulate", *sources, *QUICK, "held_out=[south]", "out=run"]) == 0
    printed, page = capsys.readouterr(), (tmp_path / "run/report.html").read_text()
    assert all("a training site has images of the held-out south" in text for text in (printed.err, page))
    assert all(text in page for text in ("AUC by patient", "recall of tumour", "recall of mole"))
    assert "sensitivity" not in page and "data.pattern" not in printed.err
    assert "P0_mole" in printed.err and "P0_mole" not in page and str(tmp_path) not in page
    sites = json.loads((tmp_path / "run/summary.json").read_text())["sites"]
    assert sites["north"]["patient_score"] is None and sites["south"]["patients"] == 12
    with (tmp_path / "run/sites/south/scores.csv").open() as file:
        chances = np.array(
            [float(row["p_tumour"]) for row in sorted(csv.DictReader(file), key=lambda r: int(r["patient"]))]
        )
    means = chances.reshape(12, 2).mean(axis=1)
    assert sites["south"]["patient_score"] == pytest.approx((means[1::2, None] > means[::2]).mean())

    assert main(["evaluate", "bundle=run/model", *sources[2:], "data.positive_class=mole", "out=eval"]) == 0
    assert "AUC by patient" in capsys.readouterr().out
    summary = json.loads((tmp_path / "eval/summary.json").read_text())
    assert summary["metrics"]["sensitivity"] == sites["south"]["metrics"]["recall/mole"]
    assert summary["patient_score"] == pytest.approx(sites["south"]["patient_score"])


@pytest.mark.slow
def test_a_study_of_such_sites_resumes_after_they_move(sources, tmp_path):
    arguments = [key for key in QUICK if key != "method=fedavg"] + [
        "methods=[fedavg]",
        "seeds=[0]",
        "held_out=[south]",
    ]
    assert main(["study", *sources, *arguments, "out=study"]) == 0
    tables = tmp_path / "study/tables"
    assert (tables / "data.csv").read_text().splitlines()[1:] == ["north,24,12,12,12", "south,24,12,12,12"]
    assert "recall of tumour" in (tables / "metrics.md").read_text()
    assert "south, by patient" in (tables / "patients.md").read_text()
    assert "images of the held-out south" in (tmp_path / "study/report.html").read_text()
    (tmp_path / "A").rename(tmp_path / "moved")
    assert main(["study", "resume=study", "data.sites.north.path=moved"]) == 0
    assert main(["study", "resume=study", "data.sites.north.path=moved", "data.sites.north.bit_depth=8"]) == 1
