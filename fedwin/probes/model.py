"""Which probes a run has, and the model of one image that they make, alone or beside a network."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedwin.configs.plan import Plan
from fedwin.data import Preprocessing
from fedwin.errors import UserError
from fedwin.probes.backbone import LAST, Backbone, widths_of
from fedwin.probes.bags import STATISTICS, as_bags_of_one, bag_widths, statistics_of
from fedwin.probes.solving import Probes
from fedwin.probes.sums import SumsLayout
from fedwin.tasks import Task, build_task

BLEND = "blocks together, centre mean"


@dataclass(frozen=True)
class Readout:
    """From the backbone's vectors, which have the widths `offered`, to the probes' own.

    A private run has one probe, of length 1, as each further one would need a share of the budget.
    """

    offered: dict[str, int]
    features: Literal["all", "last"]
    private: bool
    bags: bool = False

    @classmethod
    def of(cls, plan: Plan, offered: dict[str, int] | None = None) -> "Readout":
        private = plan.privacy.epsilon is not None
        return cls(offered or widths_of(plan.probe), plan.probe.features, private, plan.data.bags)

    @cached_property
    def widths(self) -> dict[str, int]:
        """Each probe's name and width."""
        return bag_widths(self._of_picture) if self.bags and not self.private else self._of_picture

    @cached_property
    def _of_picture(self) -> dict[str, int]:
        if self.features == "last" or not self._centres:
            return {LAST: self.offered[LAST]}
        return {BLEND: max(self.offered[name] for name in self._centres)} if self.private else self.offered

    @property
    def _centres(self) -> list[str]:
        return [name for name in self.offered if name.endswith("centre mean")]

    def __call__(self, features: Tensor) -> Tensor:
        """[N, the `widths` end to end]. With bags, each picture is taken for a bag of its own."""
        vectors = dict(zip(self.offered, features.split(list(self.offered.values()), 1), strict=True))
        if BLEND in self._of_picture:
            padded = (
                functional.pad(vectors[name], (0, self._of_picture[BLEND] - self.offered[name]))
                for name in self._centres
            )
            vectors[BLEND] = torch.stack([functional.normalize(vector) for vector in padded]).sum(0)
        chosen = torch.cat([vectors[name] for name in self._of_picture], 1)
        if self.private:
            return functional.normalize(chosen)
        return as_bags_of_one(chosen) if self.bags else chosen

    def pooled(self, chunks: Iterable[Tensor]) -> Tensor:
        """One bag's features, [1, the `widths`], from what this has read of its pictures."""
        if self.private:
            return functional.normalize(statistics_of(chunks)[-1])
        return torch.cat(statistics_of(chunk.chunk(len(STATISTICS), 1)[-1] for chunk in chunks), 1)


def layout_of(plan: Plan) -> SumsLayout:
    widths = list(Readout.of(plan).widths.values())
    return SumsLayout(widths, len(plan.classes), plan.task == "multilabel", plan.data.label_kind)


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


def read_probes(tensors: dict[str, Tensor], readout: Readout, plan: Plan) -> Probes:
    """Check tensors that came from elsewhere, as `Probes.tensors` gave them."""
    classes, widths = len(plan.classes), list(readout.widths.values())
    shapes: dict[str, tuple[int, ...]] = {"weight": (classes, sum(widths)), "bias": (classes,)}
    if readout.private:
        shapes["centre"] = (widths[-1],)
    else:
        shapes |= {"typical": (widths[-1],), "whitening": (widths[-1], widths[-1])}
    if plan.has_network:
        shapes |= {"network_temperature": (), "network_share": ()}
    sound = all(tensor.dtype == torch.float32 and tensor.isfinite().all() for tensor in tensors.values())
    if not sound or {name: tuple(tensor.shape) for name, tensor in tensors.items()} != shapes:
        raise UserError("The probes do not fit the frozen network and the classes of their settings.")
    return Probes(**tensors)


def averaged(network: Tensor, logits: Tensor, probes: Probes, task: Task) -> Tensor:
    """The logits of the weighted mean of the `network`'s calibrated prediction and the probes'."""
    assert probes.network_temperature is not None and probes.network_share is not None
    return task.mixed(network / probes.network_temperature, logits, probes.network_share)


class Resized(nn.Module):
    """A network that takes larger images than it was trained on, and shrinks them."""

    def __init__(self, network: nn.Module, shape: tuple[int, int]) -> None:
        super().__init__()
        self.network, self.shape = network, shape

    def forward(self, images: Tensor) -> Tensor:
        return self.network(resized(images, self.shape))


class Probed(nn.Module):
    """The frozen network under its probes."""

    def __init__(self, plan: Plan, backbone: Backbone, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.backbone, self.readout = backbone, Readout.of(plan, backbone.widths)
        for name, tensor in read_probes(tensors, self.readout, plan).tensors().items():
            self.register_buffer(name, tensor)

    @property
    def probes(self) -> Probes:
        return Probes(**dict(self.named_buffers(recurse=False)))

    def features(self, images: Tensor) -> Tensor:
        return self.readout(self.backbone(resized(images, (self.backbone.size, self.backbone.size))))

    def forward(self, images: Tensor) -> Tensor:
        return self.probes.logits(self.features(images))


class WithProbes(nn.Module):
    """From images, as `input_steps` reads them, to logits. `network` is in the view that predicts."""

    def __init__(self, plan: Plan, network: nn.Module, probed: Probed) -> None:
        super().__init__()
        self.network = Resized(network, plan.data.image_shape) if plan.has_network else None
        self.probed, self.task = probed, build_task(plan)

    def forward(self, images: Tensor) -> Tensor:
        return self.logits_and_distance(images)[0]

    def logits_and_distance(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        probes, features = self.probed.probes, self.probed.features(images)
        logits = probes.logits(features)
        if self.network is not None:
            logits = averaged(self.network(images).float(), logits, probes, self.task)
        return logits, probes.distances(features)
