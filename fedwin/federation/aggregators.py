"""From the sites' contributions to their combination, which is all that a method's server rule sees."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from fedwin.federation.tensors import Tensors
from fedwin.turns import off_turn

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


def weighted_mean(contributions: dict[str, Contribution], shares: dict[str, float]) -> Combination:
    """The default aggregator."""
    sent = contributions.items()
    return Combination(
        weights=average({client: each.weights for client, each in sent}, shares),
        terms={
            name: average({client: each.terms[name] for client, each in sent}, shares)
            for name in next(iter(contributions.values())).terms
        },
        summaries={site: summary for _, each in sent for site, summary in each.summaries.items()},
        shares=shares,
        clients=sorted(contributions),
    )


@off_turn()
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
