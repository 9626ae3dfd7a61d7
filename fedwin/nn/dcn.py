"""Domain-conditioned normalisation (DCN)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedwin.errors import UserError
from fedwin.nn import kernels
from fedwin.nn.autoencoders import Rescaler, Standardiser
from fedwin.nn.base import DEFAULT_CONDITIONING, Conditioning, Norm2d, without_autocast
from fedwin.nn.draws import Draws, Mix
from fedwin.nn.dsbn import DomainValues
from fedwin.nn.kernels.reference import Inference, infer
from fedwin.nn.statistics import EPS


class Conditioned(NamedTuple):
    """What a layer made of each image, all [N, C]: its own moments, and w and Eq. 8 averaged over rows."""

    mean: Tensor
    var: Tensor
    weight: Tensor
    distance: Tensor


class DomainConditionedNorm2d(Norm2d):
    """Normalises each image by statistics inferred from its own moments and a bank (DCN Eq. 5-11).

    The bank is [rows, 2, C] (mean, variance), and then this layer's shared scale and shift are rescaled;
    or [rows, 4, C] (mean, variance, scale, shift), the paper's form. Without one it is instance norm.
    """

    bank: Tensor | None

    def __init__(
        self, channels: int, *, conditioning: Conditioning = DEFAULT_CONDITIONING, eps: float = EPS
    ) -> None:
        super().__init__(channels, eps)
        self.conditioning = conditioning
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.standardiser = Standardiser(channels, conditioning, eps)
        self.rescaler = Rescaler(channels, conditioning, eps)
        self.draws = Draws()
        self.recorder: Callable[[Conditioned], None] | None = None
        self.register_buffer("bank", None, persistent=False)

    def check_bank(self, bank: Tensor, name: str = "DomainConditionedNorm2d") -> None:
        """Refuse a bank of the wrong shape."""
        channels = self.num_features
        if bank.shape[1:] not in ((2, channels), (4, channels)) or not bank.shape[0]:
            raise UserError(
                f"The bank of {name} must be [rows, 2 or 4, {channels}] with at least one row, "
                f"not {list(bank.shape)}."
            )

    def draw_noise(self, images: int, x: Tensor) -> Tensor | None:
        """This step's shift of the bank, [2, N, C], if there is one."""
        if self.training and self.conditioning.bank_noise and self.bank is not None:
            return self.draws.shift(self.conditioning.bank_noise, images, x)
        return None

    def inference(self, bank: Tensor, noise: Tensor | None, target: DomainValues | None) -> Inference:
        """This layer's tensors, as the kernels take them."""
        return Inference(
            bank,
            noise,
            [self.weight, self.bias] if bank.shape[1] == 2 else [],
            self.standardiser,
            self.rescaler,
            [] if target is None else [target.running_mean, target.running_var, target.weight, target.bias],
            self.conditioning.scale_free,
            self.eps,
        )

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        return self.finish(self.normalise(x, None, self.draw_noise(x.shape[0], x), None)[0])

    def normalise(
        self,
        x: Tensor,
        mix: Mix | None,
        noise: Tensor | None,
        target: DomainValues | None,
    ) -> tuple[Tensor, Tensor | None]:
        """The normalised map and, given a target and a bank, Eq. 9 + Eq. 12 towards that target."""
        if self.bank is None and self.recorder is None:
            return kernels.window_norm(x, self.weight, self.bias, mix, self.eps), None
        if self.bank is not None and kernels.on_numba(x, self.weight, mix):
            from fedwin.nn.kernels import cpu

            inference = self.inference(self.bank, noise, target)
            y, error, observed = cpu.unseen_view(x, mix, inference, self.recorder is not None)
            if self.recorder is not None:
                self.recorder(Conditioned(*observed))
            return y, error
        mean, var = kernels.moments(x, mix)
        if self.bank is None:
            if self.recorder is not None:
                ones = torch.ones_like(mean)
                self.recorder(Conditioned(mean.detach(), var.detach(), ones, torch.zeros_like(mean)))
            return kernels.normalise(x, mean, var, self.weight, self.bias, self.eps), None
        with without_autocast(x.device.type):
            used = infer(mean, var, self.inference(self.bank, noise, target))
        if self.recorder is not None:
            self.recorder(Conditioned(mean.detach(), var.detach(), used.weight, used.distance.mean(1)))
        return kernels.normalise(x, used.mean, used.var, used.scale, used.shift, self.eps), used.error
