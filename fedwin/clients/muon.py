"""Muon (Jordan et al., 2024) for convolutions: momentum, with each update made nearly orthogonal.

A filter bank then learns in all its directions at about one speed, which counts when a run has few steps.
`torch.optim.Muon` takes only matrices, and works in bfloat16, which is slow on many CPUs.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

QUINTIC = (3.4445, -4.775, 2.0315)
ITERATIONS = 4


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with all but the tiniest singular values near 1 (Newton-Schulz)."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = QUINTIC
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(torch.optim.Optimizer):
    """A step reads nothing on the host, so it can be part of a CUDA graph. Weight decay is decoupled."""

    _step_supports_amp_scaling = True  # a `GradScaler` then sets `found_inf`; unscale before the step

    def __init__(
        self, filters: Iterable[nn.Parameter], momentum: float, nesterov: bool, weight_decay: float
    ) -> None:
        super().__init__(filters, {"lr": 0.0})
        self.momentum, self.nesterov, self.weight_decay = momentum, nesterov, weight_decay
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        rate, overflow = self.param_groups[0]["lr"], getattr(self, "found_inf", None)
        if overflow is not None:
            rate = rate * (overflow == 0)
        for weight in self.param_groups[0]["params"]:
            if weight.grad is None:
                continue
            gradient = weight.grad if overflow is None else torch.where(overflow == 0, weight.grad, 0)
            velocity = self.state[weight]["momentum_buffer"]
            torch.add(gradient, velocity, alpha=self.momentum, out=velocity)
            update = gradient.add(velocity, alpha=self.momentum) if self.nesterov else velocity
            update = update.movedim(1, -1)  # channels last, as in memory, so that flattening copies nothing
            update = orthogonalised(update.flatten(1)).reshape(update.shape).movedim(-1, 1)
            weight.addcmul_(update.add_(weight, alpha=self.weight_decay), rate, value=-1)
