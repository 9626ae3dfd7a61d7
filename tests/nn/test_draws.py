import math

import numpy as np
import pytest
import torch
from scipy import stats

from fedwin.errors import UserError
from fedwin.nn import Conditioning, Window, WindowNorm2d, seed_layers
from fedwin.nn.draws import Draws


def test_windows_are_distributed_as_in_algorithm_1():
    size, y, x = np.random.default_rng(0).random((3, 200_000))
    half = np.sqrt(size) / 2
    boxes = np.stack([y - half, y + half, x - half, x + half], 1).clip(0, 1)
    expected = boxes[(boxes[:, 1] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 2]) >= 0.7]
    draws, x, found = Draws(), torch.empty(1, 1, 300, 300), []
    draws.seed(0)
    for _ in range(3000):
        region = draws.mix(Window(), 1, x).region
        rows, columns = region[:, 150].nonzero(), region[150].nonzero()
        found.append([rows[0].item(), rows[-1].item() + 1, columns[0].item(), columns[-1].item() + 1])
    found, expected = np.array(found), np.rint(300 * expected)
    for measure in (lambda box: box[:, 0], lambda box: box[:, 3], lambda box: box[:, 1] - box[:, 0]):
        assert stats.ks_2samp(measure(found), measure(expected)).pvalue > 0.001


@pytest.mark.parametrize("ratio", [0.01, 0.7, 0.9999, 1.0])
@pytest.mark.parametrize("region", ["window", "block", "mask", "pixel"])
def test_every_map_from_two_pixels_up_gets_a_region(region, ratio):
    for height, width in [(1, 2), (2, 2), (2, 3), (3, 3), (4, 4), (9, 2), (56, 56)]:
        x = torch.randn(2, 8, height, width)
        for _ in range(10):
            mix = Draws().mix(Window(region, ratio), 2, x)
            assert 2 <= mix.area == mix.region.sum()
        assert height < 56 or mix.area / 56**2 > ratio - 0.04
        assert WindowNorm2d(8, window=Window(region, ratio))(x).isfinite().all()


def test_small_maps_are_not_always_covered_whole():
    assert min(Draws().mix(Window(), 1, torch.empty(1, 1, 4, 4)).area for _ in range(50)) < 16


def test_a_window_never_takes_its_variance_from_two_pixels_of_a_map():
    layer, x = WindowNorm2d(1, window=Window(mix=False)), torch.tensor([[[[0.0, 0.0], [1.0, 1.0]]]])
    seed_layers(layer, 0)
    for _ in range(300):  # one row alone has no variance, and would send the other to 316
        assert layer(x).flatten().tolist() == pytest.approx([-1, -1, 1, 1], abs=1e-3)


def test_blocks_are_whole_cells_of_a_grid_of_seven():
    cells = (
        Draws()
        .mix(Window("block"), 1, torch.empty(1, 1, 14, 21))
        .region.numpy()
        .reshape(7, 2, 7, 3)
        .sum((1, 3))
    )
    assert set(cells.flat) == {0, 6} and (cells == 6).sum() == 34


def test_lambdas_follow_the_beta_distribution():
    share = Draws().mix(Window(), 200, torch.empty(1, 256, 2, 2)).share
    for point in (0.001, 0.1, 0.5, 0.9):
        assert (share < point).float().mean() == pytest.approx(stats.beta.cdf(point, 0.1, 0.1), abs=0.01)
    assert Draws().mix(Window(mix=False), 2, torch.empty(1, 3, 2, 2)).share.eq(1).all()


def test_bank_noise_has_the_episodes_spread():
    spread = Draws().shift(2.0, 4000, torch.empty(1, 8, 2, 2)).flatten(1).std(1)
    assert spread.tolist() == pytest.approx([1 / math.sqrt(3), 1.4 / math.sqrt(3)], rel=0.05)


@pytest.mark.parametrize("seed", [lambda layer, seed: torch.manual_seed(seed), seed_layers])
def test_a_seed_fixes_the_draws_whatever_ran_before(seed):
    layer, x = WindowNorm2d(8), torch.randn(3, 8, 9, 9)

    def two_steps(value):
        seed(layer, value)
        return torch.stack([layer(x), layer(x)])

    first, other, again = two_steps(1), two_steps(2), two_steps(1)
    assert torch.equal(first, again)
    assert not torch.equal(first, other) and not torch.equal(first[0], first[1])


@pytest.mark.parametrize(
    ("settings", "key", "value"),
    [
        (Window, "region", "disc"),
        (Window, "ratio", 0),
        (Window, "alpha", 0),
        (Conditioning, "start_weight", 1),
        (Conditioning, "bank_noise", -1),
    ],
)
def test_impossible_settings_are_named(settings, key, value):
    with pytest.raises(UserError, match=key):
        settings(**{key: value})
