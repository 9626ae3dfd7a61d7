"""WIN-WIN: one pass with mixed statistics, one with whole-map ones, and a loss on their disagreement."""

from torch import Tensor, nn

from fedwin.methods.win import Win
from fedwin.nn import set_mixing
from fedwin.tasks import Criterion


class WinWin(Win):
    def loss(self, model: nn.Module, images: Tensor, criterion: Criterion) -> Tensor:
        """The WIN paper's Eq. 9 and 10."""
        mixed = model(images)
        set_mixing(model, False)
        try:
            plain = model(images)
        finally:
            set_mixing(model, True)
        target = plain.detach() if self.settings.detach_plain else plain
        disagreement = criterion.consistency(mixed, target)
        return (criterion(mixed) + criterion(plain)) / 2 + self.settings.consistency * disagreement


METHOD = WinWin
