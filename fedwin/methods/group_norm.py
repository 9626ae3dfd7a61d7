"""Group normalisation (Wu and He, 2018) in place of batch norm."""

from typing import Annotated

from pydantic import Field
from torch import nn

from fedwin.configs.schema import MethodConfig
from fedwin.methods.base import Method
from fedwin.models.parts import require_batch_norm
from fedwin.nn.base import BatchNorm
from fedwin.nn.structure import replaceable_norms

LEAST_GROUP = 4  # channels; 32 groups of a narrow layer would be instance norm


class GroupNorm(Method):
    reads = ("keep_last", "stages")

    def __init__(self, settings: MethodConfig, groups: Annotated[float, Field(ge=1)] = 32) -> None:
        super().__init__(settings)
        self.groups = int(groups)

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        if not replaceable_norms(network):
            nearest = "method=fedavg, since layer norm does not depend on the batch either"
            require_batch_norm(network, "group_norm", "replaces batch norm", nearest)

        def build(bn: BatchNorm, stage: int) -> nn.Module:
            most = max(min(self.groups, bn.num_features // LEAST_GROUP), 1)
            groups = max(count for count in range(1, most + 1) if bn.num_features % count == 0)
            return nn.GroupNorm(groups, bn.num_features, bn.eps)

        return self.replace_norms(network, image_size, build)


METHOD = GroupNorm
PRINTED_NAME = "GN"
