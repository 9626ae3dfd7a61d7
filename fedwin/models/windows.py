"""Running a network over volumes, which are too large to see at once."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedwin.data.tensors import to_tensor
from fedwin.data.volumes.cached import Volume, Volumes
from fedwin.data.volumes.patches import cut, draw_region, patch_shape

OVERLAP = 0.25  # of a window with the next
AT_ONCE = 4  # patches


@dataclass(frozen=True)
class VolumeBatches:
    """Volumes for a network. Iterating gives one fixed patch of each, from which statistics are taken."""

    volumes: Volumes
    device: torch.device

    def __iter__(self) -> Iterator[Tensor]:
        if not (count := len(self.volumes)):
            return
        shape, rng = patch_shape(self.volumes.members), np.random.RandomState(0)
        patches = (cut(one.image, draw_region(one, shape, 0, rng), shape) for one in self.volumes)
        for part in np.array_split(range(count), -(-count // AT_ONCE)):
            yield to_tensor(np.stack([*itertools.islice(patches, len(part))]), self.device)

    def whole(self, predict: Callable[[Tensor], Sequence[Tensor]]) -> Iterator[Sequence[Tensor]]:
        """Yield for each volume what `predict` gives for a batch: logits, then any number for each image.

        The windows' logits are blended, and their numbers averaged.
        """
        for volume in self.volumes:
            if volume.steps.spacing is None:
                yield predict(to_tensor(volume.image[None], self.device))
            else:
                yield self._by_windows(volume, predict)

    def _by_windows(self, volume: Volume, predict: Callable[[Tensor], Sequence[Tensor]]) -> list[Tensor]:
        from monai.inferers import sliding_window_inference

        numbers: list[list[Tensor]] = []

        def logits(windows: Tensor) -> Tensor:
            found, *more = predict(windows)
            numbers.append(more)
            return found

        blended = sliding_window_inference(
            to_tensor(volume.image[None], "cpu"),
            volume.steps.patch_for(volume.shape),
            AT_ONCE,
            logits,
            OVERLAP,
            "gaussian",
            padding_mode="replicate",
            sw_device=self.device,
            device="cpu",
        )
        assert isinstance(blended, Tensor)
        return [blended, *(torch.cat(kind).mean(0, keepdim=True) for kind in zip(*numbers, strict=True))]
