"""DCN: FedWIN's two views, in early stages too, with no window or consistency loss.

Its settings, in `configs/method/dcn.yaml`, make it so.
"""

from torch import nn

from fedwin.methods.fedwin import FedWin
from fedwin.nn import bank_from_domains


class Dcn(FedWin):
    needs_bank = True

    def start_site(self, model: nn.Module) -> None:
        """Pooled, this is the paper's Algorithm 1: the meta-sources are the other sites' live DSBN."""
        bank_from_domains(model, apart=self.settings.bank == "per_site")


METHOD = Dcn
