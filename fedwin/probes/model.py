"""Probes beside a network, as one model of one image."""

import torch
from torch import Tensor, nn

from fedwin.configs.plan import Plan
from fedwin.errors import UserError
from fedwin.probes.backbone import Backbone
from fedwin.probes.readout import Readout, resized
from fedwin.probes.solving import Probes

TINY = 1e-30  # keeps a logarithm finite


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


def averaged(network: Tensor, logits: Tensor, probes: Probes, findings: bool) -> Tensor:
    """The logits of the weighted mean of the `network`'s calibrated probabilities and the probes'."""
    assert probes.network_temperature is not None and probes.network_share is not None
    network, share = network / probes.network_temperature, probes.network_share

    def log_mean(first: Tensor, second: Tensor) -> Tensor:
        return (share * first + (1 - share) * second + TINY).log()

    if findings:
        present = log_mean(network.sigmoid(), logits.sigmoid())
        return present - log_mean((-network).sigmoid(), (-logits).sigmoid())
    return log_mean(network.softmax(1), logits.softmax(1))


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
        self.probed, self.findings = probed, plan.task == "multilabel"

    def forward(self, images: Tensor) -> Tensor:
        return self.logits_and_distance(images)[0]

    def logits_and_distance(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        probes, features = self.probed.probes, self.probed.features(images)
        logits = probes.logits(features)
        if self.network is not None:
            logits = averaged(self.network(images).float(), logits, probes, self.findings)
        return logits, probes.distances(features)
