"""SiloBN (Andreux et al., 2020): batch norm's statistics stay at the site; scale and shift are averaged.

An unseen site has no statistics until it estimates its own, as in AdaBN.
"""

from torch import nn

from fedwin.methods.adabn import AdaBn, estimate_statistics, mixed_batches
from fedwin.methods.base import ON_BATCH_NORM, Batches, batch_norm_names


class SiloBn(AdaBn):
    dp_obstacle = ON_BATCH_NORM, "group_norm"

    def private(self, model: nn.Module) -> set[str]:
        return batch_norm_names(model) - dict(model.named_parameters()).keys()

    def prepare_site(self, model: nn.Module, batches: Batches) -> None:
        estimate_statistics(model, mixed_batches(batches))


METHOD = SiloBn
PRINTED_NAME = "SiloBN"
