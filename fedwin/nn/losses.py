"""The WIN-WIN objective."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


def symmetric_kl(logits_a: Tensor, logits_b: Tensor) -> Tensor:
    """WIN Eq. 9: half the sum of both KL divergences. Classes are dimension 1; the rest is averaged."""
    log_a, log_b = _log_probabilities(logits_a), _log_probabilities(logits_b)
    return ((log_a.exp() - log_b.exp()) * (log_a - log_b)).sum(1).mean() / 2


def nt_xent(features_a: Tensor, features_b: Tensor, *, temperature: float = 0.5) -> Tensor:
    """SimCLR's loss on two views' features, [N, D]: each must pick its own image among all the others."""
    unit = functional.normalize(torch.cat([features_a, features_b]).float(), dim=1)
    itself = torch.eye(len(unit), dtype=torch.bool, device=unit.device)
    likeness = (unit @ unit.T / temperature).masked_fill(itself, -torch.inf)
    return functional.cross_entropy(
        likeness, torch.arange(len(unit), device=unit.device).roll(len(features_a))
    )


def _log_probabilities(logits: Tensor) -> Tensor:
    return (logits.float() if logits.element_size() < 4 else logits).log_softmax(1)


def win_win_loss(
    mixed_logits: Tensor,
    plain_logits: Tensor,
    criterion: Callable[[Tensor], Tensor],
    weight: float = 1.0,
    detach_plain: bool = False,
    divergence: Callable[[Tensor, Tensor], Tensor] = symmetric_kl,
) -> Tensor:
    """The mean of both passes' task losses (WIN Eq. 10) plus `weight` times their divergence (Eq. 9).

    With `detach_plain`, no gradient flows through the plain pass.
    """
    if detach_plain:
        plain_logits = plain_logits.detach()
    task = (criterion(mixed_logits) + criterion(plain_logits)) / 2
    return task + weight * divergence(mixed_logits, plain_logits)
