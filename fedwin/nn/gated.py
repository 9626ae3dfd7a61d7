"""A norm in a network that was trained without one."""

import torch
from torch import Tensor, nn

from fedwin.nn import kernels
from fedwin.nn.base import CHANNELS_LAST, Norm2d, without_autocast
from fedwin.nn.dcn import DomainConditionedNorm2d
from fedwin.nn.structure import for_each_view
from fedwin.nn.two_view import FedWinNorm2d

MOMENTUM = 0.1
SPEED = 30.0
HIDDEN = 32  # units of an inserted DCN's auto-encoders, which at full width would outweigh LoRA's adapters


class GatedNorm(nn.Module):
    """`lerp(x, mean + deviation * norm(x), gate)`: it moves a map's style part of the way to a reference.

    The gate starts at 0, where this is exactly the identity. It is `opening`, which the server sets, plus
    `speed` times the sum of two parameters: one `level` for the layer, whose gradient is the less noisy,
    and one of `offsets` for each channel.

    `reference` is a mean and a variance, [2, C]. With DCN the server sets it to the pool of all sites, so
    that no site's own statistics travel; until then the bank stands in, and without either the gate is
    shut. With any other norm it is a running average of the images' moments, shared as batch norm's is.
    """

    opening: Tensor
    reference: Tensor

    def __init__(self, norm: Norm2d, speed: float = SPEED) -> None:
        super().__init__()
        self.norm, self.speed = norm, speed
        self.level = nn.Parameter(torch.zeros(1))
        self.offsets = nn.Parameter(torch.zeros(norm.num_features))
        self.register_buffer("opening", torch.zeros(1))
        self.register_buffer("reference", torch.zeros(2, norm.num_features))

    @property
    def gate(self) -> Tensor:
        return self.opening + self.speed * (self.level + self.offsets)

    def forward(self, x: Tensor) -> Tensor:
        with without_autocast(x.device.type):
            maps = x.to(self.reference.dtype).contiguous(memory_format=CHANNELS_LAST[x.ndim])
            normalised = self.norm(maps)
            mean, var = self._target(maps)
            gate = self.gate * (var > 0)
            parts = 1 - gate, gate * var.sqrt(), gate * mean
            kept, scale, shift = (part.view(-1, *[1] * (x.ndim - 2)) for part in parts)
            y = torch.addcmul(shift, normalised, scale).addcmul(for_each_view(maps, normalised), kept)
        return y.to(x.dtype)

    @torch.no_grad()
    def _target(self, maps: Tensor) -> Tensor:
        reference, known = self.reference, self.reference[1] > 0
        dcn = self.norm.unseen if isinstance(self.norm, FedWinNorm2d) else self.norm
        if isinstance(dcn, DomainConditionedNorm2d):
            return reference.where(known, 0 if dcn.bank is None else dcn.bank[:, :2].mean(0))
        if self.training:
            mean, var = kernels.moments(maps.detach())
            batch = torch.stack([mean, var + self.norm.eps]).mean(1).to(reference.dtype)
            reference.copy_(reference.lerp(batch, MOMENTUM).where(known, batch))
        return reference.clone()  # a second pass may change it before the first one's backward
