"""Group normalisation (Wu and He, 2018) in place of batch norm."""

from torch import nn

from fedwin.configs.schema import MethodConfig
from fedwin.methods.base import Method, number

LEAST_GROUP = 4  # channels; 32 groups of a narrow layer would be instance norm


class GroupNorm(Method):
    def __init__(self, settings: MethodConfig, groups: int = 32) -> None:
        super().__init__(settings)
        self.groups = int(number("groups", groups, 1))

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        def build(bn: nn.BatchNorm2d, stage: int) -> nn.Module:
            most = max(min(self.groups, bn.num_features // LEAST_GROUP), 1)
            groups = max(count for count in range(1, most + 1) if bn.num_features % count == 0)
            return nn.GroupNorm(groups, bn.num_features, bn.eps)

        return self.replace_norms(network, image_size, build)


METHOD = GroupNorm
