"""Episodes: each training site plays the unseen one, and its scores weigh and calibrate the probes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from fedwin.tasks.metrics import is_possible

HALF_SAY = 100  # a site of n images counts n / (n + HALF_SAY)
SOFTNESS = 0.03  # a probe that scores so much less gets 1/e of the weight
SCALES = np.geomspace(1 / 16, 16, 33)  # candidates for the factor on the weighed logits
FAMILIAR_DEVIATIONS = 2.33
OPTIMISM = 0.1  # by about so much, a network's validation score overstates its score at an unseen site
NETWORK_SOFTNESS, NETWORK_SHARES = 0.075, (0.1, 0.5)
LARGEST_LOG_DISTANCE = 30.0


@dataclass(frozen=True)
class Episode:
    """What a site says of one episode. A list is empty where too few images, or one class, would make it.

    Unless it was `left_out`, no other sites could stand in, and it scored its validation images.
    """

    images: int
    left_out: bool
    scores: list[float] = field(default_factory=list)  # of each probe or, once they are weighed, of them all
    losses: list[float] = field(default_factory=list)  # of the weighed probes, at each of `SCALES`
    log_distance: list[float] = field(default_factory=list)  # its mean and deviation

    def problem(self, scores: int, metric: str = "auc") -> str | None:
        """Why a server that asked for so many scores of this metric cannot use it."""
        sizes = ((self.scores, scores), (self.losses, len(SCALES)), (self.log_distance, 2))
        if any(len(values) not in (0, size) for values, size in sizes):
            return "its episode is not of the probes that were asked for"
        possible = (
            0 <= self.images <= 10**9
            and all(is_possible(metric, score) for score in self.scores)
            and all(0 <= loss < 1e30 for loss in self.losses)
            and all(abs(value) <= LARGEST_LOG_DISTANCE for value in self.log_distance)
            and min(self.log_distance[1:], default=0) >= 0
        )
        return None if possible else "its episode holds an impossible number"


def balanced_losses(logits: Tensor, groups: Tensor, findings: bool) -> list[float]:
    """The negative log-likelihood at each of `SCALES`, with every class counting the same."""
    shares = groups / groups.sum(0).clamp(min=1) / (groups.sum(0) > 0).sum()
    if findings:
        logits = torch.stack([torch.zeros_like(logits), logits], 2)
    return [-((scale * logits).log_softmax(-1).flatten(1) * shares).sum().item() for scale in SCALES]


def squared_losses(outputs: Tensor, numbers: Tensor, mean: Tensor) -> list[float]:
    """The mean squared error at each of `SCALES`, which stretch the `outputs` about the labels' `mean`."""
    return [(mean + scale * (outputs - mean) - numbers).square().mean().item() for scale in SCALES]


def log_spread(distances: Tensor) -> list[float]:
    """The mean and deviation of the log distances: all that a site says of them."""
    logs = distances.clamp(min=1e-6).log()
    return [logs.mean().item(), logs.std(correction=0).item()]


def mean_over(episodes: Sequence[Episode], part: str) -> np.ndarray | None:
    """The mean of their `scores`, `losses` or `log_distance`. If any site was left out, only those count."""
    stated = [episode for episode in episodes if getattr(episode, part) and episode.images]
    stated = [episode for episode in stated if episode.left_out] or stated
    if not stated:
        return None
    says = [episode.images / (episode.images + HALF_SAY) for episode in stated]
    return np.average([getattr(episode, part) for episode in stated], axis=0, weights=says)


def shares_of(scores: np.ndarray | None, probes: int) -> Tensor:
    """The probes' weights, which add up to 1. Without scores they are equal."""
    return (torch.from_numpy(np.zeros(probes) if scores is None else scores) / SOFTNESS).softmax(0)


def best_scale(episodes: Sequence[Episode]) -> float:
    losses = mean_over(episodes, "losses")
    return 1.0 if losses is None else float(SCALES[losses.argmin()])


def network_share(validation: float | None, episodes: Sequence[Episode]) -> float:
    """The network's weight beside the weighed probes: half, or less if it should do worse at a new site.

    It is never more, since only the probes were tried at sites that they had not seen.
    """
    scores = mean_over(episodes, "scores")
    if validation is None or scores is None:
        return NETWORK_SHARES[1]
    left_out = any(episode.left_out and episode.scores for episode in episodes)
    lead = validation - (OPTIMISM if left_out else 0) - scores[0]
    return float(np.clip(expit(lead / NETWORK_SOFTNESS), *NETWORK_SHARES))


def cut_off(episodes: Sequence[Episode]) -> float | None:
    """The distance beyond which an image is unfamiliar, if any site measured distances."""
    spread = mean_over(episodes, "log_distance")
    return None if spread is None else math.exp(spread[0] + FAMILIAR_DEVIATIONS * spread[1])
