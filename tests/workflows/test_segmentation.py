"""Segmentation through simulation, study, prediction, evaluation and export."""

import csv
import json

import numpy as np
import pytest
from PIL import Image
from support import COMPARISONS, tap

import fedwin
from fedwin import check, evaluate, export, predict, study
from fedwin import simulate as simulate_command
from fedwin.configs.compose import compose, group_options
from fedwin.configs.schema import PROBING_METHODS, RunConfig
from fedwin.errors import UserError
from fedwin.reports.run_page import write_run_report
from fedwin.tasks.metrics import dice

SHAPE = (40, 56)
SMALL = ["task=segmentation", "data.image_size=32", "model.args.widths=[8,8,8]", "workers=1", "device=cpu"]


@pytest.fixture(scope="module")
def spots(tmp_path_factory):
    """Three sites' oblong images, each with a bright disc that its mask marks."""
    root, rng, (y, x) = tmp_path_factory.mktemp("spots"), np.random.default_rng(0), np.indices(SHAPE)
    for site in ("a", "b", "new"):
        for number in range(24):
            mask = np.hypot(y - rng.uniform(12, 28), x - rng.uniform(12, 44)) < rng.uniform(7, 11)
            image = rng.normal(70, 15, (*SHAPE, 3)) + 110 * mask[..., None]
            for folder, values in (("images", image.clip(0, 255)), ("masks", mask * 255)):
                (root / site / folder).mkdir(parents=True, exist_ok=True)
                Image.fromarray(values.astype(np.uint8)).save(root / site / folder / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def keys(spots):
    return [*SMALL, f"data.path={spots}", "data.fit=pad", "data.val_fraction=0.45"]


@pytest.fixture(scope="module")
def run(keys, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return fedwin.run(*keys, "held_out=[new]", "rounds=4", "train.epochs=4", "train.lr=0.02", out=out)


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_task_chooses_the_u_net_unless_told_otherwise():
    assert compose(RunConfig, ["task=segmentation"]).model.name == "unet"
    assert compose(RunConfig, ["task=segmentation"]).data.image_size == 128
    assert compose(RunConfig, ["data=dofe", "data.path=x"]).task == "segmentation"
    assert compose(RunConfig, ["task=segmentation", "model=small"]).model.name == "small"


@pytest.mark.parametrize(
    "name",
    [name for name in group_options("method") if name not in (*COMPARISONS, *PROBING_METHODS, "local")],
)
def test_every_method_segments_the_synthetic_disc_and_cup(simulate, tmp_path, name):
    keys = (
        "task=segmentation",
        "model.args.widths=[8,8,8,8,8]",
        *["train.optimizer=sgd"] * (name == "scaffold"),
        "rounds=1",
        "num_clients=2",
        "train.batch_size=16",
    )
    summary = simulate(tmp_path, f"method={name}", *keys).summary()
    assert summary["metric"] == "dice"
    assert not any("without" in note for note in summary["notes"])
    for site in summary["sites"].values():
        assert site["score"] == pytest.approx(
            (site["metrics"]["dice/disc"] + site["metrics"]["dice/cup"]) / 2
        )


def test_only_aggregates_leave_and_synthetic_overlays_are_shown_unasked(simulate, tmp_path, monkeypatch):
    seen = tap(monkeypatch)
    folder = simulate(tmp_path, "task=segmentation", "rounds=1")
    assert max(len(one.reply.header.model_dump_json()) for one in seen) < 1500
    write_run_report(folder)
    page = (tmp_path / "report.html").read_text()
    assert page.count('class="overlay"') == 4
    assert "By structure (synthetic data)" in page and "ROC" not in page


def test_it_learns_and_its_report_shows_no_real_image_unasked(run):
    assert run.summary["unseen_mean"] > 0.85
    assert 'class="overlay"' not in (run.folder / "report.html").read_text()
    fedwin.run(resume=run.folder, example_images=2)
    assert (run.folder / "report.html").read_text().count('class="overlay"') == 2


def test_predict_writes_masks_at_the_inputs_size_and_keeps_earlier_ones(run, spots, tmp_path):
    arguments = [f"bundle={run.bundle}", f"images={spots / 'new'}", f"out={tmp_path / 'p.csv'}"]
    assert predict.main(arguments) == 0
    rows, scores = rows_of(tmp_path / "p.csv"), []
    for row in rows:
        mask, truth = (
            np.array(Image.open(p)) for p in (tmp_path / row["mask"], row["path"].replace("images", "masks"))
        )
        assert mask.shape == SHAPE and set(np.unique(mask)) == {0, 1}
        assert row["prediction"] == "foreground"
        assert float(row["area_foreground"]) == pytest.approx(mask.mean(), abs=1e-6)
        scores.append(dice(truth > 0, mask > 0))
    assert len(scores) == 24 and np.mean(scores) > 0.85
    np.testing.assert_array_equal(fedwin.load(run.bundle).predict(rows[-1]["path"]).mask, mask)

    assert predict.main(arguments) == 0
    assert rows_of(tmp_path / "p.old-1.csv") == rows
    assert [len([*(tmp_path / name).rglob("*.png")]) for name in ("p_masks", "p-2_masks")] == [24, 24]


def test_images_with_one_stem_get_a_mask_each(run, tmp_path):
    (tmp_path / "in").mkdir()
    for name, size in (("x.png", (20, 30)), ("x.jpg", (50, 9))):
        Image.new("RGB", size).save(tmp_path / "in" / name)
    assert predict.main([f"bundle={run.bundle}", f"images={tmp_path / 'in'}", f"out={tmp_path / 'out'}"]) == 0
    rows = rows_of(tmp_path / "out/predictions.csv")
    assert [Image.open(tmp_path / "out" / row["mask"]).size for row in rows] == [(50, 9), (20, 30)]


def test_evaluate_gives_the_runs_score(run, spots, tmp_path, capsys):
    arguments = [f"bundle={run.bundle}", f"data.path={spots / 'new'}", f"out={tmp_path / 'out'}"]
    assert evaluate.main([*arguments, "refit=true"]) == 1
    assert "task=segmentation does not have" in capsys.readouterr().err
    assert evaluate.main([*arguments, "example_images=1"]) == 0
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["metrics"] == pytest.approx(run.summary["sites"]["new"]["metrics"])
    assert summary["intervals"]["dice"][0] < summary["score"] < summary["intervals"]["dice"][1]
    assert 'class="overlay"' in (tmp_path / "out/report.html").read_text()


@pytest.mark.slow
def test_onnx_runtime_gives_each_pixels_probabilities(run, tmp_path):
    pytest.importorskip("onnxscript")
    from fedwin.workflows.export import open_session

    assert export.main([f"bundle={run.bundle}", f"out={tmp_path / 'model.onnx'}"]) == 0
    images = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
    levels = images.transpose(0, 3, 1, 2).astype(np.float32) / 255
    found = open_session((tmp_path / "model.onnx").read_bytes()).run(None, {"images": levels})[0]
    assert found.shape == (2, 2, 32, 32)
    np.testing.assert_allclose(found, fedwin.load(run.bundle).probabilities(images), atol=1e-4)


@pytest.mark.slow
def test_a_study_has_tables_by_structure(keys, tmp_path):
    arguments = ["methods=[fedavg,win,deepall]", "seeds=[0]", "held_out=[new]", "rounds=1", "resamples=100"]
    assert study.main([*keys, *arguments, f"out={tmp_path}"]) == 0
    scores = {row["method"]: float(row["score"]) for row in rows_of(tmp_path / "results.csv")}
    table = {row["method"]: float(row["foreground"]) for row in rows_of(tmp_path / "tables/structures.csv")}
    assert table == pytest.approx(scores) and len(table) == 3
    assert max(float(row["foreground"]) for row in rows_of(tmp_path / "tables/distances.csv")) > 1
    assert "Confusion" not in (tmp_path / "report.html").read_text()


def test_mistakes_are_named_before_anything_is_written(keys, spots, tmp_path):
    rows = [f"{spots}/{s}/images/{n}.png,{s},{spots}/{s}/masks/{n}.png" for s in "ab" for n in range(4)]
    (tmp_path / "list.csv").write_text("\n".join(["path,site,mask", *rows]))
    with pytest.raises(UserError, match="Add task=segmentation"):
        fedwin.run(f"data.path={tmp_path / 'list.csv'}", out=tmp_path / "run")
    with pytest.raises(UserError, match=r"shape \[2, 32, 32\].*small gives \[2\]"):
        fedwin.run(*keys, "model=small", out=tmp_path / "run")
    with pytest.raises(UserError, match="Use model=small"):
        fedwin.run("model=unet", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_check_reads_folders_of_masks(spots, capsys):
    assert check.main([f"data.path={spots}", "task=segmentation", "format=json"]) == 0
    assert json.loads(capsys.readouterr().out)["sites"]["new"]["classes"] == {"1": 24}


@pytest.mark.slow
def test_the_real_vessels_are_read_and_split_by_patient(real_data, tmp_path, capsys):
    path = f"data.path={real_data('vessels')}"
    assert check.main([path, "format=json"]) == 0
    assert json.loads(capsys.readouterr().out)["sites"]["stare"]["classes"] == {"1": 80}
    assert simulate_command.main([*SMALL, path, "held_out=[stare]", "rounds=1", f"out={tmp_path}"]) == 0
    patients = [row["patient"] for row in rows_of(tmp_path / "sites/chase/scores.csv")]
    assert {patients.count(name) for name in patients} == {8}  # both eyes, in four tiles each
