import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sklearn

from fedwin.analysis import intervals
from fedwin.analysis.intervals import (
    Groups,
    difference,
    estimate,
    mean_corrected_auc,
    mean_of,
    resampled_metrics,
)
from fedwin.errors import UserError
from fedwin.reports.curves import readings_by_class, roc
from fedwin.reports.sections import confusion, distances
from fedwin.store.image_scores import image_scores_text, read_image_scores
from fedwin.tasks import Classification, Decision, Multilabel
from fedwin.tasks.classification import ImageScores
from fedwin.tasks.metrics import Weights, mean
from fedwin.tasks.multilabel import FindingScores


def binary(truth, chance, **columns):
    truth, chance = np.array(truth), np.array(chance, float)
    columns = {name: np.array(values, dtype=object) for name, values in columns.items()}
    return ImageScores(["no", "yes"], 1, truth, (chance >= 0.5) * 1, np.c_[1 - chance, chance], columns)


def constant(*values):
    return {seed: np.full(2001, value) for seed, value in enumerate(values)}


def test_a_file_gives_the_metrics_worked_out_on_paper(tmp_path):
    rows = [("ill", 0.95), ("ill", 0.65), ("ill", 0.25), ("well", 0.65), ("well", 0.15), ("other", 0.5)]
    lines = [f"{label},{'ill' if p >= 0.5 else 'well'},{p},{1 - p}" for label, p in rows]
    (tmp_path / "scores.csv").write_text("\n".join(["label,prediction,p_ill,p_well", *lines]))
    found = read_image_scores(tmp_path / "scores.csv", Classification(["ill", "well"], "ill"))
    assert found.point_values() == pytest.approx(
        {
            "auc": (2 + 1.5 + 1) / 6,
            "accuracy": 3 / 5,
            "balanced_accuracy": (2 / 3 + 1 / 2) / 2,
            "sensitivity": 2 / 3,
            "specificity": 1 / 2,
            "calibration_error": (0.05 + abs(0.35 - 0.65) + 0.75 + 0.15) / 5,
        }
    )


@pytest.mark.parametrize(
    "text", ["", "label,prediction\nill,ill", "label,prediction,p_ill,p_well\nill,ill,x"]
)
def test_a_damaged_file_is_named(tmp_path, text):
    (tmp_path / "scores.csv").write_text(text)
    with pytest.raises(UserError, match=r"scores\.csv is damaged"):
        read_image_scores(tmp_path / "scores.csv", Classification(["ill", "well"]))


TASKS = [Classification([*"ab"], "a"), Classification([*"abcd"]), Multilabel([*"abc"])]


def invented(task):
    """Logits with ties, targets, and the site's own columns for them."""
    rng, size = np.random.default_rng(0), len(task.classes)
    logits = rng.integers(-2, 3, (24, size)) + np.arange(size) / 10
    if isinstance(task, Multilabel):
        targets = rng.integers(-1, 2, (24, size))
        return logits, targets, dict(zip(task.classes, targets.T.astype(str), strict=True))
    targets = rng.integers(size, size=24)
    return logits, targets, {"label": np.array(task.classes)[targets]}


def by_scikit_learn(targets, predicted, chances, positive):
    present = np.unique(targets)
    ranked = [] if len(present) < 2 else present if positive is None else [positive]
    recalls = {k: sklearn.recall_score(targets == k, predicted == k) for k in present}
    found = {
        "auc": mean([sklearn.roc_auc_score(targets == k, chances[:, k]) for k in ranked]),
        "accuracy": sklearn.accuracy_score(targets, predicted) if len(targets) else None,
        "balanced_accuracy": sklearn.balanced_accuracy_score(targets, predicted) if len(targets) else None,
    }
    if positive is not None:
        found |= {"sensitivity": recalls.get(positive), "specificity": recalls.get(1 - positive)}
    return found


@pytest.mark.filterwarnings("ignore::UserWarning:sklearn")
@pytest.mark.parametrize("task", TASKS)
def test_weighted_metrics_equal_scikit_learns_on_repeated_patients(task):
    logits, targets, _ = invented(task)
    table = task.table(logits, targets, Decision(threshold=0.4), {})
    patients, counts = np.arange(24) // 2, np.random.default_rng(0).poisson(0.5, (12, 8)) + np.eye(12, 8)
    counts[:, 0] = 1
    weighted = table.measure(Weights(patients, counts))
    assert table.point_values() == pytest.approx({name: values[0] for name, values in weighted.items()})
    for column in range(8):
        drawn = table.only(np.repeat(np.arange(24), counts[patients, column].astype(int)))
        found = {name: None if np.isnan(each[column]) else each[column] for name, each in weighted.items()}
        assert found["calibration_error"] == pytest.approx(drawn.point_values()["calibration_error"])
        if not table.multilabel:
            expected = by_scikit_learn(drawn.targets, drawn.predicted, drawn.probabilities, task.positive)
        else:
            expected = {}
            for index, finding in enumerate(task.classes):
                known = drawn.only(drawn.targets[:, index] >= 0)
                both = known.probabilities[:, [index, index]]
                own = by_scikit_learn(known.targets[:, index], known.predicted[:, index] * 1, both, 1)
                expected |= {f"{name}/{finding}": value for name, value in own.items()}
            expected |= {name: mean([expected[f"{name}/{each}"] for each in task.classes]) for name in own}
        assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("task", TASKS)
def test_a_stored_table_has_the_metrics_of_the_one_in_memory(task, tmp_path):
    logits, targets, columns = invented(task)
    decision = Decision(threshold=0.4, temperature=2)
    (tmp_path / "scores.csv").write_text(image_scores_text(columns, task.file_columns(logits, decision)))
    table = task.table(logits, targets, decision, columns).reportable(16)
    assert read_image_scores(tmp_path / "scores.csv", task, 16).point_values() == table.point_values()


def test_the_interval_of_a_proportion_is_the_binomials():
    found = estimate({0: resampled_metrics(binary([1] * 200, [0.9] * 140 + [0.1] * 60))["accuracy"]})
    assert (found.low, found.high) == pytest.approx(
        stats.binom.ppf([0.025, 0.975], 200, 0.7) / 200, abs=0.006
    )


def test_copies_of_a_patients_image_add_no_certainty():
    rng = np.random.default_rng(1)
    truth, chance = np.arange(30) % 2, rng.random(30)
    once = resampled_metrics(binary(truth, chance))["auc"]
    patients = [f"{'Pp'[copy % 2]}{number}" for copy in range(9) for number in range(30)]
    copies = resampled_metrics(binary(np.tile(truth, 9), np.tile(chance, 9), patient=patients))["auc"]
    strangers = resampled_metrics(binary(np.tile(truth, 9), np.tile(chance, 9), patient=[""] * 270))["auc"]
    assert copies == pytest.approx(once)
    assert strangers.std() == pytest.approx(once.std() / 3, rel=0.15)


def test_resamples_are_seeded_and_shared_by_methods_but_not_by_sites():
    truth, chance = np.arange(40) % 2, np.random.default_rng(2).random(40)

    def auc(chance, site):
        return {0: resampled_metrics(binary(truth, chance), site)["auc"]}

    same = estimate(difference(auc(chance, "a"), auc(chance**2, "a")))
    assert (same.value, same.low, same.high, same.sign) == (0, 0, 0, 0)
    assert estimate(difference(auc(chance, "a"), auc(chance, "b"))).high > 0.1


def test_a_large_site_is_resampled_in_blocks(monkeypatch):
    scores = binary(np.arange(40) % 2, np.random.default_rng(3).random(40))
    whole = resampled_metrics(scores)["auc"]
    monkeypatch.setattr(intervals, "_BLOCK", 40 * 300)
    blocks = resampled_metrics(scores)["auc"]
    assert len(blocks) == 2001 and blocks[0] == whole[0]
    assert not np.array_equal(blocks[300:600], blocks[600:900])
    assert blocks.std() == pytest.approx(whole.std(), rel=0.1)


def test_too_few_patients_or_one_class_give_no_figure():
    few = resampled_metrics(binary([0, 1] * 6, np.linspace(0, 1, 12), patient=[*"abcd"] * 3))
    assert estimate({0: few["auc"]}).value is not None and estimate({0: few["auc"]}).low is None
    assert estimate({0: resampled_metrics(binary([1] * 12, np.linspace(0, 1, 12)))["auc"]}).value is None
    assert estimate({0: resampled_metrics(binary([0], [0.5]).only(np.array([False])))["auc"]}).value is None


def test_a_perfect_score_claims_no_certainty():
    found = estimate({0: resampled_metrics(binary([0, 1] * 6, [0.1, 0.9] * 6))["sensitivity"]}, bounded=True)
    assert (found.value, found.low, found.high) == (1, None, None)


def test_seeds_alone_give_students_interval():
    found = estimate(constant(0.60, 0.62, 0.67))
    half = 4.3027 * np.sqrt(0.0013 / 3)
    assert (found.value, found.sd, found.seeds) == pytest.approx((0.63, np.sqrt(0.0013), 3))
    assert (found.low, found.high) == pytest.approx((0.63 - half, 0.63 + half), abs=1e-4)
    assert estimate(constant(0.8, 1.0), bounded=True).high == 1


def test_a_difference_is_paired_by_seed_and_wins_only_beyond_its_interval():
    reference = constant(0.5, 0.6, 0.7)
    assert estimate(difference(constant(0.52, 0.621, 0.719), reference)).sign == 1
    assert estimate(difference(reference, constant(0.52, 0.621, 0.719))).sign == -1
    assert estimate(difference(constant(0.51, 0.70, 0.72), reference)).sign == 0


def test_a_mean_over_sites_uses_the_seeds_that_all_have():
    found = estimate(mean_of([constant(0.2, 0.9, 0.9), constant(0.4, np.nan)]))
    assert (found.value, found.seeds) == pytest.approx((0.3, 1))


def test_intervals_cover_the_truth_when_patients_and_seeds_both_vary():
    rng, covered = np.random.default_rng(4), 0
    for trial in range(200):
        ease = rng.random(100)  # of each image, for every seed
        counts = intervals._block(trial, 100, 0, 201)
        draws = {seed: (ease < rng.normal(0.7, 0.06)) @ counts / 100 for seed in range(3)}
        found = estimate(draws)
        covered += found.low <= 0.7 <= found.high
    assert 0.93 <= covered / 200 < 1


def test_m_cauc_of_the_win_papers_instance_norm_row():
    aucs = [constant(value) for value in (0.870, 0.651, 0.773, 0.741, 0.763, 0.841)]
    deepall = [constant(value) for value in (0.989, 0.912, 0.874, 0.782, 0.989, 0.999)]
    assert round(estimate(mean_corrected_auc(aucs, deepall)).value, 3) == 0.840


def test_the_area_under_a_drawn_curve_is_the_auc():
    rng = np.random.default_rng(5)
    scores = binary(np.arange(80) % 2, (rng.random(80) * 0.8 + np.arange(80) % 2 * 0.2).round(1))
    curve = roc([readings_by_class(scores)["yes"]])
    area = np.trapezoid(curve.y, curve.x)
    assert area == pytest.approx(resampled_metrics(scores)["auc"][0], abs=0.005)


def test_confusion_has_the_truth_in_rows():
    def texts(scores):
        return [[cell.text for cell in row[1:]] for row in confusion("", [scores]).cells.to_numpy()]

    assert texts(binary([0, 0, 0, 1], [0.1, 0.9, 0.9, 0.9])) == [["1", "2"], ["0", "1"]]
    targets, said = np.array([[1], [1], [1], [0], [-1]]), np.array([[1], [0], [0], [0], [1]])
    assert texts(FindingScores(["mass"], None, targets, said, said, {})) == [["1", "2", "0", "1"]]


def test_distances_are_in_deviations_of_the_pool():
    rows = np.array([[[0.0], [1.0]], [[3.0], [49.0]]])  # deviations 1 and 7, pooled 5
    assert distances(rows) == pytest.approx(np.hypot(3, 6) / 5 * (1 - np.eye(2)), abs=1e-5)


@pytest.mark.parametrize(
    ("values", "sizes"),
    [
        (["F", "f ", "F", "M", ""], {"F": 3, "M": 1, "(blank)": 1}),
        (
            [*map(str, range(1, 21)), "old"],
            {"1 to 5": 5, "over 5 to 10": 5, "over 10 to 15": 5, "over 15 to 20": 5, "(others)": 1},
        ),
        (
            [*map(str, range(20210301, 20210321))],
            {"20210301 to 20210305": 5}
            | {f"over {day} to {day + 5}": 5 for day in (20210305, 20210310, 20210315)},
        ),
        ([*"abcdefghijk" * 2, *"xyz"], {**dict.fromkeys("abcdefghijk", 2), "(others)": 3}),
    ],
)
def test_groups(values, sizes):
    scores = binary([0] * len(values), [0.5] * len(values), extra=values)
    assert {name: len(part) for name, part in Groups("extra", [scores]).divide(scores).items()} == sizes


@pytest.mark.parametrize(("ill", "has_interval"), [(1, False), (2, False), (6, True)])
def test_a_class_of_very_few_patients_gives_no_interval(ill, has_interval):
    scores = binary([1] * ill + [0] * 60, np.random.default_rng(0).random(ill + 60))
    assert (estimate({0: resampled_metrics(scores)["auc"]}).low is not None) == has_interval
