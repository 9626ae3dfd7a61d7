"""Masks as they come give the same classes as clean ones, or an error that names the file."""

import numpy as np
import pytest
from data.trees import augmented, federation, pixels, write_manifest
from PIL import Image

from fedwin.configs.data_schema import AugmentConfig
from fedwin.data import Preprocessing, to_tensor
from fedwin.errors import UserError

SIDE = 64
WHOLE = Preprocessing(SIDE)


def truth(number, classes=3):
    """A disc with a cup inside, in another place for each number."""
    y, x = np.ogrid[:SIDE, :SIDE]
    radius = np.hypot(y - 28 - number, x - 34 + number)
    return ((radius < 20).astype(np.uint8) + (radius < 9)).clip(max=classes - 1)


def levels(*values):
    return lambda mask: Image.fromarray(np.array(values, np.uint8)[mask])


def palette(mask):
    picture = Image.fromarray(mask)
    picture.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    return picture


def write(root, draw, classes=3, image="a/images/{}.png", mask="a/masks/{}.png", count=6):
    for number in range(count):
        for name, picture in (
            (image, Image.fromarray(pixels(number, SIDE))),
            (mask, draw(truth(number, classes))),
        ):
            path = root / name.format(f"eye{number}")
            path.parent.mkdir(parents=True, exist_ok=True)
            picture.save(path)
    return root


def masks_of(root, site="a", **keys):
    return federation(root, masks=True, image_size=SIDE, **keys).train[site].masks(WHOLE)


def expected(classes=3, count=6):
    return np.stack([truth(number, classes) for number in range(count)])


FORMS = {
    "indices": (levels(0, 1, 2), 3, "png"),
    "0 and 1": (levels(0, 1), 2, "png"),
    "0 and 255": (levels(0, 255), 2, "png"),
    "REFUGE": (levels(255, 128, 0), 3, "bmp"),
    "DoFE": (lambda mask: levels(255, 128, 0)(mask).convert("RGB"), 3, "png"),
    "three greys on black": (levels(0, 128, 255), 3, "png"),
    "palette": (palette, 3, "png"),
    "1-bit": (lambda mask: Image.fromarray(mask > 0), 2, "png"),
    "1-bit TIFF": (lambda mask: Image.fromarray(mask > 0), 2, "tif"),
    "16-bit": (lambda mask: Image.fromarray(mask.astype(np.uint16)), 3, "png"),
    "RGB white": (levels((0, 0, 0), (255, 255, 255)), 2, "png"),
    "RGB red": (levels((0, 0, 0), (255, 0, 0)), 2, "png"),
    "GIF": (levels(0, 255), 2, "gif"),
    "GIF of three greys": (levels(255, 128, 0), 3, "gif"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_lossless_form_gives_the_same_classes(tmp_path, form):
    draw, classes, suffix = FORMS[form]
    write(tmp_path, draw, classes, mask=f"a/masks/{{}}.{suffix}")
    np.testing.assert_array_equal(masks_of(tmp_path), expected(classes))


@pytest.mark.parametrize("values", [(0, 255), (255, 128, 0)])
def test_jpeg_ringing_makes_no_new_class(tmp_path, values):
    write(tmp_path, levels(*values), len(values), mask="a/masks/{}.jpg")
    found = masks_of(tmp_path)
    assert found.max() == len(values) - 1
    assert (found != expected(len(values))).mean() < 0.002


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("a/{}.jpg", "a/{}_mask.png"),
        ("a/{}.jpg", "a/mask_{}.png"),
        ("a/images/{}.jpg", "a/masks/{}_1stHO.png"),
        ("a/images/{}.ppm", "a/labels/{}.ah.pgm"),
        ("a/train/image/{}.png", "a/train/mask/{}.png"),
    ],
)
def test_masks_are_paired_by_name(tmp_path, image, mask):
    write(tmp_path, levels(0, 255), 2, image, mask)
    np.testing.assert_array_equal(masks_of(tmp_path), expected(2))


def test_two_lesions_of_one_image_are_joined(tmp_path):
    write(tmp_path, levels(0, 255), 2, "a/{}.png", "a/{}_mask.png")
    corner = np.zeros((SIDE, SIDE), np.uint8)
    corner[2:5, 2:5] = 1
    levels(0, 255)(corner).save(tmp_path / "a/eye0_mask_1.png")
    np.testing.assert_array_equal(masks_of(tmp_path)[0], truth(0, 2) | corner)


def test_a_manifest_names_masks_and_each_site_may_have_its_own_values(tmp_path):
    write(tmp_path, levels(0, 1, 2))
    write(
        tmp_path, levels((0, 0, 0), (0, 255, 0), (255, 0, 0)), image="b/images/{}.png", mask="b/masks/{}.png"
    )
    rows = [f"{s}/images/eye{n}.png,{s},{s}\\masks\\eye{n}.png" for s in "ab" for n in range(6)]
    write_manifest(tmp_path, "Image,Hospital,Mask", *rows)
    with pytest.raises(UserError, match=r"eye0\.png holds the unknown values 0/255/0, 255/0/0"):
        masks_of(tmp_path, "b")
    for site in "ab":
        found = masks_of(tmp_path, site, mask_values={"b": {"0/0/0": 0, "0/255/0": 1, "255/0/0": 2}})
        np.testing.assert_array_equal(found, expected())


def test_a_wrong_size_an_unknown_value_and_a_missing_mask_are_named(tmp_path):
    write(tmp_path, levels(0, 255), 2)
    levels(0, 255)(truth(1, 2)).resize((32, 48)).save(tmp_path / "a/masks/eye1.png")
    levels(0, 255, 77)(truth(2)).save(tmp_path / "a/masks/eye2.png")
    with pytest.raises(UserError) as raised:
        masks_of(tmp_path)
    assert "eye1.png is 32 x 48 pixels, and its image 64 x 64" in str(raised.value)
    assert "eye2.png holds the unknown values 77" in str(raised.value)
    (tmp_path / "a/masks/eye3.png").unlink()
    with pytest.raises(UserError, match=r"eye3\.png has no mask"):
        masks_of(tmp_path)
    np.testing.assert_array_equal(masks_of(tmp_path, skip_bad=True), expected(2)[[0, 4, 5]])


def test_a_changed_mask_is_read_again(tmp_path):
    write(tmp_path, levels(0, 1, 2))
    masks_of(tmp_path)
    Image.fromarray(truth(9)).save(tmp_path / "a/masks/eye0.png")
    np.testing.assert_array_equal(masks_of(tmp_path)[0], truth(9))


@pytest.mark.parametrize("fit", ["stretch", "pad", "crop"])
def test_a_mask_goes_to_the_square_and_back_with_its_image(fit):
    mask = np.zeros((60, 120), np.uint8)
    mask[10:40, 40:70] = 1
    square, placement = Preprocessing(60, fit).apply(Image.fromarray(mask * 255))
    small = np.asarray(placement.squared(Image.fromarray(mask), Image.Resampling.NEAREST))
    np.testing.assert_array_equal(small, square[..., 0] > 127)
    np.testing.assert_array_equal(placement.restored(np.stack([1 - small, small])), mask)


def test_augmentation_moves_a_mask_with_its_image():
    masks, colourless = (
        expected(2),
        dict.fromkeys(["brightness", "contrast", "saturation", "channel_gain"], 0.0),
    )
    images, keys = (
        np.repeat(masks[..., None] * 255, 3, 3),
        AugmentConfig(0.5, rotation=90, hue=0, **colourless),
    )
    moved, targets = augmented(images, keys, masks)
    bright = moved[:, 0] > to_tensor(np.full((1, 1, 1, 3), 127, np.uint8), "cpu")[0, 0]
    assert (bright != targets).float().mean() < 0.005
    assert (targets.numpy() != masks).mean() > 0.05
