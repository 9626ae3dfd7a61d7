"""What private releases cost each protected unit: a patient where patients are known, and else an image."""

import functools
import logging
import math
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from types import ModuleType
from typing import Any, Literal, NamedTuple

from fedwin.configs.schema import TrainingKeys
from fedwin.errors import UserError

Unit = Literal["patient", "image"]

# Fewer fractional orders than Opacus's own, as they are slow, and higher whole ones, for a small epsilon.
ORDERS = [2, 2.5, 3, 3.5, *range(4, 13), 14, 16, 20, 24, 32, 48, 64, 96, 128, 256, 512]
COUNT_NOISE = 25.0  # over epsilon, in units. Paying for the count then adds 1 or 2% to the steps' noise
NOISE_RANGE = (0.05, 1e5)
PROBES_SHARE = 0.7  # of epsilon, where a network is trained too. It leaves the steps about as much
TOLERANCE = 1e-4  # of the noise's logarithm
# Past these, the PRV accountant's grid grows too long, or its rounding errors too large.
PRV_MOST_STEPS, PRV_MOST_EPSILON, PRV_LEAST_DELTA = 100_000, 30, 1e-8
PRV_ERROR = 0.005  # of epsilon, or of 1 if that is more. The accountant adds it to its answer


class Gaussians(NamedTuple):
    """So many sums of a Poisson sample, each with Gaussian noise. It is an entry of Opacus's `history`."""

    noise: float  # the deviation, over the sensitivity
    sample_rate: float = 1.0
    steps: int = 1


Accountant = Callable[[Iterable[Gaussians], float], float]  # gives epsilon at a delta


@functools.cache
def load_opacus() -> ModuleType:
    """Its import configures the root logger, unless that has a handler."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        import opacus
    finally:
        root.removeHandler(handler)
    # The PRV accountant sizes its grid by one step's Rényi costs, which are the same in every round.
    analysis = opacus.accountants.analysis.rdp
    analysis._compute_rdp = functools.lru_cache(1 << 16)(analysis._compute_rdp)
    return opacus


def gaussian_epsilon(mu: float, delta: float) -> float:
    """The exact epsilon of Gaussian noise that is 1 / `mu` times the sensitivity (Balle and Wang, 2018)."""
    from scipy.optimize import brentq
    from scipy.special import log_ndtr, ndtr

    def excess(epsilon: float) -> float:
        return ndtr(mu / 2 - epsilon / mu) - math.exp(epsilon + log_ndtr(-mu / 2 - epsilon / mu)) - delta

    return brentq(excess, 0, mu * (mu + 10)) if mu and excess(0) > 0 else 0.0


def gaussian_noise(epsilon: float, delta: float) -> float:
    """The noise with which one Gaussian release costs exactly `epsilon`."""
    from scipy.optimize import brentq

    return 1 / brentq(lambda mu: gaussian_epsilon(mu, delta) - epsilon, 1e-6, 100)


def renyi_epsilon(releases: Iterable[Gaussians], delta: float) -> float:
    """A bound on what the releases cost together, by Opacus's Rényi accountant."""
    accountant = load_opacus().accountants.RDPAccountant()
    accountant.history = list(releases)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # at an end of ORDERS, it is
        return max(accountant.get_epsilon(delta, alphas=ORDERS), 0.0)  # loose, and still a bound


def tight_epsilon(releases: Iterable[Gaussians], delta: float) -> float:
    """What the releases cost together: exactly if none samples, and else by Opacus's PRV accountant."""
    releases = sorted(releases)
    mu = math.sqrt(math.fsum(each.steps / each.noise**2 for each in releases if each.sample_rate == 1))
    if not (sampled := [each for each in releases if each.sample_rate < 1]):
        return gaussian_epsilon(mu, delta)
    return _sampled_epsilon((*sampled, Gaussians(1 / mu)) if mu else tuple(sampled), delta)


@functools.lru_cache(maxsize=1024)
def _sampled_epsilon(releases: tuple[Gaussians, ...], delta: float) -> float:
    bound, steps = renyi_epsilon(releases, delta), sum(each.steps for each in releases)
    if steps <= PRV_MOST_STEPS and bound <= PRV_MOST_EPSILON and delta >= PRV_LEAST_DELTA:
        accountant = load_opacus().accountants.PRVAccountant()
        accountant.history = list(releases)
        with warnings.catch_warnings(action="ignore"), suppress(RuntimeError, ValueError):  # of its grid
            return max(
                min(bound, float(accountant.get_epsilon(delta, eps_error=PRV_ERROR * max(bound, 1)))), 0.0
            )
    return float(bound)


def count_noise(epsilon: float) -> float:
    """The deviation of the Gaussian noise on a site's count of training units."""
    return max(COUNT_NOISE / epsilon, 1.0)


def probe_noise(plan: TrainingKeys) -> float | None:
    """The least noise on the probes' sums that, with the count, keeps within their part of epsilon."""
    keys = plan.privacy
    if keys.epsilon is None or not plan.probe.enabled:
        return None
    both = gaussian_noise(keys.epsilon * (PROBES_SHARE if plan.has_network else 1), keys.delta)
    return (1 + TOLERANCE) / math.sqrt(both**-2 - count_noise(keys.epsilon) ** -2)


@dataclass(frozen=True)
class Mechanism:
    """One noisy count, then rounds of DP-SGD steps, then the probes' one release."""

    count_noise: float
    delta: float
    probe_noise: float | None = None  # the deviation of the noise on the sums, over their sensitivity
    sample_rate: float = 0.0  # each unit's chance to be in each step
    steps: int = 0  # in a round
    noise_multiplier: float = 0.0  # the deviation of a step's noise, over `privacy.clip`

    @classmethod
    def of(cls, plan: TrainingKeys, units: int) -> "Mechanism":
        """With the least noise that keeps the whole plan within its epsilon. `units` is the noisy count."""
        keys, epsilon = plan.train, plan.privacy.epsilon
        assert epsilon is not None
        known = cls(count_noise(epsilon), plan.privacy.delta, probe_noise(plan))
        if not plan.has_network:
            return known
        return calibrated(known.sampling(units, keys.batch_size, keys.epochs), plan.rounds, epsilon)

    def sampling(self, units: int, batch_size: int, epochs: int) -> "Mechanism":
        """With the steps in which a round takes each unit `epochs` times, on average."""
        steps = max(math.ceil(epochs * units / batch_size), epochs)
        return replace(self, sample_rate=min(batch_size / units, 1.0), steps=steps)

    def releases(self, rounds: int, probes: bool = True, count: bool = True) -> list[Gaussians]:
        """So many rounds and, unless told otherwise, any probes and the count."""
        noises = [self.count_noise * count, (self.probe_noise or 0) * probes]
        steps = Gaussians(self.noise_multiplier, self.sample_rate, rounds * self.steps)
        return [Gaussians(noise) for noise in noises if noise] + [steps] * bool(steps.steps)

    def epsilon(self, rounds: int, probes: bool = True) -> float:
        """What those `releases` cost."""
        return tight_epsilon(self.releases(rounds, probes), self.delta)


@dataclass(frozen=True)
class Spent:
    """What a run has cost a site, with all that it takes to work that out again."""

    epsilon: float
    steps: int
    count_noise: float
    sample_rate: float | None = None
    noise_multiplier: float | None = None
    probe_noise: float | None = None


def spent_record(plan: TrainingKeys, spent: Spent | None, unit: Unit | None) -> dict[str, Any]:
    """What a private run adds to a training site's entry in the summary. A silent site may have spent all."""
    if plan.privacy.epsilon is None:
        return {}
    told = asdict(spent) if spent else {"epsilon": plan.privacy.epsilon}
    return {
        "privacy": {"unit": unit or "image"}
        | {key: value for key, value in told.items() if value is not None}
    }


@functools.lru_cache(maxsize=256)
def calibrated(
    mechanism: Mechanism, rounds: int, epsilon: float, accountant: Accountant = tight_epsilon
) -> Mechanism:
    """With the least noise on its steps that keeps within `epsilon`. Opacus's search knows only steps."""
    from scipy.optimize import brentq

    def with_noise(log_noise: float) -> Mechanism:
        return replace(mechanism, noise_multiplier=math.exp(log_noise))

    @functools.cache
    def excess(log_noise: float) -> float:
        spent = accountant(with_noise(log_noise).releases(rounds), mechanism.delta)
        return math.log1p(spent) - math.log1p(epsilon)

    least, most = map(math.log, NOISE_RANGE)
    high = 0.0
    while excess(high) > 0:
        if (high := high + 1) > most:
            raise UserError(
                f"No noise keeps {rounds * mechanism.steps:,} steps within privacy.epsilon={epsilon:g} at "
                f"privacy.delta={mechanism.delta:g}. Raise either, or lower rounds."
            )
    low = high - 1 if high else least
    found = brentq(excess, low, high, xtol=TOLERANCE) + 2 * TOLERANCE if excess(low) > 0 else low
    while excess(found) > 0:  # the PRV accountant's grid makes its answers a little uneven
        found += 10 * TOLERANCE
    return with_noise(found)
