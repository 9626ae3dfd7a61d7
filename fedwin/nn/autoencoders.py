"""DCN's two auto-encoders.

A dense layer is one matrix [inputs + 1, outputs] whose last row is the bias: on a small network the
optimiser's time goes by the number of tensors. No gradient flows into what an auto-encoder reads.
"""

import math

import torch
from torch import Tensor, nn

from fedwin.nn.base import DEFAULT_CONDITIONING, Conditioning
from fedwin.nn.statistics import EPS, LIMIT, relative


def _encoder(inputs: int, outputs: int) -> nn.Parameter:
    bound = 1 / math.sqrt(inputs)
    return nn.Parameter(torch.empty(inputs + 1, outputs).uniform_(-bound, bound))


def _dense(x: Tensor, matrix: Tensor) -> Tensor:
    matrix = matrix.to(x.dtype)
    return x @ matrix[:-1] + matrix[-1]


class Standardiser(nn.Module):
    """Infers a domain's mean and variance from one image's and the bank's (DCN Eq. 6-8).

    An image's moments are [N, C]. The bank's are [rows, C], or [N, rows, C] if each image has its own.
    """

    def __init__(
        self, channels: int, conditioning: Conditioning = DEFAULT_CONDITIONING, eps: float = EPS
    ) -> None:
        super().__init__()
        self.scale_free = conditioning.scale_free
        self.eps = eps
        self.encoder: nn.Parameter | None = None
        self.decoder: nn.Parameter | None = None
        if conditioning.standardise:
            hidden = min(max(1, channels // 2), conditioning.hidden or channels)
            decoder = torch.zeros(hidden + 1, channels)
            decoder[-1] = math.log(conditioning.start_weight / (1 - conditioning.start_weight))
            self.encoder, self.decoder = _encoder(channels, hidden), nn.Parameter(decoder)

    @property
    def matrices(self) -> list[Tensor]:
        return [part for part in (self.encoder, self.decoder) if part is not None]

    def distance(self, own_mean: Tensor, own_var: Tensor, bank_mean: Tensor, bank_var: Tensor) -> Tensor:
        """Eq. 8, [N, rows, C]."""
        own = own_mean * (own_var + self.eps).rsqrt()
        distance = (bank_mean * (bank_var + self.eps).rsqrt() - own[:, None]).abs().detach()
        return distance.clamp(max=LIMIT) if self.scale_free else distance

    def weigh(self, distance: Tensor) -> Tensor:
        """w, the weight of the image's own moments against each row, [N, rows, C]."""
        if self.encoder is None or self.decoder is None:
            return torch.zeros_like(distance)
        return _dense(_dense(distance, self.encoder).relu(), self.decoder).sigmoid()

    @staticmethod
    def blend(weight: Tensor, own: Tensor, bank: Tensor) -> Tensor:
        """Eq. 6 and 7, [N, C]."""
        return (weight * own[:, None] + (1 - weight) * bank).mean(1)

    def forward(
        self, own_mean: Tensor, own_var: Tensor, bank_mean: Tensor, bank_var: Tensor
    ) -> tuple[Tensor, Tensor]:
        weight = self.weigh(self.distance(own_mean, own_var, bank_mean, bank_var))
        return self.blend(weight, own_mean, bank_mean), self.blend(weight, own_var, bank_var)


class Rescaler(nn.Module):
    """Infers a domain's scale and shift [N, C] from the sources', [rows, C] (DCN Eq. 10 and 11).

    The encoder is shared; `decoders[0]` is the scale's and `decoders[1]` the shift's. They start at
    zero, which changes nothing.
    """

    def __init__(
        self, channels: int, conditioning: Conditioning = DEFAULT_CONDITIONING, eps: float = EPS
    ) -> None:
        super().__init__()
        self.scale_free = conditioning.scale_free
        self.eps = eps
        self.encoder: nn.Parameter | None = None
        self.decoders: nn.Parameter | None = None
        if conditioning.rescale:
            hidden = min(channels, conditioning.hidden or channels)
            self.encoder = _encoder(2 * channels, hidden)
            self.decoders = nn.Parameter(torch.zeros(2, hidden + 1, channels))

    @property
    def matrices(self) -> list[Tensor]:
        return [part for part in (self.encoder, self.decoders) if part is not None]

    def forward(
        self,
        own_mean: Tensor,
        own_var: Tensor,
        bank_mean: Tensor,
        bank_var: Tensor,
        scale: Tensor,
        shift: Tensor,
    ) -> tuple[Tensor, Tensor]:
        if self.encoder is None or self.decoders is None:
            return scale.mean(0).expand_as(own_mean), shift.mean(0).expand_as(own_mean)
        mean, var = own_mean[:, None], own_var[:, None]
        if self.scale_free:
            mean, var = relative(mean, var, bank_mean, bank_var, self.eps)
        return (
            _adjust(scale, var, self.encoder, self.decoders[0]),
            _adjust(shift, mean, self.encoder, self.decoders[1]),
        )


def _adjust(source: Tensor, moment: Tensor, encoder: Tensor, decoder: Tensor) -> Tensor:
    features = torch.cat(torch.broadcast_tensors(moment, source), -1).detach()
    return ((1 + _dense(_dense(features, encoder).relu(), decoder).tanh()) * source).mean(1)
