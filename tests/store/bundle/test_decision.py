import math

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

from fedwin.errors import UserError
from fedwin.nn import FedWinNorm2d, set_bank, set_view
from fedwin.store.bundle.model import logits_and_distance
from fedwin.store.bundle.predictor import Bundle
from fedwin.tasks import Classification, Decision, Multilabel, Tuning, decide, refitting
from fedwin.tasks.decision import MARGINS, TEMPERATURES

BINARY = Classification(["healthy", "disease"])
FLAT = [1.0] * len(TEMPERATURES)


def shifted_site(count, seed=0):
    """Logits whose margin is twice too large and 2 too high."""
    rng = np.random.default_rng(seed)
    margins = rng.normal(0, 2, count)
    targets = (rng.random(count) < expit(margins)).astype(int)
    return np.c_[np.zeros(count), 2 * margins + 2], targets


def test_the_server_finds_the_threshold_from_sites_curves():
    decision = decide([BINARY.tuning(*shifted_site(3000, seed)) for seed in range(3)])
    margin = math.log(decision.threshold / (1 - decision.threshold)) * decision.temperature
    assert margin == pytest.approx(2, abs=0.51)
    assert 1.9 < decision.temperature < 2.9
    assert decide([]) == decide([Tuning(FLAT)]) == Decision()


def test_a_class_of_two_images_gives_no_curve():
    logits = shifted_site(20)[0]
    assert BINARY.tuning(logits, (np.arange(20) < 2).astype(int)).balanced_accuracy == []
    assert len(BINARY.tuning(logits, (np.arange(20) < 3).astype(int)).balanced_accuracy) == len(MARGINS)


def test_a_site_cannot_add_a_finding_or_send_impossible_aggregates():
    curve = [0.5] * len(MARGINS)
    assert decide([Tuning(FLAT, findings={"a": curve, "x": curve})], ["a", "b"]).thresholds == {"a": 0.5}
    assert Tuning(FLAT, curve, {"a": curve}).problem() is None
    for wrong in (
        Tuning(FLAT[1:]),
        Tuning([1e300] * len(FLAT)),
        Tuning(FLAT, [2.0] * len(curve)),
        Tuning(FLAT, findings={"a": []}),
    ):
        assert wrong.problem()


def test_the_distance_is_the_geometric_mean_of_the_offset_and_the_log_variance_ratio():
    model = torch.nn.Sequential(FedWinNorm2d(1, eps=0)).eval()
    set_view(model, "unseen")
    images = torch.tensor([[-2.0, 2.0], [3 - 2 * math.e, 3 + 2 * math.e]]).view(2, 1, 1, 2)
    assert logits_and_distance(model, images)[1] is None
    set_bank(model, {"0": torch.tensor([[[0.0], [4.0]]])})
    torch.testing.assert_close(logits_and_distance(model, images)[1], torch.tensor([0, 1.5 * 2]).sqrt())


def test_batch_norm_counts_towards_the_distance_except_in_the_last_stage():
    class Beside(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.dcn, self.early, self.last = FedWinNorm2d(1, eps=0), *map(torch.nn.BatchNorm2d, (1, 1))

        def forward(self, x):
            return self.dcn(x) + self.early(x) + self.last(x[:, :, :1])

    model, side = Beside().eval(), math.exp(0.5)
    set_view(model, "unseen")
    images = torch.tensor([2 - side, 2 + side]).repeat(1, 1, 2, 1)  # mean 2 and log-variance 1
    set_bank(model, {"dcn": torch.tensor([[[2.0], [math.e]]])})  # so DCN's layer adds nothing but its count
    assert logits_and_distance(model, images)[1].item() == pytest.approx((4 / 2 * 1 / 2) ** 0.25, rel=1e-4)


def test_a_new_bundle_without_probes_gives_no_flag(run):
    assert Bundle(run.bundle).predict(np.zeros((32, 32, 3), np.uint8)).unfamiliar is None


def test_a_held_out_site_has_no_say_in_the_decision(run, train):
    assert (
        Bundle(train("held_out=[]", "data.sites=[east,north,west]").bundle).model_hash
        == Bundle(run.bundle).model_hash
    )


def test_a_refit_undoes_a_sites_shift():
    logits, targets = shifted_site(4000)
    decision = refitting.refit(BINARY, logits, targets, Decision())
    assert decision.temperature == pytest.approx(2, rel=0.1)
    assert decision.offsets["disease"] - decision.offsets["healthy"] == pytest.approx(-1, abs=0.15)
    fresh = shifted_site(4000, seed=1)
    before, after = (BINARY.score(*fresh, one).metrics for one in (Decision(), decision))
    assert after["calibration_error"] < 0.03 < 0.1 < before["calibration_error"]
    assert after["balanced_accuracy"] > before["balanced_accuracy"] + 0.02


def test_a_refit_of_three_classes_serves_the_rare_one():
    task, rng = Classification(["a", "b", "c"]), np.random.default_rng(0)
    targets = rng.choice(3, 3000, p=[0.8, 0.15, 0.05])
    logits = rng.normal(size=(3000, 3)) + 2 * np.eye(3)[targets]
    unbiased = task.score(logits, targets).score
    decision = refitting.refit(task, logits + np.array([3, 0, -1]), targets, Decision())
    assert task.score(logits + np.array([3, 0, -1]), targets, decision).score == pytest.approx(
        unbiased, abs=0.02
    )
    shares = softmax(decision.calibrated(logits + np.array([3, 0, -1]), task.classes), axis=1).mean(axis=0)
    np.testing.assert_allclose(shares, np.bincount(targets) / 3000, atol=0.005)


def test_a_finding_too_rare_to_refit_keeps_its_predictions():
    task, original = Multilabel(["common", "rare"]), Decision(temperature=0.7, thresholds={"rare": 0.3})
    logits, common = shifted_site(300)
    logits, targets = logits[:, [1, 1]], np.c_[common, np.arange(300) < 4]
    decision = refitting.refit(task, logits, targets, original)
    before, after = (task.predicted(task.probabilities(logits, one), one) for one in (original, decision))
    assert (before != after).any(axis=0).tolist() == [True, False]


def test_cross_validation_never_fits_on_the_patient_that_it_predicts(monkeypatch):
    logits, targets = shifted_site(60)
    logits[:, 0] = np.arange(60)
    patients, fitted = [f"p{row // 3}" for row in range(60)], []

    def noted(task, seen, *rest):
        fitted.append({patients[int(row)] for row in seen[:, 0]})
        return Decision(temperature=1000, offsets={"disease": len(fitted) - 1.0})

    monkeypatch.setattr(refitting, "refit", noted)
    table = BINARY.table(logits, targets, Decision(), {"patient": np.array(patients)})
    probabilities = refitting.cross_validate(BINARY, logits, table, Decision(), None, 0).probabilities
    folds = np.log(probabilities[:, 1] / probabilities[:, 0]).round().astype(int)
    assert set(folds) == set(range(refitting.FOLDS))
    assert not any(patient in fitted[fold] for patient, fold in zip(patients, folds, strict=True))


def test_a_refit_needs_patients_and_for_a_sensitivity_a_positive_class():
    with pytest.raises(UserError, match="at least 5 patients, and there are 2"):
        refitting.check(BINARY, np.arange(20) % 2, ["a", "b"] * 10, None)
    with pytest.raises(UserError, match="sensitivity= needs two classes"):
        refitting.check(Classification(["a", "b", "c"]), np.arange(21) % 3, [""] * 21, 0.9)
    with pytest.raises(UserError, match="needs a finding"):
        refitting.check(Multilabel(["a"]), np.ones((20, 1), int), [""] * 20, None)
