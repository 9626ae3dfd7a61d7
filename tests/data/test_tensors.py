import colorsys
from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from data.trees import augmented, pixels

from fedwin.configs.data_schema import AugmentConfig
from fedwin.data import to_tensor
from fedwin.data.augmentation import MEAN, STD

OFF = AugmentConfig(**{field.name: field.name == "crop" for field in fields(AugmentConfig)})
IMAGE = pixels("image") // 4 + 80
COPIES = np.stack([IMAGE] * 64)


def levels(images, seed=0, **keys):
    """Augmented images, back on the scale from 0 to 255."""
    result = augmented(images, replace(OFF, **keys), seed=seed)
    assert result.dtype == torch.float32 and result.is_contiguous(memory_format=torch.channels_last)
    return (result.permute(0, 2, 3, 1).numpy() * STD + MEAN) * 255


def test_to_tensor():
    images = COPIES[:2].copy()
    images.flags.writeable = False
    result = to_tensor(images, "cpu")
    assert result.shape == (2, 3, 16, 16) and result.is_contiguous(memory_format=torch.channels_last)
    assert np.allclose(result[0].permute(1, 2, 0), (IMAGE / 255 - MEAN) / STD, atol=1e-6)
    assert torch.equal(to_tensor(torch.tensor(images), "cpu"), result)


def test_with_everything_off_nothing_changes():
    assert np.allclose(levels(COPIES), COPIES, atol=1e-3)


@pytest.mark.parametrize(
    "key", ["crop", "rotation", "brightness", "contrast", "saturation", "hue", "channel_gain", "gamma"]
)
def test_each_image_has_its_own_draw_from_the_generator(key):
    result = levels(COPIES, **{key: 0.5})
    assert len(np.unique(result.reshape(64, -1), axis=0)) == 64
    assert np.array_equal(result, levels(COPIES, **{key: 0.5}))
    assert not np.array_equal(result, levels(COPIES, seed=1, **{key: 0.5}))
    assert result.min() > -1e-3 and result.max() < 255.001


@pytest.mark.parametrize(
    ("key", "value", "changed"),
    [
        ("flip", True, IMAGE[:, ::-1]),
        ("vertical_flip", True, IMAGE[::-1]),
        ("grey", 0.5, (IMAGE @ [0.299, 0.587, 0.114])[..., None]),
    ],
)
def test_about_half_are_changed(key, value, changed):
    result = levels(COPIES, **{key: value})
    same, other = (np.abs(result - image).max(axis=(1, 2, 3)) < 0.01 for image in (IMAGE, changed))
    assert (same ^ other).all() and 16 < other.sum() < 48


def test_blur_spreads_a_point():
    point = np.zeros((1, 8, 8, 3), np.uint8)
    point[0, 4, 4] = 160
    assert np.allclose(levels(point, blur=1)[0, 3:6, 3:6, 0], np.outer([1, 2, 1], [1, 2, 1]) * 10, atol=1e-3)


def test_a_crop_stays_inside_and_keeps_its_share_of_the_area():
    y, x = np.mgrid[:64, :64].astype(np.uint8)
    result = levels(np.stack([np.dstack([x, y, x])] * 64), crop=0.5)
    assert (np.diff(result[..., 0], axis=2) >= -1e-3).all()
    area = (result[:, 0, 48, 0] - result[:, 0, 16, 0]) * (result[:, 48, 0, 1] - result[:, 16, 0, 1]) / 32**2
    assert 0.499 < area.min() < 0.6 and 0.9 < area.max() < 1.001


def test_hue_turns_colours_by_about_its_share_of_the_circle():
    result = levels(np.full((64, 8, 8, 3), (90, 150, 90), np.uint8), hue=0.1)[:, 0, 0]
    turns = np.abs([colorsys.rgb_to_hsv(*colour)[0] - 1 / 3 for colour in result])
    assert 0.07 < turns.max() < 0.15


def test_one_image_and_the_input_is_left_alone():
    images = torch.tensor(COPIES[:1])
    assert augmented(images, AugmentConfig(blur=0.01)).shape == (1, 3, 16, 16)
    assert np.array_equal(images, COPIES[:1])
