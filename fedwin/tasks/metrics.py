"""Metrics. One that the images leave undefined is None."""

import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pandas as pd
import torch

CALIBRATION_BINS = 10

LABELS = {
    "auc": "AUC",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "recall": "recall",
    "calibration_error": "calibration error",
    "dice": "Dice",
    "hd95": "95% Hausdorff distance",
    "hd95_mm": "95% Hausdorff distance in mm",
}
IN_MM = "hd95_mm"
BY_PATIENT = "by_patient"  # the headline metric, with each patient counted once
OF_A_FINDING = {"sensitivity": 1, "specificity": 0}


def recall_names(classes: Sequence[str], positive: int | None) -> dict[str, int]:
    """The name of each class's recall, if there are two classes. A sensitivity needs a `positive` one."""
    if positive is not None:
        return {"sensitivity": positive, "specificity": 1 - positive}
    return {f"recall/{name}": index for index, name in enumerate(classes) if len(classes) == 2}


def label_of(name: str, positive: str | None) -> str:
    """A sensitivity or a specificity is of finding the `positive` class, and says so."""
    if name.startswith("recall/"):
        return name.replace("/", " of ", 1)
    return LABELS[name] + f" for {positive}" * bool(positive and name in ("sensitivity", "specificity"))


def headings_of(names: Collection[str], metric: str, positive: str | None) -> dict[str, str]:
    """Of the `names` that a table shows, in order. The headline `metric` is followed by that by patient."""
    headings = {}
    recalls = sorted(name for name in names if name.startswith("recall/"))
    for name in filter(names.__contains__, [*LABELS, *recalls]):
        headings[name] = label_of(name, positive)
        if name == metric and BY_PATIENT in names:
            headings[BY_PATIENT] = f"{LABELS[name]} by patient"
    return headings


def largest(name: str) -> float:
    """The upper bound of `<metric>` or `<metric>/<part>`. The lower one is 0."""
    return math.inf if name.partition("/")[0] in ("hd95", IN_MM) else 1.0


def patient_numbers(names: Iterable[str]) -> np.ndarray:
    """Each image's patient, numbered from 0. An image of no known patient stands alone."""
    keys = [name.casefold() or row for row, name in enumerate(names)]
    return pd.factorize(np.array(keys, dtype=object))[0]


def auc(is_positive: np.ndarray, scores: np.ndarray) -> float | None:
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(is_positive, scores)) if 0 < is_positive.sum() < len(is_positive) else None


def mean_auc(targets: np.ndarray, probabilities: np.ndarray) -> float | None:
    """One class against the rest, averaged over the classes present."""
    return mean([auc(targets == index, probabilities[:, index]) for index in np.unique(targets)])


def recall(targets: np.ndarray, predicted: np.ndarray, index: int) -> float | None:
    members = targets == index
    return float((predicted[members] == index).mean()) if members.any() else None


def balanced_accuracy(targets: np.ndarray, predicted: np.ndarray) -> float | None:
    """The mean recall of the classes present, if there are two or more."""
    present = np.unique(targets)
    return mean([recall(targets, predicted, index) for index in present]) if len(present) > 1 else None


def calibration_error(targets: np.ndarray, probabilities: np.ndarray) -> float:
    """Expected calibration error of the most probable class, over equal-width bins of confidence."""
    confidence = probabilities.max(axis=1)
    gaps = (probabilities.argmax(axis=1) == targets) - confidence
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, weights=gaps)).sum() / len(targets))


def measure(
    probabilities: np.ndarray,
    predicted: np.ndarray,
    targets: np.ndarray,
    positive: int | None,
    classes: Sequence[str] = (),
) -> dict[str, float | None]:
    """Every metric, for one class an image."""
    values = {
        "accuracy": float((predicted == targets).mean()) if len(targets) else None,
        "balanced_accuracy": balanced_accuracy(targets, predicted),
        "calibration_error": calibration_error(targets, probabilities) if len(targets) else None,
    }
    values |= {name: recall(targets, predicted, at) for name, at in recall_names(classes, positive).items()}
    if positive is None:
        return {"auc": mean_auc(targets, probabilities), **values}
    return {"auc": auc(targets == positive, probabilities[:, positive]), **values}


def dice(truth: np.ndarray, found: np.ndarray) -> float | None:
    """Of two boolean masks. It is undefined if both are empty."""
    total = np.count_nonzero(truth) + np.count_nonzero(found)
    return float(2 * np.count_nonzero(truth & found) / total) if total else None


def hausdorff95(truth: np.ndarray, found: np.ndarray, spacing: Sequence[float] | None = None) -> float | None:
    """The 95th percentile of the distances from one outline to the other, whichever way is larger.

    In pixels, or in the unit of `spacing`. If just one mask is empty it is the image's diagonal, so that a
    miss cannot improve a mean.
    """
    from scipy.ndimage import binary_erosion, distance_transform_edt

    if not (truth.any() and found.any()):
        return math.hypot(*np.multiply(truth.shape, spacing or 1)) if truth.any() or found.any() else None
    if truth.ndim == 3:
        return _between_surfaces(truth, found, spacing)
    one, other = (mask & ~binary_erosion(mask) for mask in (truth, found))
    pairs = ((one, other), (other, one))
    return float(max(np.percentile(distance_transform_edt(~to, spacing)[start], 95) for start, to in pairs))


def _between_surfaces(truth: np.ndarray, found: np.ndarray, spacing: Sequence[float] | None) -> float:
    """The same by MONAI, which looks only at the surfaces' voxels. Images do without that extra."""
    from monai.metrics.utils import get_edge_surface_distance

    masks = torch.from_numpy(found), torch.from_numpy(truth)
    both_ways = get_edge_surface_distance(*masks, spacing=spacing, symmetric=True)[1]
    return float(max(np.percentile(np.asarray(distances), 95) for distances in both_ways))


def mean(values: list[float | None]) -> float | None:
    """The mean of the values that are defined."""
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None
