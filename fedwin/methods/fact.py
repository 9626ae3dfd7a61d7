"""Fourier augmented co-teacher (Xu et al., 2021).

Each image has a second view, whose amplitude spectrum is mixed with another image's. In each view the
model must agree with what a teacher, the moving average of its weights, says of the other. Federated, the
other image is of the same site, and each site keeps a teacher of its own.
"""

from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.func import functional_call

from fedwin.configs.schema import MethodConfig, RunConfig
from fedwin.errors import UserError
from fedwin.federation.rounds import Extras, SiteRound
from fedwin.federation.tensors import Tensors, prefixed, under
from fedwin.methods.base import MIXES_STYLES, Method
from fedwin.nn import win_win_loss
from fedwin.nn.blended import over_map
from fedwin.tasks import Criterion

Share = Annotated[float, Field(ge=0, le=1)]
TEACHER, CLOCK = "teacher", "clock"
RAMP_EPOCHS = 5


def mix_amplitudes(x: Tensor, shares: Tensor, partners: Tensor) -> Tensor:
    """Each image keeps its phase, and takes its share, [N], of its partner's amplitude."""
    axes, shares = tuple(range(2, x.dim())), over_map(shares[:, None], x)
    mean = x.mean(axes, keepdim=True)  # apart, as normalising the pixels may have changed its sign
    spectrum = torch.fft.rfftn(x - mean, dim=axes)
    amplitude = spectrum.abs()
    mixed = torch.polar(amplitude.lerp(amplitude[partners], shares), spectrum.angle())
    y = torch.fft.irfftn(mixed, x.shape[2:], axes) + mean.lerp(mean[partners], shares)
    return y.clamp(x.amin((0, *axes), keepdim=True), x.amax((0, *axes), keepdim=True))


def co_teacher_loss(logits: Tensor, teachers: Tensor, temperature: float) -> Tensor:
    """KL(teacher || student) across the views, summed over both. Each holds one view, then the other."""
    student, teacher = ((each.float() / temperature).log_softmax(1) for each in (logits, teachers))
    teacher = teacher.roll(len(teacher) // 2, 0)
    return 2 * (teacher.exp() * (teacher - student)).sum(1).mean()


class Fact(Method):
    dp_obstacle = MIXES_STYLES, "win"

    def __init__(
        self,
        settings: MethodConfig,
        strength: Share = 1.0,
        weight: NonNegativeFloat = 2.0,
        temperature: PositiveFloat = 10.0,
        momentum: Share = 0.9995,
    ) -> None:
        super().__init__(settings)
        self.strength, self.weight, self.temperature, self.momentum = strength, weight, temperature, momentum
        self._state: Tensors = {}  # the teacher, and the clock: steps taken, and steps in an epoch

    def check(self, config: RunConfig, sites: int) -> None:
        super().check(config, sites)
        if config.task in ("multilabel", "regression"):
            raise UserError(
                f"method=fact distils a softmax over the classes, so it cannot serve task={config.task}. "
                "The nearest that can is method=harmofl."
            )

    def receive(self, model: nn.Module, site: SiteRound) -> None:
        learnt = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
        clock = torch.tensor([0.0, len(site.rates) / site.train.epochs])
        device = next(model.parameters()).device
        for name, tensor in (prefixed(TEACHER, learnt) | {CLOCK: clock} | site.memory()).items():
            if name not in self._state:
                self._state[name] = torch.empty_like(tensor, device=device)
            self._state[name].copy_(tensor.detach())

    def loss(self, model: nn.Module, images: Tensor, criterion: Criterion) -> Tensor:
        shares, order = torch.rand(2, len(images), device=images.device)
        source = images if criterion.second is None else criterion.second
        views = torch.cat([images, mix_amplitudes(source, self.strength * shares, order.argsort())])
        steps, epoch = self._state[CLOCK]
        ramp = (-5 * (1 - (steps / epoch).floor() / RAMP_EPOCHS).clamp(min=0).square()).exp()
        teachers = self._teach(model, views)
        logits = model(views)
        plain, mixed = logits.chunk(2)
        agreement = float(criterion.second is not None)  # of the two draws, as every method has it
        task = win_win_loss(mixed, plain, criterion, agreement, divergence=criterion.consistency)
        return task + self.weight * ramp * co_teacher_loss(logits, teachers, self.temperature)

    @torch.no_grad()
    def _teach(self, model: nn.Module, views: Tensor) -> Tensor:
        """The teacher is the plain mean of the weights so far, until `momentum` forgets faster."""
        teacher, steps = under(TEACHER, self._state), self._state[CLOCK][0].add_(1)
        share = steps.reciprocal().clamp(min=1 - self.momentum)
        for name, tensor in teacher.items():
            tensor.lerp_(model.get_parameter(name), share)
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        return functional_call(model, teacher | buffers, views)

    def contribute(self, model: nn.Module, site: SiteRound) -> Extras:
        return Extras(
            memory={name: tensor.cpu().contiguous().clone() for name, tensor in self._state.items()}
        )


METHOD = Fact
PRINTED_NAME = "FACT"
