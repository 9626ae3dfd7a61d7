"""From the sites' contributions to their combination, which is all that a method's server rule sees."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import torch

from fedwin.configs.schema import AggregationConfig
from fedwin.federation.tensors import Tensors

Terms = dict[str, Tensors]


@dataclass(frozen=True)
class Contribution:
    """What a client sends after training. `weights`, and each of `terms`, is its term of a weighted sum."""

    weights: Tensors
    terms: Terms = field(default_factory=dict)
    summaries: Tensors = field(default_factory=dict)  # by site; the bank sums the rows that they imply


@dataclass(frozen=True, kw_only=True)
class Combination(Contribution):
    shares: dict[str, float]  # of every training client, absent ones included
    clients: list[str]  # those that contributed


Aggregator = Callable[[dict[str, Contribution], dict[str, float]], Combination]


def aggregator_of(keys: AggregationConfig) -> Aggregator:
    if keys.rule == "mean":
        return partial(weighted_mean, max_share=keys.max_share)
    return partial(trimmed_mean, trim=0.5 if keys.rule == "median" else keys.trim)


def weighted_mean(
    contributions: dict[str, Contribution], shares: dict[str, float], max_share: float | None = None
) -> Combination:
    """The default aggregator."""
    present = capped({client: shares[client] for client in sorted(contributions)}, max_share)
    return _combined(contributions, shares, partial(average, shares=present))


def trimmed_mean(
    contributions: dict[str, Contribution], shares: dict[str, float], trim: float
) -> Combination:
    """Each number's mean over sites, less the share `trim` at either end. 0.5 gives the median."""
    sites = len(contributions)
    cut = min(max(math.floor(trim * sites + 1e-9), 1), (sites - 1) // 2)
    return _combined(contributions, shares, partial(middle, cut=cut))


def _combined(
    contributions: dict[str, Contribution],
    shares: dict[str, float],
    combine: Callable[[dict[str, Tensors]], Tensors],
) -> Combination:
    sent = contributions.items()
    return Combination(
        weights=combine({client: each.weights for client, each in sent}),
        terms={
            name: combine({client: each.terms[name] for client, each in sent})
            for name in next(iter(contributions.values())).terms
        },
        summaries={site: summary for _, each in sent for site, summary in each.summaries.items()},
        shares=shares,
        clients=sorted(contributions),
    )


def capped(shares: dict[str, float], most: float | None) -> dict[str, float]:
    """The largest shares cut to one height, where each is `most` of the total. Others stay as they are.

    Where too few sites are present for that, all weigh the same.
    """
    if most is None or max(shares.values()) <= most * sum(shares.values()):
        return shares
    ordered = sorted(shares.values(), reverse=True)
    for cut in range(1, len(ordered)):
        if cut * most < 1 and (height := most * sum(ordered[cut:]) / (1 - cut * most)) >= ordered[cut] > 0:
            return {client: min(share, height) for client, share in shares.items()}
    return dict.fromkeys(shares, 1.0)


def update_norm(weights: Tensors, start: Tensors, model: torch.nn.Module) -> float:
    """The norm of the change in the model's parameters. Running statistics can be of any size."""
    names = dict(model.named_parameters()).keys() & weights.keys()
    return norm(weights[name] - start[name] for name in sorted(names))


def norm(tensors: Iterable[torch.Tensor]) -> float:
    return math.hypot(*(torch.linalg.vector_norm(tensor.float()).item() for tensor in tensors))


def shortened(contribution: Contribution, start: Tensors, factor: float) -> Contribution:
    """It goes only `factor` of the way from `start`, in its running statistics and its terms too."""
    weights = {
        name: start[name].lerp(tensor, factor) if tensor.is_floating_point() else tensor
        for name, tensor in contribution.weights.items()
    }
    terms = {
        term: {
            name: tensor * factor if tensor.is_floating_point() else tensor for name, tensor in part.items()
        }
        for term, part in contribution.terms.items()
    }
    return Contribution(weights, terms, contribution.summaries)


def middle(weights: dict[str, Tensors], cut: int) -> Tensors:
    """Each number's mean over sites, less its `cut` smallest and largest values."""
    result = {}
    for key, first in next(iter(weights.values())).items():
        kept = (
            torch.stack([each[key] for each in weights.values()], -1).sort().values[..., cut : -cut or None]
        )
        floating = first.is_floating_point()
        result[key] = kept.mean(-1, dtype=torch.float64).to(first.dtype) if floating else kept.amax(-1)
    return result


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
