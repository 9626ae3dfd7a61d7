"""Checking what sites send, and averaging their weights."""

from collections.abc import Collection

import torch

from fedwin import __version__
from fedwin.federation.protocol import Description, Evaluation
from fedwin.federation.tensors import Tensors
from fedwin.release import compatible
from fedwin.tasks.metrics import LABELS, largest

LARGEST_STATISTIC = 1e30  # sums of such values still fit in float32
LARGEST_COUNT = 10**9


def average(weights: dict[str, Tensors], shares: dict[str, float]) -> Tensors:
    """The weighted mean, summed in float64 in the order of site names. Counters take their maximum."""
    names = sorted(weights)
    total = sum(shares[name] for name in names)
    fractions = [shares[name] / total if total else 1 / len(names) for name in names]
    result = {}
    for key, first in weights[names[0]].items():
        if first.is_floating_point():
            mean = torch.zeros_like(first, dtype=torch.float64)
            for name, fraction in zip(names, fractions, strict=True):
                mean.add_(weights[name][key], alpha=fraction)
            result[key] = mean.to(first.dtype)
        else:
            result[key] = torch.stack([weights[name][key] for name in names]).amax(0)
    return result


def description_problem(description: Description, sites: list[str]) -> str | None:
    if not compatible(description.version):
        return f"it runs fedwin {description.version!r}, and the server {__version__}"
    return None if sorted(description.sites) == sorted(sites) else "it describes another site"


def summaries_problem(summaries: Tensors, sites: list[str], shape: tuple[int, int]) -> str | None:
    for site, summary in summaries.items():
        if site not in sites:
            return "it sent a summary for a site that is not its own"
        if summary.shape != shape or summary.dtype != torch.float32:
            return f"its summary is {summary.dtype} {list(summary.shape)}, not float32 {list(shape)}"
        variance = (summary[2] + summary[3] ** 2 / 2).exp() + summary[1] ** 2
        if not (summary.abs().max() < LARGEST_STATISTIC and variance.max() < LARGEST_STATISTIC):
            return "its summary holds NaN or infinity"
        if (summary[[1, 3]] < 0).any():
            return "its summary holds a negative deviation"
    return None


def evaluation_problem(evaluation: Evaluation, sites: list[str], layers: Collection[str] = ()) -> str | None:
    if sorted(evaluation.sites) != sorted(sites):
        return "it sent scores for a site that is not its own"
    for site in evaluation.sites.values():
        if any(layer not in layers or not 0 <= value <= 1.001 for layer, value in site.own_weight.items()):
            return "it sent a DCN weight outside 0 to 1, or for an unknown layer"
        for scores in filter(None, (site.site, site.unseen)):
            values = [("", scores.score), *scores.metrics.items()]
            if not all(0 <= (value or 0) <= min(largest(name), LARGEST_COUNT) for name, value in values):
                return "it sent a score outside 0 to 1"
            if not 0 <= scores.images <= LARGEST_COUNT or abs(scores.loss or 0) > LARGEST_STATISTIC:
                return "it sent an impossible count or loss"
            if any(name.partition("/")[0] not in LABELS for name in scores.metrics):
                return "it sent an unknown metric"
        if site.tuning and (problem := site.tuning.problem()):
            return problem
    return None
