"""One step of DP-SGD (Abadi et al., 2016): clip each unit's gradient, sum, and add noise.

A patient's gradient is the mean of their images'.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from fedwin.clients.private.compliance import check_compliance
from fedwin.clients.private.gradients import image_gradients, trainable
from fedwin.clients.private.randomness import normal
from fedwin.clients.step import Batch, Step
from fedwin.configs.plan import Plan
from fedwin.data.tensors import apply_changes, apply_second_draw, move_masks
from fedwin.federation.accounting import load_opacus
from fedwin.methods import Method
from fedwin.tasks import Task

# A batch is worked through in chunks, so that memory does not follow its size.
CHUNK_PIXELS, CHUNK_VALUES = 1 << 18, 1 << 26


class PrivateStep(Step):
    """It cannot be made for a method or model that does not comply. It uses float32, and no CUDA graph."""

    def __init__(
        self, plan: Plan, model: nn.Module, method: Method, task: Task, device: torch.device
    ) -> None:
        check_compliance(plan, method, model)
        plain = replace(plan, train=replace(plan.train, precision="float32", graph=False))
        super().__init__(plain, model, method, task, device)
        self.learnt = list(trainable(model).values())
        values = sum(parameter.numel() for parameter in self.learnt)
        pixels = math.prod(plan.data.input_shape[1:])
        self.chunk = max(min(CHUNK_VALUES // values, CHUNK_PIXELS // pixels), 1)
        # Opacus clips and sums. Its noise would come from a generator with a 32-bit seed.
        self.clipper = load_opacus().optimizers.DPOptimizer(
            torch.optim.SGD(self.learnt),
            noise_multiplier=0,
            max_grad_norm=plan.privacy.clip,
            expected_batch_size=plan.train.batch_size,
        )

    def learn(
        self, batch: Batch | None, noise_multiplier: float, rate: Tensor, sizes: list[int] | None = None
    ) -> None:
        """An empty batch, None, takes its step too. The divisor is not the batch's size, which is secret."""
        deviation = noise_multiplier * self.plan.privacy.clip
        try:
            for parameter, total in zip(self.learnt, self.clipped_sums(batch, sizes), strict=True):
                noisy = normal(tuple(total.shape)).mul_(deviation).add_(total.cpu())
                parameter.grad = torch.empty_like(parameter).copy_(
                    noisy.div_(self.plan.train.batch_size).float()
                )
            self._update(rate)
        finally:
            self.model.zero_grad()

    def clipped_sums(self, batch: Batch | None, sizes: list[int] | None = None) -> list[Tensor]:
        """The sums, which a unit changes by at most `privacy.clip`, even if its gradient is not finite.

        The batch holds unit after unit, of so many images as `sizes` says: by default, one each.
        """
        if batch is None:
            return [torch.zeros_like(parameter) for parameter in self.learnt]
        try:
            for means in self._unit_gradients(batch, torch.tensor(sizes or [1] * len(batch.pixels))):
                for parameter, gradients in zip(self.learnt, means, strict=True):
                    vars(parameter)["grad_sample"] = gradients.nan_to_num(0, 0, 0)
                self.clipper.clip_and_accumulate()
            return [vars(parameter)["summed_grad"] for parameter in self.learnt]
        finally:
            self.clipper.zero_grad(set_to_none=True)

    def _unit_gradients(self, batch: Batch, sizes: Tensor) -> Iterator[list[Tensor]]:
        """Some whole units at a time: [units, *shape] for each parameter."""
        owners, ends, done = torch.repeat_interleave(sizes), sizes.cumsum(0), 0
        begun: list[Tensor] = []  # the sums of a unit that the last chunk cut
        parts = (part.split(self.chunk) for part in (owners, batch.pixels, batch.targets, batch.changes))
        for own, *chunk in zip(*parts, strict=True):
            first, last, done = int(own[0]), int(own[-1]), done + len(own)
            places = (own - first).to(batch.pixels.device)
            sums = [
                each.new_zeros(last - first + 1, *each.shape[1:]).index_add_(0, places, each)
                for each in self._gradients(*chunk)
            ]
            for total, earlier in zip(sums, begun, strict=False):
                total[0] += earlier
            cut = bool(ends[last] > done)
            begun = [total[-1] for total in sums] * cut
            if len(whole := sizes[first : last + 1 - cut].to(places.device)):
                yield [total[: len(whole)] / whole.view(-1, *[1] * (total.dim() - 1)) for total in sums]

    def _gradients(self, pixels: Tensor, targets: Tensor, changes: Tensor) -> list[Tensor]:
        augment = self.plan.data.augment
        return image_gradients(
            self.model,
            self.method,
            self.task,
            self.plan.train.balance,
            apply_changes(pixels, changes, augment),
            move_masks(targets, changes, augment) if self.plan.data.masks else targets,
            apply_second_draw(pixels, changes, augment) if augment.twice else None,
        )
