"""The embedded hospitals: fundus photographs generated from a seed."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from fedwin.configs.data_schema import DataConfig
from fedwin.data.cache import Cache, Decoded, decoding_code, digest
from fedwin.data.cleaning import cleaned
from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.images.reader import read_image
from fedwin.data.listing import Listing, text_table
from fedwin.data.site import Site
from fedwin.data.synthetic import fundus
from fedwin.errors import UserError
from fedwin.seeding import derive_seed

DEFAULT_HOSPITALS = 7
MASK_CLASSES = ["0", "1: rim", "2: cup"]
STRUCTURES = {"disc": [1, 2], "cup": [2]}


def hospital_names(count: int) -> list[str]:
    return [f"hospital_{number:02d}" for number in range(1, count + 1)]


@cache
def _drawing_code() -> str:
    """So that the cache notices a change to the drawing."""
    return digest([Path(fundus.__file__).read_bytes()])


class SyntheticSite(Site):
    """A hospital that depends only on `data.synthetic` and its name. Most patients give both eyes."""

    synthetic = True

    def __init__(self, name: str, data: DataConfig) -> None:
        if data.findings:
            raise UserError("data.findings names a manifest's columns, so data.path must name the manifest.")
        rng = np.random.default_rng(derive_seed("synthetic", data.synthetic.seed, name))
        self.camera = fundus.Camera.draw(rng)
        prevalence = rng.uniform(0.25, 0.5)
        count = round(
            data.synthetic.min_images + rng.random() * (data.synthetic.max_images - data.synthetic.min_images)
        )
        eyes: dict[str, fundus.Eye] = {}
        patients: list[str] = []
        while len(eyes) < count:
            patient, diseased = f"{name}-{len(eyes):06d}", rng.random() < prevalence
            for side in (1, -1)[: min(count - len(eyes), 1 + (rng.random() < 0.6))]:
                eye = fundus.Eye(int(rng.integers(2**62)), fundus.draw_ratio(rng, diseased), side)
                eyes[f"{name}/{len(eyes):06d}.png"] = eye
                patients.append(patient)
        columns = {
            "path": list(eyes),
            "label": ["glaucoma" if eye.ratio >= fundus.GLAUCOMA_FROM else "normal" for eye in eyes.values()],
            "patient": patients,
            "cup_to_disc": [f"{eye.ratio:.4f}" for eye in eyes.values()],
        }
        listing, _ = cleaned(name, Listing(text_table(columns)), data)
        super().__init__(name, listing, replace(data, skip_bad=False))
        self.eyes = [eyes[path] for path in listing.table["path"]]
        self.has_masks = data.masks
        if data.masks:
            self.classes = MASK_CLASSES

    def _drawn(
        self, kind: object, shape: tuple[int, ...], draw: Callable[[fundus.Eye], np.ndarray]
    ) -> Decoded:
        return Cache(self._data.cache, threads=1).get(  # drawing holds the interpreter's lock
            slot=digest([self._data.synthetic.seed, self.name, len(self.eyes), kind]),
            state=digest([_drawing_code(), decoding_code(), self.fingerprint()]),
            rows=len(self.eyes),
            shape=shape,
            decode=lambda row: draw(self.eyes[row]),
            title=f"Drawing {self.name}",
        )

    def _decode(self, preprocessing: Preprocessing) -> Decoded:
        size, whole = max(preprocessing.shape), replace(preprocessing, trim_border=False)
        return self._drawn(
            whole, (*whole.shape, 3), lambda eye: read_image(fundus.photograph(eye, self.camera, size), whole)
        )

    def read(self, row: int, preprocessing: Preprocessing) -> np.ndarray:
        return self.images(preprocessing)[row]

    def masks(self, preprocessing: Preprocessing) -> np.ndarray:
        size, whole = max(preprocessing.shape), replace(preprocessing, trim_border=False)
        placement = whole.apply(Image.new("L", (size, size)))[1]

        def draw(eye: fundus.Eye) -> np.ndarray:
            mask = Image.fromarray(fundus.mask(eye, self.camera, size))
            return np.asarray(placement.squared(mask, Image.Resampling.NEAREST))

        return self._drawn(("masks", placement), whole.shape, draw).pixels

    def fingerprint(self) -> str:
        return digest(zip((eye.seed for eye in self.eyes), self.table["label"], strict=True))
