"""Switchable normalisation (Luo et al., 2019): learnt mixtures of instance, layer and batch moments.

The means and the variances each have three softmax weights a layer, which start equal.
"""

import torch
from torch import Tensor, nn

from fedwin.methods.base import ON_BATCH_NORM, Method
from fedwin.models.parts import require_batch_norm
from fedwin.nn.blended import BlendedNorm, joined_moments


class SwitchableNorm(BlendedNorm):
    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__(channels, eps)
        self.switches = nn.Parameter(torch.ones(2, 3))  # (mean, variance) x (instance, layer, batch)

    def standardiser(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        choices = zip((mean, var), joined_moments(mean, var, 1), self.batch_moments(mean, var), strict=True)
        mean, var = (
            shares[0] * own + shares[1] * layer + shares[2] * batch
            for shares, (own, layer, batch) in zip(self.switches.softmax(1), choices, strict=True)
        )
        scale = (var + self.eps).rsqrt()
        return scale, -mean * scale


class Sn(Method):
    dp_obstacle = ON_BATCH_NORM, "group_norm"
    reads = ("keep_last", "stages", "gate")

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        require_batch_norm(network, "sn", "blends batch norm with two others", "method=instance_norm")
        return self.replace_norms(network, image_size, lambda bn, _: SwitchableNorm(bn.num_features, bn.eps))


METHOD = Sn
PRINTED_NAME = "SN"
