import math

import numpy as np
import pytest
import torch

from fedwin import predict
from fedwin.errors import UserError
from fedwin.nn import symmetric_kl
from fedwin.tasks import Decision, Multilabel

TASK = Multilabel(["a", "b"])


def test_unknown_targets_get_no_loss_and_no_gradient():
    targets = torch.tensor([[1, -1], [0, 1], [-1, -1]])
    logits = torch.zeros(3, 2, requires_grad=True)
    loss = TASK.loss(targets.numpy(), balance=False)(logits, targets)
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2))
    assert (logits.grad != 0).tolist() == (targets != -1).tolist()
    assert TASK.loss(targets.numpy(), balance=True)(logits[2:], targets[2:]).item() == 0


def test_balancing_leaves_a_rare_finding_no_pull_on_the_shared_bias():
    targets = torch.tensor([[1, 1]] * 20 + [[0, 1]] * 380 + [[0, 0]] * 20)
    pulls = {}
    for balance in (False, True):
        bias = torch.zeros(2, requires_grad=True)
        TASK.loss(targets.numpy(), balance)(bias.expand(len(targets), 2), targets).backward()
        pulls[balance] = bias.grad.abs().max().item()
    assert pulls[True] < 0.001 < 0.2 < pulls[False]


def test_consistency_is_the_symmetric_kl_of_each_findings_two_outcomes():
    one, other = torch.randn(2, 5, 2, generator=torch.Generator().manual_seed(0))
    pairs = (torch.stack([torch.zeros_like(logits), logits], 1) for logits in (one, other))
    torch.testing.assert_close(TASK.consistency(one, other), symmetric_kl(*pairs))


def test_scores_skip_unknown_targets_and_use_each_findings_threshold():
    logits = np.array([[2.0, 1.0], [1.0, 2.0], [-1.0, 0.5], [9.0, 3.0]])
    targets = np.array([[1, 1], [0, 0], [0, 0], [-1, -1]])
    decision = Decision(thresholds={"a": 0.8, "b": 0.7})
    scores = TASK.score(logits, targets, decision)
    assert (scores.metrics["auc/a"], scores.metrics["auc/b"], scores.score) == (1, 0.5, 0.75)
    assert (scores.metrics["specificity/a"], scores.metrics["specificity/b"]) == (1, 0.5)
    assert TASK.predictions(TASK.probabilities(logits, decision), decision) == ["a|b", "b", "", "a|b"]


def test_a_finding_with_too_few_readings_is_not_reported():
    targets = np.array([[row % 2, row % 2 if row < 9 else -1] for row in range(12)])
    logits = np.random.default_rng(0).normal(size=(12, 2))
    reportable = TASK.reportable(targets, 10)
    metrics = TASK.score(logits, reportable, Decision()).metrics
    assert {value for name, value in metrics.items() if name.endswith("/b")} == {None}
    assert metrics["auc"] == metrics["auc/a"] is not None
    assert list(TASK.tuning(logits, reportable).findings) == ["a"]


@pytest.mark.parametrize("pooled", ["false", "true"])
def test_a_run_scores_each_finding_and_its_bundle_predicts_them(
    train, findings, unseen, pooled, tmp_path, rows_of
):
    folder = train(*findings, f"pooled={pooled}")
    summary = folder.summary()
    new, west = summary["sites"]["new"], summary["sites"]["west"]
    assert (summary["metric"], summary["classes"]) == ("auc", ["Stripes", "Spot"])
    assert new["score"] == pytest.approx((new["metrics"]["auc/Stripes"] + new["metrics"]["auc/Spot"]) / 2)
    assert new["score"] > 0.7  # chance is 0.5, give or take 0.06
    assert west["metrics"]["auc/Spot"] is None
    assert west["score"] == west["metrics"]["auc/Stripes"]

    assert predict.main([f"bundle={folder.bundle}", f"images={unseen}", f"out={tmp_path / 'p.csv'}"]) == 0
    cuts = summary["thresholds"]
    assert list(cuts) == ["Stripes", "Spot"]
    for row in rows_of(tmp_path / "p.csv"):
        assert row["prediction"] == "|".join(name for name in cuts if float(row[f"p_{name}"]) >= cuts[name])


def test_the_task_and_the_findings_need_each_other(train, findings):
    task, path, columns = findings[:3]
    with pytest.raises(UserError, match=r"needs data\.findings"):
        train(task, path)
    with pytest.raises(UserError, match="Add task=multilabel"):
        train(path, columns)
    with pytest.raises(UserError, match=r"data\.path must name the manifest"):
        train(task, columns, "data.path=null", "held_out=[]")
