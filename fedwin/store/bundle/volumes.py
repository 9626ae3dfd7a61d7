"""Predicting volumes with a bundle."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from fedwin.data import traits
from fedwin.data.checks.decoded import MASK_LIKE, VOLUME_PROBLEMS
from fedwin.data.images.reader import UnreadableImage
from fedwin.data.listing import some
from fedwin.data.volumes.cached import Volume, Volumes
from fedwin.data.volumes.grid import likeliest
from fedwin.data.volumes.steps import VolumeSteps
from fedwin.models.windows import VolumeBatches
from fedwin.store.bundle.familiarity import outputs_of

if TYPE_CHECKING:
    from fedwin.store.bundle.predictor import Bundle

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class VolumeOutput:
    volume: Volume
    logits: np.ndarray  # [1, classes], or [1, classes, z, y, x]
    distances: np.ndarray | None

    def restored(self, chances: np.ndarray) -> np.ndarray:
        """From [classes, z, y, x] to each voxel's likeliest class, as the file has its voxels."""
        return self.volume.as_stored(likeliest(enumerate(torch.from_numpy(chances)), self.volume.grid.shape))


def each_output(bundle: "Bundle", volumes: Volumes, rows: Sequence[int]) -> Iterator[VolumeOutput]:
    """One volume at a time. A method that adapts does so to all `volumes`."""
    if not bundle.adapts:
        for row in rows:
            outputs = bundle.outputs(volumes[[row]])
            yield VolumeOutput(volumes.members[row], outputs.logits, outputs.distances)
        return
    bundle.require_enough(len(volumes))
    model = bundle.method.unseen_view(bundle.model, lambda: VolumeBatches(volumes, bundle.device))
    for row in rows:
        yield VolumeOutput(
            volumes.members[row], *outputs_of(model, VolumeBatches(volumes[[row]], bundle.device))
        )


def file_outputs(
    bundle: "Bundle", paths: Sequence[str], window: Sequence[float] | None = None
) -> Iterator[VolumeOutput | UnreadableImage]:
    """For each path in turn. Its voxels wait in a private folder, which is removed."""
    steps = VolumeSteps.of(bundle.plan.data, window)
    noticed: dict[str, list[str]] = {}
    for group in [paths] if bundle.adapts else [[path] for path in paths]:
        with tempfile.TemporaryDirectory() as folder:
            opened = [_attempt(Volume(path, steps, Path(folder)), bundle.strict) for path in group]
            good = Volumes([one for one in opened if isinstance(one, Volume)])
            for volume in good:
                for trait in set(volume.traits):
                    noticed.setdefault(trait, []).append(volume.path)
            outputs = each_output(bundle, good, range(len(good)))
            for one in opened:
                yield next(outputs) if isinstance(one, Volume) else one
    for trait, text in (VOLUME_PROBLEMS | {traits.LIKE_A_MASK: MASK_LIKE + ": {}."}).items():
        if trait in noticed:
            logger.warning(f"There are {text.format(some(noticed[trait]))}")


def _attempt(volume: Volume, strict: bool) -> Volume | UnreadableImage:
    try:
        volume.read()
    except UnreadableImage as error:
        return error
    doubts = [traits.DOUBTS[trait] for trait in volume.traits if strict and trait in traits.DOUBTS]
    return UnreadableImage(volume.path, doubts[0]) if doubts else volume
