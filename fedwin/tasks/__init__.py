"""Tasks: the loss and the metrics."""

from fedwin.configs.plan import Plan
from fedwin.tasks.base import Criterion, Decision, Scores, Task, Tuning, decide
from fedwin.tasks.classification import Classification

__all__ = ["Classification", "Criterion", "Decision", "Scores", "Task", "Tuning", "build_task", "decide"]

_TASKS: dict[str, type[Task]] = {"classification": Classification}


def build_task(plan: Plan) -> Task:
    return _TASKS[plan.task](plan.classes, plan.data.positive_class)
