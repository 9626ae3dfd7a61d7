"""Cutting patches from volumes."""

from collections.abc import Sequence

import numpy as np

from fedwin.data.volumes.cached import Volume
from fedwin.data.volumes.steps import Shape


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
