"""Domain-specific batch normalisation (DSBN)."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedwin.errors import UserError
from fedwin.nn.base import Norm2d
from fedwin.nn.statistics import EPS


class DomainValues(nn.Module):
    """One domain's scale, shift and running moments."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))


class DomainBatchNorm2d(Norm2d):
    """Batch norm with separate values for each domain (DCN Eq. 2-4). A batch comes from one domain."""

    per_image = False

    def __init__(self, channels: int, domains: int = 1, *, eps: float = EPS, momentum: float = 0.1) -> None:
        super().__init__(channels, eps)
        if domains < 1:
            raise UserError(f"DomainBatchNorm2d needs at least one domain, not {domains}.")
        self.momentum = momentum
        self.domain = 0
        self.domains = nn.ModuleList(DomainValues(channels) for _ in range(domains))

    @property
    def current(self) -> DomainValues:
        """The values of the domain in use."""
        return cast(DomainValues, self.domains[self.domain])

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        own = self.current
        from_batch = self.training and x.numel() > self.num_features  # one value has no variance
        y = functional.batch_norm(
            x, own.running_mean, own.running_var, own.weight, own.bias, from_batch, self.momentum, self.eps
        )
        return self.finish(y)
