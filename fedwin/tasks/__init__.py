"""Tasks. Each is one file, with its loss, its table of per-image scores and its metrics."""

from fedwin.configs.plan import LabelScale, Plan
from fedwin.data import Preprocessing
from fedwin.errors import UserError
from fedwin.tasks.base import Criterion, Task
from fedwin.tasks.classification import Classification
from fedwin.tasks.decision import Decision, Tuning, decide
from fedwin.tasks.multilabel import Multilabel
from fedwin.tasks.ordinal import Ordinal
from fedwin.tasks.regression import Regression
from fedwin.tasks.scores import Scores
from fedwin.tasks.segmentation import Segmentation, VolumeSegmentation

__all__ = [
    "Classification",
    "Criterion",
    "Decision",
    "Multilabel",
    "Ordinal",
    "Regression",
    "Scores",
    "Segmentation",
    "Task",
    "Tuning",
    "build_task",
    "decide",
]


def build_task(plan: Plan) -> Task:
    task = _task_of(plan)
    if plan.data.bags:
        task.unit = "bag"
    return task


def _task_of(plan: Plan) -> Task:
    if plan.task == "multilabel":
        return Multilabel(plan.classes)
    if plan.data.findings:
        raise UserError("data.findings gives an image several labels. Add task=multilabel.")
    if plan.task == "segmentation":
        kind = VolumeSegmentation if plan.data.volumes.enabled else Segmentation
        return kind(plan.classes, plan.data.structures, Preprocessing.of(plan.data))
    if plan.task == "ordinal":
        return Ordinal(plan.classes)
    if plan.task == "regression":  # a report, or a trial of the model, needs no scale
        return Regression(plan.classes, plan.label_scale or LabelScale())
    return Classification(plan.classes, plan.data.positive_class)
