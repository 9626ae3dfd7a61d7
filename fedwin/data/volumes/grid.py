"""Where voxels lie in the patient, and moving arrays between grids with MONAI.

Arrays are [channels, z, y, x], and keys are [x, y, z].
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedwin.configs.data_schema import DataConfig
from fedwin.data.remarks import Remark

CT_WINDOW = (0.0, 2000.0)  # unless `data.window` is set: from air to bone

Shape = tuple[int, ...]

MOST_VOXELS = 2**28  # over all channels: 512 x 512 x 1024
STANDARD = "SAR"  # the directions in which z, y and x grow
FROM_LPS = np.diag([-1.0, -1, 1, 1])  # from the millimetres of DICOM and ITK
_SAME_PLACE = 0.05  # of a voxel
_AVERAGED_FROM = 3  # an axis that shrinks so many times would lose whole voxels to interpolation


@dataclass(frozen=True)
class VolumeSteps:
    """`data.volumes`, with the axes in the arrays' order. Without a `spacing`, the patch is the volume."""

    channels: tuple[str, ...]
    spacing: tuple[float, ...] | None
    patch: Shape
    shrink_patch: bool
    window: tuple[float, ...]

    @classmethod
    def of(cls, data: DataConfig, window: Sequence[float] | None = None) -> Self:
        keys = data.volumes
        return cls(
            channels=tuple(keys.channels),
            spacing=tuple(map(float, keys.spacing[::-1])) if data.masks else None,
            patch=tuple(keys.patch[::-1]),
            shrink_patch=keys.shrink_patch,
            window=tuple(map(float, window or data.window or CT_WINDOW)),
        )

    def resampled(self, shape: Sequence[int], spacing: Sequence[float]) -> Shape:
        """The shape at which the network sees a volume. It covers the same millimetres."""
        if self.spacing is None:
            return self.patch
        return tuple(
            max(1, round(round(count * own / wanted, 3)))  # a header's rounding must not decide a tie
            for count, own, wanted in zip(shape, spacing, self.spacing, strict=True)
        )

    def patch_for(self, shape: Sequence[int]) -> Shape:
        return tuple(map(min, self.patch, shape)) if self.shrink_patch else self.patch


@dataclass(frozen=True, eq=False)
class Grid:
    """`affine` takes a voxel's indices to millimetres rightwards, forwards and upwards."""

    shape: Shape
    affine: np.ndarray

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(np.linalg.norm(self.affine[:3, :3], axis=0).tolist())

    @property
    def axes(self) -> str:
        from nibabel.orientations import aff2axcodes

        return "".join(aff2axcodes(self.affine))

    def indices_in(self, other: "Grid", indices: np.ndarray) -> np.ndarray:
        """Where the voxels `indices`, [N, 3], lie among the other's."""
        between = np.linalg.solve(other.affine, self.affine)
        return indices @ between[:3, :3].T + between[:3, 3]

    def matches(self, other: "Grid", within: float = _SAME_PLACE) -> bool:
        corners = np.array([*itertools.product(*((0, count - 1) for count in self.shape))])
        moved = np.abs(self.indices_in(other, corners) - corners).max()
        return self.shape == other.shape and bool(moved < within)

    def is_cut_from(self, other: "Grid") -> bool:
        """Whether its voxels are the other's, in a box of another size."""
        affine = other.affine.copy()
        affine[:, 3] = other.affine @ [*self.indices_in(other, np.zeros(3)).round(), 1]
        return self.matches(Grid(self.shape, affine))


def check_voxels(shape: Sequence[int], what: str = "it is", remedy: str = "crop it") -> None:
    """Refuse a volume from its header, before it is read."""
    if math.prod(map(int, shape)) > MOST_VOXELS:
        raise ValueError(f"{what} {sides(shape)} voxels, past the limit of {MOST_VOXELS:,}; {remedy}")


def sides(values: Iterable[float]) -> str:
    return " x ".join(f"{value:.3g}" if isinstance(value, float) else str(value) for value in values)


def oriented(values: Tensor, grid: Grid, axes: str = STANDARD) -> tuple[Tensor, Grid]:
    """[C, ...] with its axes flipped and swapped to run in these directions. Nothing is interpolated."""
    from monai.data import MetaTensor
    from monai.transforms import Orientation

    turn = Orientation(axes, labels=(("L", "R"), ("P", "A"), ("I", "S")))
    turned = turn(MetaTensor(values, torch.from_numpy(grid.affine)))
    assert isinstance(turned, MetaTensor)
    return turned.as_tensor(), Grid(tuple(turned.shape[1:]), turned.affine.numpy())


def resized(values: Tensor, shape: Shape) -> Tensor:
    """[C, ...] over the same extent: linearly, or by averaging along an axis that shrinks much."""
    from monai.data import MetaTensor
    from monai.transforms import Resize

    pairs = zip(values.shape[1:], shape, strict=True)
    averaged = tuple(wanted if own >= _AVERAGED_FROM * wanted else own for own, wanted in pairs)
    for size, mode in ((averaged, "area"), (shape, "trilinear")):
        if values.shape[1:] != size:
            result = Resize(size, mode=mode)(values)
            values = result.as_tensor() if isinstance(result, MetaTensor) else result
    return values


def likeliest(chances: Iterable[tuple[int, Tensor]], shape: Shape) -> np.ndarray:
    """From (class, its chances [z, y, x]) to each voxel's class at `shape`, a class in memory at a time."""
    classes, best = torch.zeros(shape, dtype=torch.uint8), torch.full(shape, -math.inf)
    for number, plane in chances:
        chance = resized(plane[None].float(), shape)[0]
        classes.masked_fill_(chance > best, number)
        torch.maximum(best, chance, out=best)
    return classes.numpy()


def moved(values: Tensor, grid: Grid, to: Grid, mode: str) -> Tensor:
    """[C, ...] at the voxels of another grid, and 0 where it has none."""
    from monai.data import MetaTensor
    from monai.transforms import SpatialResample

    source = MetaTensor(values.float(), torch.from_numpy(grid.affine))
    resample = SpatialResample(mode=mode, padding_mode="zeros", dtype=torch.float32)
    result = resample(source, dst_affine=torch.from_numpy(to.affine), spatial_size=to.shape)
    return result.as_tensor() if isinstance(result, MetaTensor) else result


@dataclass
class Scan:
    """A volume as its file holds it: float32 [C, ...], in Hounsfield units or the scanner's own."""

    values: np.ndarray
    grid: Grid
    remarks: list[Remark] = field(default_factory=list)
    modality: str = ""  # DICOM's
    qform: Grid | None = None  # a NIfTI file's, where it contradicts the sform
    planes: np.ndarray | None = None  # where the slices of an uneven series lie, along the grid's last axis
    scaling: tuple[float, float] = (1, 0)  # the slope and intercept that have been applied
    segments: dict[int, str] = field(default_factory=dict)  # the name of each value, in a segmentation
