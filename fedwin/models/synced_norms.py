"""Release 0.1.0 left a network's `SyncBatchNorm` layers as they were, and its runs and bundles hold them."""

from torch import Tensor, nn


class HiddenBatchNorm(nn.modules.batchnorm._BatchNorm):
    """What `SyncBatchNorm` does in one process, under a type that no method looks for."""

    def _check_input_dim(self, input: Tensor) -> None:
        """Any number of dimensions will do."""


def hide_synced_norms(network: nn.Module) -> None:
    for layer in network.modules():
        if type(layer) is nn.SyncBatchNorm:
            layer.__class__ = HiddenBatchNorm  # type: ignore[assignment]
