"""FedWIN: a private DSBN view for the site, and a window-mixed DCN view for unseen sites."""

from torch import Tensor, nn

from fedwin.errors import UserError
from fedwin.methods.base import Batches, Method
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
from fedwin.tasks import Criterion

LATE_STAGES = 3  # with `method.early_win`, the stages before these get WIN alone


class FedWin(Method):
    conditioned = True

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        keys = self.settings.dcn
        conditioning = Conditioning(
            standardise=keys.standardise,
            rescale=keys.rescale,
            scale_free=keys.scale_free,
            start_weight=keys.start_weight,
            bank_noise=keys.bank_noise,
        )
        first_late = max(find_stages(network, image_size).values(), default=0) + 1 - LATE_STAGES

        def build(bn: nn.BatchNorm2d, stage: int) -> nn.Module:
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
            site, unseen, regression = forward_views(model, images)
        loss = (criterion(site) + criterion(unseen)) / 2 + self.settings.dcn.regression * regression
        if self.settings.objective == "win_win":
            target = site.detach() if self.settings.detach_plain else site
            loss = loss + self.settings.consistency * divergence(unseen, target)
        return loss

    def site_view(self, model: nn.Module) -> nn.Module:
        set_view(model, "site")
        return model.eval()

    def unseen_view(self, model: nn.Module, batches: Batches) -> nn.Module:
        set_view(model, "unseen")
        return model.eval()


METHOD = FedWin
