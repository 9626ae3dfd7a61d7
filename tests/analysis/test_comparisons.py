"""P-values, gaps between groups, predictive values and curves, against hand-computed values and chance."""

import numpy as np
import pytest

from fedwin.analysis.intervals import (
    Estimate,
    Groups,
    difference,
    estimate,
    holm,
    predictive_values,
    resampled_metrics,
    widest_gap,
)
from fedwin.reports.curves import Readings, precision_recall, reliability, roc
from fedwin.tasks.classification import ImageScores

TRIALS = 300


def table(truth, chance, **columns):
    columns = {name: np.array(values).astype(str).astype(object) for name, values in columns.items()}
    return ImageScores(
        ["no", "yes"], 1, truth, (chance > 0.5).astype(int), np.c_[1 - chance, chance], columns
    )


def aucs(scores, rows=None):
    return resampled_metrics(scores, resamples=400, only="auc", rows=rows)["auc"]


def p_values(seeds, lead):
    """Two methods on 60 patients with two like images each. They share some errors, as real ones do."""
    rng, patients = np.random.default_rng(0), np.arange(120) // 2
    truth, found = patients % 2, []
    for _ in range(TRIALS):
        shared, pair = rng.normal(size=60), []
        for skill in (1 + lead, 1):
            own = shared + 0.7 * rng.normal(size=60)
            logits = [(own + 0.3 * rng.normal(size=60))[patients] + skill * truth for _ in range(seeds)]
            pair.append(
                {s: aucs(table(truth, 1 / (1 + np.exp(-x)), patient=patients)) for s, x in enumerate(logits)}
            )
        found.append(estimate(difference(*pair)))
    assert all((one.p <= 0.05) == bool(one.sign) for one in found if abs(one.p - 0.05) > 0.01)
    return np.array([one.p for one in found])


def test_p_values_are_uniform_where_two_methods_are_equally_good():
    p = p_values(seeds=1, lead=0)
    for level in (0.05, 0.2, 0.5):
        assert (p <= level).mean() == pytest.approx(level, abs=3 * np.sqrt(level * (1 - level) / TRIALS))


@pytest.mark.slow
def test_several_seeds_err_on_the_safe_side_and_still_find_a_real_lead():
    assert (p_values(seeds=3, lead=0) <= 0.05).mean() <= 0.05
    assert (p_values(seeds=3, lead=1.5) <= 0.05).mean() > 0.8


def test_a_p_value_counts_the_resamples_beyond_zero():
    assert estimate({0: np.r_[0.1, [-0.1] * 4, [0.1] * 195]}).p == pytest.approx(2 * 5 / 200)
    assert estimate({0: np.zeros(200)}).p == 1
    assert estimate({0: np.r_[0.1, [np.nan] * 199]}).p is None


def test_holms_correction():
    tests = [*(Estimate(p=p) for p in (0.01, 0.04, 0.03, 0.005, None)), Estimate(p=0.001, ranks=False)]
    assert holm(tests) == pytest.approx([0.03, 0.06, 0.06, 0.02, None, None])
    assert holm([Estimate(p=0.6), Estimate(p=0.9)]) == [1, 1]


def test_the_widest_of_four_equal_groups_is_seldom_clear():
    rng, rows, clear = np.random.default_rng(1), np.arange(240), 0
    for _ in range(TRIALS):
        scores = table(rows % 2, 1 / (1 + np.exp(-rng.normal(rows % 2))))
        clear += widest_gap([{str(k): {0: aucs(scores, rows[rows // 60 == k])} for k in range(4)}]).size.sign
    assert 0 < clear / TRIALS < 0.08


def test_a_gap_is_measured_within_sites():
    def at(value):
        return {0: value + np.r_[0, np.linspace(-0.01, 0.01, 200) * value]}

    gap = widest_gap([{"F": at(0.6), "M": at(0.7)}, {"F": at(0.99)}, {"F": at(0.5), "M": at(0.8)}])
    assert (gap.higher, gap.lower, gap.size.value) == ("M", "F", pytest.approx(0.2))
    assert widest_gap([{"F": at(0.6)}, {"M": at(0.9)}]).size.value is None


def test_two_eyes_of_a_patient_are_resampled_together():
    patients, chance = np.arange(60) // 2, np.random.default_rng(2).random(30).repeat(2)
    scores = table(patients % 2, chance, patient=patients, eye=["L", "R"] * 30, sex=["F"] * 40 + [""] * 20)
    groups = Groups(["eye", "sex"], [scores])
    assert groups.names == ["eye: L", "eye: R", "sex: F", "sex: (blank)"]
    gaps = groups.gaps([{name: {0: aucs(scores, rows)} for name, rows in groups.rows(scores).items()}])
    assert (gaps["eye"].size.low, gaps["eye"].size.high, gaps["sex"].size.value) == (0, 0, None)


def test_predictive_values():
    """Of 1,000 patients 20 are ill: 18 are found, and 196 of the 980 others are alarmed."""
    positive, negative = predictive_values({0: np.array([0.9, 0])}, {0: np.array([0.8, 1])}, 0.02)
    assert positive[0] == pytest.approx([18 / 214, np.nan], nan_ok=True)
    assert negative[0] == pytest.approx([784 / 786, 0.98])


def test_the_curves_of_five_images():
    chance = np.array([0.9, 0.8, 0.7, 0.3, 0.1])
    runs = [Readings(np.array([1, 0, 1, 0, 0], bool), chance, (2, 1))]
    assert roc(runs).ring == pytest.approx((1 / 3, 1))
    curve = precision_recall(runs)
    assert np.interp([0, 0.5, 0.51, 1], curve.x, curve.y) == pytest.approx([1, 1, 2 / 3, 2 / 3])
    assert curve.ring == pytest.approx((1, 2 / 3))
    assert precision_recall([runs[0]._replace(called=(0, 0))]).ring is None
    assert reliability([runs[0]._replace(called=None)]).y.tolist() == reliability(runs).y.tolist()
    curve = reliability(runs)
    assert (curve.x, curve.y) == (pytest.approx([1.1 / 3, 0.85]), pytest.approx([1 / 3, 0.5]))
