"""WIN-WIN: one pass with mixed statistics, one with whole-map ones, and a loss on their disagreement."""

from torch import Tensor, nn

from fedwin.methods.win import Win
from fedwin.nn import set_mixing, win_win_loss
from fedwin.tasks import Criterion


class WinWin(Win):
    reads = (*Win.reads, "consistency", "consistency_on", "detach_plain")

    def loss(self, model: nn.Module, images: Tensor, criterion: Criterion) -> Tensor:
        """The WIN paper's Eq. 9 and 10."""
        keys = self.settings
        with self.disagreement(model, criterion) as divergence:
            mixed = model(images if criterion.second is None else criterion.second)
            set_mixing(model, False)
            try:
                plain = model(images)
            finally:
                set_mixing(model, True)
            return win_win_loss(mixed, plain, criterion, keys.consistency, keys.detach_plain, divergence)


METHOD = WinWin
PRINTED_NAME = "WIN-WIN"
