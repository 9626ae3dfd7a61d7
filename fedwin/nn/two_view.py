"""The FedWIN layer."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from fedwin.nn.base import Norm2d
from fedwin.nn.conditioned import DomainConditionedNorm2d
from fedwin.nn.draws import Draws
from fedwin.nn.dsbn import DomainBatchNorm2d
from fedwin.nn.settings import DEFAULT_CONDITIONING, DEFAULT_WINDOW, Conditioning, Window
from fedwin.nn.statistics import EPS

View = Literal["site", "unseen"]


@dataclass
class JointPass:
    """One forward pass of both views: the site's in the first half of a batch, the unseen in the second.

    A layer that gets only `shared_images` rows is where the views part: it gives those rows to both.
    """

    shared_images: int | None
    errors: list[Tensor] = field(default_factory=list)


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
        for_site, for_unseen = (x, x) if shared else x.chunk(2)
        site = self.site(for_site)
        unseen, error = self.unseen.normalise(for_unseen, mix, noise, self.site.current)
        if error is not None:
            joint.errors.append(error)
        return self.finish(torch.cat([site, unseen]))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, window={self.window}"
