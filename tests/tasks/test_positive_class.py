"""A sensitivity is reported only of a class that is known to be the positive one."""

import numpy as np
import pytest

from fedwin.analysis.intervals import resampled_metrics
from fedwin.errors import UserError
from fedwin.tasks import Classification, Decision, decide, refitting
from fedwin.tasks.metrics import headings_of
from fedwin.tasks.scores import score

TARGETS = np.repeat([0, 1], [8, 12])
LOGITS = np.c_[np.zeros(20), np.linspace(-0.95, 2.85, 20)]  # the classes part at a margin of 0.55
UNKNOWN, KNOWN = Classification(["melanoma", "nevus"]), Classification(["melanoma", "nevus"], "melanoma")


@pytest.mark.parametrize(
    "names", ["melanoma nevus", "cancer clear", "fractured intact", "cat dog", "benign normal", "1 2", "N T"]
)
def test_names_that_leave_a_doubt_give_no_positive_class(names):
    assert Classification(names.split()).positive_class is None


@pytest.mark.parametrize("names", ["DR NoDR", "Cancer NonCancer", "ER_positive ER_negative", "ill Healthy"])
def test_names_that_leave_none(names):
    assert Classification(sorted(names.split())).positive_class == names.split()[0]


def test_each_class_has_its_recall_and_the_rest_is_unchanged():
    scores, named = (task.score(LOGITS, TARGETS, Decision()) for task in (UNKNOWN, KNOWN))
    renamed = {"sensitivity": "recall/melanoma", "specificity": "recall/nevus"}
    assert scores.metrics == {renamed.get(name, name): value for name, value in named.metrics.items()}
    assert (scores.score, scores.metrics["recall/melanoma"]) == (named.score, 5 / 8)
    assert [*headings_of(scores.metrics, "auc", None).values()][-2:] == [
        "recall of melanoma",
        "recall of nevus",
    ]
    images = UNKNOWN.table(LOGITS, TARGETS, Decision(), {})
    withheld = {name for name, value in score(images, "auc", 10).metrics.items() if value is None}
    assert withheld == {"recall/melanoma", "accuracy", "balanced_accuracy"}

    found = {name: values[0] for name, values in resampled_metrics(images, resamples=0).items()}
    assert found == pytest.approx(scores.metrics)


def test_the_threshold_is_still_chosen_and_refitted():
    chosen = decide([UNKNOWN.tuning(LOGITS, TARGETS)], UNKNOWN.classes)
    for decision in (chosen, refitting.refit(UNKNOWN, LOGITS, TARGETS, Decision())):
        assert UNKNOWN.score(LOGITS, TARGETS, decision).metrics["accuracy"] == 1
    with pytest.raises(UserError, match=r"data\.positive_class=melanoma or nevus"):
        refitting.check(UNKNOWN, TARGETS, [""] * 20, 0.9)
