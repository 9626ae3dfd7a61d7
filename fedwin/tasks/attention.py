"""Attention over the pictures of a bag. It has no weights: a picture counts by its odds of a finding."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedwin.configs.plan import Plan
from fedwin.data import default_positive, match_classes
from fedwin.errors import UserError


@dataclass(frozen=True)
class Attention:
    """`normal` is the class of a bag in which nothing is found, where the `task` has classes."""

    task: str
    normal: int

    @classmethod
    def of(cls, plan: Plan) -> "Attention":
        """Take for normal the class beside `data.positive_class`, one so named, or the first listed."""
        classes, positive = plan.classes, plan.data.positive_class
        if plan.task != "classification" or not classes:
            return cls(plan.task, 0)
        if positive and len(classes) == 2:
            return cls(plan.task, 1 - int(match_classes([positive], classes)[0]))
        votes = [sum(default_positive([one, other]) == other for other in classes) for one in classes]
        if not any(votes) and not plan.data.classes:
            raise UserError(
                "With bags, one class must be that in which no picture shows a finding, and the names do not "
                "say which. Put it first in data.classes=[...], or of two, set data.positive_class."
            )
        return cls(plan.task, votes.index(max(votes)))

    def evidence(self, logits: Tensor) -> Tensor:
        """Return each picture's log odds of a finding: [pictures, 1], or a column for each of several.

        For grades it is the sum over the cuts of the scale, so the worst pictures count most. For a number,
        all count the same.
        """
        if self.task == "multilabel":
            return logits
        if self.task == "regression":
            return torch.zeros_like(logits)
        if self.task == "ordinal":
            below, above = logits.logcumsumexp(1), logits.flip(1).logcumsumexp(1).flip(1)
            return (above[:, 1:] - below[:, :-1]).sum(1, keepdim=True)
        others = [place for place in range(logits.shape[1]) if place != self.normal]
        return logits[:, others].logsumexp(1, keepdim=True) - logits[:, [self.normal]]

    def weights(self, logits: Tensor) -> Tensor:
        """Return the pictures' shares, shaped as `evidence`. Each column adds up to 1."""
        return self.evidence(logits).softmax(0)

    def pooled(self, logits: Tensor) -> Tensor:
        """Return the bag's logits, [1, classes]: the mean of its pictures', under their `weights`."""
        return (self.weights(logits) * logits).sum(0, keepdim=True)


def standing(evidence: Tensor) -> Tensor:
    """Return each picture's evidence in deviations from the mean of its bag."""
    return (evidence - evidence.mean(0)) / evidence.std(0, correction=0).clamp(min=1e-6)
