"""Runs as a user starts them, and the edges of what they accept."""

import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import balanced_accuracy_score
from support import weights_of, write_sites

import fedwin
from fedwin import predict
from fedwin import simulate as command
from fedwin.clients.batches import draw_batches
from fedwin.configs.schema import TrainConfig
from fedwin.errors import UserError
from fedwin.store.run_folder import RunFolder


def test_the_command_writes_the_contracts_files(tiny, tmp_path, capsys):
    assert command.main([*tiny, f"out={tmp_path}"]) == 0
    shown = capsys.readouterr().out
    assert "synthetic" in shown
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["format"], summary["method"], summary["metric"]) == (1, "fedwin", "auc")
    assert [site["role"] for site in summary["sites"].values()] == ["train"] * 3 + ["unseen"]
    for role in ("train", "unseen"):
        scores = [site["score"] for site in summary["sites"].values() if site["role"] == role]
        assert summary[f"{role}_mean"] == pytest.approx(np.mean(scores))
    for name, site in summary["sites"].items():
        assert f"{site['score']:.3f}" in next(line for line in shown.splitlines() if name in line)
    for name in (
        "config.yaml",
        "metrics.csv",
        "report.html",
        "model/bundle.json",
        "model/weights.safetensors",
    ):
        assert (tmp_path / name).stat().st_size
    assert Image.open(tmp_path / "learning_curve.png").width > 500


def test_an_existing_folder_is_never_overwritten(tiny, simulate, tmp_path, capsys):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "config.yaml").write_text("precious")
    assert command.main([*tiny, f"out={tmp_path / 'mine'}"]) == 1
    assert "is not empty" in capsys.readouterr().err
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["precious"]

    before = simulate(tmp_path / "run").summary()
    with pytest.raises(UserError, match="already holds a run"):
        simulate(tmp_path / "run", "seed=1")
    assert json.loads((tmp_path / "run" / "summary.json").read_text()) == before


@pytest.mark.parametrize(("text", "cause"), [("{", "it is not JSON"), ("[]", "it has no format number")])
def test_a_damaged_summary_is_named(tmp_path, text, cause):
    (tmp_path / "summary.json").write_text(text)
    with pytest.raises(UserError, match=f"summary.json is damaged: {cause}"):
        RunFolder(tmp_path).summary()


def test_one_hospital_is_plain_win_and_says_so(simulate, tmp_path):
    folder = simulate(tmp_path / "run", "num_clients=1")
    assert any("w = 1" in note for note in folder.summary()["notes"])
    assert "/bank" not in weights_of(folder)
    assert folder.summary()["unseen_mean"] is not None
    with pytest.raises(UserError, match="method=dcn needs two training sites"):
        simulate(tmp_path / "dcn", "num_clients=1", "method=dcn")
    assert not (tmp_path / "dcn").exists()


def test_two_hospitals_run_with_a_warning_about_the_bank(simulate, tmp_path):
    summary = simulate(tmp_path, "num_clients=2").summary()
    assert any("the other's own row" in note for note in summary["notes"])
    assert summary["unseen_mean"] is not None


@pytest.mark.slow
def test_a_hundred_hospitals(simulate, tmp_path):
    sizes = ["data.synthetic.min_images=4", "data.synthetic.max_images=4", "min_images=2"]
    summary = simulate(tmp_path, "num_clients=100", "rounds=1", *sizes).summary()
    assert len(summary["sites"]) == 101


def test_pooled_training_is_one_client_with_a_dsbn_for_each_site(simulate, tmp_path):
    from safetensors.torch import load_file

    folder = simulate(tmp_path, "pooled=true")
    assert sorted(path.name for path in (tmp_path / "sites").iterdir()) == ["hospital_04", "pooled"]
    assert all(site["score"] is not None for site in folder.summary()["sites"].values())
    state = load_file(folder.site("pooled") / "site_state.safetensors")
    means = [
        tensor for name, tensor in state.items() if name.startswith("stem") and name.endswith("running_mean")
    ]
    assert len({tuple(mean.tolist()) for mean in means}) == 3


def test_an_unknown_held_out_name_lists_the_real_ones(tiny, tmp_path, capsys):
    root = write_sites(tmp_path / "data", {"north": {"x": 1, "y": 1}, "south": {"x": 1, "y": 1}})
    assert command.main([f"data.path={root}", "held_out=[east]", f"out={tmp_path / 'run'}"]) == 1
    error = capsys.readouterr().err
    assert all(word in error for word in ("east", "north", "south"))
    assert not (tmp_path / "run").exists()


def test_one_class_leaves_the_auc_undefined_and_odd_names_stay_text(tiny, tmp_path, capsys):
    sites = {"[red]a": {"x": 15, "y": 15}, "=1+1": {"x": 30}, "é 3": {"y": 12}}
    root = write_sites(tmp_path / "my data (1)", sites)
    assert (
        command.main(
            [*tiny, "num_clients=2", f"data.path={root}", "held_out=[é 3]", f"out={tmp_path / 'run'}"]
        )
        == 0
    )
    shown = capsys.readouterr().out
    assert shown.count("undefined (one class only)") == 2
    assert "[red]a" in shown
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["unseen_mean"] is None
    assert summary["train_mean"] == summary["sites"]["[red]a"]["score"]
    assert ",'=1+1," in (tmp_path / "run" / "metrics.csv").read_text()


def test_every_image_trains_once_an_epoch_and_no_batch_is_of_one():
    batches = draw_batches(
        [np.arange(17), np.array([40])], TrainConfig(batch_size=16), np.random.default_rng(0)
    )
    assert sorted((site, len(rows)) for site, rows in batches) == [(0, 8), (0, 9), (1, 2)]
    assert {row for _, rows in batches for row in rows} == {*range(17), 40}


@pytest.mark.parametrize("method", ["fedwin", "fedavg"])
def test_batches_of_one_image_train_even_on_one_pixel_maps(simulate, tmp_path, method):
    root = write_sites(tmp_path / "data", {"a": {"x": 1}, "b": {"x": 2, "y": 3}})
    keys = ["num_clients=2", "data.val_fraction=0", "train.batch_size=2", "data.image_size=8", "min_images=1"]
    folder = simulate(tmp_path / "run", f"data.path={root}", f"method={method}", *keys)
    assert not any("without" in note for note in folder.summary()["notes"])
    assert folder.summary()["selected_round"] == 2


def test_a_prediction_is_the_same_alone_as_in_a_batch_and_changes_nothing(simulate, tmp_path):
    bundle = fedwin.load(simulate(tmp_path).bundle, device="cpu")
    images = list(np.random.default_rng(0).integers(0, 255, (9, 40, 40, 3), dtype=np.uint8))
    state = {
        name: tensor.clone()
        for name, tensor in [*bundle.model.named_buffers(), *bundle.model.named_parameters()]
    }
    together = bundle.predict_many(images)
    for image, expected in zip(images, together, strict=True):
        assert bundle.predict(image).probabilities == pytest.approx(expected.probabilities, abs=1e-5)
    after = dict([*bundle.model.named_buffers(), *bundle.model.named_parameters()])
    assert all(torch.equal(tensor, after[name]) for name, tensor in state.items())


@pytest.mark.slow
def test_predict_reproduces_the_runs_score_on_real_cells(real_data, tmp_path):
    cells = real_data("wbc")
    run = fedwin.run(
        data={"path": cells}, held_out=["barcelona"], rounds=4, workers=1, device="cpu", out=tmp_path / "run"
    )
    out = tmp_path / "predictions.csv"
    assert (
        predict.main([f"bundle={run.bundle}", f"images={cells / 'barcelona'}", f"out={out}", "device=cpu"])
        == 0
    )
    rows = list(csv.DictReader(out.open()))
    index = run.summary["classes"].index
    truth = np.array([index(row["path"].split("/")[-2]) for row in rows])
    score = balanced_accuracy_score(truth, np.array([index(row["prediction"]) for row in rows]))
    assert len(rows) == 700
    assert score == pytest.approx(run.summary["unseen_mean"])
    assert score > 0.3  # chance is 0.25
    assert run.metrics["round"].max() == 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("precision", ["float32", "bf16", "fp16"])
def test_a_run_on_a_gpu_predicts_on_a_cpu(simulate, tmp_path, precision):
    folder = simulate(tmp_path, "device=auto", f"train.precision={precision}")
    assert not any("without" in note for note in folder.summary()["notes"])
    image = np.full((32, 32, 3), 100, np.uint8)
    on_cpu, on_gpu = (fedwin.load(folder.bundle, device=device).predict(image) for device in ("cpu", "cuda"))
    assert on_cpu.probabilities == pytest.approx(on_gpu.probabilities, abs=1e-2)


def test_a_resume_evaluates_other_data_and_keeps_the_earlier_scores(tiny, tmp_path):
    write_sites(tmp_path / "data", {name: {"ill": 10, "well": 10} for name in "ab"})
    write_sites(tmp_path, {name: {"ill": 3, "well": 3} for name in "xy"}, seed=1)
    run, keys = tmp_path / "run", [key for key in tiny if not key.startswith(("num_c", "data.synthetic"))]

    def scored(*arguments):
        assert command.main(list(arguments)) == 0
        return {p.parent.name: json.loads(p.read_text())["site"] for p in run.glob("eval*/summary.json")}

    keys += ["method=fedavg", "rounds=1", f"data.path={tmp_path / 'data'}"]
    assert scored(*keys, f"evaluate_on={tmp_path / 'x'}", f"out={run}") == {"evaluation": "x"}
    both = {"evaluation": "y", "evaluation.old-1": "x"}
    assert scored(f"resume={run}", f"evaluate_on={tmp_path / 'y'}") == both
    assert scored(f"resume={run}") == both


def test_evaluate_on_renames_classes_as_the_run_does(tiny, tmp_path):
    write_sites(tmp_path / "data", {name: {"0": 10, "1": 10} for name in "ab"})
    write_sites(tmp_path, {"x": {"0": 3, "1": 3}}, seed=1)
    keys = [key for key in tiny if not key.startswith(("num_c", "data.synthetic"))]
    keys += ["method=fedavg", "rounds=1", f"data.path={tmp_path / 'data'}", "data.label_map={0:well,1:ill}"]
    assert command.main([*keys, f"evaluate_on={tmp_path / 'x'}", f"out={tmp_path / 'run'}"]) == 0
    summary = json.loads((tmp_path / "run/evaluation/summary.json").read_text())
    assert (summary["images"], summary["unknown_images"]) == (6, 0)
