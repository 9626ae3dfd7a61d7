"""Masks that look right and may be read wrongly: each gives its true classes, or the doubt is named."""

import numpy as np
import pytest
from data.trees import config, federation, pixels, said, write_manifest
from PIL import Image, ImageFilter

from fedwin.data import Preprocessing
from fedwin.errors import UserError
from fedwin.workflows.check import check_data

SEG = {"masks": True, "image_size": 32}
BLACK, RED, GREEN = (0, 0, 0), (255, 0, 0), (0, 255, 0)


def square(outside=0, large=255, small=None, border=None):
    """100 pixels of `large`; perhaps 16 of `small`, and a `border` of 44."""
    mask = np.full((32, 32), outside, np.uint8)
    mask[3:15, 3:15] = outside if border is None else border
    mask[4:14, 4:14] = large
    mask[20:24, 20:24] = outside if small is None else small
    return Image.fromarray(mask)


def coloured(picture, *colours):
    picture.putpalette([*np.ravel(colours).tolist(), *[224] * (768 - 3 * len(colours))])
    return picture


def save(root, files):
    """None stands for an image."""
    for name, picture in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (picture or Image.fromarray(pixels(name, 32))).save(root / name)
    return root


def site(root, name, *masks, suffix="png"):
    for number, mask in enumerate(masks):
        save(root, {f"{name}/images/{number}.png": None, f"{name}/masks/{number}.{suffix}": mask})
    return root


def areas(root, name="north", **keys):
    masks = federation(root, **SEG, **keys).train[name].masks(Preprocessing(32))
    return [np.bincount(mask.ravel())[1:].tolist() for mask in masks]


def test_the_field_of_view_is_not_taken_for_the_annotation(tmp_path):
    for n in (21, 22):
        names = f"images/{n}_training.tif", f"1st_manual/{n}_manual1.gif", f"mask/{n}_training_mask.gif"
        save(tmp_path / "north/training", dict(zip(names, (None, square(), square(255, 0)), strict=True)))
    with pytest.raises(UserError, match=r"1st_manual.*training.mask.*data\.mask_folder"):
        areas(tmp_path)
    assert areas(tmp_path, mask_folder="1st_manual") == [[100], [100]]
    for mask in tmp_path.glob("*/*/1st_manual/*"):
        mask.rename(mask.with_stem(f"v{mask.stem}"))
    assert "taken from mask, and none in 1st_manual" in said(tmp_path, **SEG)


def test_grey_palettes_in_another_order(tmp_path):
    dark, light = (85,) * 3, (170,) * 3
    site(tmp_path, "north", coloured(square(0, 1, 2), BLACK, dark, light))
    site(tmp_path, "south", coloured(square(0, 2, 1), BLACK, light, dark))
    assert "85 is class 1 at north, and class 2 at south" in said(tmp_path, **SEG)


def test_palettes_in_another_order(tmp_path):
    site(tmp_path, "north", coloured(square(0, 1), BLACK, RED), coloured(square(1, 0), RED, BLACK))
    assert areas(tmp_path) == [[100], [100]]
    one, other = coloured(square(0, 1, 2), BLACK, RED, GREEN), coloured(square(0, 2, 1), BLACK, GREEN, RED)
    assert "order of the palette differs" in said(site(tmp_path, "north", one, other), **SEG)
    site(site(tmp_path, "north", one, one), "south", other, other)
    assert "colour 255/0/0 is class 1 at north, and class 2 at south" in said(tmp_path, **SEG)
    colours = {"0/0/0": 0, "255/0/0": 1, "0/255/0": 2}
    assert areas(tmp_path, "south", mask_values=colours) == [[100, 16]] * 2
    assert "In the masks" not in said(tmp_path, **SEG, mask_values=colours)


@pytest.mark.parametrize("snap", [False, True])
def test_void_is_in_no_structure(tmp_path, snap):
    site(tmp_path, "north", square(0, 1, border=255), square(0, 1, 2, border=255))
    assert areas(tmp_path, snap_masks=snap) == [[100], [100, 16]]
    assert "taken for void" in said(tmp_path, **SEG)


def test_soft_edges_make_no_class(tmp_path):
    assert areas(site(tmp_path, "north", square(border=128))) == [[144]]
    assert "data.snap_masks" in said(tmp_path, **SEG)
    assert areas(site(tmp_path, "thin", square(small=128)), "thin") == [[16, 100]]
    large = Image.fromarray(np.pad(np.full((64, 64), 255, np.uint8), 32)).filter(ImageFilter.GaussianBlur(9))
    for suffix in ("jpg", "png"):
        root = save(tmp_path / suffix, {"a/images/0.png": large, f"a/masks/0.{suffix}": large})
        assert ("data.snap_masks" in said(root, **SEG)) == (suffix == "png")
        [[area]] = areas(root, "a", snap_masks=suffix == "png")
        assert 230 <= area <= 256


def test_white_with_two_meanings_is_named(tmp_path):
    site(site(tmp_path, "north", square(0, 128, 255)), "south", square())
    assert "255 is class 2 at north, and class 1 at south. Say what each means with data.mask_values" in said(
        tmp_path, **SEG
    )


def test_an_inverted_mask_is_named(tmp_path):
    found = said(site(tmp_path, "north", square(), square(), square(255, 0)), **SEG)
    assert f"may be inverted: {tmp_path / 'north/masks/2.png'}." in found
    assert "north.mask_values={255:0,0:1}" in said(site(tmp_path, "north", *[square(255, 0)] * 3), **SEG)


@pytest.mark.parametrize(("orientation", "width"), [(3, 32), (2, 32), (6, 32), (6, 64), (8, 64)])
def test_a_mask_drawn_on_the_stored_pixels(tmp_path, orientation, width):
    mask, exif = square().resize((width, 32), Image.Resampling.NEAREST), Image.Exif()
    exif[0x0112] = orientation
    mask.save(site(tmp_path, "north", mask) / "north/images/0.png", exif=exif)
    assert ("data.mask_orientation" in said(tmp_path, **SEG)) == (width == 32)
    opened = federation(tmp_path, **SEG, mask_orientation="stored" if width == 32 else None).train["north"]
    assert opened.images(Preprocessing(32))[opened.masks(Preprocessing(32)) == 1].mean() > 240


def test_zero_and_one_beside_zero_and_255(tmp_path):
    site(site(tmp_path, "north", square(0, 1)), "south", square())
    assert areas(tmp_path, snap_masks=True) == areas(tmp_path, "south", snap_masks=True) == [[100]]
    assert "mask" not in said(tmp_path, **SEG)
    with pytest.raises(
        UserError, match=r"values 1, which data.mask_values lacks.*north.mask_values=\{0:0,1:1\}"
    ):
        areas(tmp_path, mask_values={0: 0, 255: 1})


def test_a_class_that_resizing_erases_is_named(tmp_path):
    thin = np.zeros((32, 32), np.uint8)
    thin[0, :8] = 255
    assert "class 1 vanishes from 1 mask " in said(site(tmp_path, "a", Image.fromarray(thin)), masks=True)


def test_rows_of_a_manifest_of_masks(tmp_path):
    save(tmp_path, {"a.png": None, "b.png": None, "a_mask.png": square(), "a_mask_1.png": square(0, 0, 255)})
    header, first = "path,site,mask,label", "a.png,north,a_mask.png,lesion"
    assert "no row names a_mask_1.png" in said(write_manifest(tmp_path, header, first), **SEG)
    for rows in ([first, first.replace("mask", "mask_1")], ["a.png,north,a_mask.png; a_mask_1.png,lesion"]):
        write_manifest(tmp_path, header, *rows, "b.png,north,a_mask.png,ungradable")
        assert areas(tmp_path) == [[116], [100]]
        assert areas(tmp_path, label_map={"ungradable": None}) == [[116]]


def test_nnunet(tmp_path):
    images = dict.fromkeys(["imagesTr/c_001_0000.png", "imagesTr/c_002_0000.png", "imagesTs/c_003_0000.png"])
    save(
        tmp_path / "north",
        images | {"labelsTr/c_001.png": square(0, 1), "labelsTr/c_002.png": square(0, 0, 1)},
    )
    assert areas(tmp_path) == [[100], [16]] and "imagesTs that have no mask: 1" in said(tmp_path, **SEG)
    with pytest.raises(UserError, match="second channel"):
        areas(save(tmp_path, {"north/imagesTr/c_001_0001.png": None}))
    assert areas(tmp_path, exclude=["*_000[1-9].*"]) == [[100], [16]]


def test_voc(tmp_path):
    root = save(tmp_path / "north", dict.fromkeys(f"JPEGImages/{n}.jpg" for n in "abc"))
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    for name, side in ("a", "train"), ("b", "val"):
        mask = coloured(square(0, 3, border=255), BLACK, RED, GREEN, (0, 0, 128))
        save(root, {f"SegmentationClass/{name}.png": mask, f"SegmentationObject/{name}.png": square()})
        (root / f"ImageSets/Segmentation/{side}.txt").write_text(name)
    assert areas(tmp_path) == [[0, 0, 100]] * 2
    assert list(federation(tmp_path, **SEG).train["north"].table["split"]) == ["train", "val"]


def test_dofe_is_read_from_its_crops(tmp_path):
    files = {
        "image/g.png": None,
        "mask/g.png": square(),
        "ROIs/image/g.png": None,
        "ROIs/mask/g.png": square(0, 0, 255),
    }
    save(tmp_path / "Fundus/north/train", files)
    assert areas(tmp_path, layout="dofe") == [[16]]
    assert areas(tmp_path / "Fundus") == [[16], [100]]


def test_the_sheet_lays_each_sites_masks_over_their_images(tmp_path):
    root = site(site(tmp_path / "data", "north", square()), "south", square(0, 0, 255))
    with Image.open(check_data(config(root, **SEG), [], str(tmp_path / "sheet.png")).contact_sheet) as sheet:
        tiles = np.asarray(sheet)
    for top, area in ((26, 100), (125, 16)):
        image, overlaid = (tiles[top : top + 96 : 3, left : left + 96 : 3] for left in (150, 249))
        assert (image != overlaid).any(axis=2).sum() == area


def pairs(root, images, masks, **keys):
    save(root / "north", dict.fromkeys(images) | dict.fromkeys(masks, square()))
    table = federation(root, **SEG, skip_bad=True, **keys).train["north"].table
    return {
        (path.split("north/")[-1], mask.split("north/")[-1]) for path, mask in table[["path", "mask"]].values
    }


@pytest.mark.parametrize(
    ("image", "mask", "folder"),
    [
        ("images/{}/{}.png", "masks/{}/{}.png", None),
        ("{}/scans/{}.png", "{}/masks/{}.png", None),
        ("{}/scans/{}.png", "{}/lesion/{}.png", "lesion"),
        ("{}/{}.png", "lesion/{}/{}.png", "lesion"),
        ("images/{}/{}.png", "masks/first/{}/{}.png", None),
        ("{}/{}.png", "{}/{}_mask.png", None),
    ],
)
@pytest.mark.parametrize("whole", [["ann", "bob"], ["ann"], ["bob"], ["eve"]])
def test_no_image_gets_another_patients_mask(tmp_path, image, mask, folder, whole):
    right = {(image.format(name, 1), mask.format(name, 1)) for name in whole}
    images, masks = zip(*right, strict=True)
    images, masks = [*images, image.format("bob", 3)], [*masks, mask.format("ann", 3)]
    assert pairs(tmp_path, images, masks, mask_folder=folder) == right


def test_numbered_patients_share_no_mask_even_if_none_is_whole(tmp_path):
    with pytest.raises(UserError, match=r"p2.3\.png has no mask"):
        pairs(tmp_path, ["images/p2/3.png"], ["masks/p1/3.png"])


def test_the_mask_of_an_excluded_image_goes_to_no_other(tmp_path):
    images, masks = ([f"{kind}/p{n}/1.png" for n in (1, 2)] for kind in ("images", "masks"))
    assert pairs(tmp_path, images, masks, exclude=["images/p1/1.png"]) == {(images[1], masks[1])}


def test_one_folder_of_masks_serves_images_in_several(tmp_path):
    images, masks = ["images/1.png", "images/late/2.png"], ["masks/1.png", "masks/2.png"]
    assert pairs(tmp_path, images, masks) == {*zip(images, masks, strict=True)}
