"""A class for each voxel."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedwin.data import Site
from fedwin.data.masks import VOID
from fedwin.tasks import metrics
from fedwin.tasks.segmentation import Segmentation, cross_entropy


class VolumeSegmentation(Segmentation):
    """Its targets are `Volumes`, and each batch of logits is one whole volume's.

    A volume is scored on its own grid. The validation of each round, which is not `thorough`, stays on the
    network's.
    """

    measures = ("dice", metrics.IN_MM)

    def targets(self, site: Site) -> Any:
        return site.masks(self.preprocessing)

    def known(self, targets: Any) -> np.ndarray:
        return np.array([max(volume.classes, default=0) < len(self.classes) for volume in targets], bool)

    def collect(self, batches: Iterable[Tensor], targets: Any, thorough: bool = True) -> np.ndarray:
        rows: list[list[float | None]] = []
        for logits, volume, known in zip(batches, targets, self.known(targets), strict=True):
            if not known:
                rows.append([None] * (1 + len(self.measured)))
                continue
            truth = np.array(volume.mask)
            loss = cross_entropy(logits, torch.from_numpy(truth)[None].long()).item()
            if thorough:
                truth, mask = volume.own_mask, volume.on_own_grid(logits[0])
            else:
                mask = logits[0].max(0).indices.byte().numpy()
            mask[truth == VOID] = 0
            overlaps, distances = [], []
            for part in self.structures.values():
                pair = np.isin(truth, part, kind="sort"), np.isin(mask, part, kind="sort")
                overlaps.append(metrics.dice(*pair))
                distances.append(metrics.hausdorff95(*pair, volume.grid.spacing) if thorough else None)
            rows.append([loss, *overlaps, *distances])
        return self.as_array(rows)
