"""Window Normalization in place of batch norm; instance norm when predicting."""

from torch import nn

from fedwin.methods.base import Method
from fedwin.nn import WindowNorm2d


class Win(Method):
    reads: tuple[str, ...] = ("keep_last", "stages", "window", "gate", "affine")

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        return self.replace_norms(
            network,
            image_size,
            lambda bn, stage: WindowNorm2d(
                bn.num_features, window=self.window, eps=bn.eps, affine=self.settings.affine
            ),
        )


METHOD = Win
PRINTED_NAME = "WIN"
