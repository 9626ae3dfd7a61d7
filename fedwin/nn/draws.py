"""A layer's random draws: regions, lambdas and bank noise.

They are made on the map's device, from a few whole numbers that live and advance there. So a step never
waits for the host, and a CUDA graph of it draws afresh at each replay.
"""

import random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedwin.devices import constant, is_gpu
from fedwin.nn.regions import POOL, TABLE, pooled, region
from fedwin.nn.settings import Window
from fedwin.nn.statistics import scale_shift_draws

MULTIPLIER, MODULUS = 48271, 2**31 - 1  # C++'s minstd_rand, whose products fit in 64 bits
RANGES = (TABLE, POOL, POOL)

_ranges = constant(lambda: np.array(RANGES))


class Mix(NamedTuple):
    """One step's perturbation: a region [H, W] of booleans, its area [1], and lambda [N, C].

    A volume's region has its slices end to end, [D x H, W], as the kernels see the volume.

    The last two fields serve ablations, which only the reference computes. `speckle`, [2, N, C],
    multiplies the region's mean and deviation.
    """

    region: Tensor
    area: Tensor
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


class Draws:
    """A stream of draws. Until it is seeded, it follows `torch.manual_seed`."""

    def __init__(self) -> None:
        self._state: Tensor | None = None

    @torch.inference_mode(False)
    def seed(self, seed: int) -> None:
        """In place, so that a graph follows."""
        state = torch.tensor(random.Random(seed).sample(range(1, MODULUS), len(RANGES)), device="cpu")
        if self._state is None:
            self._state = state
        else:
            self._state.copy_(state, non_blocking=is_gpu(self._state.device))

    def _next(self, device: torch.device) -> tuple[Tensor, ...]:
        """A number [1] below each of RANGES."""
        if self._state is None:
            numbers = torch.randint(MODULUS, (len(RANGES),), device=device)
        else:
            if self._state.device != device:
                with torch.inference_mode(False):
                    self._state = self._state.to(device)
            # Through `data`, since `torch.func` lets no function change a tensor from outside.
            numbers = self._state.data.mul_(MULTIPLIER).remainder_(MODULUS)
        return numbers.remainder(_ranges(device)).view(-1, 1).unbind()

    def mix(self, window: Window, images: int, x: Tensor) -> Mix:
        """One region for the map `x`, and a lambda for each of `images` and each channel."""
        row, start, other = self._next(x.device)
        channels = x.shape[1]
        if window.mix:
            share = pooled(start, images * channels, "beta", window.alpha, window.alpha)
        else:
            share = torch.ones(images * channels, dtype=torch.float32, device=x.device)
        speckle = None
        if window.region == "speckle":
            normal = pooled(other, 2 * images * channels, "standard_normal")
            speckle = 1 + window.noise * normal.view(2, images, channels)
        mask, area = region(window.region, window.ratio, tuple(x.shape[2:]), row, other)
        return Mix(mask.flatten(0, -2), area, share.view(images, channels), window.moments, speckle)

    def shift(self, strength: float, images: int, x: Tensor) -> Tensor:
        """As `draw_shift`, on the device of `x`."""
        _, start, other = self._next(x.device)
        normal = pooled(other, 2 * images * x.shape[1], "standard_normal")
        return scale_shift_draws(
            pooled(start, images, "random")[:, None], normal.view(2, images, -1), strength
        )
