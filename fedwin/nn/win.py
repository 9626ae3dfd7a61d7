"""Window normalisation (WIN)."""

import torch
from torch import Tensor, nn

from fedwin.nn import kernels
from fedwin.nn.base import DEFAULT_WINDOW, JointPass, Norm2d, Window
from fedwin.nn.draws import Draws
from fedwin.nn.statistics import EPS


class WindowNorm2d(Norm2d):
    """Instance norm whose moments are mixed, in training, with those of a random region (WIN Eq. 5-8).

    `mean = lambda * region mean + (1 - lambda) * map mean`, and the same for the variance. In eval mode,
    or with `window=None`, it is plain instance norm. In `forward_views` its two views are WIN-WIN's two
    passes: the site's is unmixed, and the unseen one mixed.
    """

    def __init__(
        self, channels: int, *, window: Window | None = DEFAULT_WINDOW, eps: float = EPS, affine: bool = True
    ) -> None:
        super().__init__(channels, eps)
        self.window = window
        self.mixing = True
        self.draws = Draws()
        self.joint: JointPass | None = None
        self.weight = nn.Parameter(torch.ones(channels)) if affine else None
        self.bias = nn.Parameter(torch.zeros(channels)) if affine else None

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        if self.joint is not None and len(x) == self.joint.shared_images:
            x = torch.cat([x, x])
        mix = None
        if self.training and self.mixing and self.window is not None:
            mix = self.draws.mix(self.window, len(x) if self.joint is None else len(x) // 2, x)
            if self.joint is not None:
                mix = mix.after_unmixed()
        weight, bias = self.weight, self.bias
        scale = x.new_ones(self.num_features) if weight is None else weight
        shift = x.new_zeros(self.num_features) if bias is None else bias
        return self.finish(kernels.window_norm(x, scale, shift, mix, self.eps))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, window={self.window}"
