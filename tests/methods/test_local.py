"""Each site alone: it gets all that a federation of one would, and no tensor leaves it."""

import csv
import json

import pandas as pd
import pytest
from browser import MARKUP, open_page
from safetensors.torch import load_file
from support import tap, write_sites

import fedwin
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.reports.run_page import write_run_report
from fedwin.store.image_scores import scores_path
from fedwin.store.run_folder import RunFolder
from fedwin.strategies.selection import Selection
from fedwin.study import main

NARROW = ["workers=1", "device=cpu", "data.image_size=32", "data.val_fraction=0.4", "model.args.widths=[8,8]"]


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Three sites of noise, whose two classes are equally bright, so that the rounds' scores vary."""
    root = write_sites(tmp_path_factory.mktemp("sites"), {n: {"0": 14, "7": 14} for n in ("a", MARKUP, "c")})
    return [*NARROW, f"data.path={root}", "data.positive_class=7"]


def folder_of(run):
    return RunFolder(run.folder)


@pytest.mark.parametrize("probes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_site_gets_the_model_of_a_federation_of_one(keys, backbone, tmp_path, monkeypatch, probes):
    monkeypatch.setattr("fedwin.workflows.run.write_run_report", lambda *_, **__: None)
    keys = [*keys, "rounds=4", "select=best", *["probe.enabled=true", f"probe.model={backbone}"] * probes]
    ones = {
        site: folder_of(fedwin.run(*keys, method="fedavg", held_out=others, out=tmp_path / site))
        for site, others in (("a", [MARKUP, "c"]), ("c", [MARKUP, "a"]))
    }
    seen = tap(monkeypatch)
    run = folder_of(fedwin.run(*keys, method="local", held_out=[MARKUP], out=tmp_path / "local"))

    assert not any(one.reply.weights or one.reply.statistics or one.reply.terms for one in seen)
    assert not any(one.kind in (protocol.TUNE, protocol.SUMS) or one.client == MARKUP for one in seen)
    summary = run.summary()
    assert not run.bundle.exists() and (summary["unseen_mean"], summary["threshold"]) == (None, None)
    assert len({one.summary()["selected_round"] for one in ones.values()}) == 2
    for site, one in ones.items():
        assert summary["sites"][site]["selected_round"] == one.summary()["selected_round"]
        own, expected = (pd.read_csv(scores_path(folder, site)) for folder in (run, one))
        pd.testing.assert_frame_equal(own, expected, atol=1e-5)
        bundles = [fedwin.load(path, device="cpu") for path in (run.bundle_at(site), one.bundle)]
        assert bundles[0].decision.threshold == bundles[1].decision.threshold
        assert bundles[0].predict(own["path"][0]).probabilities["7"] == pytest.approx(own["p_7"][0], abs=1e-4)


def test_a_secure_run_that_is_cut_short_resumes_to_the_plain_runs_models(simulate, tmp_path, monkeypatch):
    keys = "method=local", "rounds=3", "select=best"
    plain, replaces = simulate(tmp_path / "plain", *keys, "sites_per_round=1"), Selection.replaces

    def stopping(self, latest, best):
        if latest.round == 3:
            raise KeyboardInterrupt
        return replaces(self, latest, best)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Selection, "replaces", stopping)
        simulate(tmp_path / "secure", *keys, "privacy.secure_aggregation=true")
    secure = folder_of(fedwin.run(resume=tmp_path / "secure"))
    assert secure.summary()["notes"] == []
    for site in secure.roster().clients:
        one, other = (load_file(run.bundle_at(site) / "weights.safetensors") for run in (plain, secure))
        assert all(one[name].equal(other[name]) for name in one)
        sent = [json.loads(line) for line in (secure.site(site) / "audit.jsonl").read_text().splitlines()]
        assert not any(entry["weights"] or entry["statistics"] or "terms" in entry for entry in sent)
        assert not {entry["kind"] for entry in sent} & set(protocol.STEPS)
        page = (secure.site(site) / "report.html").read_text()
        assert not any(words in page for words in ("Means and spreads", "Masked", "Weights and sums"))
        card, entry = (secure.bundle_at(site) / "MODEL_CARD.md").read_text(), secure.summary()["sites"][site]
        assert "trained on synthetic images" in card
        assert f"| 3, of which round {entry['selected_round']} was kept" in card
        answers = pd.read_csv(scores_path(secure, site))["prediction"].nunique()
        assert ("one answer for every image" in card) == (answers == 1)
    text = open_page(secure.path / "report.html").text
    assert "hospital_04 has no score: no model was trained for it" in text and "no common one" in text


def test_masks_are_drawn_with_each_sites_own_model(simulate, tmp_path):
    run = simulate(tmp_path, "method=local", "task=segmentation", "rounds=1", "num_clients=2")
    write_run_report(run)
    assert (run.path / "report.html").read_text().count('<figure class="overlay"') == 8


@pytest.mark.parametrize(
    ("key", "words"), [("pooled=true", "cannot be pooled"), ("privacy.epsilon=8", "only weaken it")]
)
def test_what_would_not_be_training_alone_is_refused(simulate, tmp_path, key, words):
    with pytest.raises(UserError, match=words):
        simulate(tmp_path / "run", "method=local", key)


@pytest.mark.slow
def test_a_study_trains_each_site_alone_once_and_never_ranks_it(keys, tmp_path, capsys):
    def rows(name):
        with (tmp_path / name).open(newline="") as file:
            return list(csv.DictReader(file))

    keys = [*keys, "rounds=1", "seeds=[0]", "held_out=[a,c]", "resamples=100", f"out={tmp_path}"]
    assert main([*keys, "methods=[local]"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "over training alone" in printed
    assert "so the gain may be too high at" in printed  # the table's caveat
    summary = json.loads((tmp_path / "runs/local/all/seed_0/summary.json").read_text())
    alone = {name: site["score"] for name, site in summary["sites"].items()}
    assert {row["site"]: float(row["alone"]) for row in rows("tables/gain.csv")[:3]} == alone
    assert [(row["held_out"], row["score"]) for row in rows("results.csv")] == [("", "")]
    assert "Add a federated method" in open_page(tmp_path / "report.html").text

    assert main([*keys, "methods=[local,fedavg]"]) == 0
    assert [row["method"] for row in rows("tables/unseen_sites.csv")] == ["fedavg"]
    folds = [json.loads(path.read_text())["sites"] for path in tmp_path.glob("runs/fedavg/*/*/summary.json")]
    for row in rows("tables/gain.csv")[:3]:
        scores = [sites[row["site"]]["score"] for sites in folds if sites[row["site"]]["role"] == "train"]
        assert float(row["gain"]) == pytest.approx(sum(scores) / len(scores) - alone[row["site"]])
        assert float(row["gain low"]) <= float(row["gain high"])
    assert MARKUP in open_page(tmp_path / "report.html").text
    assert main([*keys, "methods=[local,fedavg]", "compare_to=local"]) == 1
