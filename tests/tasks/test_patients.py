import numpy as np
import pytest

from fedwin.tasks.classification import ImageScores
from fedwin.tasks.scores import score
from fedwin.tasks.segmentation import MaskScores


def patients(*names):
    return {"patient": np.array(names, object)}


def images(columns):
    chances = np.array([0.9, 0.3, 0.7, 0.2, 0.5, 0.8])
    targets = np.array([1, 1, 0, 0, 0, 1])
    return ImageScores(["well", "ill"], 1, targets, targets, np.c_[1 - chances, chances], columns)


def test_a_patient_counts_once_for_each_label():
    """The ill have 0.6 and 0.8, and the well 0.7, 0.2 and 0.5: five of six pairs are in order."""
    found = score(images(patients("a", "A", "", "", "b", "b")), "auc", 4)
    assert (found.patients, found.patient_score) == (4, pytest.approx(5 / 6))


def test_too_few_patients_or_none_give_no_score():
    few = score(images(patients("a", "A", "", "", "b", "b")), "auc", 5)
    none = score(images(patients(*[""] * 6)), "auc", 1)
    assert few.score == none.score == pytest.approx(7 / 9)
    assert few.patients is few.patient_score is none.patients is none.patient_score is None


def test_dice_is_averaged_within_a_patient_first():
    scores = MaskScores(
        {"dice/cup": np.array([1, 0.8, np.nan, 0.3])}, patients("a", "a", "a", "b"), np.ones(4)
    )
    assert score(scores, "dice", 1).patient_score == pytest.approx(0.6)
