"""The embedded hospitals: fundus photographs generated from a seed."""

from dataclasses import replace

import numpy as np
from PIL import Image

from fedwin.configs.data_schema import DataConfig
from fedwin.data.cache import Cache, Decoded, decoding_code, digest
from fedwin.data.cleaning import cleaned
from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.inputs import classes_in, inputs_of
from fedwin.data.listing import Listing, text_table
from fedwin.data.remarks import Marked, Remark
from fedwin.data.site import Site
from fedwin.data.synthetic.fundus import GLAUCOMA_FROM, Camera, Eye, draw_ratio, mask, photograph
from fedwin.errors import UserError
from fedwin.seeding import derive_seed

DEFAULT_HOSPITALS = 7
MASK_CLASSES = ["0", "1: rim", "2: cup"]
STRUCTURES = {"disc": [1, 2], "cup": [2]}


def hospital_names(count: int) -> list[str]:
    return [f"hospital_{number:02d}" for number in range(1, count + 1)]


class SyntheticSite(Site):
    """A hospital that depends only on `data.synthetic` and its name. Most patients give both eyes."""

    synthetic = True

    def __init__(self, name: str, data: DataConfig) -> None:
        inputs_of(data).require_images(
            "data.volumes.enabled=true needs data.path: the synthetic hospitals have only images."
        )
        if data.findings:
            raise UserError("data.findings names a manifest's columns, so data.path must name the manifest.")
        rng = np.random.default_rng(derive_seed("synthetic", data.synthetic.seed, name))
        self.camera = Camera.draw(rng)
        prevalence = rng.uniform(0.25, 0.5)
        count = round(
            data.synthetic.min_images + rng.random() * (data.synthetic.max_images - data.synthetic.min_images)
        )
        eyes: dict[str, Eye] = {}
        patients: list[str] = []
        while len(eyes) < count:
            patient, diseased = f"{name}-{len(eyes):06d}", rng.random() < prevalence
            for side in (1, -1)[: min(count - len(eyes), 1 + (rng.random() < 0.6))]:
                eye = Eye(int(rng.integers(2**62)), draw_ratio(rng, diseased), side)
                eyes[f"{name}/{len(eyes):06d}.png"] = eye
                patients.append(patient)
        columns = {
            "path": list(eyes),
            "label": ["glaucoma" if eye.ratio >= GLAUCOMA_FROM else "normal" for eye in eyes.values()],
            "patient": patients,
            "cup_to_disc": [f"{eye.ratio:.4f}" for eye in eyes.values()],
        }
        listing, _ = cleaned(name, Listing(text_table(columns)), data)
        super().__init__(name, listing, replace(data, skip_bad=False))
        self.eyes = [eyes[path] for path in listing.table["path"]]
        self.has_masks = data.masks
        if data.masks:
            self.classes = MASK_CLASSES

    def _decode(self, steps: Preprocessing) -> Decoded:
        size, whole = max(steps.shape), replace(steps, trim_border=False)

        def draw(row: int) -> tuple[np.ndarray, list[Remark]]:
            pixels, placement = whole.apply(Image.fromarray(photograph(self.eyes[row], self.camera, size)))
            if not self.has_masks:
                return pixels, []
            drawn = Image.fromarray(mask(self.eyes[row], self.camera, size))
            fitted = placement.squared(drawn, Image.Resampling.NEAREST)
            return np.dstack([pixels, np.asarray(fitted)]), [*map(Marked, classes_in(fitted))]

        return Cache(self.data.cache, threads=1).get(  # drawing holds the interpreter's lock
            slot=digest([self.data.synthetic.seed, self.name, len(self.eyes), whole, self.has_masks]),
            state=digest([decoding_code(), self.fingerprint()]),
            rows=len(self.eyes),
            shape=(*whole.shape, 4 if self.has_masks else 3),
            decode=draw,
            title=f"Drawing {self.name}",
        )

    def read(self, row: int, preprocessing: Preprocessing) -> np.ndarray:
        return self.images(preprocessing)[row]

    def described(self) -> list[tuple[str, str]]:
        side = max(self.data.image_shape)
        return [(f"{side} x {side}", "8-bit RGB")] * len(self)

    def fingerprint(self) -> str:
        return digest(zip((eye.seed for eye in self.eyes), self.table["label"], strict=True))
