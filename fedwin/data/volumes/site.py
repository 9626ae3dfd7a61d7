"""One hospital's volumes."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from fedwin.configs.data_schema import DataConfig
from fedwin.data.cache import Cache, Decoded, cache_folder, digest
from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.listing import Listing
from fedwin.data.masks.values import given_values
from fedwin.data.site import Site
from fedwin.data.site_keys import site_entries
from fedwin.data.volumes.cached import Volume, Volumes
from fedwin.data.volumes.grid import sides
from fedwin.data.volumes.names import VolumeStore
from fedwin.data.volumes.reader import require_libraries
from fedwin.data.volumes.slices import preview
from fedwin.data.volumes.steps import VolumeSteps
from fedwin.errors import UserError

PREVIEW = 96  # pixels


class VolumeSite(Site):
    """`images` and `masks` give `Volumes`. Its decoded pixels are a slice of each, for checks and reports."""

    def __init__(self, name: str, listing: Listing, data: DataConfig, skipped: int = 0) -> None:
        require_libraries()
        super().__init__(name, replace(listing, store=VolumeStore(data.volume_channels)), data, skipped)
        self._listed: dict[VolumeSteps, list[Volume]] = {}

    def images(self, preprocessing: Preprocessing) -> Any:
        self._pixels(preprocessing)
        volumes = self._volumes(preprocessing)
        return Volumes([volume for row, volume in enumerate(volumes) if row not in self._unreadable])

    def masks(self, preprocessing: Preprocessing) -> Any:
        super().masks(preprocessing)
        return self.images(preprocessing)

    def previews(self, preprocessing: Preprocessing) -> tuple[np.ndarray, np.ndarray | None]:
        return super().images(preprocessing), super().masks(preprocessing) if self.has_masks else None

    @cached_property
    def mask_counts(self) -> Counter[int]:
        volumes = self.images(Preprocessing.of(self._data)) if len(self) else []
        return Counter(number for volume in volumes for number in volume.classes)

    def described(self) -> list[tuple[str, str]]:
        """Each volume's voxels, then their size and the directions of its file's axes."""
        volumes = self.images(Preprocessing.of(self._data)) if len(self) else []
        return [
            (sides(v.grid.shape[::-1]), f"{sides(v.grid.spacing[::-1])} mm, {v.stored.axes}") for v in volumes
        ]

    def _volumes(self, preprocessing: Preprocessing) -> list[Volume]:
        """One for each row of the listing."""
        steps = preprocessing.volumes or VolumeSteps.of(self._data)
        steps = replace(steps, window=tuple(map(float, self._data.window or steps.window)))
        if steps not in self._listed:
            table, folder = self.listing.table, cache_folder(self._data.cache) / "volumes"
            masks = table["mask"] if self.has_masks else [""] * len(table)
            meaning = given_values(site_entries(self._data.mask_values, self.name))
            self._listed[steps] = [
                Volume(path, steps, folder, cell, meaning, content)
                for path, cell, content in zip(table["path"], masks, self._contents(), strict=True)
            ]
        return self._listed[steps]

    def _decode(self, preprocessing: Preprocessing) -> Decoded:
        volumes = self._volumes(preprocessing)
        highest = max((max(parts) for parts in self._data.structures.values()), default=None)

        def read(row: int) -> tuple[np.ndarray, list[str]]:
            volume = volumes[row]
            if highest is not None and (found := max(volume.classes, default=0)) > highest:
                raise UserError(f"The mask {volume.masks} holds class {found}, which data.structures lacks.")
            return preview(volume, PREVIEW), [*dict.fromkeys(volume.traits)]

        settings = [(one.steps, one.mask_values, self.has_masks, highest) for one in volumes[:1]]
        return Cache(
            self._data.cache, self._data.decode_threads or 1
        ).get(  # each thread holds a whole volume
            slot=digest(["volumes", self.folder, self.name, settings]),
            state=self._state([volume.content for volume in volumes]),
            rows=len(volumes),
            shape=(PREVIEW, PREVIEW, 4 if self.has_masks else 3),
            decode=read,
            title=f"Reading {self.name}",
        )
