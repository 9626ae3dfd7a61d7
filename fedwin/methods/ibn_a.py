"""IBN-a (Pan et al., 2018): each block's first norm is half instance norm and half batch norm.

The last `method.keep_last` stages stay as they are.
"""

from typing import get_args

import torch
from torch import Tensor, nn

from fedwin.methods.base import ON_BATCH_NORM, Method
from fedwin.models.parts import children_of, require_batch_norm, residual_stages
from fedwin.nn import WindowNorm2d
from fedwin.nn.base import CHANNELS_LAST, AnyBatchNorm


class HalfInstanceNorm(nn.Module):
    """It starts from the values of the batch norm that it replaces."""

    def __init__(self, bn: AnyBatchNorm) -> None:
        super().__init__()
        self.sizes = [bn.num_features // 2, bn.num_features - bn.num_features // 2]
        self.instance = WindowNorm2d(self.sizes[0], window=None, eps=bn.eps)
        self.batch = next(kind for kind in get_args(AnyBatchNorm) if isinstance(bn, kind))(
            self.sizes[1], bn.eps
        )
        values = {name: tensor.split(self.sizes) for name, tensor in bn.state_dict().items() if tensor.dim()}
        for half, norm in enumerate((self.instance, self.batch)):
            norm.load_state_dict({name: parts[half] for name, parts in values.items()}, strict=False)

    def forward(self, x: Tensor) -> Tensor:
        first, second = (
            half.contiguous(memory_format=CHANNELS_LAST[x.ndim]) for half in x.split(self.sizes, 1)
        )
        return torch.cat([self.instance(first), self.batch(second)], 1)


class IbnA(Method):
    dp_obstacle = ON_BATCH_NORM, "win"
    reads = ("keep_last",)

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        require_batch_norm(network, "ibn_a", "pairs instance norm with batch norm", "method=instance_norm")
        for blocks in self.early_stages(residual_stages(network, image_size)):
            for block in blocks:
                first = children_of(block, AnyBatchNorm)[0]
                setattr(block, first, HalfInstanceNorm(getattr(block, first)))
        return network


METHOD = IbnA
PRINTED_NAME = "IBN-a"
