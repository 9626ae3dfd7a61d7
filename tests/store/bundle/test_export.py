import json
import sys

import numpy as np
import pytest

from fedwin import export
from fedwin.data import read_image
from fedwin.store.bundle.predictor import Bundle
from fedwin.workflows import export as workflow
from fedwin.workflows.export import open_session

pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_onnx_runtime_agrees_at_any_batch_size(train, findings, unseen, copy_of, tmp_path, task):
    folder = train() if task == "classification" else train(*findings[:3], "method=fedavg")

    def recalibrate(values):
        values["decision"].update(temperature=0.5, offsets={values["classes"][0]: 0.7})

    bundle, out = Bundle(copy_of(folder.bundle, recalibrate)), tmp_path / "onnx" / "model.onnx"
    assert export.main([f"bundle={bundle.folder}", f"out={out}"]) == 0
    assert list(out.parent.iterdir()) == [out]
    assert b"site-packages" not in out.read_bytes()
    assert b"conditioned.py" not in out.read_bytes()

    session = open_session(out.read_bytes())
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["classes"], metadata["model_hash"]) == (bundle.classes, bundle.model_hash)
    images = np.stack([read_image(path, bundle.preprocessing) for path in sorted(unseen.rglob("*.png"))])
    images[-1] = 0
    for count in (1, 2, 48):
        levels = images[:count].transpose(0, 3, 1, 2).astype(np.float32) / 255
        probabilities, *distance = session.run(None, {"images": levels})
        np.testing.assert_allclose(probabilities, bundle.probabilities(images[:count]), atol=1e-4, rtol=0)
        assert len(distance) == bundle.has_bank == (task == "classification")
        if distance:
            np.testing.assert_allclose(
                distance[0], bundle.outputs(images[:count]).distances, atol=1e-4, rtol=0
            )


def test_refusals_write_nothing(run, train, tmp_path, capsys, monkeypatch):
    def refused(bundle, out=tmp_path / "model.onnx"):
        assert export.main([f"bundle={bundle}", f"out={out}"]) == 1
        assert not list(tmp_path.iterdir())
        return capsys.readouterr().err

    assert "adapts to each hospital" in refused(train("method=tent").bundle)
    assert "nothing is overwritten" in refused(run.bundle, run.path / "summary.json")
    monkeypatch.setattr(workflow, "to_onnx", lambda bundle: b"")
    monkeypatch.setattr(workflow, "largest_difference", lambda content, bundle: 2e-4)
    assert "differ by 2.0e-04" in refused(run.bundle)
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "fedwin[onnx]" in refused(run.bundle)
