"""Representation self-challenging (Huang et al., 2020): train without the features that help most.

The share `muted` of channels, or in half the steps of positions, with the largest gradient of the true
class's logit is set to zero. That is done to the share `challenged` of the batch whose true class loses
most by it. Where the classifier does not read the average of a map, as in a transformer, only channels
are muted.
"""

import math
from contextlib import ExitStack
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import linear

from fedwin.configs.schema import MethodConfig, RunConfig
from fedwin.methods.base import Method
from fedwin.models.parts import find_classifier, require_one_class
from fedwin.nn.base import evaluating
from fedwin.nn.structure import blank_images
from fedwin.tasks import Criterion

Share = Annotated[float, Field(ge=0, le=1)]
LEAST_LOSS = 1e-4  # of probability, for an image to be challenged


class Rsc(Method):
    dp_obstacle = "it ranks the images of a batch against each other", "group_norm"

    def __init__(self, settings: MethodConfig, muted: Share = 0.333, challenged: Share = 0.333) -> None:
        super().__init__(settings)
        self.muted, self.challenged = muted, challenged
        self._last_map: str | None = None

    def check(self, config: RunConfig, sites: int) -> None:
        super().check(config, sites)
        require_one_class(config, "mutes the evidence for an image's one class", "mixstyle")

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        self._last_map = averaged_map(network, blank_images(network, image_size).normal_())
        return network

    def loss(self, model: nn.Module, images: Tensor, criterion: Criterion) -> Tensor:
        maps: list[Tensor] = []

        def hook(head: nn.Linear, inputs: tuple[Tensor]) -> Tensor:
            by_position = torch.rand((), device=images.device) < 0.5
            last = maps[-1].flatten(2) if maps else inputs[0][..., None]
            return self.challenge(last, head, criterion.targets, by_position & bool(maps))

        with ExitStack() as hooks:
            if self._last_map:
                last = model.get_submodule(self._last_map)
                hooks.enter_context(last.register_forward_hook(lambda _, __, x: maps.append(x)))
            hooks.enter_context(find_classifier(model, "rsc")[1].register_forward_pre_hook(hook))
            return super().loss(model, images, criterion)

    def challenge(self, z: Tensor, head: nn.Linear, targets: Tensor, by_position: Tensor) -> Tensor:
        """What the classifier reads in place of the average of `z`, [N, C, positions]."""
        gradient = head.weight.detach()[targets]  # as the classifier is linear
        positions = _largest((z.detach() * gradient[..., None]).sum(1), self.muted)
        whole = z.mean(2)
        muted = torch.where(
            by_position, (z * ~positions[:, None]).mean(2), whole * ~_largest(gradient, self.muted)
        )
        before, after = (
            linear(features, head.weight, head.bias).detach().float().softmax(1).gather(1, targets[:, None])
            for features in (whole, muted)
        )
        chosen = _largest((before - after).T, self.challenged).T & (before - after > LEAST_LOSS)
        return torch.where(chosen, muted, whole)


def _largest(values: Tensor, share: float) -> Tensor:
    """True for that share of each row, rounded up."""
    ranks = values.argsort(dim=1, descending=True, stable=True).argsort(1)
    return ranks < math.ceil(share * values.shape[1])


def averaged_map(network: nn.Module, images: Tensor) -> str | None:
    """The last module whose output, of several positions, is averaged into the classifier's input."""
    means: dict[str, Tensor] = {}
    features: list[Tensor] = []

    def note(path: str, _: nn.Module, __: object, x: object) -> None:
        if isinstance(x, Tensor) and x.dim() > 3 and x[0, 0].numel() > 1:
            means[path] = x.flatten(2).mean(2)

    with evaluating(network), torch.no_grad(), ExitStack() as hooks:
        for path, module in network.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(note, path)))
        head = find_classifier(network, "rsc")[1]
        hooks.enter_context(head.register_forward_pre_hook(lambda _, x: features.append(x[0])))
        network(images)
    fitting = (path for path in reversed(means) if means[path].shape == features[-1].shape)
    return next((path for path in fitting if means[path].allclose(features[-1], 1e-3, 0)), None)


METHOD = Rsc
PRINTED_NAME = "RSC"
