"""Local context normalisation (Ortiz et al., 2020): moments over a window around each position, and a
group of channels.

A window that would cross the map's edge moves inside. Where it covers the map, this is group norm.
"""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from fedwin.configs.schema import MethodConfig
from fedwin.methods.base import Method
from fedwin.models.parts import require_batch_norm
from fedwin.nn.base import Norm2d
from fedwin.nn.blended import over_map


class LocalContextNorm(Norm2d):
    def __init__(self, channels: int, group: int, side: int, eps: float = 1e-5) -> None:
        super().__init__(channels, eps)
        self.groups, self.side = channels // math.gcd(channels, group), side
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        if max(x.shape[2:]) <= self.side:
            return self.finish(functional.group_norm(x, self.groups, self.weight, self.bias, self.eps))
        grouped = x.float().unflatten(1, (self.groups, -1))
        grouped = grouped - grouped.mean(tuple(range(2, grouped.dim())), keepdim=True)  # for precision
        mean = self._local_mean(grouped)
        var = (self._local_mean(grouped.square()) - mean.square()).clamp(min=0)
        y = ((grouped - mean) * (var + self.eps).rsqrt()).flatten(1, 2)
        y = torch.addcmul(over_map(self.bias[None], x), y, over_map(self.weight[None], x))
        return self.finish(y.to(x.dtype))

    def _local_mean(self, grouped: Tensor) -> Tensor:
        """By running sums along each axis, so the cost does not grow with the window."""
        mean = grouped.mean(2, keepdim=True)
        for axis, size in enumerate(grouped.shape[3:], 3):
            side = min(self.side, size)
            sums = torch.cat([torch.zeros_like(mean.narrow(axis, 0, 1)), mean.cumsum(axis)], axis)
            starts = (torch.arange(size, device=mean.device) - side // 2).clamp(0, size - side)
            mean = (sums.index_select(axis, starts + side) - sums.index_select(axis, starts)) / side
        return mean


class Lcn(Method):
    reads = ("keep_last", "stages", "gate")

    def __init__(
        self,
        settings: MethodConfig,
        group: Annotated[int, Field(ge=1)] = 2,
        side: Annotated[int, Field(ge=2)] = 227,
    ) -> None:
        super().__init__(settings)
        self.group, self.side = group, side  # in channels; in positions of each layer's map

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        require_batch_norm(network, "lcn", "replaces batch norm", "method=win")
        return self.replace_norms(
            network,
            image_size,
            lambda bn, _: LocalContextNorm(bn.num_features, self.group, self.side, bn.eps),
        )


METHOD = Lcn
PRINTED_NAME = "LCN"
