"""The FedWIN layer."""

from typing import Literal

import torch
from torch import Tensor

from fedwin.errors import UserError
from fedwin.nn import kernels
from fedwin.nn.base import JointPass, Norm2d
from fedwin.nn.conditioned import DomainConditionedNorm2d
from fedwin.nn.draws import Draws, Mix
from fedwin.nn.dsbn import DomainBatchNorm2d
from fedwin.nn.settings import DEFAULT_CONDITIONING, DEFAULT_WINDOW, Conditioning, Window
from fedwin.nn.statistics import EPS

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
            from fedwin.nn.kernels.cpu import layers

            if unseen.bank is None:
                return layers.both_views(x, images, mix, site, [unseen.weight, unseen.bias])
            return layers.both_views(x, images, mix, site, unseen.inference(unseen.bank, noise, site.current))
        for_site, for_unseen = (x, x) if len(x) == images else x.chunk(2)
        y_site = site(for_site)
        y_unseen, error = unseen.normalise(for_unseen, mix, noise, site.current)
        return torch.cat([y_site, y_unseen]), error

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, window={self.window}"
