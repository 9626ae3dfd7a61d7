import gc
import json
import tempfile
import zipfile

import pytest

import fedwin
from fedwin import evaluate, export, predict
from fedwin.errors import UserError


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The folder of temporary files."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def zipped(run, tmp_path):
    """`zipped(prefix, more)` packs the bundle. `more` adds or replaces members, and None leaves one out."""

    def pack(prefix="model/", more=None, method=zipfile.ZIP_DEFLATED):
        members = {f"{prefix}{path.name}": path.read_bytes() for path in run.bundle.iterdir()} | (more or {})
        with zipfile.ZipFile(tmp_path / "sent.zip", "w", method) as archive:
            for name, content in members.items():
                if content is not None:
                    archive.writestr(name, content)
        return tmp_path / "sent.zip"

    return pack


@pytest.mark.parametrize("prefix", ["", "./", "model/", "Modèle (1)/model/", "model\\", "../../", "/"])
def test_a_bundle_is_found_however_it_was_zipped_and_nothing_else_is_unpacked(run, zipped, scratch, prefix):
    litter = ["__MACOSX/model/._bundle.json", ".DS_Store", "../escaped", f"{prefix}sites/a/model/bundle.json"]
    bundle = fedwin.load(zipped(prefix, dict.fromkeys(litter, b"x")))
    assert bundle.model_hash == fedwin.load(run.bundle).model_hash
    [folder] = scratch.glob("fedwin-*")
    assert {path.name for path in folder.iterdir()} == {"bundle.json", "weights.safetensors", "MODEL_CARD.md"}
    assert not folder.stat().st_mode & 0o077 and not [*scratch.parent.rglob("escaped")]
    del bundle
    gc.collect()
    assert not folder.exists()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"model/bundle.json": None}, "holds no bundle.json"),
        ({"model/weights.safetensors": None}, "has no weights.safetensors"),
        ({"other/bundle.json": b"{}"}, "several bundles: 'model', 'other'"),
        ({"model/weights.safetensors": b"other"}, "sent.zip/weights.safetensors is damaged"),
        ({"model/weights.safetensors": bytes(2**24 + 1)}, "would unpack to 16 MB"),
    ],
    ids=["no description", "no weights", "two", "other weights", "bomb"],
)
def test_a_bad_zip_file_is_refused_by_its_own_name(zipped, scratch, more, message):
    with pytest.raises(UserError, match=message):
        fedwin.load(zipped(more=more))
    assert not [*scratch.glob("fedwin-*")]


def test_a_zip_file_that_cannot_be_unpacked_says_why(zipped):
    with pytest.raises(UserError, match="not compressed in the usual way"):
        fedwin.load(zipped(method=zipfile.ZIP_BZIP2))
    content = (path := zipped()).read_bytes()
    entry = content.index(b"PK\x01\x02")  # of the first member in the directory
    for changed, message in (
        (content[: len(content) // 2], "no zip file, or a damaged one"),
        (content[:200] + bytes(50) + content[250:], "no zip file, or a damaged one"),
        (content[: entry + 8] + b"\x01" + content[entry + 9 :], "has a password"),
    ):
        path.write_bytes(changed)
        with pytest.raises(UserError, match=message):
            fedwin.load(path)


def test_predict_and_evaluate_take_a_zip_file(run, zipped, unseen, tmp_path, rows_of):
    bundle = f"bundle={zipped()}"
    assert predict.main([bundle, f"images={unseen}", f"out={tmp_path / 'p.csv'}"]) == 0
    assert {row["model_hash"] for row in rows_of(tmp_path / "p.csv")} == {fedwin.load(run.bundle).model_hash}
    assert evaluate.main([bundle, f"data.path={unseen}", f"out={tmp_path / 'e'}", "refit=true"]) == 0
    score = json.loads((tmp_path / "e/summary.json").read_text())["score"]
    assert score == pytest.approx(run.summary()["sites"]["new"]["score"])
    assert fedwin.load(tmp_path / "e/model").description.refit


@pytest.mark.slow
def test_export_takes_a_zip_file(zipped, tmp_path):
    pytest.importorskip("onnxruntime")
    assert export.main([f"bundle={zipped()}", f"out={tmp_path / 'model.onnx'}"]) == 0
    assert (tmp_path / "model.onnx").stat().st_size > 1000
