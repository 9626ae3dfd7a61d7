"""Classification metrics. One that the images leave undefined is None."""

import numpy as np

CALIBRATION_BINS = 10

LABELS = {
    "auc": "AUC",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "calibration_error": "calibration error",
}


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
    """The mean recall of the classes present."""
    return mean([recall(targets, predicted, index) for index in np.unique(targets)])


def calibration_error(targets: np.ndarray, probabilities: np.ndarray) -> float:
    """Expected calibration error of the most probable class, over equal-width bins of confidence."""
    confidence = probabilities.max(axis=1)
    gaps = (probabilities.argmax(axis=1) == targets) - confidence
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, weights=gaps)).sum() / len(targets))


def mean(values: list[float | None]) -> float | None:
    """The mean of the values that are defined."""
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None
