"""Fitting a decision to one hospital's labelled images, and scoring that fit by cross-validation."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit
from sklearn.metrics import roc_curve
from sklearn.model_selection import StratifiedGroupKFold

from fedwin.errors import UserError
from fedwin.tasks.base import Task
from fedwin.tasks.classification import UNKNOWN, ImageScores, Labelling
from fedwin.tasks.decision import Decision
from fedwin.tasks.multilabel import Multilabel
from fedwin.tasks.scores import patient_numbers

FOLDS = 5  # also the fewest images of a class, and the fewest patients

# Normal priors, which keep the fit finite where the classes separate perfectly.
LOG_TEMPERATURE_DEVIATION = 1.0
OFFSET_DEVIATION = 3.0


def check(task: Task, targets: np.ndarray, patients: Sequence[str], sensitivity: float | None) -> None:
    """Refuse a refit that these images cannot support."""
    if not isinstance(task, Labelling):
        raise UserError(f"refit=true fits thresholds and calibration, which task={task.name} does not have.")
    if isinstance(task, Multilabel):
        if (_common(targets) == UNKNOWN).all():
            raise UserError(
                f"refit=true needs a finding with {FOLDS} images that show it and {FOLDS} that don't."
            )
    else:
        counts = zip(task.classes, np.bincount(targets, minlength=len(task.classes)), strict=True)
        if few := [f"{name} has {count}" for name, count in counts if count < FOLDS]:
            raise UserError(f"refit=true needs at least {FOLDS} images of each class, and {', '.join(few)}.")
        if sensitivity is not None and len(task.classes) > 2:
            raise UserError(
                f"sensitivity= needs two classes or findings, and this bundle has {len(task.classes)}."
            )
        if sensitivity is not None and task.positive is None:
            raise UserError(f"sensitivity= needs data.positive_class={' or '.join(task.classes)}.")
    if (count := len(set(patient_numbers(patients)))) < FOLDS:
        raise UserError(f"refit=true needs images of at least {FOLDS} patients, and there are {count}.")


def refit(
    task: Labelling,
    logits: np.ndarray,
    targets: np.ndarray,
    original: Decision,
    sensitivity: float | None = None,
) -> Decision:
    """Calibration by likelihood; then thresholds for the best balanced accuracy, or for `sensitivity`."""
    if isinstance(task, Multilabel):
        targets = _common(targets)
    decision = _calibrated(task, logits, targets, original)
    probabilities = task.probabilities(logits, decision)
    if isinstance(task, Multilabel):
        thresholds = {}
        for index, (name, before) in enumerate(zip(task.classes, original.cuts(task.classes), strict=True)):
            rows = targets[:, index] != UNKNOWN
            cut = _threshold(targets[rows, index] == 1, probabilities[rows, index], sensitivity)
            if cut is None:  # the same images as before are called positive
                margin = (logit(before) - original.offsets.get(name, 0.0)) * original.temperature
                cut = float(expit(margin / decision.temperature + decision.offsets[name]))
            thresholds[name] = cut
        return dataclasses.replace(decision, thresholds=thresholds)
    if task.positive is not None:
        cut = _threshold(targets == task.positive, probabilities[:, task.positive], sensitivity)
        return original if cut is None else dataclasses.replace(decision, threshold=cut)
    if len(task.classes) == 2 and (cut := _threshold(targets == 1, probabilities[:, 1], None)) is not None:
        return dataclasses.replace(decision, thresholds=dict(zip(task.classes, (1 - cut, cut), strict=True)))
    # Calibrated probabilities over their classes' shares give the best balanced accuracy.
    counts = np.bincount(targets, minlength=len(task.classes)) + 0.5
    shares = dict(zip(task.classes, (counts / counts.sum()).tolist(), strict=True))
    return dataclasses.replace(decision, thresholds=shares)


def cross_validate(
    task: Labelling,
    logits: np.ndarray,
    table: ImageScores,
    original: Decision,
    sensitivity: float | None,
    seed: int,
) -> ImageScores:
    """The `table` of the `logits`, with each row from a refit that saw no image of its patient."""
    probabilities, predicted = table.probabilities.copy(), table.predicted.copy()
    strata = table.targets
    if table.multilabel:  # spread the rarest finding that is refitted evenly
        counts = (_common(strata) == 1).sum(axis=0)
        strata = strata[:, np.where(counts > 0, counts, len(strata)).argmin()] == 1
    folds = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=seed)
    for fitted, held in folds.split(strata, strata, table.patients()):
        decision = refit(task, logits[fitted], table.targets[fitted], original, sensitivity)
        probabilities[held] = task.probabilities(logits[held], decision)
        predicted[held] = task.predicted(probabilities[held], decision)
    return dataclasses.replace(table, probabilities=probabilities, predicted=predicted)


def _common(targets: np.ndarray) -> np.ndarray:
    """Without the findings that are present or absent too seldom to refit."""
    enough = np.minimum((targets == 1).sum(axis=0), (targets == 0).sum(axis=0)) >= FOLDS
    return np.where(enough, targets, UNKNOWN)


def _calibrated(task: Labelling, logits: np.ndarray, targets: np.ndarray, original: Decision) -> Decision:
    """Bias-corrected temperature scaling, drawn weakly towards the `original`."""
    logits, count = logits.astype(np.float64), int((targets != UNKNOWN).sum())
    if not count:
        return dataclasses.replace(original, offsets=dict.fromkeys(task.classes, 0.0) | original.offsets)
    start = np.array([math.log(original.temperature), *(original.offsets.get(c, 0.0) for c in task.classes)])
    deviations = np.array([LOG_TEMPERATURE_DEVIATION, *[OFFSET_DEVIATION] * len(task.classes)])

    truth = targets == 1 if targets.ndim == 2 else targets[:, None] == np.arange(len(task.classes))
    known = (targets != UNKNOWN).reshape(len(targets), -1)

    def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
        """And its gradient. A log loss rises with each logit by the probability less the truth."""
        scaled, moved = logits / math.exp(values[0]), (values - start) / deviations
        slopes = known * (task.probabilities(scaled + values[1:], Decision()) - truth)
        gradient = np.r_[-(slopes * scaled).sum(), slopes.sum(axis=0)] + moved / deviations
        return task.mean_loss(scaled + values[1:], targets) + moved @ moved / 2 / count, gradient / count

    bounds = [(-6.0, 6.0), *[(-np.inf, np.inf)] * len(task.classes)]
    log_temperature, *offsets = minimize(cost, start, jac=True, method="L-BFGS-B", bounds=bounds).x.tolist()
    return dataclasses.replace(
        original, temperature=math.exp(log_temperature), offsets=dict(zip(task.classes, offsets, strict=True))
    )


def _threshold(truth: np.ndarray, chances: np.ndarray, sensitivity: float | None) -> float | None:
    """Halfway between the last image that is called positive and the next."""
    if not 0 < truth.sum() < len(truth):
        return None
    false, true, cuts = (values[1:] for values in roc_curve(truth, chances, drop_intermediate=False))
    place = int((true - false).argmax() if sensitivity is None else (true >= sensitivity - 1e-12).argmax())
    return float(cuts[place] + (cuts[place + 1] if place + 1 < len(cuts) else 0)) / 2
