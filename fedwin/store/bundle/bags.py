"""A bundle's verdict on one bag, with a batch of its pictures in memory at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from fedwin.probes.model import WithProbes, averaged
from fedwin.store.bundle.model import logits_and_distance
from fedwin.tasks.attention import Attention, standing

MOST_SHOWN = 4  # of the pictures that counted most
SIDE, GAP = 158, 4  # pixels
NO_MAPS = "Grad-CAM is not drawn for bags. The page of fedwin predict shows the pictures that counted most."


class Verdict(NamedTuple):
    logits: Tensor  # [1, classes]
    distance: Tensor | None  # [1]
    counted: Tensor  # [pictures]: the higher, the more a picture speaks for a finding


@torch.no_grad()
def judge_bag(model: nn.Module, attention: Attention, batches: Iterable[Tensor]) -> Verdict:
    """Pool the network's logits by attention, and any probes' features by their statistics."""
    if isinstance(model, WithProbes):
        return _with_probes(model, attention, batches)
    each, distances = zip(*(logits_and_distance(model, batch) for batch in batches), strict=True)
    logits = torch.cat(each)
    distance = None if distances[0] is None else torch.cat(distances).mean(0, keepdim=True)
    return Verdict(attention.pooled(logits), distance, _standing(attention, logits))


def _with_probes(model: WithProbes, attention: Attention, batches: Iterable[Tensor]) -> Verdict:
    probes, of_probes, of_network = model.probed.probes, list[Tensor](), list[Tensor]()

    def each_features() -> Iterator[Tensor]:
        for batch in batches:
            features = model.probed.features(batch)
            of_probes.append(probes.logits(features))
            if model.network is not None:
                of_network.append(model.network(batch).float())
            yield features

    features = model.probed.readout.pooled(each_features()).to(probes.weight.device)
    logits, counted = probes.logits(features), _standing(attention, torch.cat(of_probes))
    if probes.network_share is not None:
        network = torch.cat(of_network)
        logits = averaged(attention.pooled(network), logits, probes, model.task)
        counted = counted.lerp(_standing(attention, network), probes.network_share)
    return Verdict(logits, probes.distances(features), counted)


def _standing(attention: Attention, logits: Tensor) -> Tensor:
    """Return each picture's `standing`. For a number, the highest stands first."""
    evidence = logits[:, 0] if attention.task == "regression" else attention.evidence(logits).amax(1)
    return standing(evidence)


def contact_sheet(pictures: Sequence[Image.Image]) -> Image.Image:
    """Lay the pictures out in reading order, two to a row."""
    across, pitch = min(len(pictures), 2), SIDE + GAP
    sheet = Image.new("RGB", (across * pitch - GAP, -(-len(pictures) // across) * pitch - GAP))
    for place, picture in enumerate(pictures):
        sheet.paste(ImageOps.pad(picture, (SIDE, SIDE)), (place % across * pitch, place // across * pitch))
    return sheet
