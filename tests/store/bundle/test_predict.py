import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from sklearn.metrics import roc_auc_score

from fedwin import evaluate, predict
from fedwin.errors import UserError
from fedwin.store.bundle.predictor import Bundle, Prediction
from fedwin.store.run_folder import RunFolder


@pytest.fixture
def predicted(tmp_path, rows_of):
    def call(bundle, images, *more):
        out = tmp_path / "predictions.csv"
        assert predict.main([f"bundle={bundle}", f"images={images}", f"out={out}", *more]) == 0
        return rows_of(out)

    return call


@pytest.fixture
def refused(tmp_path, capsys):
    def call(bundle, images, *more):
        assert predict.main([f"bundle={bundle}", f"images={images}", f"out={tmp_path / 'p.csv'}", *more]) == 1
        return capsys.readouterr().err

    return call


def assert_same_predictions(rows, scores):
    found = {row["path"]: row for row in rows}
    assert scores
    for row in scores:
        assert float(found[row["path"]]["p_disease"]) == pytest.approx(float(row["p_disease"]), abs=1e-5)
        assert found[row["path"]]["prediction"] == row["prediction"]


def test_rows_start_with_the_contracts_columns_and_are_the_runs_own(run, unseen, predicted, rows_of):
    rows = predicted(run.bundle, unseen, "batch_size=7")
    assert list(rows[0])[:4] == ["path", "prediction", "p_disease", "p_healthy"]
    assert {(row["status"], row["model_hash"]) for row in rows} == {("ok", Bundle(run.bundle).model_hash)}
    assert_same_predictions(rows, rows_of(run.site("new") / "scores.csv"))


def test_prediction_uses_the_positive_class_the_threshold_and_the_temperature(run, unseen, copy_of):
    images, original = sorted(unseen.rglob("*.png")), Bundle(run.bundle)
    assert original.description.positive_class == "disease"
    logits = original.outputs(np.stack([np.asarray(Image.open(path)) for path in images])).logits
    expected = 1 / (1 + np.exp((logits[:, 1] - logits[:, 0]) / 3))
    cut = float(np.sort(expected)[-6:-4].mean())
    edited = Bundle(
        copy_of(run.bundle, lambda values: values["decision"].update(threshold=cut, temperature=3))
    )
    found = edited.predict_many(images)
    np.testing.assert_allclose([one.probabilities["disease"] for one in found], expected, atol=1e-6)
    assert [one.prediction for one in found].count("disease") == 5
    assert edited.model_hash != original.model_hash
    assert edited.predict_many([]) == []


def test_awkward_files_get_a_row_each(run, unseen, tmp_path, predicted, monkeypatch, capsys):
    folder = tmp_path / "inbox"
    folder.mkdir()
    good = next(unseen.rglob("*.png"))
    for name in ("=1+1.png", "line\r=2.png"):
        shutil.copy(good, folder / name)
    (folder / "cut.png").write_bytes(good.read_bytes()[:200])
    (folder / "empty.jpg").touch()
    (folder / "film.avi").touch()
    scan = Dataset()
    scan.file_meta = FileMetaDataset()
    scan.SOPClassUID = uid.SecondaryCaptureImageStorage
    scan.set_pixel_data(np.asarray(Image.open(good)), "RGB", 8)
    scan.SOPInstanceUID = "1.2.3.4"
    scan.save_as(folder / "scan", enforce_file_format=True)

    monkeypatch.chdir(folder)
    rows = {row["path"].removeprefix("./"): row for row in predicted(run.bundle, ".", "batch_size=1")}
    assert list(rows) == ["=1+1.png", "cut.png", "empty.jpg", "line\r=2.png", "scan"]
    assert rows["empty.jpg"]["status"] == "unreadable: the file is empty"
    assert rows["cut.png"]["status"].startswith("unreadable")
    assert rows["cut.png"]["prediction"] == rows["cut.png"]["p_disease"] == ""
    assert [row["instance_uid"] for row in rows.values()] == ["", "", "", "", "1.2.3.4"]
    assert rows["scan"]["p_disease"] == rows["=1+1.png"]["p_disease"]
    output = capsys.readouterr()
    assert "Unreadable files: 2" in output.out
    assert ".avi" in output.err
    assert predicted(run.bundle, "=1+1.png")[0]["path"] == "'=1+1.png"


def test_nothing_readable_is_an_error(run, tmp_path, refused):
    assert "holds no image" in refused(run.bundle, tmp_path)
    assert "does not exist" in refused(run.bundle, tmp_path / "absent")
    (tmp_path / "empty.png").touch()
    assert "empty.png: the file is empty" in refused(run.bundle, tmp_path)


def test_only_a_batch_or_two_is_decoded_ahead_of_the_model(run, unseen, predicted, monkeypatch):
    from fedwin.data import inputs

    read, ahead, outputs, open_image = [], [], Bundle.each_output, inputs.open_image
    monkeypatch.setattr(inputs, "open_image", lambda *args: read.append(1) or open_image(*args))
    monkeypatch.setattr(
        Bundle, "each_output", lambda *args: ahead.append(len(read) - 4 * len(ahead)) or outputs(*args)
    )
    assert len(predicted(run.bundle, unseen, "batch_size=4")) == 48
    assert len(ahead) == 12
    assert max(ahead) <= 8


def test_earlier_predictions_are_kept(run, unseen, tmp_path, predicted, rows_of, capsys):
    first, second = predicted(run.bundle, unseen / "disease"), predicted(run.bundle, unseen / "healthy")
    predicted(run.bundle, unseen)
    assert rows_of(tmp_path / "predictions.old-1.csv") == first
    assert rows_of(tmp_path / "predictions.old-2.csv") == second
    assert "00.png" in (tmp_path / "predictions.old-2.html").read_text()
    assert "predictions.old-2.csv" in capsys.readouterr().out


def test_an_interrupted_job_leaves_the_earlier_file_and_nothing_else(
    run, unseen, tmp_path, predicted, monkeypatch
):
    predicted(run.bundle, unseen)
    out, outputs, calls = tmp_path / "predictions.csv", Bundle.each_output, []
    before = out.read_bytes()

    def interrupted(*args):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return outputs(*args)

    monkeypatch.setattr(Bundle, "each_output", interrupted)
    assert predict.main([f"bundle={run.bundle}", f"images={unseen}", f"out={out}", "batch_size=4"]) == 130
    assert sorted(tmp_path.iterdir()) == [out, out.with_suffix(".html")]
    assert out.read_bytes() == before


def test_other_files_are_never_overwritten(run, unseen, hospitals, tmp_path, refused):
    for out in (hospitals / "findings.csv", next(unseen.rglob("*.png"))):
        before = out.read_bytes()
        assert "left alone" in refused(run.bundle, unseen, f"out={out}")
        assert out.read_bytes() == before
    assert "inside the bundle" in refused(run.bundle, unseen, f"out={run.bundle / 'p.csv'}")
    assert "not a file" in refused(run.bundle, unseen, f"out={tmp_path}")


@pytest.mark.parametrize("keys", [(), ("method=silobn",)], ids=["fedwin", "silobn"])
def test_site_state_gives_a_training_hospitals_own_predictions(train, hospitals, predicted, rows_of, keys):
    folder, images = train(*keys), hospitals / "images" / "east"
    own = predicted(folder.bundle, images, f"site_state={folder.site('east')}")
    assert_same_predictions(own, rows_of(folder.site("east") / "scores.csv"))
    plain = predicted(folder.bundle, images)
    assert own[0]["p_disease"] != plain[0]["p_disease"]
    assert own[0]["model_hash"] != plain[0]["model_hash"]
    assert [row["distance"] for row in own] == [row["distance"] for row in plain]


def test_pooled_site_state_needs_the_sites_name(train, findings, hospitals, predicted, refused, rows_of):
    folder, images = train(*findings, "pooled=true"), hospitals / "images" / "north"
    state = f"site_state={folder.site('pooled')}"
    assert "site=NAME, from east, north, west" in refused(folder.bundle, images, state)
    found = {
        row["path"]: float(row["p_Spot"]) for row in predicted(folder.bundle, images, state, "site=north")
    }
    scores = rows_of(folder.site("pooled") / "scores-north.csv")
    assert [found[row["path"]] for row in scores] == pytest.approx(
        [float(r["p_Spot"]) for r in scores], abs=1e-5
    )


def test_a_later_run_keeps_the_earlier_site_state(run, simulate, tmp_path, monkeypatch):
    earlier, start = (run.site("east") / "site_state.safetensors").read_bytes(), RunFolder.start

    def start_in_a_used_folder(folder, *args):
        start(folder, *args)
        folder.site("hospital_01").mkdir(parents=True)
        (folder.site("hospital_01") / "site_state.safetensors").write_bytes(earlier)

    monkeypatch.setattr(RunFolder, "start", start_in_a_used_folder)
    later = simulate(tmp_path / "later", "rounds=1")
    assert Bundle(later.bundle, site_state=later.site("hospital_01")).in_site_view
    assert Bundle(run.bundle, site_state=later.site("hospital_01")).in_site_view
    assert Bundle(
        run.bundle, site_state=later.site("hospital_01") / "models" / run.roster().run_id
    ).in_site_view


def test_a_site_state_that_does_not_belong_is_refused(run, train, findings, unseen, tmp_path, refused):
    other = train(*findings, "pooled=false")
    assert "from another run" in refused(run.bundle, unseen, f"site_state={other.site('east')}")
    assert "did not train" in refused(run.bundle, unseen, f"site_state={run.site('new')}")
    (tmp_path / "site_state.safetensors").write_bytes(
        (run.site("east") / "site_state.safetensors").read_bytes()[:-9]
    )
    assert "damaged" in refused(run.bundle, unseen, f"site_state={tmp_path}")


@pytest.mark.parametrize("method", ["silobn", "tent"])
def test_a_method_that_adapts_reads_all_the_images_at_once(train, unseen, predicted, rows_of, method):
    folder = train(f"method={method}")
    rows = predicted(folder.bundle, unseen, "batch_size=5")
    assert_same_predictions(rows, rows_of(folder.site("new") / "scores.csv"))
    assert {(row["unfamiliar"], row["distance"]) for row in rows} == {("", "")}
    with pytest.raises(UserError, match="at least 10 of one hospital at once, not 1"):
        Bundle(folder.bundle).predict(rows[0]["path"])


def test_numbers_are_short(run, unseen, predicted):
    for row in predicted(run.bundle, unseen):
        assert re.fullmatch(r"[01]\.\d{6}|\d\.\d\de-\d+", row["p_disease"])
        assert float(row["p_disease"]) + float(row["p_healthy"]) == pytest.approx(1, abs=2e-6)


def test_a_manifest_without_labels_gives_a_row_for_each_patient(
    run, unseen, tmp_path, predicted, rows_of, capsys
):
    names = ["disease/01.png", "disease/03.png", "healthy/00.png", "healthy/02.png", "healthy/04.png"]
    lines = [*zip(names, ["p1", "P1", "p1", "=2+2", ""], strict=True), ("gone.png", "p3"), (names[0], "p1")]
    (tmp_path / "list.csv").write_text("File;Patient ID\n" + "".join(f"{a};{b}\n" for a, b in lines))
    rows = predicted(run.bundle, tmp_path / "list.csv", f"data.image_root={unseen}")
    assert [row["patient"] for row in rows] == ["p1", "P1", "p1", "'=2+2", "", "p3"]
    assert rows[-1]["status"].startswith("unreadable: row 7 of list.csv: the file gone.png is missing")

    formula, first, missing = rows_of(tmp_path / "predictions_patients.csv")
    mean = np.mean([float(row["p_disease"]) for row in rows[:3]])
    assert (first["patient"], first["images"]) == ("p1", "3")
    assert float(first["p_disease"]) == pytest.approx(mean, abs=2e-6)
    assert first["prediction"] == ("disease" if mean >= Bundle(run.bundle).decision.threshold else "healthy")
    assert (formula["patient"], formula["p_disease"]) == ("'=2+2", rows[3]["p_disease"])
    assert (missing["prediction"], missing["images"], missing["unreadable_images"]) == ("", "0", "1")
    said, (commonest, count) = (
        capsys.readouterr().out,
        Counter(r["prediction"] for r in rows).most_common()[0],
    )
    assert f"The model found {commonest} in {count} images" in said and "By patient, it found" in said


def test_the_patients_rows_give_the_score_by_patient(run, unseen, tmp_path, predicted, rows_of):
    paths = sorted(unseen.rglob("*.png"))
    lines = [f"{path},{path.parent.name},{path.parent.name}{n // 2}\n" for n, path in enumerate(paths)]
    (manifest := tmp_path / "list.csv").write_text("path,label,patient\n" + "".join(lines))
    predicted(run.bundle, manifest)
    rows = rows_of(tmp_path / "predictions_patients.csv")
    auc = roc_auc_score(
        ["disease" in row["patient"] for row in rows], [float(row["p_disease"]) for row in rows]
    )
    assert evaluate.main([f"bundle={run.bundle}", f"data.path={manifest}", f"out={tmp_path / 'e'}"]) == 0
    assert auc == pytest.approx(json.loads((tmp_path / "e/summary.json").read_text())["patient_score"])


def test_each_site_numbers_its_own_patients(run, hospitals, tmp_path, predicted, refused, rows_of):
    lines = "".join(f"{hospitals}/images/{site}/disease/01.png,{site},7\n" for site in ("east", "west"))
    (manifest := tmp_path / "list.csv").write_text(f"path,site,patient\n{lines}")
    assert [row["patient"] for row in predicted(run.bundle, manifest)] == ["7 (east)", "7 (west)"]
    [row] = predicted(run.bundle, manifest, "site=West")
    assert row["patient"] == "7" and "/west/" in row["path"]
    assert len(rows_of(tmp_path / "predictions.old-1_patients.csv")) == 2
    assert "not among the sites" in refused(run.bundle, manifest, "site=south")


def test_in_a_folder_patients_come_from_its_manifest_from_names_or_from_dicom(
    run, unseen, tmp_path, predicted
):
    (folder := tmp_path / "inbox").mkdir()
    for name in ("a_left.png", "b_left.png"):
        shutil.copy(unseen / "disease/01.png", folder / name)
    scan = Dataset()
    scan.file_meta = FileMetaDataset()
    scan.SOPClassUID, scan.PatientID = uid.SecondaryCaptureImageStorage, "C-3"
    scan.set_pixel_data(np.asarray(Image.open(folder / "a_left.png")), "RGB", 8)
    scan.save_as(folder / "c.dcm", enforce_file_format=True)
    (folder / "manifest.csv").write_text("path,patient\na_left.png,listed\n")
    assert [row["patient"] for row in predicted(run.bundle, folder)] == ["listed", "", "C-3"]
    rows = predicted(run.bundle, folder, "data.pattern={patient}_*")
    assert [row["patient"] for row in rows] == ["listed", "b", "C-3"]
    predicted(run.bundle, folder / "b_left.png")
    assert not (tmp_path / "predictions_patients.csv").exists()  # the earlier one would mislead


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,patient\n", "no rows below its header"),
        ("age,patient\n50,a\n", "data.columns.path=HEADING"),
        ("path,patient\nx.png,a\nx.png,b\n", "under the patients 'a' and 'b'"),
        ("path\ny.png\n", "No image could be read"),
    ],
)
def test_a_bad_manifest_is_refused(run, unseen, tmp_path, refused, text, message):
    shutil.copy(unseen / "disease/01.png", tmp_path / "x.png")
    (tmp_path / "list.csv").write_text(text)
    assert message in refused(run.bundle, tmp_path / "list.csv")


@pytest.mark.parametrize("name", ["p.html", "p_patients.csv"])
def test_a_strangers_file_beside_the_table_is_left_alone(run, unseen, tmp_path, refused, name):
    (tmp_path / name).write_text("<!doctype html>mine")
    assert "left alone" in refused(run.bundle, unseen)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["<!doctype html>mine"]


def test_a_close_call_is_within_odds_of_one_and_a_half(run, copy_of):
    bundle = Bundle(copy_of(run.bundle, lambda values: values["decision"].update(threshold=0.2)))

    def mean_of(*chances):
        return bundle.mean_of([Prediction("", {"disease": one, "healthy": 1 - one}) for one in chances])

    # The threshold's odds are 1/4, so close calls lie between 1/6 and 3/8: from 0.143 to 0.273.
    assert [mean_of(one).close_call for one in (0.14, 0.15, 0.27, 0.28)] == [False, True, True, False]
    assert (mean_of(0.1, 0.4).prediction, mean_of(0.1, 0.2).prediction) == ("disease", "healthy")
