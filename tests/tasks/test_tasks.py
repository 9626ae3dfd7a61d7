"""The loss and the metrics, on values worked by hand."""

import math

import numpy as np
import pytest
import torch

from fedwin.errors import UserError
from fedwin.tasks import Classification, Decision, decide


def two_class_logits(positive):
    return np.log(np.stack([1 - np.array(positive), positive], 1))


def test_two_class_metrics():
    logits, targets = two_class_logits([0.9, 0.6, 0.3, 0.4, 0.2]), np.array([1, 1, 1, 0, 0])
    scores = Classification(["benign", "tumour"]).score(logits, targets, Decision(threshold=0.5))
    assert scores.score == pytest.approx(5 / 6)  # of six pairs, only 0.3 < 0.4 is out of order
    expected = {"sensitivity": 2 / 3, "specificity": 1, "accuracy": 4 / 5, "balanced_accuracy": 5 / 6}
    assert {name: scores.metrics[name] for name in expected} == pytest.approx(expected)
    lower = Classification(["benign", "tumour"]).score(logits, targets, Decision(threshold=0.25)).metrics
    assert (lower["sensitivity"], lower["specificity"]) == (1, 0.5)
    other = Classification(["benign", "tumour"], "Benign").score(logits, targets, Decision()).metrics
    assert (other["sensitivity"], other["specificity"]) == pytest.approx((1, 2 / 3))


def test_more_classes_are_scored_by_the_mean_recall_of_those_present():
    logits = np.eye(4)[[0, 0, 3, 1, 0]]
    assert Classification(list("abcd")).score(logits, np.array([0, 0, 0, 1, 1])).score == pytest.approx(
        7 / 12
    )


def test_calibration_error():
    probabilities = np.array([[0.95, 0.05], [0.95, 0.05], [0.35, 0.65], [0.35, 0.65]])
    # One bin is right half the time at 0.95, and the other always at 0.65.
    scores = Classification(["a", "b"]).score(np.log(probabilities), np.array([0, 1, 1, 1]), Decision())
    assert scores.metrics["calibration_error"] == pytest.approx((0.45 + 0.35) / 2)


def test_the_sites_prior_takes_the_imbalance_off_the_logits():
    targets = np.array([0] * 7 + [1] * 1)  # with half a count each: 7.5 and 1.5 of 9
    loss = Classification(["a", "b"]).loss(targets, balance=True)
    assert loss(torch.zeros(1, 2), torch.tensor([1])).item() == pytest.approx(math.log(6))
    plain = Classification(["a", "b"]).loss(targets, balance=False)
    assert plain(torch.zeros(1, 2), torch.tensor([1])).item() == pytest.approx(math.log(2))


def test_the_threshold_moves_to_where_the_training_sites_separate():
    task, targets = Classification(["benign", "tumour"]), np.array([0, 0, 0, 1, 1, 1])
    logits = np.stack([np.zeros(6), [0.2, 0.7, 1.2, 1.7, 2.2, 3.0]], 1)
    decision = decide([task.tuning(logits, targets)])
    assert task.score(logits, targets, decision).metrics["accuracy"] == 1
    assert task.score(logits, targets, Decision()).metrics["accuracy"] == 0.5


def test_impossible_classes_are_refused():
    with pytest.raises(UserError, match="needs two classes"):
        Classification(["only"])
    with pytest.raises(UserError, match=r"data\.positive_class=c is not one of"):
        Classification(["a", "b"], "c")
