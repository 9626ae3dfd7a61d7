"""The `data.volumes.*` keys. docs/volumes.md explains them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from fedwin.configs.typed import Keys, Number, Share, Whole, must_be

MOST_CHANNELS = 16
MOST_VOXELS = 256**3  # in a patch

Spacing = Annotated[
    list[Annotated[Number, Field(ge=0.01, le=100)]],
    Field(min_length=3, max_length=3),
    must_be("[x,y,z], each from 0.01 to 100 mm"),
]
Patch = Annotated[
    list[Annotated[Whole, Field(ge=1, le=512)]],
    Field(min_length=3, max_length=3),
    must_be("[x,y,z], each from 1 to 512 voxels"),
]
Channels = Annotated[
    list[Literal["mr", "ct", "other"]],
    Field(min_length=1, max_length=MOST_CHANNELS),
    must_be(f"a [list] with mr, ct or other for each of 1 to {MOST_CHANNELS} channels"),
]


@dataclass
class VolumesConfig(Keys):
    """How CT and MRI volumes are read. x runs from left to right, y from back to front, and z upwards."""

    enabled: bool = False
    """Read 3D volumes. It is on unasked where `data.path` holds NIfTI files."""
    channels: Channels = field(default_factory=lambda: ["mr"])
    """Each channel's kind: `mr` and `other` are scaled for each volume, and `ct` by `data.window`."""
    spacing: Spacing = field(default_factory=lambda: [1.0, 1.0, 3.0])
    """The voxel, in mm, to which volumes are resampled for segmentation."""
    patch: Patch = field(default_factory=lambda: [96, 96, 16])
    """The voxels that the network sees at once. For classification, the whole volume is resized to this."""
    shrink_patch: bool = True
    """Shrink the patch to a volume that is smaller. Off, as for a network of your own, it is padded."""
    foreground: Share = 0.5
    """The share of training patches that are centred on a structure."""

    def conflicts(self) -> Iterator[str]:
        if math.prod(self.patch) > MOST_VOXELS:
            yield f"data.volumes.patch={self.patch} must hold at most {MOST_VOXELS:,} voxels"
