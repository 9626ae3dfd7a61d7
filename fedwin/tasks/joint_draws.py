"""A batch's two draws as one batch, so that a loss written for one draw learns from both."""

import torch
from torch import Tensor

from fedwin.tasks.base import Criterion


class JointCriterion(Criterion):
    """For first draws followed by second ones: the mean of their task losses, plus their disagreement."""

    def __call__(self, logits: Tensor) -> Tensor:
        first, second = logits.chunk(2)
        return super().__call__(logits) + self.consistency(second, first)


def joined(images: Tensor, criterion: Criterion) -> tuple[Tensor, Criterion]:
    """Both draws in one batch, and its criterion. Without a second draw nothing changes."""
    if criterion.second is None:
        return images, criterion

    def task(logits: Tensor, targets: Tensor) -> Tensor:
        if len(logits) != 2 * len(images):  # one draw, or some of the images
            return criterion.task(logits, targets)
        first, second = map(criterion.task, logits.chunk(2), targets.chunk(2))  # a prior has a draw's rows
        return (second + first) / 2

    joint = JointCriterion(task, criterion.consistency, torch.cat([criterion.targets] * 2))
    return torch.cat([images, criterion.second]), joint


def apart(images: Tensor, criterion: Criterion) -> tuple[Tensor, Criterion]:
    """Undo `joined`, keeping what has been done to them since."""
    if not isinstance(criterion, JointCriterion):
        return images, criterion
    first, second = images.chunk(2)
    return first, Criterion(criterion.task, criterion.consistency, criterion.targets[: len(first)], second)
