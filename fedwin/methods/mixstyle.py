"""MixStyle (Zhou et al., 2021): in training, images swap part of their style after each early stage.

Federated, it can mix only within one site. The last `method.keep_last` stages get none. In a network
without batch norm it mixes the patches that enter each block of the other stages.
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from fedwin.configs.schema import MethodConfig
from fedwin.methods.base import MIXES_STYLES, Method
from fedwin.models.parts import residual_stages
from fedwin.nn.structure import STAGES, find_blocks, replaceable_norms

EPS = 1e-6


class MixStyle(Method):
    dp_obstacle = MIXES_STYLES, "win"
    reads = ("keep_last",)

    def __init__(
        self,
        settings: MethodConfig,
        probability: Annotated[float, Field(ge=0, le=1)] = 0.5,
        alpha: Annotated[float, Field(ge=0.001)] = 0.1,
    ) -> None:
        super().__init__(settings)
        self.probability = probability
        self.alpha = float(alpha)

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        if not replaceable_norms(network) and (found := find_blocks(network, image_size)):
            for early in (one for one in found if one.stage in self.early_stages(range(STAGES))):
                mixer = nn.Identity()
                mixer.register_forward_hook(self._mix)
                early.prepend("mixer", mixer)
            return network
        for *_, block in self.early_stages(residual_stages(network, image_size)):
            block.register_forward_hook(self._mix)
        return network

    def _mix(self, block: nn.Module, inputs: object, x: Tensor) -> Tensor:
        if not block.training:
            return x
        mixes = torch.rand((), device=x.device) < self.probability
        if x.is_cpu and not mixes:  # a GPU must not be asked, so there each image keeps all its own style
            return x
        alpha = torch.full((len(x), *[1] * (x.ndim - 1)), self.alpha, device=x.device)
        share = torch.distributions.Beta(alpha, alpha, validate_args=False).sample()
        return mix_style(
            x, torch.where(mixes, share, 1).to(x.dtype), torch.rand(len(x), device=x.device).argsort()
        )


def mix_style(x: Tensor, share: Tensor, partners: Tensor) -> Tensor:
    """Give each image `share` of its own mean and deviation, and the rest of its partner's."""
    var, mean = torch.var_mean(x.detach(), tuple(range(2, x.ndim)), keepdim=True)
    deviation = (var + EPS).sqrt()
    scale = deviation[partners].lerp(deviation, share) / deviation
    return torch.addcmul(mean[partners].lerp(mean, share) - mean * scale, x, scale)


METHOD = MixStyle
PRINTED_NAME = "MixStyle"
