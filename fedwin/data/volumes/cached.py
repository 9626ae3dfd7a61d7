"""Volumes as a network sees them. Each is read once, into files of which only a patch is mapped at a time."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedwin.data import traits
from fedwin.data.cache import decoding_code, digest, locked, private_file, read_index, write_index
from fedwin.data.fingerprints import file_hashes
from fedwin.data.listing import SEPARATOR
from fedwin.data.masks.meaning import VOID
from fedwin.data.volumes.grid import Grid, likeliest, oriented
from fedwin.data.volumes.masks import read_mask
from fedwin.data.volumes.names import VolumeStore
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
    content: str = ""  # a digest of its files' bytes, if that is known already

    def read(self) -> None:
        """Raise now the `UnreadableImage` that its first use would."""
        _ = self._facts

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
        with np.load(self._file("own.npz", self._facts)) as stored:
            return stored["mask"]

    @property
    def shape(self) -> Shape:
        """That of `image`, without its channels."""
        return tuple(self._facts["shape"])

    @property
    def grid(self) -> Grid:
        """The file's own voxels, turned to the standard axes."""
        return self._grid("grid")

    @property
    def stored(self) -> Grid:
        """The file's own voxels, in its own order."""
        return self._grid("stored")

    @property
    def classes(self) -> list[int]:
        """Those in its mask, without the background."""
        return self._facts["classes"]

    @property
    def traits(self) -> list[str]:
        return self._facts["traits"]

    def on_own_grid(self, logits: Tensor | np.ndarray) -> np.ndarray:
        """From [classes, z, y, x] to each voxel's likeliest class on `grid`."""
        return likeliest(enumerate(torch.as_tensor(logits).softmax(0)), self.grid.shape)

    def as_stored(self, mask: np.ndarray) -> np.ndarray:
        """From `grid` to `stored`."""
        return oriented(torch.from_numpy(mask)[None], self.grid, self.stored.axes)[0][0].numpy()

    def _grid(self, key: str) -> Grid:
        shape, affine = self._facts[key]
        return Grid(tuple(shape), np.array(affine))

    def _array(self, name: str) -> np.ndarray:
        return np.load(self._file(f"{name}.npy", self._facts), "r")

    def _file(self, name: str, facts: Mapping[str, Any]) -> Path:
        return self.folder / f"{facts['slot']}-{name}"

    @cached_property
    def _facts(self) -> dict[str, Any]:
        """They are written last, so that an entry which has them is whole."""
        steps = self.steps
        settings = steps.channels, steps.spacing or steps.patch, steps.window, self.masks, self.mask_values
        new: dict[str, Any] = {"slot": digest([self.path, *settings])[:32]}
        new["state"] = digest([decoding_code(), self.content or self._own_content(new)])
        with locked(index := self._file("facts.json", new)):
            stored = read_index(index)
            if stored.get("state") == new["state"] and self._is_whole(stored):
                return stored
            index.unlink(missing_ok=True)
            self._write(new)
            write_index(index, new)
        return new

    def _own_content(self, facts: Mapping[str, Any]) -> str:
        files = VolumeStore(len(self.steps.channels)).files(self.path) + self.masks.split(SEPARATOR)
        return digest(file_hashes(files, self._file("files.json", facts)).values())

    def _is_whole(self, facts: Mapping[str, Any]) -> bool:
        return all(_checksum(self._file(name, facts)) == crc32 for name, crc32 in facts["crc32"].items())

    def _write(self, facts: dict[str, Any]) -> None:
        volume = open_volume(self.path, self.steps)
        arrays = {"image.npy": as_seen(volume, self.steps)}
        volume.values = torch.empty(0)  # free before the mask is read
        shape = arrays["image.npy"].shape[1:]
        facts |= {"shape": shape, "classes": [], "traits": volume.traits, "crc32": {}}
        for key, grid in (("grid", volume.grid), ("stored", volume.stored)):
            facts[key] = grid.shape, grid.affine.tolist()
        if self.masks:
            own, noticed = read_mask(self.masks, volume, self.mask_values)
            counts = dict(
                zip(*(found.tolist() for found in np.unique(own[own > 0], return_counts=True)), strict=True)
            )
            mask = likeliest(((number, torch.from_numpy(own == number)) for number in (0, *counts)), shape)
            classes = [number for number in counts if number != VOID]
            places = {number: np.flatnonzero(mask == number) for number in classes}
            rng = np.random.default_rng(0)
            centres = [rng.choice(found, _CENTRES) for found in places.values() if len(found)]
            least = _LEAST_KEPT * mask.size / own.size
            noticed += [f"{traits.LOST}{n}" for n in classes if len(places[n]) < least * counts[n]]
            noticed += [traits.VOID] * (VOID in counts)
            arrays |= {"mask.npy": mask, "centres.npy": np.array(centres, np.int64).ravel(), "own.npz": own}
            facts |= {"classes": classes, "traits": volume.traits + noticed}
        for name, array in arrays.items():
            with private_file(self._file(name, facts)) as file:
                if name.endswith(".npz"):
                    np.savez_compressed(file, mask=array)
                else:
                    np.save(file, array)
            facts["crc32"][name] = _checksum(self._file(name, facts))


def _checksum(path: Path) -> int | None:
    """The CRC-32 of a file, read a piece at a time. None if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return reduce(lambda crc32, piece: zlib.crc32(piece, crc32), iter(lambda: file.read(1 << 20), b""), 0)
    return None


@dataclass(frozen=True)
class Volumes:
    """A site's volumes, in the place of an array of images or of masks. Rows are taken alike."""

    members: Sequence[Volume]

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[Volume]:
        return iter(self.members)

    def __getitem__(self, rows: Any) -> "Volumes":
        return replace(self, members=[self.members[row] for row in np.arange(len(self))[rows].ravel()])
