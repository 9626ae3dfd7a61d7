"""Grades and numbers, piece by piece: metrics, losses, labels, scales and probes."""

import math

import numpy as np
import pytest
import torch
from sklearn.metrics import cohen_kappa_score, r2_score

from fedwin.analysis.intervals import estimates_of, patient_estimate
from fedwin.configs.compose import compose
from fedwin.configs.data_schema import DataConfig
from fedwin.configs.plan import LabelScale, Plan
from fedwin.configs.schema import RunConfig
from fedwin.data.labels import are_grades, numbers_of
from fedwin.errors import UserError
from fedwin.federation.classes import run_classes, run_scale
from fedwin.federation.protocol import Evaluation, SiteEvaluation
from fedwin.probes import solving
from fedwin.probes.episodes import SCALES, Episode, squared_losses
from fedwin.probes.sums import SumsLayout, groups_of, noisy_sums, sums_of
from fedwin.reports.agreement import limits_of_agreement
from fedwin.strategies.checks import evaluation_problem
from fedwin.tasks import Ordinal, Regression, Scores, metrics
from fedwin.tasks.regression import ValueScores
from fedwin.tasks.scores import score

GRADES, NUMBERS = DataConfig(label_kind="grades"), DataConfig(label_kind="numbers")


def values(targets, predicted, **columns):
    own = {name: np.array(cells, object) for name, cells in columns.items()}
    return ValueScores(np.array(targets, float), np.array(predicted, float), own)


def test_kappa_and_r_squared_are_scikit_learns_in_every_resample():
    rng = np.random.default_rng(0)
    truth, said = rng.choice([0, 1, 4], 40), rng.integers(5, size=40)
    counts = rng.integers(3, size=(40, 4)).astype(float)
    weights = metrics.Weights(np.arange(40), counts)
    kappas = [
        cohen_kappa_score(truth, said, labels=range(5), weights="quadratic", sample_weight=w)
        for w in counts.T
    ]
    assert metrics.quadratic_kappa(truth, said, weights) == pytest.approx(kappas)
    fits = [r2_score(truth, said, sample_weight=w) for w in counts.T]
    assert metrics.r_squared(truth + 1e9, said + 1e9, weights) == pytest.approx(fits)


def test_a_number_is_scored_in_its_own_units_and_by_patient():
    found = score(values([10, 20, 30, 40], [14, 18, 30, 46], patient=[*"aabb"]), "r2")
    assert found.metrics == pytest.approx({"r2": 1 - 56 / 500, "mae": 3, "bias": 2})
    assert found.patient_score == pytest.approx(1 - (1 + 9) / 200)
    assert limits_of_agreement(np.array([0.0, 2, 4])) == pytest.approx((2 - 3.92, 2, 2 + 3.92))


def test_a_score_is_undefined_where_the_label_never_varies():
    assert score(values([0.1] * 7, range(7)), "r2").reason == "one value only"
    assert Ordinal([*"012"]).score(np.eye(3), np.array([1, 1, 1])).reason == "one class only"


def test_a_score_below_zero_keeps_its_interval_and_passes_the_server():
    table = values(range(20), range(20, 0, -1), patient=[*"abcdefghij"] * 2)
    for found in (estimates_of(table, "a")["r2"], *patient_estimate(table, "r2", "a").values()):
        assert found.low < found.value < found.high < 0

    def problem(metric, value):
        reply = Evaluation(nonce="", sites={"a": SiteEvaluation(unseen=Scores(20, value))})
        refused = evaluation_problem(reply, ["a"], metric=metric)
        assert bool(refused) == bool(Episode(20, True, [value]).problem(1, metric))
        return refused

    assert not problem("r2", -1e12) and not problem("kappa", -1.0)
    assert problem("r2", 1.1) and problem("kappa", -1.1) and problem("auc", -0.1) and problem("r2", -1e300)


def test_a_far_grade_costs_more_than_a_near_one():
    loss = Ordinal([*"012"]).loss_with(torch.zeros(3), balance=False)
    near, far = torch.tensor([[0.5, 0.4, 0.1]]).log(), torch.tensor([[0.5, 0.1, 0.4]]).log()
    assert loss(near, torch.tensor([0])).item() == pytest.approx(-math.log(0.5 * 0.9))
    assert loss(far, torch.tensor([0])).item() == pytest.approx(-math.log(0.5 * 0.6))
    assert loss(near, torch.tensor([1])).item() == pytest.approx(-math.log(0.5 * 0.9))


def test_a_number_is_learnt_in_deviations_and_a_wild_one_pulls_no_harder():
    loss = Regression(["value"], LabelScale(50.0, 10.0)).loss_with(torch.zeros(1), balance=True)
    outputs = torch.zeros(2, 1, requires_grad=True)
    (found := loss(outputs, torch.tensor([55.0, 1050.0]))).backward()
    assert found.item() == pytest.approx((0.125 + 99.5) / 2)
    assert outputs.grad.flatten().tolist() == pytest.approx([-0.25, -0.5])


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["54", "54.5", "-.5", "\u22123", "+2", "1e-3", "1.250"], [54, 54.5, -0.5, -3, 2, 0.001, 1.25]),
        (["0,35", "1,250", "7", "1.234,5", "1\u00a0234,5"], [0.35, 1.25, 7, 1234.5, 1234.5]),
        (["1,250", "980"], [None, 980]),
        (["1.250", "0,5"], [None, 0.5]),
        (["1,234,567", "1,234.5", "1.250"], [1234567, 1234.5, 1.25]),
        (["", "NA", "nan", "inf", "1e999", "12%", "54 y", ">89", "1,2,3", "1_0", "3 4"], [None] * 11),
    ],
)
def test_numbers_as_people_write_them(labels, expected):
    assert [*map(numbers_of(labels).get, labels)] == expected


def test_grades_go_by_their_value_or_else_by_the_keys():
    assert run_classes(GRADES, {"a": ["10", "2.0"], "b": ["9", "2", "-1", "0.5"]}) == [
        "-1",
        "0.5",
        "2",
        "9",
        "10",
    ]
    for given, order in (("[10,9,2]", ["2", "9", "10"]), ("[none,mild,bad]", ["none", "mild", "bad"])):
        assert Plan.of(compose(RunConfig, ["task=ordinal", f"data.classes={given}"])).classes == order
    with pytest.raises(UserError, match=r"order of the grades.*mild.*data\.classes"):
        run_classes(GRADES, {"a": ["0", "mild"]})
    assert are_grades(["0", "0.5", "3"]) and not are_grades(["0", "10234"]) and not are_grades(["0.31", "1"])


def test_the_scale_is_that_of_the_pooled_labels_or_of_the_range():
    told = [(30, LabelScale(0.0, 2.0)), (10, LabelScale(4.0, 2.0)), (500, None)]
    assert run_scale(NUMBERS, told) == LabelScale(1.0, math.sqrt(4 + 3))
    assert run_scale(DataConfig(label_kind="numbers", label_range=[20, 100]), told) == LabelScale(60, 20)
    with pytest.raises(UserError, match=r"data\.label_range"):
        run_scale(NUMBERS, [(5, None)])


def test_the_scale_is_sent_and_is_no_part_of_what_a_site_approves():
    plan = Plan.of(compose(RunConfig, ["task=regression"]))
    approved, plan.label_scale = plan.digest(), LabelScale(50.0, 10.0)
    assert plan.digest() == approved
    assert Plan.from_dict(plan.to_dict(), "a test").label_scale == plan.label_scale
    with pytest.raises(UserError, match="deviation"):
        Plan.from_dict(plan.to_dict() | {"label_scale": {"mean": 0, "deviation": 0}}, "a test")
    assert "label_" not in Plan.of(compose(RunConfig, [])).to_json()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("task=regression privacy.epsilon=8", r"data\.label_range"),
        ("task=regression data.label_range=[5,5]", "lower number first"),
        ("task=regression method=tent", "cannot serve task=regression"),
        ("task=ordinal data.positive_class=1", "no positive one"),
        ("data.label_range=[0,1]", "needs task=regression"),
    ],
)
def test_keys_that_cannot_serve(keys, cause):
    with pytest.raises(UserError, match=cause):
        compose(RunConfig, keys.split())


def solved(features, targets, layout):
    """From two sites' sums."""
    halves = zip(features.chunk(2), np.array_split(targets, 2), strict=True)
    total = sum(layout.flat(sums_of([(x, groups_of(y, layout.classes))], layout)) for x, y in halves)
    return solving.solve(layout.read(total), layout)


def test_a_probe_of_numbers_is_ridge_regression_on_the_pooled_images():
    rng = np.random.default_rng(0)
    x = rng.normal(3, 1, (60, 4))
    y = x @ [1, -2, 0, 0.5] + rng.normal(size=60)
    found = solved(torch.from_numpy(x), y, SumsLayout([4], 1, False, "numbers")).logits(torch.from_numpy(x))
    centred = x - x.mean(0)
    scatter = centred.T @ centred
    weight = np.linalg.solve(scatter + solving.RIDGE * np.diag(scatter.diagonal()), centred.T @ y)
    assert found.flatten().numpy() == pytest.approx(centred @ weight + y.mean(), abs=1e-3)
    assert SCALES[
        np.argmin(squared_losses(torch.tensor([4.0, 6]), torch.tensor([3.0, 7]), 5))
    ] == pytest.approx(2)


def test_a_probe_of_grades_has_a_place_for_one_that_no_image_has():
    grades = np.repeat([0, 1, 3, 3], 10)
    x = torch.from_numpy(grades[:, None] + np.tile([-0.1, 0.1], 20)[:, None])
    found = solved(x, grades, SumsLayout([1], 4, False, "grades"))
    places = torch.tensor([[-5], [0.6], [1.6], [2.4], [9]]).double()
    assert found.known.all() and found.logits(places)[:, 0].argmax(1).tolist() == [0, 1, 2, 2, 3]


def test_a_label_outside_the_range_moves_private_sums_no_further_than_its_end():
    layout, x = SumsLayout([2], 1, False, "numbers"), torch.tensor([[1.0, 0], [0, 1]])

    def released(label):
        chunk = x, groups_of(np.array([label, 0.0]), 1), torch.ones(2).double()
        return layout.flat(noisy_sums(lambda: [chunk], layout, 1.0, torch.zeros))

    assert released(1e6).equal(released(2.0)) and not released(1.0).equal(released(2.0))
