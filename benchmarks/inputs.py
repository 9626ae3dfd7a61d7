"""Synthetic files to time fedwin on. They are drawn from seeds, and each set is written once."""

import os
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.bench import Bench

SITES = ("a", "b", "c", "d")
DISTINCT_PHOTOGRAPHS = 20


def picture(rng: np.random.Generator, width: int, height: int, tint: int = 0) -> Image.Image:
    """Smooth blotches under a sensor's noise, so that its JPEG is about as large as a photograph's."""
    blotches = Image.fromarray(rng.integers(40, 200, (6, 8, 3), np.uint8)).resize((width, height))
    noise = rng.normal(tint, 4, (height, width, 1))
    return Image.fromarray((np.asarray(blotches) + noise).clip(0, 255).astype(np.uint8))


@cache
def sites(bench: Bench, images: int, side: int = 64, masks: bool = False) -> Path:
    """Write `SITES`, each of so many images in two classes, or with masks."""
    root, rng = bench.new("sites"), np.random.default_rng(images)
    for site in SITES:
        for number in range(images):
            folder = root / site / ("images" if masks else ("normal", "tumour")[number % 2])
            folder.mkdir(parents=True, exist_ok=True)
            drawn = picture(rng, side, side, 20 * (number % 2))
            drawn.save(folder / f"{site}{number:05}.jpg", quality=90)
            if masks:
                (root / site / "masks").mkdir(exist_ok=True)
                bright = np.pad(np.asarray(drawn.convert("L"))[8:-8, 8:-8] > 125, 8)
                Image.fromarray(bright * np.uint8(255)).save(root / site / "masks" / f"{site}{number:05}.png")
    return root


@cache
def photographs(bench: Bench, count: int) -> Path:
    """Write JPEGs of 2,000 x 1,500 pixels. All but the first few are links, so no disk is timed."""
    root, rng = bench.new("photographs"), np.random.default_rng(0)
    root.mkdir()
    for number in range(count):
        path = root / f"{number:05}.jpg"
        if number < DISTINCT_PHOTOGRAPHS:
            picture(rng, 2000, 1500).save(path, quality=90)
        else:
            os.link(root / f"{number % DISTINCT_PHOTOGRAPHS:05}.jpg", path)
    return root


def write_volume(image: Path, mask: Path, shape: list[int], seed: int = 0) -> None:
    """Write a CT of noise around a bright ball, in voxels of 0.8 x 0.8 x 1 mm, and the ball's mask."""
    import nibabel

    x, y, z = np.ogrid[tuple(slice(-1, 1, count * 1j) for count in shape)]
    ball = ((x - 0.2) ** 2 + y**2 < 0.05 - z**2 / 8).astype(np.uint8)
    values = np.random.default_rng(seed).integers(-60, 60, shape, np.int16) + ball * np.int16(200)
    for path, array in ((image, values), (mask, ball)):
        path.parent.mkdir(parents=True, exist_ok=True)
        nibabel.Nifti1Image(array, np.diag([0.8, 0.8, 1, 1])).to_filename(path)


@cache
def volume_sites(bench: Bench, volumes: int) -> Path:
    """Write `SITES`, each of so many small volumes with masks."""
    root = bench.new("volumes")
    for index, site in enumerate(SITES):
        for number in range(volumes):
            image, mask = (root / site / kind / f"{site}{number}.nii" for kind in ("images", "masks"))
            write_volume(image, mask, [64, 64, 32], index * volumes + number)
    return root


@cache
def bundle(bench: Bench, *keys: str) -> Path:
    """Train for a round, and return the bundle's folder. Its weights do not matter to a time."""
    out = bench.new()
    bench.python("-m", "fedwin.simulate", "device=cpu", "rounds=1", *keys, f"out={out}")
    return out / "model"
