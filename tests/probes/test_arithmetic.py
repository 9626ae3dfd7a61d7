import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fedwin.errors import UserError
from fedwin.probes import solving
from fedwin.probes.backbone import window_statistics
from fedwin.probes.episodes import (
    SCALES,
    Episode,
    balanced_losses,
    best_scale,
    cut_off,
    mean_over,
    network_share,
    shares_of,
)
from fedwin.probes.model import averaged, resized
from fedwin.probes.solving import Probes, solve
from fedwin.probes.sums import SumsLayout, groups_of, outside_small_groups, sums_of
from fedwin.tasks import Classification, Multilabel


def total(features, targets, layout):
    return sums_of([(torch.as_tensor(features), groups_of(np.asarray(targets), layout.classes))], layout)


def test_a_probe_on_four_numbers():
    """Means 1 and 5, and a deviation of 1 within classes: a logit is the distance past 2 or 4."""
    layout = SumsLayout([1], 2, False)
    probes = solve(total([[0.0], [2], [4], [6]], [0, 0, 1, 1], layout), layout).weighed(
        torch.ones(1).double()
    )
    logits = probes.logits(torch.tensor([[0.0], [3], [7]]).double())
    np.testing.assert_allclose(logits, [[2, -4], [-1, -1], [-5, 3]], atol=1e-3)
    # About the mean of 3, the variance is 5, and the ridge adds 0.3 of that.
    assert probes.distances(torch.tensor([[9.0]]).double()).item() == pytest.approx(6 / 6.5**0.5, rel=1e-3)


def test_without_its_ridge_a_probe_is_scikit_learns_discriminant(monkeypatch):
    monkeypatch.setattr(solving, "RIDGE", 0)
    rng, layout = np.random.default_rng(0), SumsLayout([4], 3, False)
    targets = np.arange(90) % 3
    features = rng.normal(size=(90, 4)) @ rng.normal(size=(4, 4)) + rng.normal(size=(3, 4))[targets]
    ours = solve(total(features, targets, layout), layout).logits(torch.from_numpy(features))[:, 0].numpy()
    theirs = LinearDiscriminantAnalysis().fit(features, targets).decision_function(features)
    ratios = (ours[:, 1:] - ours[:, :1]) / (theirs[:, 1:] - theirs[:, :1])
    np.testing.assert_allclose(ratios, ratios[0, 0], rtol=1e-6)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 5), min_size=40, max_size=40), st.booleans())
def test_the_sites_total_gives_the_pooled_solution_however_the_images_are_divided(sites, findings):
    rng, layout = np.random.default_rng(0), SumsLayout([3, 5], 3, findings)
    features, sites = rng.normal(50, 1, (40, 8)), np.array(sites)
    targets = rng.integers(-1, 2, (40, 3)) if findings else rng.integers(0, 3, 40)
    added = sum(layout.flat(total(features[sites == n], targets[sites == n], layout)) for n in set(sites))
    divided, pooled = (solve(sums, layout) for sums in (layout.read(added), total(features, targets, layout)))
    torch.testing.assert_close(*(each.logits(torch.from_numpy(features)) for each in (divided, pooled)))


def test_what_no_image_shows_is_never_predicted():
    features, layout = torch.randn(20, 2, dtype=torch.float64), SumsLayout([2], 3, False)
    classes = solve(total(features, np.arange(20) % 2 * 2, layout), layout)
    assert classes.known.tolist() == [True, False, True]
    assert classes.logits(features).softmax(2)[..., 1].max() < 1e-9

    layout, targets = SumsLayout([2], 4, True), [[n % 2, 0, 1, -1] for n in range(20)]
    chances = solve(total(features, targets, layout), layout).logits(features).sigmoid()
    np.testing.assert_allclose(chances[:, 0, 1:], [[0, 1, 0]] * 20, atol=1e-9)


def test_sums_that_no_images_give_are_refused():
    layout = SumsLayout([2], 2, False)
    sums = total(torch.randn(10, 2), np.arange(10) % 2, layout)
    sums.second[0].copy_(torch.tensor([[10.0, 1e4], [1e4, 10]]))
    with pytest.raises(UserError, match="not those of images"):
        solve(sums, layout)


def test_no_sum_is_left_with_fewer_images_than_asked():
    classes = groups_of(np.array([0, 0, 0, 1, 1, 2]), 4)
    assert outside_small_groups(classes, False, 3).tolist() == [True] * 3 + [False] * 3
    # The whole, less "absent" and "present", would be the one image without a label.
    findings = groups_of(np.array([[0], [0], [1], [1], [-1]]), 1)
    assert outside_small_groups(findings, True, 2).tolist() == [True] * 4 + [False]


def test_the_centre_window_is_a_gaussian():
    features = torch.zeros(1, 3, 3, 1)
    features[0, 1, 1] = 1
    share = (1 + 2 * np.exp(-((2 / 3 / 0.35) ** 2) / 2)) ** -2
    found = torch.cat(window_statistics(features)).flatten()
    np.testing.assert_allclose(found, [1 / 9, share, (share * (1 - share)) ** 0.5], rtol=1e-5)


def test_an_image_shrinks_as_in_pillow():
    pixels = np.random.default_rng(0).random((37, 50), np.float32)
    expected = Image.fromarray(pixels).resize((16, 11), Image.Resampling.BICUBIC)
    np.testing.assert_allclose(
        resized(torch.from_numpy(pixels)[None, None], (11, 16))[0, 0], expected, atol=1e-5
    )


def test_episodes_count_by_their_images_and_weigh_the_probes():
    episodes = [Episode(100, True, [0.9, 0.6]), Episode(300, True, [0.4, 0.55]), Episode(900, False, [1, 0])]
    scores = mean_over([*episodes, Episode(50, True)], "scores")  # the first two count 1/2 and 3/4
    np.testing.assert_allclose(scores, [0.6, 0.57])
    np.testing.assert_allclose(shares_of(scores, 2), [np.e / (1 + np.e), 1 / (1 + np.e)])
    assert mean_over(episodes[2:], "scores").tolist() == [1, 0] and shares_of(None, 4).tolist() == [0.25] * 4
    assert cut_off([Episode(9, True, log_distance=[1, 0.1])]) == pytest.approx(np.exp(1.233))


def test_the_scale_calibrates_with_every_class_counting_the_same():
    """A margin of 1 is right for 8 in 9 of each class, so the best margin is log 8."""
    targets = np.array([0] * 9 + [1] * 90)
    margins = torch.tensor([-1.0] * 8 + [1] + [1] * 80 + [-1] * 10)
    losses = balanced_losses(torch.stack([0 * margins, margins], 1), groups_of(targets, 2), False)
    assert losses == pytest.approx(balanced_losses(margins[:, None], groups_of(targets[:, None], 1), True))
    assert best_scale([Episode(99, True, losses=losses)]) == SCALES[np.abs(SCALES - np.log(8)).argmin()]


@pytest.mark.parametrize(
    ("validation", "left_out", "share"),
    [
        (0.99, True, 0.5),
        (0.825, True, 1 / (1 + np.e)),
        (0.3, True, 0.1),
        (0.8, False, 0.5),
        (None, True, 0.5),
    ],
)
def test_the_network_has_half_unless_it_should_do_worse(validation, left_out, share):
    assert network_share(validation, [Episode(99, left_out, [0.8])]) == pytest.approx(share)


def test_the_average_is_one_of_calibrated_probabilities():
    probes = Probes(None, None, network_temperature=torch.tensor(2.0), network_share=torch.tensor(0.25))
    network, own = 2 * torch.tensor([[0.9, 0.1]]).log(), torch.tensor([[0.3, 0.7]])
    np.testing.assert_allclose(
        averaged(network, own.log(), probes, Classification(["a", "b"])).softmax(1), [[0.45, 0.55]], rtol=1e-5
    )
    network = 2 * torch.tensor([[0.9, 0.1]]).logit()
    np.testing.assert_allclose(
        averaged(network, own.logit(), probes, Multilabel(["a", "b"])).sigmoid(), [[0.45, 0.55]], rtol=1e-5
    )


@pytest.mark.parametrize(
    "wrong", [{"scores": [0.5]}, {"scores": [2, 0]}, {"losses": [1]}, {"log_distance": [0, -1]}]
)
def test_an_impossible_episode_is_named(wrong):
    assert Episode(10, True, [0.5, 1]).problem(2) is None and Episode(10, True, **wrong).problem(2)
