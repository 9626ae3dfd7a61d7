"""What a real site sends for a report: enough for its intervals and curves, and no small count."""

import dataclasses
from itertools import combinations

import numpy as np
import pytest
from support import tap

from fedwin.analysis.evidence import evidence_of
from fedwin.analysis.intervals import RESAMPLES, estimate, resampled_metrics
from fedwin.federation.protocol import SiteEvaluation
from fedwin.reports.sections import confusion
from fedwin.tasks import Classification, Decision, Multilabel
from fedwin.tasks.evidence import Counts, Curve, Drawn, Evidence, without_small
from fedwin.tasks.regression import ValueScores

PAIRING = "0" * 32


def table_of(sizes, skill=1.0, seed=0, **columns):
    classes = ["well", "ill", "other", "more"][: len(sizes)]
    targets = np.repeat(range(len(sizes)), sizes)
    logits = np.random.default_rng(seed).normal(size=(len(targets), len(sizes)))
    logits += skill * np.eye(len(sizes))[targets]
    columns = {name: np.array(cells, object) for name, cells in columns.items()}
    task = Classification(classes, "ill" if len(sizes) == 2 else None)
    return task.table(logits, targets, Decision(), columns)


def sent(table, secret="secret", columns=()):
    return evidence_of(table, "auc", least=10, secret=secret, pairing=PAIRING, columns=columns)


@pytest.mark.parametrize(
    ("counts", "stated"),
    [
        ([10, 0, 25], [10, 0, 25]),
        ([3, 40], [None, None]),
        ([3, 12, 40, 0], [None, None, 40, None]),
        ([4, 6, 40], [None, None, 40]),
    ],
)
def test_a_small_count_is_withheld_with_those_that_would_give_it_away(counts, stated):
    assert without_small(counts, 10) == stated


def test_a_curve_has_steps_of_ten_or_none_of_each_kind():
    truth = np.repeat([True, False, True, False], [12, 10, 10, 15])
    chance = np.linspace(0.96, 0.04, 47)  # 0.02 apart
    # The model calls the first 22. A cut after 10 or 11 would leave one or two of them to subtract.
    curve = Curve.of(truth, chance, chance > 0.53, 10)
    assert curve.steps == [(0.85, 12, 0), (0.63, 0, 10), (0.43, 10, 0), (0.18, 0, 15)]


@pytest.mark.parametrize("sizes", [(300, 200), (60, 35), (200, 150, 4), (120, 90, 200, 70)])
@pytest.mark.parametrize("skill", [0.5, 2.5])
def test_no_difference_of_two_counts_on_a_curve_is_small(sizes, skill):
    table = table_of(sizes, skill)
    counts = sent(table).counts
    assert counts.curves
    for name, curve in counts.curves.items():
        own, said = (array == table.classes.index(name) for array in (table.targets, table.predicted))
        for kind, rows in ((1, own), (2, ~own)):
            above = np.cumsum([0, *(step[kind] for step in curve.steps)])
            assert above[-1] == rows.sum()
            assert not any(0 < high - low < 10 for low, high in combinations(above, 2))
            inner = above[(above > 0) & (above < rows.sum())]
            assert not any(0 < abs(count - (said & rows).sum()) < 10 for count in inner)
    for size, row in zip(sizes, counts.matrix, strict=True):
        assert not any(0 < count < 10 for count in row if count)
        assert not any(row) or not 0 < size - sum(filter(None, row)) < 10


def test_a_small_class_has_no_curve_no_row_and_no_draws_of_its_own():
    evidence = sent(table_of((80, 6)))
    assert evidence.counts.curves == {}
    assert evidence.counts.matrix == [[None, None], [None, None]]
    assert set(evidence.metrics) == {"auc", "specificity", "calibration_error"}
    assert sent(table_of((5, 4))) == Evidence(PAIRING)


def test_each_finding_is_counted_by_itself():
    targets = np.c_[np.repeat([1, 1, 0, 0], [20, 10, 11, 19]), np.repeat([1, 0], [3, 57])]
    logits = np.c_[np.repeat([2.0, -2, 2, -2], [20, 10, 11, 19]), np.zeros(60)]
    counts = sent(Multilabel(["mass", "rare"]).table(logits, targets, Decision(), {})).counts
    assert counts.matrix == [[20, 10, 11, 19], [None] * 4]
    assert counts.curves == {"mass": Curve([(0.881, 20, 11), (0.119, 10, 19)])}


def test_a_cell_that_one_run_withholds_is_withheld_from_the_sum():
    runs = [Counts(["a", "b"], matrix=[[20, 10], row]) for row in ([12, 30], [None, None])]
    texts = [[cell.text for cell in row[1:]] for row in confusion("", runs).cells.to_numpy()]
    assert texts == [["40", "20"], ["withheld", "withheld"]]


def test_draws_are_paired_by_the_sites_secret_and_by_nothing_that_the_server_knows():
    one, other = table_of((150, 150), 1.0), table_of((150, 150), 1.1)

    def draws(table, secret):
        return sent(table, secret).metrics["auc"].values(RESAMPLES)

    assert np.corrcoef(draws(one, "secret"), draws(other, "secret"))[0, 1] > 0.95
    assert abs(np.corrcoef(draws(one, "secret"), draws(one, "another"))[0, 1]) < 0.1
    exact = resampled_metrics(one, "secret")["auc"] - resampled_metrics(other, "secret")["auc"]
    rounded = estimate({0: draws(one, "secret") - draws(other, "secret")})
    assert dataclasses.astuple(rounded)[:3] == pytest.approx(
        dataclasses.astuple(estimate({0: exact}))[:3], abs=5e-4
    )
    assert len(set(draws(one, "secret"))) < 256


def test_draws_do_not_show_how_often_a_class_was_not_drawn():
    values = np.r_[0.5, np.tile([0.34, 0.66], 50)]
    values[1] = np.nan
    assert Drawn.of(values).values(100)[:4] == pytest.approx([0.5, 0.5, 0.66, 0.34], abs=0.002)
    values[1:5] = np.nan
    assert Drawn.of(values) == Drawn(0.5)


def test_a_group_leaves_only_if_it_and_the_rest_have_enough_patients():
    ward = np.tile(["east"] * 25 + ["West"] * 10 + ["west"] * 2 + ["Jane Roe"] * 3, 2)
    table = table_of((40, 40), ward=ward, sex=np.tile(["F", "M"], 40))
    groups = sent(table, columns=["ward", "sex"]).groups
    assert {name: group.images for name, group in groups["ward"].items()} == {"east": 50}
    assert set(groups["sex"]) == {"F", "M"}
    few = table_of((40, 40), sex=np.tile(["F", "M"], 40), patient=[f"p{i % 12}" for i in range(80)])
    assert sent(few, columns=["sex"]).groups == {"sex": {}}


def test_the_server_rejects_impossible_counts():
    good = sent(table_of((40, 40)))
    assert good.problem(["well", "ill"], 80) is None
    assert good.problem(["well", "ill"], 79)
    assert good.problem(["well", "other"], 80)
    assert Evidence(PAIRING, counts=Counts(["a", "b"], matrix=[[1], [2]])).problem(["a", "b"], 80)


@pytest.mark.parametrize(
    ("keys", "senders"),
    [
        (["policies.hospital_01.report_counts=false"], {"hospital_02", "hospital_03", "hospital_04"}),
        (["method=group_norm", "privacy.epsilon=8"], set()),
    ],
)
def test_the_gate_withholds_evidence_by_policy_and_in_a_private_run(
    simulate, tmp_path, monkeypatch, keys, senders
):
    from fedwin.strategies.exchange import Exchange

    request, seen = Exchange.request, tap(monkeypatch)
    monkeypatch.setattr(Exchange, "request", lambda *args, **fields: request(*args, evidence=True, **fields))
    simulate(tmp_path / "run", "rounds=1", *keys)
    scored = {
        each.client: each.reply.header.sites[each.client] for each in seen if each.kind == "evaluate.score"
    }
    assert len(scored) == 4
    assert {name for name, site in scored.items() if site.evidence} == senders


def test_a_few_wild_draws_of_r_squared_do_not_blur_its_interval():
    """As with calcium scores, a resample that misses the four high labels has almost no variance."""
    rng = np.random.default_rng(0)
    labels = np.r_[rng.uniform(0, 1, 10), 300, 400, 500, 900]
    table = ValueScores(labels, labels + rng.normal(0, 60, 14), {})
    exact = resampled_metrics(table, "secret")["r2"]
    assert exact.min() < -1000
    found, expected = (
        estimate({0: draws}, bounded=True, least=-np.inf)
        for draws in (Drawn.of(exact).values(RESAMPLES), exact)
    )
    assert (found.low, found.high) == pytest.approx((expected.low, expected.high), abs=0.02)


def test_the_server_takes_draws_of_the_largest_labels():
    labels = np.linspace(0, 1e12, 12)
    table = ValueScores(labels, labels[::-1], {})
    evidence = evidence_of(table, "r2", least=10, secret="secret", pairing=PAIRING)
    text = SiteEvaluation(evidence=evidence).model_dump_json()
    assert SiteEvaluation.model_validate_json(text).evidence == evidence
