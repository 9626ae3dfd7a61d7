"""One training step: a gradient rule turns a batch into gradients, and the optimisers follow them."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedwin import plugins
from fedwin.clients.optimisers import Optimisers
from fedwin.configs.plan import Plan
from fedwin.configs.schema import OWN_MODELS
from fedwin.data.augmentation import apply_changes, apply_second_draw, move_masks
from fedwin.devices import is_gpu
from fedwin.devices.graphs import OLDEST_TORCH, Replayer, warn_eager
from fedwin.methods import is_built_in
from fedwin.recipe import Recipe
from fedwin.tasks import Criterion

PRECISIONS = {"float32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
# The presets' networks. Tests hold each to what a CUDA graph needs.
CAPTURABLE_MODELS = {*OWN_MODELS, "resnet18", "resnet50", "convnext_tiny"}
CAPTURABLE_MODELS |= {"facebook/dinov2-small", "google/vit-base-patch16-224"}


class Batch(NamedTuple):
    """All that differs from step to step and from site to site, so that sites can share a graph."""

    pixels: Tensor  # uint8 [N, H, W, 3]
    targets: Tensor
    changes: Tensor  # each image's augmentation, from `draw_changes`
    prior: Tensor  # added to the logits: [1, classes], or [N, classes] where sites are mixed
    blend: Tensor | None = None  # with mixup or CutMix, from `draw_blend`


# It sets the parameters' gradients from a batch, which is None if empty, and returns the loss.
GradientRule = Callable[[Batch | None], Tensor]


class Step:
    """It outlasts the rounds, as do its optimisers and any graph of it."""

    def __init__(self, recipe: Recipe, model: nn.Module, device: torch.device, may_capture: bool) -> None:
        self.recipe, self.model, self.device, self.may_capture = recipe, model, device, may_capture
        self.precision = precision_on(device, recipe.plan.train.precision)
        self.optimisers = Optimisers(model, recipe.plan, device, scaled=self.precision is torch.float16)

    def __call__(self, rule: GradientRule, batch: Batch | None, rate: Tensor, key: Hashable = None) -> Tensor:
        """Learn from the batch at this share of the learning rate, and return the loss.

        Only backpropagation runs as a graph. `key` tells which of the model's tensors are in use.
        """
        if batch is None or rule != self.backpropagate or self.replayer is None:
            return self._take(rule, batch, rate)
        tensors = (part for part in batch if part is not None)
        return self.replayer.run(
            lambda share, *parts: self._take(rule, Batch(*parts), share), rate, *tensors, key=key
        )

    def _take(self, rule: GradientRule, batch: Batch | None, rate: Tensor) -> Tensor:
        try:
            loss = rule(batch)
            self.optimisers.step(rate)
        finally:  # also after a capture that failed, whose gradients were never computed
            self.optimisers.zero_grad()
        return loss

    def backpropagate(self, batch: Batch | None) -> Tensor:
        """The usual gradient rule: the gradient of the method's loss over the whole batch."""
        assert batch is not None
        plan, task = self.recipe.plan, self.recipe.task
        images, targets, second = augmented(plan, batch.pixels, batch.targets, batch.changes)
        task_loss = task.loss_with(batch.prior, plan.train.balance)
        criterion = Criterion(task_loss, task.consistency, targets, second)
        if batch.blend is not None:
            images, criterion = blended(images, criterion, batch.blend)
        enabled = self.precision is not None
        with torch.autocast(self.device.type, self.precision, enabled, cache_enabled=False):
            loss = self.recipe.method.loss(self.model, images, criterion)
        self.optimisers.scaler.scale(loss).backward()
        return loss.detach()

    @cached_property
    def replayer(self) -> Replayer | None:
        """What runs the step as a CUDA graph, or None where it runs eagerly."""
        wanted = self.recipe.plan.train.graph
        if not (wanted and self.may_capture and is_gpu(self.device)):
            return None
        if torch.__version__ < OLDEST_TORCH:
            warn_eager(f"graphs need PyTorch {OLDEST_TORCH} or newer")
        elif wanted == "auto" and not declares_graph(self.recipe):
            warn_eager("this method or model is not known to allow one. If it does, set train.graph=true")
        else:
            return Replayer(self.device)
        return None


def declares_graph(recipe: Recipe) -> bool:
    """Whether a built-in method that is `capturable` trains a preset's network."""
    model = recipe.plan.model
    custom = model._target_ or model.name in plugins.installed("model")
    preset = not custom and model.name in CAPTURABLE_MODELS and model.decoder in (None, "unet")
    return preset and is_built_in(recipe.plan.method) and recipe.method.capturable


def precision_on(device: torch.device, name: str) -> torch.dtype | None:
    """Return the type to autocast to, or None for plain float32."""
    if name == "auto":  # PyTorch's own test for bf16 also counts a slow emulation
        name = "bf16" if is_gpu(device) and torch.cuda.get_device_capability(device)[0] >= 8 else "float32"
    return PRECISIONS[name]


def augmented(
    plan: Plan, pixels: Tensor, targets: Tensor, changes: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the changed images, their targets, and any second draw of the images."""
    augment = plan.data.augment
    return (
        apply_changes(pixels, changes, augment),
        move_masks(targets, changes, augment) if plan.data.masks else targets,
        apply_second_draw(pixels, changes, augment) if augment.twice else None,
    )


def blended(images: Tensor, criterion: Criterion, blend: Tensor) -> tuple[Tensor, Criterion]:
    """Apply mixup or CutMix. An image's partner is its opposite in the batch.

    `blend`, [H, W], is the partner's share of each pixel. The loss weighs the two targets by its mean.
    """

    def mixed(batch: Tensor) -> Tensor:
        return torch.lerp(batch, batch.flip(0), blend)

    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        own, partners = (criterion.task(each, targets) for each in (logits, logits.flip(0)))
        return own.lerp(partners, blend.mean())

    second = None if criterion.second is None else mixed(criterion.second)
    return mixed(images), replace(criterion, task=loss, second=second)
