"""What commit 9f60e15 stored. Its README says what must hold."""

import shutil
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest

import fedwin
from fedwin import predict


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "9f60e15", tmp_path / "released"))


@pytest.mark.parametrize(
    ("name", "images"), [("fedwin", "images"), ("lora", "images"), ("volume", "volumes/d0_image.nii.gz")]
)
def test_a_bundle_predicts_what_it_did(name, images):
    assert predict.main([f"bundle=bundles/{name}", f"images={images}", f"out={name}.csv", "device=cpu"]) == 0
    found, expected = pd.read_csv(f"{name}.csv"), pd.read_csv(f"expected/{name}.csv")
    for column in expected:
        tolerance = 0.002 if column.startswith("area_") else 1e-5
        pd.testing.assert_series_equal(found[column], expected[column], rtol=0, atol=tolerance)
    for mask in expected.get("mask", []):
        now, then = (nibabel.load(path).get_fdata() for path in (mask, f"expected/{mask}"))
        assert np.mean(now != then) <= 0.002


def test_an_interrupted_secure_run_finishes_and_keeps_its_audit_logs():
    logs = {log: log.read_text() for log in Path("interrupted/secure").glob("sites/*/audit.jsonl")}
    summary = fedwin.run("data.path=data", "workers=1", resume="interrupted/secure").summary
    assert (summary["last_round"], summary["privacy"]["secure_aggregation"]) == (4, True)
    assert not [note for note in summary["notes"] if "without" in note or "as it is" in note]
    assert logs and all(log.read_text().startswith(before) for log, before in logs.items())
