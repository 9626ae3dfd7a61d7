"""CrossNorm and SelfNorm (Tang et al., 2021), as its authors place them in ResNet-50.

CrossNorm gives each training image another's channel means and deviations, in a share of the batches.
Federated, the other is of the same site. SelfNorm follows each block's addition:
y = x sigmoid(BN(w_1 mean(x) + w_2 deviation(x))).
"""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from fedwin.configs.schema import MethodConfig
from fedwin.errors import UserError
from fedwin.methods.base import MIXES_STYLES, Method
from fedwin.models.parts import children_of, require_batch_norm, residual_stages
from fedwin.nn.base import AnyBatchNorm
from fedwin.nn.blended import over_map, own_moments

EPS = 1e-5


class SelfNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.empty(2, channels).uniform_(-1, 1) / math.sqrt(2))
        self.norm = nn.BatchNorm1d(channels)

    def forward(self, x: Tensor) -> Tensor:
        mean, var = own_moments(x)
        gate = self.norm(self.weights[0] * mean + self.weights[1] * (var + EPS).sqrt()).sigmoid()
        return x * over_map(gate, x).to(x.dtype)


def cross_norm(x: Tensor, partners: Tensor) -> Tensor:
    mean, var = own_moments(x)
    scale = ((var[partners] + EPS) / (var + EPS)).sqrt()
    return torch.addcmul(over_map(mean[partners] - mean * scale, x), x, over_map(scale, x))


class Cnsn(Method):
    dp_obstacle = MIXES_STYLES, "win"

    def __init__(
        self, settings: MethodConfig, probability: Annotated[float, Field(ge=0, le=1)] = 0.5
    ) -> None:
        super().__init__(settings)
        self.probability = probability

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        require_batch_norm(network, "cnsn", "is built for residual blocks with batch norm", "method=mixstyle")
        for block in (block for blocks in residual_stages(network, image_size) for block in blocks):
            activations = children_of(block, nn.ReLU)
            if len(activations) < 2:
                raise UserError(
                    "method=cnsn needs blocks whose last ReLU is a module of its own, as in timm's ResNets. "
                    "The nearest that does not is method=mixstyle."
                )
            channels = [bn for bn in block.children() if isinstance(bn, AnyBatchNorm)][-1].num_features
            setattr(block, activations[-1], nn.Sequential(SelfNorm(channels), nn.ReLU()))
        network.register_forward_pre_hook(self._cross)
        return network

    def _cross(self, network: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (x,) = inputs
        if not network.training:
            return x
        crosses = torch.rand((), device=x.device) < self.probability
        return torch.where(crosses, cross_norm(x, torch.rand(len(x), device=x.device).argsort()), x)


METHOD = Cnsn
PRINTED_NAME = "CNSN"
