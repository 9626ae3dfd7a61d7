"""Grad-CAM: which layer it reads, its values, where they are drawn, and `predict explain=true`."""

import csv
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from timm.models.swin_transformer import SwinTransformer
from timm.models.vision_transformer import VisionTransformer
from torch import nn

import fedwin
from fedwin.data import Preprocessing, to_tensor
from fedwin.errors import UserError
from fedwin.predict import main
from fedwin.store.bundle.explanation import GAP, SIDE, Explainer, GradCam, check_explainable, overlay
from fedwin.store.bundle.predictor import Bundle
from fedwin.tasks import Decision, Multilabel, Segmentation


def test_grad_cam_by_hand():
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)).eval()
    model[0].load_state_dict({"weight": torch.eye(3)[..., None, None], "bias": torch.zeros(3)})
    model[3].weight.data = torch.tensor([[8.0, -4, 0], [0, 0, 4]])
    image = torch.tensor([[[1.0, 0], [1, 0]], [[0, 1], [1, 0]], [[0, 0], [0, 3]]])
    maps = GradCam(model, image).maps(image, torch.eye(2))
    assert maps.tolist() == [[[2, 0], [1, 0]], [[0, 0], [0, 3]]]  # the head's weights over four cells
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(("pool", "registers"), [("token", 0), ("token", 4), ("avg", 0)])
def test_a_transformers_map_lies_on_its_patches(pool, registers):
    torch.manual_seed(0)
    sizes = {"img_size": (16, 24), "patch_size": 8, "embed_dim": 8, "depth": 2, "num_heads": 2}
    model = VisionTransformer(**sizes, num_classes=2, global_pool=pool, reg_tokens=registers).eval()
    image, kept = torch.rand(3, 16, 24), []
    cam = GradCam(model, image)
    layer = model.blocks[-1].norm1 if pool == "token" else model.blocks[-1].norm2
    assert (cam.features.module, cam.features.layout.grid) == (layer, (2, 3))
    with layer.register_forward_hook(lambda *call: kept.append(call[-1])):
        (gradient,) = torch.autograd.grad(model(image[None])[0, 1], kept)
    wanted = (kept[0][0, -6:] @ gradient[0, -6:].mean(0)).view(2, 3)
    maps = cam.maps(image, torch.tensor([[0.0, 1], [0, -1]]))
    torch.testing.assert_close(maps[0] - maps[1], wanted, atol=1e-7, rtol=1e-3)


def test_a_map_with_its_channels_last():
    sizes = {"img_size": 32, "embed_dim": 8, "depths": (1, 1), "num_heads": (1, 2), "window_size": 4}
    model = SwinTransformer(**sizes, num_classes=2).eval()
    found = GradCam(model, torch.rand(3, 32, 32)).features
    assert (found.module, found.layout.grid, found.layout.channel_axis) == (model.norm, (4, 4), -1)


def test_it_is_refused_where_it_has_no_meaning():
    with pytest.raises(UserError, match="grid over the image"):
        GradCam(nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), torch.rand(3, 4, 4))
    with pytest.raises(UserError, match="masks say that already"):
        check_explainable(Segmentation(["background", "vessel"], {}, Preprocessing()))


@pytest.mark.parametrize(("fit", "hot", "dark"), [("stretch", 175, []), ("crop", 137, [10, 190])])
def test_the_map_is_drawn_where_the_model_looked(fit, hot, dark):
    plain, heat = Image.new("RGB", (200, 100), "white"), np.zeros((4, 4))
    heat[1, 3] = 5
    placement = Preprocessing(image_size=32, fit=fit).apply(Image.new("RGB", (400, 200)))[1]
    drawn = np.asarray(overlay(plain, heat, placement, (32, 32))).astype(int)
    assert (drawn[:, hot, 0] - drawn[:, hot, 2]).argmax() == pytest.approx(37, abs=8)
    assert drawn[37, hot, 0] - drawn[37, hot, 2] > 120 and drawn[90, 100].tolist() == [255] * 3
    assert [x for x in (10, 190) if drawn[90, x].max() < 100] == dark


def test_through_dcn_the_maps_of_two_classes_add_up_to_the_margin(train, hospitals):
    bundle = fedwin.load(train().bundle)
    pixels = np.array(Image.open(hospitals / "images/new/disease/01.png"))[None]
    [logits], bias = bundle.outputs(pixels).logits, bundle.model.head.bias.detach()
    directions = torch.tensor([[1.0, -1], [-1, 1]])
    first, second = bundle.explainer().cams["Grad-CAM"].maps(to_tensor(pixels, bundle.device)[0], directions)
    assert (first - second).sum() + bias[0] - bias[1] == pytest.approx(logits[0] - logits[1], abs=1e-4)


def test_with_site_state_the_maps_are_those_of_the_site_view(train, hospitals):
    bundle = Bundle(train().bundle, site_state=train().site("east"))
    pixels = np.array(Image.open(hospitals / "images/east/disease/01.png"))[None]
    cam, bias = bundle.explainer().cams["Grad-CAM"], bundle.model.head.bias.detach()
    [logits] = bundle.outputs(pixels).logits  # its distance comes from the unseen view
    first, second = cam.maps(to_tensor(pixels, bundle.device)[0], torch.tensor([[1.0, -1], [-1, 1]]))
    assert (first - second).sum() + bias[0] - bias[1] == pytest.approx(logits[0] - logits[1], abs=1e-4)


@pytest.mark.parametrize("keys", [(), ("method=adabn",)])
def test_each_image_gets_a_picture_and_the_same_prediction(train, hospitals, tmp_path, keys):
    names = ["a.png", "a.bmp", "=1+1.png", "deep/a.png", "x" * 251 + ".png", *(f"{n}.png" for n in range(5))]
    (tmp_path / "deep").mkdir()
    for name, source in zip(names, sorted(hospitals.glob("images/new/*/0*.png")), strict=True):
        shutil.copy(source, tmp_path / name)
    (tmp_path / "broken.png").write_bytes(b"no")

    def predicted(*more):
        command = [f"bundle={train(*keys).bundle}", f"images={tmp_path}", f"out={tmp_path / 'p.csv'}"]
        assert main([*command, *more]) == 0
        with (tmp_path / "p.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    explained = predicted("explain=true")
    pictures = {row.pop("explanation") for row in explained} - {""}
    assert len(pictures) == len(names) and "p_gradcam/deep/a.png" in pictures
    assert {Image.open(tmp_path / name).width for name in pictures} == {2 * SIDE + GAP}
    assert predicted() == explained  # nor are the pictures taken for images


def test_each_finding_that_is_found_gets_a_map():
    model = nn.Sequential(nn.Conv2d(3, 3, 4, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    task, image = Multilabel(["a", "b", "c"]), Image.new("RGB", (20, 20), "red")
    explainer = Explainer(
        model, task, Decision(thresholds={"c": 0.2}), Preprocessing(16), torch.device("cpu")
    )
    for chances, maps in (([0.9, 0.4, 0.3], 2), ([0.1, 0.1, 0.1], 1)):
        picture = explainer.picture(image, dict(zip("abc", chances, strict=True)))
        assert picture.width == SIDE + maps * (SIDE + GAP)
