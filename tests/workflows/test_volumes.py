"""The commands on synthetic volumes."""

import csv
import json
import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
from phantoms import phantom, save, save_series
from support import identical, weights_of

import fedwin
from fedwin import evaluate, export, predict, simulate, study
from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig
from fedwin.workflows.run import run_simulation

SMALL = ["rounds=1", "workers=1", "device=cpu", "model.args.widths=[8,8,8]", "train.epochs=1"]
MASKS = ["task=segmentation", "data.volumes.spacing=[2,1.5,3]"]


def run(data, out, *keys):
    keys = *SMALL, "method.episodes.steps=1", "held_out=[c]", f"data.path={data}", f"out={out}", *keys
    return run_simulation(compose(RunConfig, keys))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("volumes")
    for seed, site in enumerate("aaaabbbbcc"):
        for folder, values in zip(("images", "masks"), phantom(seed), strict=True):
            save(root / site / folder / f"scan{seed}.nii.gz", values)
    return root


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    keys = "min_images=3", "example_images=1", "rounds=4", "train.epochs=20"
    return run(data, tmp_path_factory.mktemp("runs") / "run", *MASKS, *keys)


@pytest.mark.slow
def test_a_small_site_sends_no_score_and_keeps_its_own(trained, capsys):
    assert trained.summary()["sites"]["c"]["score"] is None
    assert not simulate.main([f"resume={trained.path}"])
    assert "it has 2 volumes, under min_images=3" in " ".join("".join(capsys.readouterr()).split())
    page = (trained.path / "report.html").read_text()
    assert "96 x 96 x 16 voxels" in page and "Axial slices" in page


def test_a_held_out_site_changes_no_weight_and_no_setting(data, tmp_path):
    other = shutil.copytree(data, tmp_path / "other")
    for folder, values in zip(("images", "masks"), phantom(shape=(30, 9, 7)), strict=True):
        save(other / "c" / folder / "scan9.nii.gz", values * 2, np.diag([0.5, 3, 1, 1]))
    first, second = (
        run(root, tmp_path / f"run-{root.name}", *MASKS, "min_images=1") for root in (data, other)
    )
    assert identical(weights_of(first), weights_of(second))
    assert fedwin.load(first.bundle).model_hash == fedwin.load(second.bundle).model_hash


@pytest.mark.slow
def test_masks_are_predicted_on_each_files_own_grid(trained, tmp_path, capsys):
    image, truth = phantom(20)
    turn = np.array([[2, 1], [0, -1], [1, 1]])
    save(tmp_path / "in/plain.nii", image)
    save(tmp_path / "in/turned.nii.gz", image, turn=turn)
    save(tmp_path / "in/ct.nii", image - 1200)
    save(tmp_path / "in/drawn.nii", truth)
    save_series(tmp_path / "in/series", image)
    assert not predict.main(
        [f"bundle={trained.bundle}", f"images={tmp_path / 'in'}", f"out={tmp_path / 'p.csv'}"]
    )
    plain, turned, series = (
        nibabel.load(tmp_path / f"p_masks/{name}.nii.gz") for name in ("plain", "turned", "series")
    )
    assert (plain.get_fdata() != truth).sum() < 0.5 * truth.sum()
    np.testing.assert_array_equal(turned.affine, nibabel.load(tmp_path / "in/turned.nii.gz").affine)
    expected = nibabel.as_closest_canonical(plain)
    for found in map(nibabel.as_closest_canonical, (turned, series)):
        np.testing.assert_array_equal(found.get_fdata(), expected.get_fdata())
        np.testing.assert_allclose(found.affine, expected.affine)
    said = "".join("".join(capsys.readouterr()).split())
    assert f"readasimages:{tmp_path}/in/drawn.nii." in said
    assert "it looks like CT" in (tmp_path / "p.csv").read_text()


@pytest.mark.slow
def test_evaluate_agrees_with_the_run(trained, data, tmp_path):
    assert not evaluate.main([f"bundle={trained.bundle}", f"data.path={data / 'c'}", f"out={tmp_path / 'e'}"])
    summary = json.loads((tmp_path / "e/summary.json").read_text())
    rows = list(csv.DictReader((trained.site("c") / "scores.csv").read_text().splitlines()))
    for name in ("dice", "hd95_mm"):
        assert summary["metrics"][name] == pytest.approx(
            np.mean([float(r[f"{name}_foreground"]) for r in rows])
        )


@pytest.mark.slow
def test_export_takes_a_patch(trained, tmp_path):
    onnx = pytest.importorskip("onnx")
    assert not export.main([f"bundle={trained.bundle}", f"out={tmp_path / 'm.onnx'}", "patch=[14,16,4]"])
    sides = onnx.load(tmp_path / "m.onnx").graph.input[0].type.tensor_type.shape.dim
    assert [side.dim_value for side in sides[1:]] == [1, 4, 16, 14]


@pytest.mark.slow
def test_a_study_says_why_a_small_site_has_no_score(data, tmp_path):
    keys = (
        f"data.path={data}",
        "methods=[instance_norm]",
        "seeds=[0]",
        "min_images=3",
        f"out={tmp_path / 's'}",
    )
    assert not study.main([*SMALL, *MASKS, *keys])
    rows = csv.DictReader((tmp_path / "s/results.csv").read_text().splitlines())
    assert {row["held_out"]: bool(row["score"]) for row in rows} == {"a": True, "b": True, "c": False}
    assert "sends no score (c): a study with min_images=2" in (tmp_path / "s/report.html").read_text()


def monai_unet(outputs, widths):
    from monai.networks.nets import UNet

    return UNet(3, 1, outputs, widths, (2, 2))


@pytest.mark.slow
def test_monais_unet_takes_volumes_that_its_strides_do_not_divide(data, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "own_nets", sys.modules[__name__])
    keys = "model._target_=own_nets.monai_unet", "data.volumes.patch=[16,16,8]", "min_images=1"
    keys += ("method.keep_last=1",)
    assert run(data, tmp_path / "run", *MASKS, *keys).summary()["unseen_mean"] is not None


def test_series_are_classified(tmp_path):
    for seed, site in enumerate("aaaabbbbcc"):
        image = phantom(seed, radius=2 + 4 * (seed % 2))[0] - 600
        last = save_series(
            tmp_path / "d" / site / ("well", "ill")[seed % 2] / f"s{seed}", image, modality="CT"
        )
    keys = "data.volumes={enabled:true,channels:[ct],patch:[16,16,4]}", "min_images=1"
    folder = run(tmp_path / "d", tmp_path / "run", *keys)
    rows = csv.DictReader((folder.site("c") / "scores.csv").read_text().splitlines())
    (scored,) = (float(row["p_ill"]) for row in rows if Path(row["path"]) == Path(last))
    assert fedwin.load(folder.bundle).predict(last).probabilities["ill"] == pytest.approx(scored, abs=1e-4)
