import json
import shutil

import pytest

from fedwin import evaluate
from fedwin.store.bundle.predictor import Bundle


@pytest.fixture
def evaluated(tmp_path):
    def call(bundle, data, *more, out="eval"):
        assert evaluate.main([f"bundle={bundle}", f"data.path={data}", f"out={tmp_path / out}", *more]) == 0
        return json.loads((tmp_path / out / "summary.json").read_text())

    return call


@pytest.fixture
def refused(tmp_path, capsys):
    def call(bundle, data, *more):
        before = sorted(tmp_path.iterdir())
        assert (
            evaluate.main([f"bundle={bundle}", f"data.path={data}", f"out={tmp_path / 'eval'}", *more]) == 1
        )
        assert sorted(tmp_path.iterdir()) == before
        return capsys.readouterr().err

    return call


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("keys", [(), ("method=tent",)], ids=["fedwin", "tent"])
def test_a_held_out_sites_folder_gets_the_runs_score(train, unseen, evaluated, tmp_path, keys):
    folder = train(*keys)
    (tmp_path / "eval").mkdir()
    summary, expected = evaluated(folder.bundle, unseen), folder.summary()["sites"]["new"]
    assert (summary["metric"], summary["score"], summary["images"]) == ("auc", expected["score"], 48)
    assert summary["metrics"] == pytest.approx(expected["metrics"], abs=1e-6)
    low, high = summary["intervals"]["auc"]
    assert low < summary["score"] <= high
    assert sorted(contents(tmp_path / "eval")) == ["report.html", "scores.csv", "summary.json"]
    assert summary["model_hash"] in (tmp_path / "eval" / "report.html").read_text()


def test_findings_get_the_runs_scores_and_a_refit_of_those_recorded(train, findings, hospitals, evaluated):
    folder, manifest = train(*findings, "pooled=false"), hospitals / "findings.csv"
    expected = folder.summary()["sites"]["new"]
    assert evaluated(folder.bundle, manifest, "site=new")["metrics"] == pytest.approx(
        expected["metrics"], abs=1e-6
    )
    part = evaluated(folder.bundle, manifest, "site=new", "data.findings=[spot]", "refit=true", out="part")
    assert part["score"] == expected["metrics"]["auc/Spot"]
    assert part["unknown_images"] == 3
    assert any("leave out Stripes" in note for note in part["notes"])
    assert part["intervals"]["auc/Stripes"] is None
    assert part["intervals"]["auc"] == part["intervals"]["auc/Spot"]
    assert part["refit"]["metrics"]["sensitivity/Spot"] is not None


def test_a_refit_is_a_new_bundle_and_the_original_is_left_alone(run, unseen, evaluated, tmp_path):
    before = contents(run.bundle)
    summary = evaluated(run.bundle, unseen, "refit=true", "sensitivity=0.95", "site=<blink>")
    assert contents(run.bundle) == before
    assert summary["score"] == run.summary()["sites"]["new"]["score"]
    refitted = Bundle(tmp_path / "eval" / "model")
    assert contents(refitted.folder)["weights.safetensors"] == before["weights.safetensors"]
    assert refitted.model_hash == summary["refit"]["model_hash"] != summary["model_hash"]
    assert refitted.decision.unfamiliar_above == Bundle(run.bundle).decision.unfamiliar_above
    called = [one.prediction for one in refitted.predict_many(list((unseen / "disease").iterdir()))]
    assert called.count("disease") == 23
    assert "on 48 images of `<blink>`" in (refitted.folder / "MODEL_CARD.md").read_text()
    assert "<blink>" not in (tmp_path / "eval" / "report.html").read_text()


def test_a_class_under_another_name_is_refused_and_a_missing_one_is_said(
    run, unseen, evaluated, refused, tmp_path
):
    shutil.copytree(unseen / "disease", tmp_path / "site" / "Disease")
    shutil.copytree(unseen / "healthy", tmp_path / "site" / "well")
    assert "data.label_map={well:healthy}" in refused(run.bundle, tmp_path / "site")
    summary = evaluated(run.bundle, tmp_path / "site", "data.label_map={well:null}")
    assert (summary["score"], summary["reason"], summary["images"]) == (None, "one class only", 24)
    assert any("No image is healthy" in note for note in summary["notes"])


def test_mistakes_are_refused_and_leave_nothing(run, unseen, hospitals, tmp_path, refused):
    assert "data.label_map" in refused(run.bundle, unseen, "data.label_map={disease:a,healthy:b}")
    assert "healthy has 0" in refused(run.bundle, unseen, "data.label_map={healthy:null}", "refit=true")
    assert "east, new, north, west" in refused(run.bundle, hospitals / "images")
    assert "needs refit=true" in refused(run.bundle, unseen, "sensitivity=0.9")
    assert "not a column" in refused(run.bundle, unseen, "group_by=age")
    assert "knows none" in refused(run.bundle, unseen, "data.findings=[Spot]")
    assert "inside the bundle" in refused(run.bundle, unseen, f"out={run.bundle / 'eval'}")
    assert "nothing is overwritten" in refused(run.bundle, unseen, f"out={unseen}")
