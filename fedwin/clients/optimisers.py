"""A model's optimisers. None reads a value on the host, so that a CUDA graph can hold their steps."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedwin.configs.plan import Plan
from fedwin.configs.schema import TrainConfig
from fedwin.devices import is_gpu
from fedwin.models.tuning import backbone_parameters
from fedwin.nn import autoencoder_parameters

# Muon's steps have a fixed length, so it takes these multiples of `train.lr` and `train.weight_decay`.
MUON_RATE, MUON_DECAY = 0.6, 100
QUINTIC = (3.4445, -4.775, 2.0315)
ITERATIONS = 4


class Optimisers:
    """Steps all of a model's optimisers as one. `scaled` switches fp16's loss scaling on."""

    def __init__(self, model: nn.Module, plan: Plan, device: torch.device, scaled: bool) -> None:
        self.parameters = [p for p in model.parameters() if p.requires_grad or plan.model.tune == "full"]
        self.clip, self.device = plan.train.clip, device
        self.rates = dict(optimisers_for(model, self.parameters, plan.train))
        for optimiser in self.rates:  # a graph takes the current rate from a tensor
            optimiser.param_groups[0]["lr"] = torch.zeros((), dtype=torch.float32, device=device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=scaled)
        self._first_scale = self.scaler.state_dict()

    def reset(self) -> None:
        """Start afresh for a round: the moments describe weights that averaging has replaced."""
        states = (state for optimiser in self.rates for state in optimiser.state.values())
        if moments := [tensor for state in states for tensor in state.values()]:
            torch._foreach_zero_(moments)
        self.scaler.load_state_dict(self._first_scale)
        self.zero_grad()

    def step(self, share: Tensor) -> None:
        """Follow the gradients, at this share of each learning rate."""
        for optimiser in self.rates:
            self.scaler.unscale_(optimiser)
        if self.clip:
            nn.utils.clip_grad_norm_(self.parameters, self.clip, foreach=self.device.type != "mps")
        for optimiser, rate in self.rates.items():
            torch.mul(share, rate, out=optimiser.param_groups[0]["lr"])
            self.scaler.step(optimiser)
        self.scaler.update()

    def zero_grad(self) -> None:
        """Drop the gradients, and what the scaler knows of them."""
        for parameter in self.parameters:
            parameter.grad = None
        getattr(self.scaler, "_per_optimizer_states", {}).clear()


def optimisers_for(
    model: nn.Module, parameters: list[nn.Parameter], keys: TrainConfig
) -> Iterator[tuple[Optimizer, float]]:
    """Yield each optimiser with its full learning rate. The backbone and DCN's autoencoders have theirs."""
    autoencoders = autoencoder_parameters(model)
    convolutions = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d))
    filters = {layer.weight for layer in convolutions} if keys.optimizer == "muon" else set()
    backbone = backbone_parameters(model) if keys.backbone_lr else set()
    separate = backbone | set(autoencoders)
    groups = [([p for p in parameters if p not in separate], keys.lr)]
    if keys.backbone_lr:
        groups.append(([p for p in parameters if p in backbone], keys.backbone_lr))
    for group, rate in groups:
        plain, orthogonal = [p for p in group if p not in filters], [p for p in group if p in filters]
        if plain and keys.optimizer == "adamw":
            yield _adamw(plain, (keys.momentum, keys.beta2), keys.weight_decay), rate
        elif plain:
            yield _sgd(plain, keys), rate
        if orthogonal:
            muon = Muon(orthogonal, keys.momentum, keys.nesterov, MUON_DECAY * keys.weight_decay)
            yield muon, MUON_RATE * rate
    if autoencoders:
        yield _adamw(autoencoders, (0.9, 0.999), 0), keys.autoencoder_lr


def _adamw(parameters: list[nn.Parameter], betas: tuple[float, float], decay: float) -> Optimizer:
    capturable = is_gpu(parameters[0].device)
    optimiser = torch.optim.AdamW(parameters, 0, betas, weight_decay=decay, capturable=capturable, fused=True)
    optimiser._warned_capturable_if_run_uncaptured = True  # a step runs eagerly before it is captured
    return optimiser


def _sgd(parameters: list[nn.Parameter], keys: TrainConfig) -> Optimizer:
    nesterov = keys.nesterov and keys.momentum > 0
    optimiser = torch.optim.SGD(
        parameters, 0, keys.momentum, weight_decay=keys.weight_decay, nesterov=nesterov, fused=True
    )
    if keys.momentum:  # a fused step cannot start only some of the buffers
        for parameter in parameters:
            optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimiser


def orthogonalised(matrix: Tensor) -> Tensor:
    """Keep the singular vectors, and bring all but the tiniest singular values near 1 (Newton-Schulz)."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = QUINTIC
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(Optimizer):
    """Muon (Jordan et al., 2024) for convolutions: momentum, with each update made nearly orthogonal.

    A filter bank then learns in all its directions at about one speed, which counts when a run has few steps.
    Weight decay is decoupled. `torch.optim.Muon` takes only matrices, and works in bfloat16, which is slow on
    many CPUs.
    """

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
