import numpy as np
import pytest

from fedwin.analysis.intervals import patient_estimate
from fedwin.tasks import Classification, Decision, Ordinal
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


@pytest.mark.parametrize("kind", [Classification, Ordinal])
def test_a_patient_is_decided_by_the_thresholds_that_decide_an_image(kind):
    """The first class is always the most probable, and the thresholds put every image right."""
    task, targets = kind(["a", "b", "c"]), np.arange(12) % 3
    logits = np.log([[0.9, 0.05, 0.05], [0.6, 0.3, 0.1], [0.6, 0.1, 0.3]])[targets]
    decision = Decision(thresholds={"a": 0.8, "b": 0.1, "c": 0.1})
    table = task.table(logits, targets, decision, patients(*"abcdefghijkl"))
    found = score(table, task.metric)
    assert found.score == found.patient_score == 1
    assert patient_estimate(table, task.metric, "site")["by_patient"].value == 1
