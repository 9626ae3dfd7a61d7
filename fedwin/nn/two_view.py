"""The FedWIN layer, and the pass that runs both of its views at once."""

from typing import Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fedwin.errors import UserError
from fedwin.nn import kernels
from fedwin.nn.base import (
    DEFAULT_CONDITIONING,
    DEFAULT_WINDOW,
    Conditioning,
    JointPass,
    Norm2d,
    Window,
    evaluating,
)
from fedwin.nn.dcn import DomainConditionedNorm2d
from fedwin.nn.draws import Draws, Mix
from fedwin.nn.dsbn import DomainBatchNorm2d
from fedwin.nn.statistics import EPS
from fedwin.nn.win import WindowNorm2d

View = Literal["site", "unseen"]


class FedWinNorm2d(Norm2d):
    """Two views of one map: `.site` is DSBN (DCN Eq. 2-4), and `.unseen` is DCN (Eq. 5-11).

    In training, the moments that DCN takes from an image are window-mixed (WIN Eq. 8). With `window=None`
    this is the DCN paper's training layer.
    """

    def __init__(
        self,
        channels: int,
        *,
        window: Window | None = DEFAULT_WINDOW,
        conditioning: Conditioning = DEFAULT_CONDITIONING,
        domains: int = 1,
        eps: float = EPS,
    ) -> None:
        super().__init__(channels, eps)
        self.window = window
        self.mixing = True
        self.draws = Draws()
        self.view: View = "site"
        self.joint: JointPass | None = None
        self.site = DomainBatchNorm2d(channels, domains, eps=eps)
        self.unseen = DomainConditionedNorm2d(channels, conditioning=conditioning, eps=eps)

    def forward(self, x: Tensor) -> Tensor:
        joint = self.joint
        if joint is None and self.view == "site":
            return self.finish(self.site(x))
        self.check(x)
        shared = joint is None or x.shape[0] == joint.shared_images
        images = x.shape[0] if shared else x.shape[0] // 2
        mix = None
        if self.training and self.mixing and self.window is not None:
            mix = self.draws.mix(self.window, images, x)
        noise = self.unseen.draw_noise(images, x)
        if joint is None:
            return self.finish(self.unseen.normalise(x, mix, noise, None)[0])
        if not shared and x.shape[0] % 2:
            raise UserError(f"A two-view layer got {x.shape[0]} maps, which do not split into two views.")
        y, error = self._both_views(x, images, mix, noise)
        if error is not None:
            joint.errors.append(error)
        return self.finish(y)

    def _both_views(
        self, x: Tensor, images: int, mix: Mix | None, noise: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        site, unseen = self.site, self.unseen
        if site.training and unseen.recorder is None and kernels.on_numba(x, unseen.weight, mix):
            from fedwin.nn.kernels import cpu

            if unseen.bank is None:
                return cpu.both_views(x, images, mix, site, [unseen.weight, unseen.bias])
            return cpu.both_views(x, images, mix, site, unseen.inference(unseen.bank, noise, site.current))
        for_site, for_unseen = (x, x) if len(x) == images else x.chunk(2)
        y_site = site(for_site)
        y_unseen, error = unseen.normalise(for_unseen, mix, noise, site.current)
        return torch.cat([y_site, y_unseen]), error

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, window={self.window}"


Layers = list[FedWinNorm2d | WindowNorm2d]

_stem_is_shared: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def forward_views(
    model: nn.Module, images: Tensor, for_unseen: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The site view's logits, the unseen view's, and DCN Eq. 9 + Eq. 12 averaged over layers.

    The views run as one batch of 2N, so an ordinary BN sees both and updates once. What comes before
    the first two-view or WIN layer runs once, unless some path goes round that layer, or the unseen view
    gets images of its own, `for_unseen`.
    """
    layers: Layers = [layer for layer in model.modules() if isinstance(layer, FedWinNorm2d | WindowNorm2d)]
    if not any(isinstance(layer, FedWinNorm2d) for layer in layers):
        raise UserError("This model has no two-view layer: call convert(model, 'fedwin') first.")
    if for_unseen is None and model not in _stem_is_shared:
        _stem_is_shared[model] = _can_share_stem(model, layers, images)
    if for_unseen is None and not _stem_is_shared[model]:
        for_unseen = images
    logits, errors = _joint_pass(model, layers, images, for_unseen)
    site, unseen = logits.chunk(2)
    return site, unseen, torch.stack(errors).mean() if errors else images.new_zeros(())


def _joint_pass(
    model: nn.Module, layers: Layers, images: Tensor, for_unseen: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """Without `for_unseen` the views share the stem."""
    joint = JointPass(len(images) if for_unseen is None else None)
    for layer in layers:
        layer.joint = joint
    try:
        return model(images if for_unseen is None else torch.cat([images, for_unseen])), joint.errors
    finally:
        for layer in layers:
            layer.joint = None


def _can_share_stem(model: nn.Module, layers: Layers, images: Tensor) -> bool:
    """Try it on two images of noise: a path round the first layer fails, or changes the result."""
    generator = torch.Generator().manual_seed(0)
    probe = torch.randn(2, *images.shape[1:], generator=generator).to(images)
    with evaluating(model), torch.no_grad():
        expected, _ = _joint_pass(model, layers, probe, probe)
        try:
            shared, _ = _joint_pass(model, layers, probe, None)
        except (RuntimeError, ValueError, AssertionError, IndexError):
            return False
    if shared.shape != expected.shape:
        return False
    return bool((shared - expected).abs().max() <= 0.01 * expected.abs().max())
