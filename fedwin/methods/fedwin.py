"""FedWIN: a private DSBN view for the site, and a window-mixed DCN view for unseen sites.

Its server's part, the bank and the episodes, is what `Method` does for any model with DCN layers.
"""

from pydantic import StrictBool
from torch import Tensor, nn

from fedwin.configs.schema import MethodConfig
from fedwin.errors import UserError
from fedwin.methods.base import LATE_STAGES, Batches, Method
from fedwin.nn import (
    Conditioning,
    FedWinNorm2d,
    WindowNorm2d,
    calibrate,
    conditioned_layers,
    find_stages,
    forward_views,
    private_names,
    set_view,
)
from fedwin.nn.base import BatchNorm
from fedwin.nn.gated import HIDDEN
from fedwin.nn.structure import STAGES
from fedwin.tasks import Criterion

UNNOISED = "its DSBN takes statistics over a batch, and its summaries of the images carry no noise"


class FedWin(Method):
    dp_obstacle = UNNOISED, "win_win"
    reads: tuple[str, ...] = ("keep_last", "stages", "early_win", "window", "dcn", "bank", "episodes")
    reads += ("objective", "consistency", "consistency_on", "detach_plain", "gate")

    def __init__(self, settings: MethodConfig, detach_site: StrictBool = False) -> None:
        """With `detach_site`, the consistency loss leaves the site view alone."""
        super().__init__(settings)
        self.detach_site = detach_site or settings.detach_plain

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        keys, stages = self.settings.dcn, find_stages(network, image_size)
        conditioning = Conditioning(
            standardise=keys.standardise,
            rescale=keys.rescale,
            scale_free=keys.scale_free,
            start_weight=keys.start_weight,
            bank_noise=keys.bank_noise,
            hidden=None if stages else HIDDEN,
        )
        first_late = max(stages.values(), default=STAGES - 1) + 1 - LATE_STAGES

        def build(bn: BatchNorm, stage: int) -> nn.Module:
            if self.settings.early_win and stage < first_late:
                return WindowNorm2d(bn.num_features, window=self.window, eps=bn.eps)
            return FedWinNorm2d(
                bn.num_features, window=self.window, conditioning=conditioning, domains=domains, eps=bn.eps
            )

        model = self.replace_norms(network, image_size, build)
        if not conditioned_layers(model):
            raise UserError(
                "These stages all get WIN alone, which leaves none for DSBN and DCN. "
                "Set method.early_win=false, or use method=win_win."
            )
        return model

    def stages_kept(self, network: nn.Module, image_size: int) -> int:
        """With `early_win`, WIN alone has all stages but the late ones, and DCN needs the first of those."""
        kept = super().stages_kept(network, image_size)
        return kept - 1 if kept == LATE_STAGES and self.settings.early_win else kept

    def private(self, model: nn.Module) -> set[str]:
        return private_names(model)

    def prepare_site(self, model: nn.Module, batches: Batches) -> None:
        """Start DSBN from the shared scale and shift, maybe pretrained, and the site's statistics."""
        for layer in conditioned_layers(model).values():
            layer.site.current.weight.data.copy_(layer.unseen.weight)
            layer.site.current.bias.data.copy_(layer.unseen.bias)
        calibrate(model, batches())

    def loss(self, model: nn.Module, images: Tensor, criterion: Criterion) -> Tensor:
        with self.disagreement(model, criterion) as divergence:
            site, unseen, regression = forward_views(model, images, criterion.second)
        loss = (criterion(site) + criterion(unseen)) / 2 + self.settings.dcn.regression * regression
        if self.settings.objective == "win_win":
            target = site.detach() if self.detach_site else site
            loss = loss + self.settings.consistency * divergence(unseen, target)
        return loss

    def site_view(self, model: nn.Module) -> nn.Module:
        set_view(model, "site")
        return model.eval()

    def unseen_view(self, model: nn.Module, batches: Batches) -> nn.Module:
        set_view(model, "unseen")
        return model.eval()


METHOD = FedWin
PRINTED_NAME = "FedWIN"
