"""By default, nothing is mirrored where that would exchange the classes."""

import numpy as np
import pytest
import torch
from data.trees import augmented
from PIL import Image

from fedwin.clients.batches import round_batches, settle_flip
from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.data import Preprocessing, open_site
from fedwin.data.augmentation import draw_changes


def mirrors(*keys, classes=None, apart=False):
    config = compose(RunConfig, ["data.image_size=16", *keys])
    site = open_site(config.data, "a")
    shown = site, site.images(Preprocessing.of(config.data)), np.arange(len(site))
    return settle_flip(Plan.of(config, classes or site.classes), [shown], apart).flip


def spots(root, columns):
    """A spot at any height, in one of its class's columns."""
    rng = np.random.default_rng(0)
    for label, places in columns.items():
        (root / label).mkdir(parents=True)
        for number in range(12):
            image, top, left = rng.integers(0, 60, (16, 16), np.uint8), rng.integers(13), rng.choice(places)
            image[top : top + 4, left : left + 4] = 220
            Image.fromarray(image).save(root / label / f"{number}.png")
    return f"data.path={root}"


def test_classes_that_have_a_side_are_not_mirrored(tmp_path):
    sided = spots(tmp_path / "sided", {"x": [0, 2, 4], "y": [8, 10, 12]})
    even = spots(tmp_path / "even", {"x": [0, 12], "y": [4, 8]})
    assert mirrors(even) and mirrors(sided, "data.augment.flip=true")
    assert not mirrors(sided) and not mirrors(even, apart=True)
    for classes in (["effusion_L", "normal"], ["OD", "OS"], ["LeftLung", "none"]):
        assert not mirrors(even, classes=classes)


@pytest.mark.parametrize("keys", [["task=segmentation"], ["data.volumes.enabled=true", "data.path=."]])
def test_masks_and_volumes_are_not_mirrored(keys):
    plan = Plan.of(compose(RunConfig, keys), ["0", "1"])
    assert settle_flip(plan, []).flip is False
    masks = torch.ones(32, 16, 16, dtype=torch.uint8)
    masks[..., 8:] = 2
    images = np.zeros((32, 16, 16, 3), np.uint8)
    moved = augmented(images, plan.data.augment, masks)[1]
    assert (moved[:, 8, 1] == 1).all() and (moved[:, 8, -2] == 2).all()


def test_a_private_run_lets_no_image_decide_and_so_mirrors_none(simulate, tmp_path, monkeypatch):
    flips = set()
    monkeypatch.setattr(
        f"{round_batches.__module__}.draw_changes",
        lambda count, keys, generator: flips.add(keys.flip) or draw_changes(count, keys, generator),
    )
    simulate(tmp_path / "run", "rounds=1", "workers=1", "method=group_norm", "privacy.epsilon=8")
    assert flips == {False}
