"""Volumes as a network sees them: cached, cut into patches, run through windows, and shown as slices."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedwin.data.augmentation import to_tensor
from fedwin.data.cache import Entry, Index, decoding_code, digest
from fedwin.data.images.pixels import scaled
from fedwin.data.masks import VOID
from fedwin.data.remarks import Flag, Lost, Marked, Remark, from_json, to_json
from fedwin.data.volumes.grid import Grid, Shape, VolumeSteps, likeliest, oriented
from fedwin.data.volumes.reader import as_seen, open_volume, read_mask
from fedwin.files import replacing

_CENTRES = 2000  # voxels of each class, on which a training patch may be centred
_LEAST_KEPT = 0.25  # of a structure's cubic millimetres: with less, resampling has erased it

OVERLAP = 0.25  # of a window with the next
AT_ONCE = 4  # patches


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
            with replacing(self._entry.file("own.npz")) as file:
                np.savez_compressed(file, mask=own)
        for name, array in arrays.items():
            with replacing(self._entry.file(f"{name}.npy")) as file:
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


def patch_shape(volumes: Sequence[Volume]) -> Shape:
    """Return one shape for all these volumes, so that they share a batch. It may shrink to their median."""
    median = np.quantile([volume.shape for volume in volumes], 0.5, axis=0, method="lower")
    return volumes[0].steps.patch_for(median.tolist())


def draw_region(
    volume: Volume, shape: Shape, foreground: float, rng: np.random.RandomState
) -> tuple[slice, ...]:
    """Draw a patch's place: centred on a structure with the chance `foreground`, and else anywhere."""
    from monai.transforms import SpatialCrop
    from monai.transforms.utils import generate_pos_neg_label_crop_centers

    size = tuple(map(min, shape, volume.shape))
    anywhere = rng.randint(np.prod(volume.shape), size=1)
    marked = volume.centres if foreground and len(volume.centres) else anywhere
    (centre,) = generate_pos_neg_label_crop_centers(size, 1, foreground, volume.shape, marked, anywhere, rng)
    return tuple(SpatialCrop(roi_center=centre, roi_size=size).slices)


def cut(array: np.ndarray, region: tuple[slice, ...], shape: Shape) -> np.ndarray:
    """Cut the region from [..., z, y, x]. Where it is smaller than `shape`, its outer voxels are repeated."""
    depth, height, width = region
    part = array[..., depth, height, width]
    lacking = np.subtract([*part.shape[:-3], *shape], part.shape)
    return np.pad(part, np.column_stack([lacking // 2, lacking - lacking // 2]), "edge")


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


def shown(plane: np.ndarray, grid: Grid, side: int, resampling: Image.Resampling) -> np.ndarray:
    """Fit uint8 [y, x], which covers the extent of `grid`, into a square in true proportions."""
    extent = np.multiply(grid.shape, grid.spacing)[:0:-1]
    width, height = np.maximum(1, np.rint(extent * side / extent.max())).astype(int).tolist()
    square = Image.new("L", (side, side))
    picture = Image.fromarray(np.ascontiguousarray(plane[::-1, ::-1])).resize((width, height), resampling)
    square.paste(picture, ((side - width) // 2, (side - height) // 2))
    return np.asarray(square)


def grey(plane: np.ndarray, grid: Grid, side: int) -> np.ndarray:
    """As `shown`, from values between 0 and 1 to RGB."""
    return np.dstack([shown(scaled(plane, 0, 1), grid, side, Image.Resampling.BICUBIC)] * 3)


def preview(volume: Volume, side: int) -> np.ndarray:
    """uint8 [S, S, 3]: the middle slice. With a mask it is the fullest, and the mask is a fourth channel."""
    place = (
        int(np.count_nonzero(volume.mask, axis=(1, 2)).argmax()) if volume.classes else volume.shape[0] // 2
    )
    pixels = grey(volume.image[0, place], volume.grid, side)
    if not volume.masks:
        return pixels
    return np.dstack([pixels, shown(volume.mask[place], volume.grid, side, Image.Resampling.NEAREST)])
