"""Dice, the Hausdorff distance and the loss, on values worked by hand."""

import math

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from fedwin.analysis.intervals import resampled_metrics
from fedwin.data import Preprocessing
from fedwin.tasks import Decision, Segmentation
from fedwin.tasks.metrics import dice, hausdorff95
from fedwin.tasks.segmentation import MaskScores

TASK = Segmentation(["0", "1", "2"], {"disc": [1, 2], "cup": [2]}, Preprocessing())


def scored(predicted, truth, min_images=1):
    predicted, truth = torch.tensor(predicted)[:, None], np.array(truth, np.uint8)[:, None]
    logits = torch.nn.functional.one_hot(predicted, 3).permute(0, 3, 1, 2).float()
    rows = TASK.collect(logits.split(1), truth)
    return TASK.score(rows, truth, Decision(), min_images)


def test_the_disc_contains_the_cup():
    scores = scored([[0, 1, 1, 2, 1]], [[0, 1, 2, 2, 0]])
    # The disc: 3 pixels shared, of 3 and 4. The cup: 1, of 2 and 1.
    assert (scores.metrics["dice/disc"], scores.metrics["dice/cup"]) == pytest.approx((6 / 7, 2 / 3))
    assert scores.score == pytest.approx((6 / 7 + 2 / 3) / 2)
    assert scores.loss == pytest.approx(math.log(math.e + 2) - 3 / 5)


def test_an_image_without_a_structure_counts_only_if_one_is_predicted():
    scores = scored([[1, 2], [1, 1], [1, 2]], [[1, 2], [1, 1], [1, 1]])
    assert scores.metrics["dice/cup"] == (1 + 0) / 2
    assert scores.metrics["hd95/cup"] == pytest.approx((0 + math.hypot(1, 2)) / 2)


def test_a_structure_that_is_neither_there_nor_predicted_has_no_distance():
    metrics = scored([[1, 0]], [[1, 0]]).metrics
    assert metrics["dice/cup"] is metrics["hd95/cup"] is None


def test_a_structure_in_too_few_images_and_an_unknown_class_are_left_out():
    scores = scored([[1, 2], [1, 0], [1, 1], [0, 0]], [[1, 2], [1, 1], [1, 1], [1, 7]], min_images=2)
    assert (scores.images, scores.metrics["dice/cup"]) == (3, None)
    assert scores.score == pytest.approx((1 + 2 / 3 + 1) / 3)


def test_hausdorff_distance():
    one, other, empty = np.zeros((3, 3, 40), bool)
    one[1, :21] = other[1, :20] = True
    other[1, 39] = True  # one stray pixel in 21 lies beyond the 95th percentile
    assert (hausdorff95(one, other), dice(one, other)) == pytest.approx((0, 40 / 42))
    other[1, 38] = True  # of 22 distances, 20 are 0, then 18 and 19; the percentile is at place 19.95
    assert hausdorff95(one, other) == hausdorff95(other, one) == pytest.approx(0.95 * 18)
    assert dice(empty, empty) is None


@pytest.mark.parametrize("spacing", [(0.7, 2.0), (3.0, 0.5, 1.25)])
def test_the_hausdorff_distance_is_monais(spacing):
    from monai.metrics import compute_hausdorff_distance

    noise = np.random.default_rng(0).normal(size=(8, *[20] * len(spacing)))
    masks = np.stack([gaussian_filter(each, 2) > 0.03 for each in noise])
    masks[4:, :6] = False  # the others reach every edge
    for one, other in zip(masks[::2], masks[1::2], strict=True):
        pair = (torch.from_numpy(mask)[None, None] for mask in (one, other))
        expected = compute_hausdorff_distance(*pair, include_background=True, percentile=95, spacing=spacing)
        assert hausdorff95(one, other, spacing) == pytest.approx(expected.item())


def test_the_loss_adds_soft_dice_to_balance():
    logits, targets = torch.zeros(1, 3, 1, 3), torch.tensor([[[0, 1, 1]]])
    assert TASK.loss(targets.numpy(), False)(logits, targets).item() == pytest.approx(math.log(3))
    # Class 1: (2 x 2/3 + 1) / (1 + 2 + 1). Class 2, which is absent: 1 / (1 + 1).
    expected = math.log(3) + 1 - (7 / 12 + 1 / 2) / 2
    assert TASK.loss(targets.numpy(), True)(logits, targets).item() == pytest.approx(expected)


def test_resampling_takes_a_patients_images_together():
    patients = np.repeat([*"abcdef"], 2).astype(object)
    values = {"dice/x": np.tile([0.2, 0.8], 6), "hd95/x": np.r_[np.nan, np.arange(11.0)]}
    found = resampled_metrics(MaskScores(values, {"patient": patients}, np.ones(12)), resamples=50)
    np.testing.assert_allclose(found["dice"], 0.5)
    assert found["hd95"][0] == 5 and found["hd95"][1:].std() > 0.5
