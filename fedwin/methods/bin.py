"""Batch-instance normalisation (Nam and Kim, 2018): y = rho BN(x) + (1 - rho) IN(x), with a learnt rho.

Each channel's rho starts at 1 and is clipped to [0, 1]. It learns at ten times SGD's rate.
"""

import math

import torch
from torch import Tensor, nn

from fedwin.federation.rounds import Extras, SiteRound
from fedwin.methods.base import ON_BATCH_NORM, Method
from fedwin.models.parts import require_batch_norm
from fedwin.nn.blended import BlendedNorm
from fedwin.tasks import Criterion

GAIN = math.sqrt(10)  # of rho over its parameter: it enters both the gradient and the step


class BatchInstanceNorm(BlendedNorm):
    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__(channels, eps)
        self.opening = nn.Parameter(torch.zeros(channels))  # (1 - rho) / GAIN

    def standardiser(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        batch_mean, batch_var = self.batch_moments(mean, var)
        rho = 1 - GAIN * self.opening
        batch, own = rho * (batch_var + self.eps).rsqrt(), (1 - rho) * (var + self.eps).rsqrt()
        return batch + own, -batch * batch_mean - own * mean


class Bin(Method):
    dp_obstacle = ON_BATCH_NORM, "win"
    reads = ("keep_last", "stages", "gate")

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        require_batch_norm(network, "bin", "blends batch norm with instance norm", "method=instance_norm")
        return self.replace_norms(
            network, image_size, lambda bn, _: BatchInstanceNorm(bn.num_features, bn.eps)
        )

    def loss(self, model: nn.Module, images: Tensor, criterion: Criterion) -> Tensor:
        clip_gates(model)
        return super().loss(model, images, criterion)

    def contribute(self, model: nn.Module, site: SiteRound) -> Extras:
        clip_gates(model)
        return super().contribute(model, site)


@torch.no_grad()
def clip_gates(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, BatchInstanceNorm):
            layer.opening.clamp_(0, 1 / GAIN)


METHOD = Bin
PRINTED_NAME = "BIN"
