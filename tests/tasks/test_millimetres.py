"""Hausdorff distances in millimetres, on values worked by hand."""

import math

import numpy as np
import pytest
import torch
from phantoms import AFFINE, save, save_series
from PIL import Image

from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.data import open_site
from fedwin.tasks import Decision, build_task
from fedwin.tasks.metrics import hausdorff95


def opened(path, *keys):
    config = compose(RunConfig, [f"data.path={path}", "task=segmentation", *keys])
    task = build_task(Plan.of(config, ["0", "1"]))
    return task, task.targets(open_site(config.data, "a"))


def metrics(task, targets, masks):
    logits = torch.nn.functional.one_hot(torch.tensor(np.array(masks)).long(), 2).movedim(-1, 1).float()
    return task.score(task.collect([logits], targets), targets, Decision()).metrics


def test_each_axis_has_its_own_spacing():
    cube = np.zeros((9, 9, 9), bool)
    cube[2:5, 2:5, 2:5] = True
    for axis, length in enumerate(spacing := (3, 0.5, 1.25)):
        assert hausdorff95(cube, np.roll(cube, 2, axis), spacing) == 2 * length
    assert hausdorff95(cube, cube & False, spacing) == pytest.approx(9 * math.hypot(*spacing))


def test_a_volume_is_scored_on_its_own_grid(tmp_path):
    mask = np.zeros((8, 16, 2), np.uint8)
    mask[:, 4:9] = 1
    save(tmp_path / "images/x.nii", mask), save(tmp_path / "masks/x.nii", mask)
    task, targets = opened(tmp_path, "data.volumes.spacing=[4,3,3]")
    found = np.zeros((1, 2, 8, 4))
    found[:, :, 2:6] = 1  # the file's rows 4 to 11, which are 1.5 mm each
    scores = metrics(task, targets, found)
    assert (scores["dice"], scores["hd95_mm"]) == pytest.approx((2 * 5 / (5 + 8), 3 * 1.5))


def test_an_image_has_millimetres_where_its_spacing_is_known(tmp_path):
    mask = np.zeros((32, 16), np.uint8)  # rows of 1.5 mm, which become 8 of 6 mm
    mask[8:16] = 255
    save_series(tmp_path / "images", mask.T[..., None].astype(np.int16), AFFINE, series="1")
    Image.fromarray(mask).save(tmp_path / "images/0.png")
    (tmp_path / "masks").mkdir()
    for name in ("0", "1-0"):
        Image.fromarray(mask).save(tmp_path / f"masks/{name}.png")
    task, targets = opened(tmp_path, "data.image_size=8")
    lower = np.roll(np.asarray(targets), 1, axis=1)
    assert "hd95_mm" not in metrics(task, targets[np.array([0])], lower[:1])
    for rows in ([1], [1, 0]):
        scores = metrics(task, targets[np.array(rows)], lower[rows])
        assert (scores["hd95"], scores["hd95_mm"]) == pytest.approx((1, 6))
