"""Bags against pictures that each get their bag's label, and memory against a bag's size. All is synthetic.

python -m benchmarks.bags compare FOLDER DEPTH [KEY=VALUE ...]
    python -m benchmarks.bags memory BUNDLE PICTURES
"""

import csv
import resource
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy.stats import mannwhitneyu

import fedwin

SITES = ("a", "b", "c", "new")
SIDE = 24


def tile(rng: np.random.Generator, stain: np.ndarray, depth: int) -> Image.Image:
    """Draw noise in a slide's own stain, with a square that is darker by `depth` levels."""
    pixels = rng.normal(150, 14, (SIDE, SIDE, 3)) + stain
    if depth:
        top, left = rng.integers(4, SIDE - 11, 2)
        pixels[top : top + 7, left : left + 7] -= depth
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def draw_slides(root: Path, slides: int, tiles: int, sites: tuple[str, ...] = SITES, depth: int = 70) -> Path:
    """Write SITE/CLASS/SLIDE/N.png and a manifest. One tile in ten of a tumour slide is named `lesion`."""
    rng, rows = np.random.default_rng(0), [["path", "site", "slide", "label"]]
    for site in sites:
        for slide in range(slides):
            label, stain = ("normal", "tumour")[slide % 2], rng.normal(0, 12, 3)
            folder = root / site / label / f"{site}{slide:02}"
            folder.mkdir(parents=True)
            for number, place in enumerate(rng.permutation(tiles)):
                finding = label == "tumour" and place % 10 == 0
                path = folder / f"{number:04}{'_lesion' * int(finding)}.png"
                tile(rng, stain, depth * finding).save(path)
                rows.append([str(path.relative_to(root)), site, folder.name, label])
    with (root / "slides.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return root / "slides.csv"


def auc(chances: pd.Series, labels: pd.Series) -> float:
    tumour, normal = chances[labels == "tumour"], chances[labels == "normal"]
    return float(mannwhitneyu(tumour, normal).statistic / len(tumour) / len(normal))


def compare(root: Path, depth: int, keys: list[str]) -> None:
    """Print the AUC over the held-out site's slides, without bags and with them."""
    manifest = root / f"slides-{depth}" / "slides.csv"
    if not manifest.exists():
        draw_slides(manifest.parent, 30, 20, depth=depth)
    common = f"data.path={manifest} data.columns.bag=slide held_out=[new] data.image_size={SIDE} workers=1"
    for bags in ("false", "true"):
        out = root / "_".join([str(depth), bags, *keys])
        fedwin.run(*common.split(), "min_images=4", f"data.bags={bags}", *keys, out=out)
        slides = pd.read_csv(out / "sites" / "new" / "scores.csv").groupby("bag")
        for how in ["first"] if bags == "true" else ["mean", "max"]:
            score = auc(slides["p_tumour"].agg(how), slides["label"].first())
            print(f"{'bags' if bags == 'true' else f'pictures, by their {how}'}: AUC {score:.3f}")


def memory(bundle: Path, files: list[Path]) -> None:
    """Print this process's peak memory after it has predicted bags of several sizes, in turn."""
    model = fedwin.load(bundle)
    for size in (200, 5000):
        model.predict_bag([files[place % len(files)] for place in range(size)])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"peak memory after a bag of {size}: {peak:.0f} MB")


if __name__ == "__main__":
    folder = Path(sys.argv[2]).absolute()
    if sys.argv[1] == "memory":
        memory(folder, sorted(Path(sys.argv[3]).rglob("*.png")))
    else:
        compare(folder, int(sys.argv[3]), sys.argv[4:])
