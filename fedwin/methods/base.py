"""What a method can change. The defaults are FedAvg's."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedwin.configs.bounds import within
from fedwin.configs.schema import MethodConfig
from fedwin.errors import UserError, raise_problems
from fedwin.nn import Window, convert, nt_xent, record_features, summarise
from fedwin.tasks import Criterion

# Each call starts a new pass over a site's unaugmented images.
Batches = Callable[[], Iterable[Tensor]]


class Method:
    """Subclass it and override what differs. `method.args` become the constructor's keywords."""

    single_image = True  # False if an unseen site needs many images before it can predict
    conditioned = False  # True if sites send summaries and get a bank
    needs_bank = False  # True if it cannot run without another site to draw on
    weighs_by_gap = False  # True if `shares` needs each site's generalisation gap

    def __init__(self, settings: MethodConfig) -> None:
        self.settings = settings

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        """Change the network's layers. `domains` is the number of sites in this client: 1 unless pooled."""
        return network

    def private(self, model: nn.Module) -> set[str]:
        """The names of the tensors that never leave a site."""
        return set()

    def kept(self, model: nn.Module) -> set[str]:
        """The names of the tensors of which a site keeps its own values from round to round."""
        return self.private(model)

    def prepare_site(self, model: nn.Module, batches: Batches) -> None:
        """Set a site's private tensors up, once, before it first trains."""

    def start_round(self, model: nn.Module) -> None:
        """Called when the model holds the server's weights and is about to train."""

    def start_site(self, model: nn.Module) -> None:
        """Called in training when the model has been turned to another site's DSBN and bank."""

    def loss(self, model: nn.Module, images: Tensor, criterion: Criterion) -> Tensor:
        return criterion(model(images))

    def summary(self, model: nn.Module, batches: Batches) -> dict[str, Tensor]:
        """If `conditioned`: each layer's summary of the site, from which the server makes the bank."""
        return summarise(model, batches())

    def site_view(self, model: nn.Module) -> nn.Module:
        """The model with which a training site predicts."""
        return model.eval()

    def unseen_view(self, model: nn.Module, batches: Batches) -> nn.Module:
        """The model with which an unseen site predicts. A method that adapts must return a copy."""
        return model.eval()

    def shares(self, last: dict[str, float], gaps: dict[str, float], progress: float) -> dict[str, float]:
        """If `weighs_by_gap`: each site's share of the average, from its last share and its gap."""
        return last

    def replace_norms(
        self, network: nn.Module, image_size: int, build: Callable[[Any, int], nn.Module]
    ) -> nn.Module:
        """Put `build(bn, stage)` in the place of each batch norm in the configured stages."""
        if self.settings.stages is not None:
            return convert(network, build, image_size=image_size, stages=self.settings.stages)
        return convert(network, build, image_size=image_size, keep_last=self.settings.keep_last)

    @property
    def window(self) -> Window | None:
        keys = self.settings.window
        if not keys.enabled:
            return None
        return Window(keys.region, keys.ratio, keys.alpha, keys.mix, keys.moments, keys.noise)

    @contextmanager
    def disagreement(
        self, model: nn.Module, criterion: Criterion
    ) -> Iterator[Callable[[Tensor, Tensor], Tensor]]:
        """The consistency loss of two views' logits, for the passes made inside: see `consistency_on`."""
        if self.settings.consistency_on == "logits":
            yield criterion.consistency
            return
        with record_features(model) as features:
            yield lambda logits, _: nt_xent(*torch.cat(features)[-2 * len(logits) :].chunk(2))


def number(name: str, value: object, least: float, most: float = math.inf) -> float:
    """Check the argument `method.args.<name>`."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise UserError(f"method.args.{name}={value} must be a number.")
    raise_problems("Invalid configuration", within(f"method.args.{name}", value, least, most))
    return value


def batch_norm_names(model: nn.Module) -> set[str]:
    """The names of all tensors of ordinary batch norm, found by type."""
    norms = ((path, module) for path, module in model.named_modules() if isinstance(module, nn.BatchNorm2d))
    return {f"{path}.{name}" for path, module in norms for name in module.state_dict()}
