"""A layer's random draws: regions, lambdas and bank noise.

Arrays of draws are slices, at a random offset, of a fixed pool drawn once per process and device.
So a step costs a few scalar draws on the host, and never waits for a GPU.
"""

import math
import random
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedwin.nn.settings import Window
from fedwin.nn.statistics import scale_shift_draws

GRID = 7
SMALLEST_POOL = 1 << 17


class Mix(NamedTuple):
    """One step's perturbation: a region [H, W] of booleans, its area, and lambda [N, C].

    The last two fields serve ablations, which only the reference computes. `speckle`, [2, N, C],
    multiplies the region's mean and deviation.
    """

    region: np.ndarray
    area: int
    share: Tensor
    moments: str = "both"
    speckle: Tensor | None = None

    @property
    def rare(self) -> bool:
        return self.moments != "both" or self.speckle is not None

    def after_unmixed(self) -> "Mix":
        """For twice the images, of which the first half is left alone."""
        speckle = None if self.speckle is None else self.speckle.repeat(1, 2, 1)
        return self._replace(share=torch.cat([torch.zeros_like(self.share), self.share]), speckle=speckle)

    def region_on(self, device: torch.device) -> Tensor:
        """The region as a tensor, copied without making the host wait."""
        region = torch.from_numpy(self.region)
        if device.type == "cuda":
            return region.pin_memory().to(device, non_blocking=True)
        return region.to(device)


def unit_window(rng: random.Random, ratio: float) -> tuple[float, float, float, float]:
    """WIN Algorithm 1 in the unit square: (top, bottom, left, right) with an area of at least `ratio`.

    Sizes and centres that could never be accepted are not proposed. That keeps the distribution, and
    ends the loop quickly for any ratio.
    """
    slack = min(0.5, 1 - ratio)
    while True:
        half = math.sqrt(rng.uniform(ratio, 1)) / 2
        y, x = 0.5 + rng.uniform(-slack, slack), 0.5 + rng.uniform(-slack, slack)
        top, bottom, left, right = max(y - half, 0), min(y + half, 1), max(x - half, 0), min(x + half, 1)
        if (bottom - top) * (right - left) >= ratio:
            return top, bottom, left, right


def window_region(rng: random.Random, ratio: float, height: int, width: int) -> np.ndarray:
    """One rectangle, rounded to the nearest pixel (WIN Eq. 6)."""
    top, bottom, left, right = unit_window(rng, ratio)
    region = np.zeros((height, width), dtype=bool)
    region[round(top * height) : round(bottom * height), round(left * width) : round(right * width)] = True
    return region


def block_region(rng: random.Random, ratio: float, height: int, width: int) -> np.ndarray:
    """Cells of a grid, drawn without replacement (WIN Eq. 7)."""
    rows, columns = min(GRID, height), min(GRID, width)
    cells = np.zeros(rows * columns, dtype=bool)
    cells[rng.sample(range(cells.size), max(1, round(ratio * cells.size)))] = True
    row, column = np.arange(height) * rows // height, np.arange(width) * columns // width
    return cells[row[:, None] * columns + column]


def pixel_region(rng: random.Random, ratio: float, height: int, width: int) -> np.ndarray:
    """Single pixels, drawn without replacement."""
    order = np.random.default_rng(rng.getrandbits(64)).permutation(height * width)
    return (order < round(ratio * order.size)).reshape(height, width)


def mask_region(rng: random.Random, ratio: float, height: int, width: int) -> np.ndarray:
    """All but one rectangle of the map's own shape, which covers 1 - `ratio` of it."""
    rows, columns = (round(math.sqrt(1 - ratio) * side) for side in (height, width))
    top, left = rng.randint(0, height - rows), rng.randint(0, width - columns)
    region = np.ones((height, width), dtype=bool)
    region[top : top + rows, left : left + columns] = False
    return region


def whole_region(rng: random.Random, ratio: float, height: int, width: int) -> np.ndarray:
    return np.ones((height, width), dtype=bool)


REGION_SAMPLERS = {
    "window": window_region,
    "block": block_region,
    "pixel": pixel_region,
    "mask": mask_region,
    "global": whole_region,
    "speckle": whole_region,
}


@lru_cache(maxsize=32)
def _pool(distribution: str, parameters: tuple[float, ...], size: int, device: torch.device) -> Tensor:
    values = getattr(np.random.default_rng(size), distribution)(*parameters, size)
    values[np.abs(values) < 1e-12] = 0  # Beta(0.1, 0.1) reaches subnormal numbers, which are slow
    with torch.inference_mode(False):
        return torch.from_numpy(values.astype(np.float32)).to(device)


def _take(
    rng: random.Random, distribution: str, parameters: tuple[float, ...], count: int, device: torch.device
) -> Tensor:
    size = max(SMALLEST_POOL, 4 << count.bit_length())
    start = rng.randrange(size - count)
    return _pool(distribution, parameters, size, device)[start : start + count]


class Draws:
    """A stream of draws. Until it is seeded, it follows `torch.manual_seed`."""

    def __init__(self) -> None:
        self._seeded: random.Random | None = None

    def seed(self, seed: int) -> None:
        self._seeded = random.Random(seed)

    def _rng(self) -> random.Random:
        return self._seeded or random.Random(int(torch.randint(1 << 62, (), device="cpu")))

    def mix(self, window: Window, images: int, x: Tensor) -> Mix:
        """One region for the map `x`, and a lambda for each of `images` and each channel."""
        rng = self._rng()
        _, channels, height, width = x.shape
        region = REGION_SAMPLERS[window.region](rng, window.ratio, height, width)
        area = int(np.count_nonzero(region))
        if area < 2:  # one pixel has no variance
            region[:], area = True, region.size
        if window.mix:
            share = _take(rng, "beta", (window.alpha, window.alpha), images * channels, x.device)
        else:
            share = torch.ones(images * channels, dtype=torch.float32, device=x.device)
        speckle = None
        if window.region == "speckle":
            normal = _take(rng, "normal", (0.0, 1.0), 2 * images * channels, x.device)
            speckle = 1 + window.noise * normal.view(2, images, channels)
        return Mix(region, area, share.view(images, channels), window.moments, speckle)

    def shift(self, strength: float, images: int, x: Tensor) -> Tensor:
        """As `draw_shift`, on the device of `x`."""
        rng = self._rng()
        channels = x.shape[1]
        reach = _take(rng, "uniform", (0.0, 1.0), images, x.device)
        normal = _take(rng, "normal", (0.0, 1.0), 2 * images * channels, x.device)
        return scale_shift_draws(reach.view(images, 1), normal.view(2, images, channels), strength)
