"""Bags against pictures that each get their bag's label, and memory against a bag's size. All is synthetic.

python -m benchmarks.bags FOLDER [KEY=VALUE ...]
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


def tile(rng: np.random.Generator, stain: np.ndarray, finding: bool) -> Image.Image:
    """Draw noise in a slide's own stain, with a dark square if it has the `finding`."""
    pixels = rng.normal(150, 14, (SIDE, SIDE, 3)) + stain
    if finding:
        top, left = rng.integers(4, SIDE - 11, 2)
        pixels[top : top + 7, left : left + 7] -= 70
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def draw_slides(root: Path, slides: int, tiles: int, sites: tuple[str, ...] = SITES) -> Path:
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
                tile(rng, stain, finding).save(path)
                rows.append([str(path.relative_to(root)), site, folder.name, label])
    with (root / "slides.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return root / "slides.csv"


def auc(chances: pd.Series, labels: pd.Series) -> float:
    tumour, normal = chances[labels == "tumour"], chances[labels == "normal"]
    return float(mannwhitneyu(tumour, normal).statistic / len(tumour) / len(normal))


def compare(root: Path, keys: list[str]) -> None:
    """Print the AUC over the held-out site's slides. The pictures' probabilities are pooled in two ways."""
    manifest = root / "slides" / "slides.csv"
    if not manifest.exists():
        draw_slides(manifest.parent, 24, 20)
    common = f"data.path={manifest} data.columns.bag=slide held_out=[new] data.image_size={SIDE} workers=1"
    common += " method=fedwin model.args.widths=[8,8,12] rounds=6 min_images=4"
    for bags in ("true", "false"):
        out = root / "_".join(["bags", bags, *keys])
        fedwin.run(*common.split(), f"data.bags={bags}", *keys, out=out)
        scores = pd.read_csv(next(out.glob("**/new/scores.csv")))
        slides = scores.groupby("bag")
        for how in ["mean"] if bags == "true" else ["mean", "max"]:
            score = auc(slides["p_tumour"].agg(how), slides["label"].first())
            print(f"{'bags' if bags == 'true' else f'pictures, by their {how}'}: AUC {score:.3f}")
    bundle, rng = fedwin.Bundle(root / "_".join(["bags", "true", *keys]) / "model"), np.random.default_rng(1)
    files = sorted(manifest.parent.rglob("*.png"))
    for size in (200, 5000):
        bundle.predict_bag([files[row] for row in rng.integers(len(files), size=size)])
        print(f"peak memory after a bag of {size}: {resource.getrusage(0).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    compare(Path(sys.argv[1]).absolute(), sys.argv[2:])
