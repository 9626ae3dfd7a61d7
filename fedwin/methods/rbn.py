"""Representative batch norm (Gao et al., 2021): each image's own mean calibrates batch norm, twice.

z = BN(x + w_m mean(x)), and y = z sigmoid(w_v mean(z) + w_b), before the affine step.
"""

import torch
from torch import Tensor, nn

from fedwin.methods.base import ON_BATCH_NORM, Method
from fedwin.models.parts import require_batch_norm
from fedwin.nn.blended import BlendedNorm


class RepresentativeNorm(BlendedNorm):
    per_image = False  # a map's mean is all that it needs

    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__(channels, eps)
        self.centring = nn.Parameter(torch.zeros(channels))  # w_m
        self.scaling = nn.Parameter(torch.zeros(channels))  # w_v
        self.scaling_bias = nn.Parameter(torch.ones(channels))  # w_b

    def standardiser(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        added = self.centring * mean
        batch_mean, batch_var = self.batch_moments(mean + added, var)
        a = (batch_var + self.eps).rsqrt()
        b = (added - batch_mean) * a
        gate = (self.scaling * (a * mean + b) + self.scaling_bias).sigmoid()
        return a * gate, b * gate


class Rbn(Method):
    dp_obstacle = ON_BATCH_NORM, "group_norm"
    reads = ("keep_last", "stages", "gate")

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        require_batch_norm(network, "rbn", "calibrates batch norm", "method=fedavg")
        return self.replace_norms(
            network, image_size, lambda bn, _: RepresentativeNorm(bn.num_features, bn.eps)
        )


METHOD = Rbn
PRINTED_NAME = "RBN"
