"""A volume's mask as class numbers, on the grid of its image."""

from collections.abc import Mapping

import numpy as np
import torch

from fedwin.configs.data_schema import MOST_MASK_CLASSES
from fedwin.data.listing import SEPARATOR, some
from fedwin.data.remarks import Flag, Remark
from fedwin.data.volumes.grid import Grid, moved, oriented, sides
from fedwin.data.volumes.names import is_nifti
from fedwin.data.volumes.nifti import read_nifti
from fedwin.data.volumes.reader import OpenVolume, reading

_MOST_OUTSIDE = 0.01  # of a mask's structure
_VOXELS_TRIED = 10_000


def read_mask(cell: str, image: OpenVolume, meaning: Mapping[int, int]) -> tuple[np.ndarray, list[Remark]]:
    """Return uint8 [z, y, x], and remarks on it. Where several masks overlap, the highest class wins."""
    found: list[Remark] = []
    joined = np.zeros(image.grid.shape, np.uint8)
    for path in cell.split(SEPARATOR):
        with reading(f"The mask {path}"):
            np.maximum(joined, _on_image(path, image, meaning, found), out=joined)
    return joined, found


def _on_image(path: str, image: OpenVolume, meaning: Mapping[int, int], found: list[Remark]) -> np.ndarray:
    if not is_nifti(path):
        raise ValueError("a volume's mask is a .nii or .nii.gz file")
    scan = read_nifti(path, 1, "A mask holds one class number for each voxel")
    classes, grid = oriented(torch.from_numpy(_classes(scan.values, meaning)), scan.grid)
    if grid.matches(image.grid):
        return classes[0].numpy()
    differs = f"it lies on another grid ({_described(scan.grid)}) than its image ({_described(image.stored)})"
    remedy = "save it with its image's affine"
    if not scan.placed or Flag.UNPLACED in image.remarks or _is_blank(scan.grid) or _is_blank(image.stored):
        raise ValueError(f"{differs}, and one of the two has no place in the patient; {remedy}")
    if (share := _share_outside(classes[0].numpy(), grid, image.grid)) > _MOST_OUTSIDE:
        raise ValueError(f"{differs}, with {share:.0%} of its structure outside the image; {remedy}")
    found.append(Flag.RESAMPLED)
    return moved(classes, grid, image.grid, "nearest")[0].byte().numpy()


def _is_blank(grid: Grid) -> bool:
    """Whether the affine is `np.eye(4)`, as a script leaves it that saves a bare array."""
    return bool(np.array_equal(np.abs(grid.affine), np.eye(4)))


def _described(grid: Grid) -> str:
    return f"{sides(grid.shape)} voxels of {sides(grid.spacing)} mm, {grid.axes}"


def _share_outside(classes: np.ndarray, grid: Grid, image: Grid) -> float:
    marked = np.flatnonzero(classes)
    voxels = np.column_stack(np.unravel_index(marked[:: len(marked) // _VOXELS_TRIED + 1], classes.shape))
    places = grid.indices_in(image, voxels)
    outside = ((places < -1) | (places > np.array(image.shape))).any(axis=1)
    return float(outside.mean()) if len(marked) else 0.0


def _classes(values: np.ndarray, meaning: Mapping[int, int]) -> np.ndarray:
    values[np.isnan(values)] = 0  # as SPM marks the background
    stored = np.unique(values[values != 0])
    if not (np.abs(stored - np.rint(stored)) < 0.01).all():
        raise ValueError("its values are not whole numbers; resample masks by nearest neighbour")
    numbers = sorted({*map(round, stored.tolist())})
    if not meaning:
        meaning = {255: 1} if numbers == [255] else {number: number for number in range(MOST_MASK_CLASSES)}
    if unknown := [number for number in numbers if number and number not in meaning]:
        raise ValueError(
            f"it holds the unknown values {some(map(str, unknown))}; "
            "give each its class in data.mask_values, or null for void"
        )
    whole, classes = np.rint(values, out=values), np.zeros_like(values, np.uint8)
    for number in {0, *numbers}:
        classes[whole == number] = meaning.get(number, 0)
    return classes
