"""`data.image_size=[height,width]`, from the file to the exported graph; and OSNet, which is made for it."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from support import write_sites

import fedwin
from fedwin import export, predict
from fedwin.configs.compose import compose
from fedwin.configs.data_schema import AugmentConfig
from fedwin.configs.schema import RunConfig
from fedwin.data import Preprocessing
from fedwin.data.augmentation import GEOMETRY, draw_changes, move_masks
from fedwin.errors import UserError
from fedwin.models import OSNet
from fedwin.workflows.export import open_session


@pytest.mark.parametrize(
    ("fit", "source", "target"),
    [
        ("stretch", (0, 0, 60, 30), (0, 0, 10, 20)),
        ("pad", (0, 0, 60, 30), (0, 7, 10, 12)),
        ("crop", (22, 0, 37, 30), (0, 0, 10, 20)),
    ],
)
def test_a_picture_is_fitted_to_a_height_and_a_width(fit, source, target):
    steps = Preprocessing([20, 10], fit)
    pixels, placement = steps.apply(Image.new("RGB", (60, 30), "white"))
    assert (pixels.shape, placement.source, placement.target) == ((20, 10, 3), source, target)
    assert Preprocessing.from_dict(json.loads(json.dumps(steps.to_dict()))) == steps


def test_a_square_is_stored_as_its_side():
    assert Preprocessing([16, 16]).to_dict() == Preprocessing(16).to_dict()
    assert Preprocessing(16).to_dict()["image_size"] == 16


@pytest.mark.parametrize("size", ["[32]", "[32,4]", "[32,16,3]", "32x16"])
def test_another_size_is_refused(size):
    with pytest.raises(UserError, match=r"must be a side or \[height,width\]"):
        compose(RunConfig, [f"data.image_size={size}"])


def test_a_quarter_turn_does_not_stretch():
    mask, changes = torch.zeros(1, 16, 8), draw_changes(1, AugmentConfig(), torch.Generator())
    mask[0, 7:9, 2:6] = 1
    changes[0, GEOMETRY] = torch.tensor([0.0, -1, 0, 1, 0, 0])
    turned = move_masks(mask, changes, AugmentConfig())[0, 4:12]  # beyond these rows it is reflected
    assert turned.equal(mask[0, 4:12].T.long())


def test_osnet_has_its_published_size():
    assert round(sum(parameter.numel() for parameter in OSNet(2).parameters()), -5) == 2_200_000


@pytest.mark.parametrize(
    "keys",
    [
        "method=fedavg model.args.widths=[8]",
        pytest.param("method=win model=osnet model.args.widths=[8,16,16]", marks=pytest.mark.slow),
    ],
)
def test_from_files_to_predictions_and_onnx(tmp_path, keys):
    pytest.importorskip("onnxscript")
    data = write_sites(tmp_path / "data", {site: {"x": 6, "y": 6} for site in "ab"})
    short = ["data.image_size=[32,16]", "rounds=1", "held_out=[b]", "workers=1", "device=cpu"]
    run = fedwin.run(*short, *keys.split(), f"data.path={data}", out=tmp_path / "run")
    bundle = f"bundle={run.bundle}"
    assert "32 x 16 RGB" in (run.bundle / "MODEL_CARD.md").read_text()
    assert predict.main([bundle, f"images={data / 'b'}", f"out={tmp_path / 'found.csv'}"]) == 0
    assert len((tmp_path / "found.csv").read_text().splitlines()) == 13
    assert export.main([bundle, f"out={tmp_path / 'model.onnx'}"]) == 0
    session = open_session((tmp_path / "model.onnx").read_bytes())
    assert session.get_inputs()[0].shape[1:] == [3, 32, 16]


def test_masks_return_at_the_inputs_own_size(simulate, tmp_path):
    keys = ["task=segmentation", "method=fedavg", "model.args.widths=[8,8]", "rounds=1", "num_clients=2"]
    folder = simulate(tmp_path, *keys, "data.image_size=[16,24]", "data.fit=pad", "train.batch_size=16")
    assert fedwin.load(folder.bundle).predict(np.zeros((50, 30, 3), np.uint8)).mask.shape == (50, 30)
