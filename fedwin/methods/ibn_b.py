"""IBN-b (Pan et al., 2018): instance norm in the stem, and after the addition that ends each early stage.

The last `method.keep_last` stages stay as they are.
"""

from torch import nn

from fedwin.errors import UserError
from fedwin.methods.base import ON_BATCH_NORM, Method
from fedwin.models.parts import children_of, require_batch_norm, residual_stages
from fedwin.nn import WindowNorm2d, convert
from fedwin.nn.base import AnyBatchNorm


class IbnB(Method):
    dp_obstacle = ON_BATCH_NORM, "win"
    reads = ("keep_last",)

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        require_batch_norm(network, "ibn_b", "pairs instance norm with batch norm", "method=instance_norm")
        for *_, block in self.early_stages(residual_stages(network, image_size)):
            activations = children_of(block, nn.ReLU)
            if len(activations) < 2:
                raise UserError(
                    "method=ibn_b needs blocks whose last ReLU is a module of its own, as in timm."
                )
            channels = getattr(block, children_of(block, AnyBatchNorm)[-1]).num_features
            setattr(block, activations[-1], nn.Sequential(WindowNorm2d(channels, window=None), nn.ReLU()))
        stem = next(module for module in network.modules() if isinstance(module, AnyBatchNorm))

        def build(bn: AnyBatchNorm, stage: int) -> nn.Module:
            return WindowNorm2d(bn.num_features, window=None, eps=bn.eps) if bn is stem else bn

        return convert(network, build, image_size=image_size, stages=[0])


METHOD = IbnB
PRINTED_NAME = "IBN-b"
