"""Volumes as a network sees them. Each is read once, into files of which only a patch is mapped at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedwin.data.cache import Entry, Index, decoding_code, digest, private_file
from fedwin.data.masks.meaning import VOID
from fedwin.data.remarks import Flag, Lost, Marked, Remark, from_json, to_json
from fedwin.data.volumes.grid import Grid, likeliest, oriented
from fedwin.data.volumes.masks import read_mask
from fedwin.data.volumes.reader import as_seen, open_volume
from fedwin.data.volumes.steps import Shape, VolumeSteps

_CENTRES = 2000  # voxels of each class, on which a training patch may be centred
_LEAST_KEPT = 0.25  # of a structure's cubic millimetres: with less, resampling has erased it


@dataclass(frozen=True)
class Volume:
    """One volume, perhaps with its `masks`. Its first use reads it, unless `folder` has it already."""

    path: str
    steps: VolumeSteps
    folder: Path
    masks: str = ""
    mask_values: Mapping[int, int] = field(default_factory=dict)
    content: str = ""  # a digest of its files' bytes, which a `folder` needs if it outlives them

    @property
    def image(self) -> np.ndarray:
        """float16 [C, z, y, x], memory-mapped."""
        return self._array("image")

    @property
    def mask(self) -> np.ndarray:
        """uint8 [z, y, x], on the grid of `image`. An undecided voxel is `VOID`."""
        return self._array("mask")

    @property
    def centres(self) -> np.ndarray:
        """Flat indices into `mask`: as many for a small class as for a large one."""
        return self._array("centres")

    @property
    def own_mask(self) -> np.ndarray:
        """uint8 [z, y, x], on `grid`."""
        with self._array("own", "npz") as stored:
            return stored["mask"]

    @property
    def shape(self) -> Shape:
        """That of `image`, without its channels."""
        return tuple(self._index["shape"])

    @property
    def grid(self) -> Grid:
        """The file's own voxels, turned to the standard axes."""
        return self._grid("grid")

    @property
    def stored(self) -> Grid:
        """The file's own voxels, in its own order."""
        return self._grid("stored")

    @property
    def remarks(self) -> list[Remark]:
        return [from_json(remark) for remark in self._index["remarks"]]

    @property
    def classes(self) -> list[int]:
        """Those in its mask, without the background."""
        return [remark.number for remark in self.remarks if isinstance(remark, Marked)]

    def on_own_grid(self, logits: Tensor | np.ndarray) -> np.ndarray:
        """Turn logits [classes, z, y, x] into each voxel's likeliest class on `grid`."""
        return likeliest(enumerate(torch.as_tensor(logits).softmax(0)), self.grid.shape)

    def restored(self, chances: np.ndarray) -> np.ndarray:
        """Turn probabilities [classes, z, y, x] into each voxel's likeliest class on `stored`."""
        return self.as_stored(likeliest(enumerate(torch.from_numpy(chances)), self.grid.shape))

    def as_stored(self, mask: np.ndarray) -> np.ndarray:
        """Turn a mask from `grid` to `stored`."""
        return oriented(torch.from_numpy(mask)[None], self.grid, self.stored.axes)[0][0].numpy()

    def _grid(self, key: str) -> Grid:
        shape, affine = self._index[key]
        return Grid(tuple(shape), np.array(affine))

    def _array(self, name: str, kind: str = "npy") -> Any:
        _ = self._index  # its first use writes the files
        return np.load(self._entry.file(f"{name}.{kind}"), "r")

    @cached_property
    def _entry(self) -> Entry:
        steps = self.steps
        settings = steps.channels, steps.spacing or steps.patch, steps.window, self.masks, self.mask_values
        files = ("image.npy", "mask.npy", "centres.npy", "own.npz") if self.masks else ("image.npy",)
        return Entry(self.folder / digest([self.path, *settings])[:32], files)

    @cached_property
    def _index(self) -> Index:
        with self._entry.current(digest([decoding_code(), self.content]), self._write) as index:
            return index

    def _write(self) -> Index:
        volume = open_volume(self.path, self.steps)
        arrays, remarks = {"image": as_seen(volume, self.steps)}, volume.remarks
        volume.values = torch.empty(0)  # free before the mask is read
        shape = arrays["image"].shape[1:]
        if self.masks:
            own, noticed = read_mask(self.masks, volume, self.mask_values)
            arrays["mask"], arrays["centres"], found = _resampled(own, shape)
            remarks = remarks + noticed + found
            with private_file(self._entry.file("own.npz")) as file:
                np.savez_compressed(file, mask=own)
        for name, array in arrays.items():
            with private_file(self._entry.file(f"{name}.npy")) as file:
                np.save(file, array)
        return {
            "shape": shape,
            "grid": (volume.grid.shape, volume.grid.affine.tolist()),
            "stored": (volume.stored.shape, volume.stored.affine.tolist()),
            "remarks": [to_json(remark) for remark in remarks],
        }


def _resampled(own: np.ndarray, shape: Shape) -> tuple[np.ndarray, np.ndarray, list[Remark]]:
    """Return the mask at `shape`, the centres for its patches, and remarks on its classes."""
    numbers, sizes = np.unique(own[own > 0], return_counts=True)
    counts = dict(zip(numbers.tolist(), sizes.tolist(), strict=True))
    mask = likeliest(((number, torch.from_numpy(own == number)) for number in (0, *counts)), shape)
    places = {number: np.flatnonzero(mask == number) for number in counts if number != VOID}
    rng, least = np.random.default_rng(0), _LEAST_KEPT * mask.size / own.size
    centres = [rng.choice(found, _CENTRES) for found in places.values() if len(found)]
    remarks: list[Remark] = [Flag.VOID if number == VOID else Marked(number) for number in counts]
    remarks += [Lost(number) for number, found in places.items() if len(found) < least * counts[number]]
    return mask, np.array(centres, np.int64).ravel(), remarks


@dataclass(frozen=True)
class Volumes:
    """A site's volumes, in the place of an array of images or of masks. Rows are taken alike."""

    members: Sequence[Volume]

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[Volume]:
        return iter(self.members)

    def __getitem__(self, rows: Any) -> "Volumes":
        return Volumes([self.members[row] for row in np.arange(len(self))[rows].ravel()])
