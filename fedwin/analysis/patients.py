"""The headline score by patient: a patient with twenty images counts no more than one with a single image."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fedwin.analysis.bootstrap import RESAMPLES, resampled_metrics
from fedwin.store.image_scores import AnyScores, MaskScores
from fedwin.tasks import Scores
from fedwin.tasks.metrics import BY_PATIENT


def by_patient(scores: AnyScores) -> AnyScores | None:
    """A row a patient, with the mean of their probabilities or of their Dice. None if no patient is known.

    A patient whose images differ in their label, as two eyes may, has a row for each label.
    """
    if not any(scores.columns.get("patient", [])):
        return None
    keys = scores.patients() if isinstance(scores, MaskScores) else np.c_[scores.patients(), scores.targets]
    _, first, case = np.unique(keys, axis=0, return_index=True, return_inverse=True)

    def means(values: np.ndarray) -> np.ndarray:
        return pd.DataFrame(values).groupby(case.ravel()).mean().to_numpy()

    cases = scores.only(first)
    if isinstance(scores, MaskScores):
        return MaskScores(
            {name: means(column)[:, 0] for name, column in scores.values.items()}, cases.columns
        )
    assert not isinstance(cases, MaskScores)
    chances = means(scores.probabilities)
    predicted = (chances >= 0.5).astype(int) if scores.multilabel else chances.argmax(axis=1)
    return replace(cases, probabilities=chances, predicted=predicted)


def patient_draws(
    scores: AnyScores, metric: str, site: str = "", resamples: int = RESAMPLES, seed: int = 0
) -> dict[str, np.ndarray]:
    """`metric` by patient under the name `BY_PATIENT`, as `resampled_metrics` gives it; or nothing."""
    cases = by_patient(scores)
    return {BY_PATIENT: resampled_metrics(cases, site, resamples, seed)[metric]} if cases else {}


def with_patient_score(stated: Scores, scores: AnyScores, metric: str, fewest: int) -> Scores:
    """Unless it would rest on fewer than `fewest` patients."""
    count = len(set(scores.patients()))
    if stated.score is None or count < fewest or not (draws := patient_draws(scores, metric, resamples=0)):
        return stated
    value = float(draws[BY_PATIENT][0])
    return replace(stated, patients=count, patient_score=min(value, 1.0)) if np.isfinite(value) else stated
