"""What a private run costs each training image, by Opacus's Rényi accountant.

A site and the server both work it out, from the plan and the site's noisy count of training images.
"""

import functools
import logging
import math
import warnings
from dataclasses import dataclass, replace
from types import ModuleType

from fedwin.configs.schema import TrainingKeys
from fedwin.errors import UserError

# Fewer fractional orders than Opacus's own, as they are slow, and higher whole ones, for a small epsilon.
ORDERS = [2, 2.5, 3, 3.5, *range(4, 13), 14, 16, 20, 24, 32, 48, 64, 96, 128, 256, 512]
COUNT_NOISE = 25.0  # over epsilon, in images. Paying for the count then adds 1 or 2% to the steps' noise
NOISE_RANGE = (0.05, 1e5)
PROBES_SHARE = 0.7  # of epsilon, where a network is trained too. It leaves the steps about as much
TOLERANCE = 1e-4  # of the noise's logarithm


@functools.cache
def load_opacus() -> ModuleType:
    """Its import configures the root logger, unless that has a handler."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        import opacus
    finally:
        root.removeHandler(handler)
    return opacus


def count_noise(epsilon: float) -> float:
    """The deviation of the Gaussian noise on a site's count of training images."""
    return max(COUNT_NOISE / epsilon, 1.0)


@dataclass(frozen=True)
class Mechanism:
    """One noisy count, then rounds of DP-SGD steps, then the probes' one release."""

    count_noise: float
    sample_rate: float  # each image's chance to be in each step
    steps: int  # in a round
    delta: float
    noise_multiplier: float = math.inf  # the deviation of a step's noise, over `privacy.clip`
    probe_noise: float | None = None  # likewise of the probes' sums, over their sensitivity

    @classmethod
    def of(cls, plan: TrainingKeys, images: int) -> "Mechanism":
        """With the least noise that keeps the whole plan within its epsilon. `images` is noisy."""
        keys, epsilon = plan.train, plan.privacy.epsilon
        assert epsilon is not None
        known = cls(count_noise(epsilon), 0, 0, plan.privacy.delta, probe_noise=probe_noise(plan))
        if not plan.has_network:
            return known
        rate, steps = min(keys.batch_size / images, 1.0), math.ceil(keys.epochs * images / keys.batch_size)
        return _calibrated(
            replace(known, sample_rate=rate, steps=max(steps, keys.epochs)), plan.rounds, epsilon
        )

    def epsilon(self, rounds: int, probes: bool = True) -> float:
        """The cost of the count, of so many rounds and, unless told otherwise, of any probes."""
        noises = [self.count_noise, *([self.probe_noise] if probes and self.probe_noise else [])]
        if not self.steps:
            return gaussian_epsilon(math.hypot(*(1 / noise for noise in noises)), self.delta)
        accountant = load_opacus().accountants.RDPAccountant()
        accountant.history = [(noise, 1.0, 1) for noise in noises]
        if rounds:
            accountant.history.append((self.noise_multiplier, self.sample_rate, rounds * self.steps))
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # at an end of ORDERS, it is
            return max(accountant.get_epsilon(self.delta, alphas=ORDERS), 0.0)  # loose, and still a bound


def gaussian_epsilon(mu: float, delta: float) -> float:
    """The exact epsilon of Gaussian noise that is 1 / `mu` times the sensitivity (Balle and Wang, 2018)."""
    from scipy.optimize import brentq
    from scipy.special import log_ndtr, ndtr

    def excess(epsilon: float) -> float:
        return ndtr(mu / 2 - epsilon / mu) - math.exp(epsilon + log_ndtr(-mu / 2 - epsilon / mu)) - delta

    return brentq(excess, 0, mu * (mu + 10)) if excess(0) > 0 else 0.0


def probe_noise(plan: TrainingKeys) -> float | None:
    """The least noise on the probes' sums that, with the count, keeps within their part of epsilon."""
    from scipy.optimize import brentq

    keys = plan.privacy
    if keys.epsilon is None or not plan.probe.enabled:
        return None
    part = keys.epsilon * (PROBES_SHARE if plan.has_network else 1)
    mu = brentq(lambda mu: gaussian_epsilon(mu, keys.delta) - part, 1e-6, 100)
    return (1 + TOLERANCE) / math.sqrt(mu**2 - count_noise(keys.epsilon) ** -2)


@functools.lru_cache(maxsize=256)
def _calibrated(mechanism: Mechanism, rounds: int, epsilon: float) -> Mechanism:
    """Opacus's own search cannot allow for the count."""
    from scipy.optimize import brentq

    def with_noise(log_noise: float) -> Mechanism:
        return replace(mechanism, noise_multiplier=math.exp(log_noise))

    @functools.cache
    def excess(log_noise: float) -> float:
        return math.log1p(with_noise(log_noise).epsilon(rounds)) - math.log1p(epsilon)

    least, most = map(math.log, NOISE_RANGE)
    high = 0.0
    while excess(high) > 0:
        if (high := high + 1) > most:
            raise UserError(
                f"No noise keeps {rounds * mechanism.steps:,} steps within privacy.epsilon={epsilon:g} at "
                f"privacy.delta={mechanism.delta:g}. Raise either, or lower rounds."
            )
    low = high - 1 if high else least
    return with_noise(brentq(excess, low, high, xtol=TOLERANCE) + 2 * TOLERANCE if excess(low) > 0 else low)


def spending(plan: TrainingKeys, images: int, rounds: int | None) -> dict[str, float]:
    """For a site's entry in `summary.json`. If it did not say how many rounds it paid for, all count."""
    mechanism, rounds = (
        Mechanism.of(plan, images),
        plan.rounds if rounds is None else min(rounds, plan.rounds),
    )
    spent = {"epsilon": mechanism.epsilon(rounds), "steps": rounds * mechanism.steps}
    if mechanism.steps:
        spent |= {"sample_rate": mechanism.sample_rate, "noise_multiplier": mechanism.noise_multiplier}
    if mechanism.probe_noise:
        spent["probe_noise"] = mechanism.probe_noise
    return spent | {"count_noise": mechanism.count_noise}
