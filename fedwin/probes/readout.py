"""Which probes a run has, and the pixels that its frozen network sees."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from fedwin.configs.plan import Plan
from fedwin.data import Preprocessing
from fedwin.probes.backbone import LAST, widths_of
from fedwin.probes.sums import SumsLayout

BLEND = "blocks together, centre mean"


@dataclass(frozen=True)
class Readout:
    """From the backbone's vectors, which have the widths `offered`, to the probes' own.

    A private run has one probe, of length 1, as each further one would need a share of the budget.
    """

    offered: dict[str, int]
    features: Literal["all", "last"]
    private: bool

    @classmethod
    def of(cls, plan: Plan, offered: dict[str, int] | None = None) -> "Readout":
        return cls(offered or widths_of(plan.probe), plan.probe.features, plan.privacy.epsilon is not None)

    @cached_property
    def widths(self) -> dict[str, int]:
        """Each probe's name and width."""
        if self.features == "last" or not self._centres:
            return {LAST: self.offered[LAST]}
        return {BLEND: max(self.offered[name] for name in self._centres)} if self.private else self.offered

    @property
    def _centres(self) -> list[str]:
        return [name for name in self.offered if name.endswith("centre mean")]

    def __call__(self, features: Tensor) -> Tensor:
        """[N, the `widths` end to end]."""
        vectors = dict(zip(self.offered, features.split(list(self.offered.values()), 1), strict=True))
        if BLEND in self.widths:
            padded = (
                functional.pad(vectors[name], (0, self.widths[BLEND] - self.offered[name]))
                for name in self._centres
            )
            vectors[BLEND] = torch.stack([functional.normalize(vector) for vector in padded]).sum(0)
        chosen = torch.cat([vectors[name] for name in self.widths], 1)
        return functional.normalize(chosen) if self.private else chosen


def layout_of(plan: Plan) -> SumsLayout:
    return SumsLayout(list(Readout.of(plan).widths.values()), len(plan.classes), plan.task == "multilabel")


def input_steps(plan: Plan) -> Preprocessing:
    """How a model with probes reads an image: once, and large enough for the probes and for the network."""
    steps, side = Preprocessing.of(plan.data), int(plan.probe.image_size or 0)
    if not plan.has_network:
        return replace(steps, image_size=side)
    factor = max(side / min(steps.shape), 1)
    return replace(steps, image_size=[round(length * factor) for length in steps.shape])


def resized(images: Tensor, shape: tuple[int, int]) -> Tensor:
    """Images [N, 3, H, W], shrunk bicubically. It takes two products, which ONNX computes alike."""
    if tuple(images.shape[2:]) == shape:
        return images
    down, across = (
        _shrinking(have, want).to(images.device) for have, want in zip(images.shape[2:], shape, strict=True)
    )
    return (down @ images @ across.T).contiguous(memory_format=torch.channels_last)


def _shrinking(have: int, want: int) -> Tensor:
    """[want, have]: Keys' cubic kernel with a = -0.5, widened against aliasing, as Pillow has it."""
    step = have / want
    x = ((torch.arange(have) + 0.5) / step - (torch.arange(want)[:, None] + 0.5)).abs()
    kernel = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (x - 2).square() * (x < 2))
    return kernel / kernel.sum(1, keepdim=True)
