import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig
from fedwin.store.bundle.metadata import BundleMetadata
from fedwin.workflows.run import run_simulation

SITES = ("east", "north", "west", "new")
COUNT = 48


def picture(rng, site, stripes, spot):
    """Noise with the site's tint, and faint stripes or a spot: a tiny net learns them, but not perfectly."""
    pixels = rng.normal(120, 25, (32, 32, 3)) + 6 * np.eye(4, 3)[SITES.index(site)]
    pixels[:, ::4] += stripes * rng.uniform(0, 70)
    pixels[10:22, 10:22, 0] += spot * rng.uniform(60, 130)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pytest.fixture(scope="session")
def hospitals(tmp_path_factory):
    """`images/<site>/<class>` of two classes; the same files have two findings in `findings.csv`."""
    root, rng = tmp_path_factory.mktemp("hospitals"), np.random.default_rng(0)
    rows = [["path", "site", "patient", "Stripes", "Spot"]]
    for site in SITES:
        for number in range(COUNT):
            stripes, spot = number % 2, number // 2 % 2
            path = f"images/{site}/{'disease' if stripes else 'healthy'}/{number:02}.png"
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            picture(rng, site, stripes, spot).save(root / path)
            # One site never records the spot, and everywhere a few readings are uncertain.
            spot = "" if site == "west" else -1 if number % 16 == 5 else spot
            rows.append([path, site, f"{site}-{number // 2}", stripes, spot])
    with (root / "findings.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return root


@pytest.fixture(scope="session")
def train(hospitals, tmp_path_factory):
    """`train("key=value", ...)` is a small run that holds out `new`. Equal arguments share one run."""
    runs = {}
    common = [
        f"data.path={hospitals / 'images'}",
        "held_out=[new]",
        "rounds=3",
        "workers=1",
        "device=cpu",
        "data.image_size=32",
        "data.val_fraction=0.35",
        "model.args.widths=[8,8,8]",
        "method.episodes.every=3",
        "method.episodes.steps=2",
    ]

    def run(*arguments):
        if arguments not in runs:
            out = tmp_path_factory.mktemp("run")
            runs[arguments] = run_simulation(
                compose(RunConfig, [*common, *arguments, f"out={out}"]), plots=False
            )
        return runs[arguments]

    return run


@pytest.fixture(scope="session")
def run(train):
    return train()


@pytest.fixture(scope="session")
def findings(hospitals):
    keys = "task=multilabel", f"data.path={hospitals / 'findings.csv'}", "data.findings=[Stripes,Spot]"
    return *keys, "train.epochs=8", "data.augment.crop=1", "data.augment.rotation=0"


@pytest.fixture(scope="session")
def unseen(hospitals):
    return hospitals / "images" / "new"


@pytest.fixture
def copy_of(tmp_path):
    """`copy_of(bundle, change)` edits a copy's `bundle.json`; with `seal`, as its author could."""

    def edited(bundle, change=lambda values: None, seal=False):
        folder = shutil.copytree(bundle, tmp_path / "received")
        values = json.loads((folder / "bundle.json").read_text())
        change(values)
        if seal:
            values["settings_sha256"] = BundleMetadata.model_validate_json(json.dumps(values)).checksum()
        (folder / "bundle.json").write_text(json.dumps(values))
        return folder

    return edited


@pytest.fixture(scope="session")
def rows_of():
    def read(path):
        with path.open(newline="", encoding="utf-8", errors="surrogateescape") as file:
            return list(csv.DictReader(file))

    return read
