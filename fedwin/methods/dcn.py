"""DCN: FedWIN's two views, in early stages too, with no window or consistency loss.

Its settings, in `configs/method/dcn.yaml`, make it so. Pooled and with `bank=per_site` it is the paper's
form, whose bank is the sources' DSBN: in training (Algorithm 1), and so in prediction too.
"""

from torch import Tensor, nn

from fedwin.methods.base import Batches
from fedwin.methods.fedwin import FedWin
from fedwin.nn import bank_from_domains, conditioned_layers
from fedwin.nn.statistics import with_row


class Dcn(FedWin):
    can_do_without_bank = False

    def start_site(self, model: nn.Module) -> None:
        if self._draws_on_dsbn(model):
            bank_from_domains(model)

    def summary(self, model: nn.Module, batches: Batches) -> dict[str, Tensor]:
        summary = super().summary(model, batches)
        if self._draws_on_dsbn(model):
            for name, layer in conditioned_layers(model).items():
                dsbn = layer.site.current
                summary[name] = with_row(summary[name], dsbn.running_mean.cpu(), dsbn.running_var.cpu())
        return summary

    def _draws_on_dsbn(self, model: nn.Module) -> bool:
        pooled = any(len(layer.site.domains) > 1 for layer in conditioned_layers(model).values())
        return pooled and self.settings.bank == "per_site"


METHOD = Dcn
PRINTED_NAME = "DCN"
