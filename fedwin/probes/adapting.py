"""Moving solved probes towards a few labelled images of one site. The result is still one linear map."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from fedwin.probes.solving import Probes

RIDGE = 0.3  # times the images' mean squared length
POOLING = 0.3  # a channel's variance gets so much of the mean of its probe's, as few images estimate it badly
MARGIN = 8.0  # the lead in logits that the site's own map aims to give an image's class


def moved(
    probes: Probes, features: Tensor, groups: Tensor, widths: list[int], steps: list[float]
) -> list[Probes]:
    """Return the probes at each of `steps`: without the site's offset at 0, and the site's own map at 1.

    `groups` are those of `groups_of`. A finding stays as it is unless it has images of both kinds.
    """
    if probes.centre is not None:
        features = functional.normalize(features - probes.centre)
    old = torch.cat([probes.weight, probes.bias[:, None]], 1)
    if groups.shape[1] == len(old):
        maps = _moved_classes(old, features, groups.to(features), widths, steps)
    else:
        pairs = zip(functional.pad(old[:, None], (0, 0, 1, 0)), groups.to(features).split(2, 1), strict=True)
        both = torch.stack([_moved_classes(pair, features, own, widths, steps) for pair, own in pairs], 1)
        maps = both[:, :, 1] - both[:, :, 0]
    return [replace(probes, weight=each[:, :-1], bias=each[:, -1]) for each in maps]


def _moved_classes(
    old: Tensor, features: Tensor, groups: Tensor, widths: list[int], steps: list[float]
) -> Tensor:
    """Return [steps, classes, features + 1] for the map `old`, whose last column is the bias.

    A class without images keeps its old direction, and its mean distance from the best of the other classes.
    """
    seen, labelled = groups.sum(0) > 0, groups.sum(1) > 0
    if seen.sum() < 2:
        return old.expand(len(steps), -1, -1)
    features, groups = features[labelled], groups[labelled][:, seen]
    inputs = functional.pad(features, (0, 1), value=1)
    shares = (groups / groups.sum(0)).mean(1)  # every class counts the same

    def behind(linear: Tensor) -> Tensor:
        logits = inputs @ linear.T
        return shares @ (logits[:, seen].amax(1, keepdim=True) - logits[:, ~seen])

    # Probes that made no mistake in training are so loud that no step would outweigh them.
    logits = (inputs - shares @ inputs) @ old.T
    old = old / (shares @ (logits.amax(1) - logits.amin(1)) / MARGIN).clamp(min=1)
    centred, own = old.clone(), torch.zeros_like(old)
    centred[:, -1] -= old @ (shares @ inputs)
    own[seen] = _own_map(features, groups, shares, widths)
    maps = torch.stack([centred.lerp(own, step) for step in steps])
    for step, linear in zip(steps, maps, strict=True):
        linear[~seen, -1] += behind(linear) - (1 - step) * behind(old)
    return maps


def _own_map(features: Tensor, groups: Tensor, shares: Tensor, widths: list[int]) -> Tensor:
    """Ridge regression of the classes on standardised features, solved in the space of the images."""
    centre, means = shares @ features, (groups / groups.sum(0)).T @ features
    variances = (features - groups @ means).square().mean(0).split(widths)
    deviation = torch.cat([each + POOLING * each.mean() + 1e-8 for each in variances]).sqrt()
    roots = shares.sqrt()[:, None]
    scaled = roots * (features - centre) / deviation
    gram = scaled @ scaled.T
    ridge = (RIDGE * gram.diagonal().mean() + 1e-8) * torch.eye(len(gram))
    weight = (
        MARGIN * torch.linalg.solve(gram + ridge, roots * (groups - shares @ groups)).T @ scaled / deviation
    )
    return torch.cat([weight, -(weight @ centre)[:, None]], 1)
