"""The embedded hospitals: disc-centred fundus photographs, drawn from a seed.

Lengths are in half-widths of the picture, so an eye is the same at every size.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
from PIL import Image, ImageDraw

from fedwin.configs.data_schema import DataConfig
from fedwin.data.cache import Cache, Decoded, decoding_code, digest
from fedwin.data.cleaning import cleaned
from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.inputs import classes_in, inputs_of
from fedwin.data.listing import Listing, text_table
from fedwin.data.remarks import Marked, Remark
from fedwin.data.site import Site
from fedwin.errors import UserError
from fedwin.seeding import derive_seed

GLAUCOMA_FROM = 0.6  # vertical cup-to-disc ratio
_LABELS = {  # from that ratio, by `data.label_kind`
    "classes": lambda ratio: "glaucoma" if ratio >= GLAUCOMA_FROM else "normal",
    "grades": lambda ratio: str(np.digitize(ratio, [0.4, GLAUCOMA_FROM, 0.75])),
    "numbers": lambda ratio: f"{ratio:.4f}",
}

_RETINA = np.array([0.74, 0.33, 0.16], np.float32)
_RIM = np.array([0.92, 0.56, 0.30], np.float32)
_CUP = np.array([0.99, 0.84, 0.58], np.float32)
_BLOOD = np.array([0.30, 0.72, 0.62], np.float32)  # the share of each colour that a vein absorbs
# Where vessels leave the disc and how they bend, in radians from the side of the macula; then their width.
_VESSELS = ((1.45, -0.8, 1.0), (2.0, 0.45, 0.7))

DEFAULT_HOSPITALS = 7
MASK_CLASSES = ["0", "1: rim", "2: cup"]
STRUCTURES = {"disc": [1, 2], "cup": [2]}


@dataclass(frozen=True)
class Camera:
    """What makes one hospital's photographs differ from another's."""

    gains: tuple[float, ...]
    exposure: float
    gamma: float
    haze: float
    vignette: float
    tilt: tuple[float, ...]  # uneven illumination, across and down
    blur: float
    noise: float
    zoom: float
    field: float  # the radius of the aperture

    @classmethod
    def draw(cls, rng: np.random.Generator) -> Self:
        return cls(
            gains=tuple(np.exp(rng.uniform([-0.05, -0.3, -0.5], [0.1, 0.12, 0.4])).tolist()),
            exposure=rng.uniform(0.65, 1.05),
            gamma=float(np.exp(rng.uniform(-0.35, 0.35))),
            haze=rng.uniform(0, 0.25),
            vignette=rng.uniform(0.1, 0.45),
            tilt=tuple(rng.normal(0, 0.1, 2).tolist()),
            blur=rng.uniform(0.004, 0.03),
            noise=rng.uniform(0.004, 0.025),
            zoom=rng.uniform(0.9, 1.1),
            field=rng.uniform(0.98, 1.2),
        )


@dataclass(frozen=True)
class Eye:
    seed: int
    ratio: float
    side: int  # the macula lies to the right (1) or the left (-1)


def draw_ratio(rng: np.random.Generator, diseased: bool) -> float:
    """The two populations overlap, and the label follows the ratio, so some eyes lie at the cut-off."""
    return float(np.clip(rng.normal(0.72, 0.09) if diseased else rng.normal(0.42, 0.11), 0.12, 0.93))


@lru_cache(maxsize=4)
def _grid(size: int) -> tuple[np.ndarray, np.ndarray]:
    line = ((np.arange(size) + 0.5) * 2 / size - 1).astype(np.float32)
    return line[None, :], line[:, None]


def _anatomy(eye: Eye, camera: Camera, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Each pixel's distance from the disc's and the cup's centre, in their radii; then centre and radius."""
    rng = np.random.default_rng([eye.seed, 0])
    centre, radius = rng.normal(0, 0.05, 2), rng.uniform(0.36, 0.46) * camera.zoom
    oval, cup_oval = rng.uniform(0.88, 1.0), rng.uniform(0.9, 1.04)
    shift = rng.uniform([0, -0.25], [0.45, 0.25]) * [eye.side, 1] * (1 - eye.ratio) * radius
    x, y = _grid(size)
    x, y = x - float(centre[0]), y - float(centre[1])
    disc = np.hypot(x / oval, y) / radius
    cup = np.hypot((x - float(shift[0])) / (oval * cup_oval), y - float(shift[1])) / (radius * eye.ratio)
    return disc, cup, centre, radius


def mask(eye: Eye, camera: Camera, size: int) -> np.ndarray:
    """uint8 [S, S]: 0 background, 1 rim, 2 cup."""
    disc, cup, _, _ = _anatomy(eye, camera, size)
    return ((disc <= 1) * (1 + (cup <= 1))).astype(np.uint8)


def _vessels(rng: np.random.Generator, side: int, root: np.ndarray, size: int) -> np.ndarray:
    """How much blood lies over each pixel, from 0 to 1: arteries and veins that arch and branch."""
    scale = max(2, -(-192 // size))
    canvas = Image.new("L", (size * scale, size * scale))
    pen, half = ImageDraw.Draw(canvas), size * scale / 2

    def trace(start: complex, heading: float, bend: float, width: float, ink: int, steps: int) -> None:
        turns = np.cumsum(rng.normal(bend / steps, 0.13, steps)) + heading
        points = start + np.cumsum(np.r_[0, 0.075 * np.exp(1j * turns)])
        pixels = (np.c_[root[0] + side * points.real, root[1] + points.imag] + 1) * half
        middle = steps // 2
        for stretch, thin in ((pixels[: middle + 1], 1.0), (pixels[middle:], 0.8)):
            pen.line(stretch.ravel().tolist(), ink, max(1, round(width * thin * half)))
        if width > 0.024:
            at, turn = int(rng.integers(steps // 4, middle + 2)), rng.uniform(0.5, 0.9) * rng.choice((-1, 1))
            trace(points[at], turns[at] + turn, -turn / 3, width * 0.58, int(ink * 0.85), steps - 4)

    for up in (-1, 1):
        trace(0, up * rng.uniform(0.2, 0.7), -up * 0.3, 0.012, 120, 13)
        for calibre, ink in ((0.036, 150), (0.052, 235)):
            for heading, bend, width in _VESSELS:
                trace(0, up * (heading + rng.normal(0, 0.22)), up * bend, calibre * width, ink, 18)
    return np.asarray(canvas.reduce(scale), np.float32) / 255


def _mottle(rng: np.random.Generator, cells: int, size: int) -> np.ndarray:
    coarse = Image.fromarray(rng.standard_normal((cells, cells), np.float32))
    return np.asarray(coarse.resize((size, size), Image.Resampling.BICUBIC))


def _inside(distance: np.ndarray, softness: float) -> np.ndarray:
    return (0.5 + 0.5 * np.tanh((1 - distance) / softness))[..., None]


def photograph(eye: Eye, camera: Camera, size: int) -> np.ndarray:
    """uint8 [S, S, 3]."""
    from scipy.ndimage import gaussian_filter

    rng = np.random.default_rng([eye.seed, 1])
    disc, cup, centre, radius = _anatomy(eye, camera, size)
    x, y = _grid(size)
    pigment = np.exp(rng.normal(0, 0.08) + rng.normal(0, [0.02, 0.06, 0.1])).astype(np.float32)
    texture = 1 + 0.035 * _mottle(rng, 6, size) + rng.uniform(0.008, 0.03) * _mottle(rng, 28, size)
    macula = np.exp(-((x - 1.45 * eye.side) ** 2 + y**2) / 0.45)
    image = _RETINA * pigment * (texture * (1 - 0.35 * macula))[..., None]
    crescent = np.clip(eye.side * (x - float(centre[0])) / radius, 0, 1)[..., None]
    image *= 1 + rng.normal(0, 0.14) * crescent * _inside(disc / 1.2, 0.08)
    image += (_RIM * texture[..., None] - image) * _inside(disc, 0.09)
    image += (_CUP - image) * rng.uniform(0.6, 1.0) * _inside(cup, 0.07 / eye.ratio) * _inside(disc, 0.05)
    root = centre - [eye.side * radius * rng.uniform(0.1, 0.35), 0]
    image *= 1 - _BLOOD * _vessels(rng, eye.side, root, size)[..., None]

    sigma = camera.blur * rng.uniform(0.7, 1.4) * size / 2
    image = gaussian_filter(image, (sigma, sigma, 0), mode="nearest", truncate=3)
    image += camera.haze * (np.float32(0.55) - image)
    across, down = (camera.tilt + rng.normal(0, 0.05, 2)).tolist()
    light = (1 - camera.vignette * (x**2 + y**2)) * (1 + across * x + down * y)
    image *= light[..., None] * np.array(camera.gains, np.float32) * (camera.exposure * rng.uniform(0.9, 1.1))
    image = image.clip(0, 1) ** camera.gamma
    image += camera.noise * rng.standard_normal(image.shape, np.float32)
    image *= _inside(np.hypot(x, y) / camera.field, max(0.006, 1 / size))
    return np.rint(image.clip(0, 1) * 255).astype(np.uint8)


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
        if data.bags:
            raise UserError("data.bags=true needs data.path: the synthetic hospitals have no bags.")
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
            "label": [_LABELS[data.label_kind](eye.ratio) for eye in eyes.values()],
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
