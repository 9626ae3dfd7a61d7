"""The layers on [N, C, D, H, W], and the norms other than BatchNorm2d that `convert` takes."""

import copy

import pytest
import torch
from nn.layer_cases import assert_agrees, conditioned_layer, maps, run_layer, run_views, window_layer
from timm.layers import BatchNormAct2d, freeze_batch_norm_2d
from torch import nn
from torch.testing import assert_close
from torchvision.ops import FrozenBatchNorm2d

from fedwin.errors import UserError
from fedwin.nn import (
    Window,
    WindowNorm2d,
    channels_last,
    conditioned_layers,
    convert,
    find_stages,
    forward_views,
    seed_layers,
)
from fedwin.nn.base import REGIONS
from fedwin.nn.draws import Draws


def volumes(shape):
    images, channels, depth, height, width = shape
    return maps((images, channels, depth * height, width)).unflatten(2, (depth, height))


@pytest.mark.parametrize("region", REGIONS)
@pytest.mark.parametrize("size", [(4, 9, 8), (9, 8, 2), (1, 5, 6), (2, 1, 1)])
def test_every_kind_of_region_fits_thin_slabs(region, size):
    draws, x = Draws(), torch.zeros(1, 1, *size)
    for _ in range(20):
        mix = draws.mix(Window(region), 1, x)
        assert mix.region.numel() == x.numel() and mix.region.sum() == mix.area >= 2


def test_a_window_is_a_box_that_varies_along_all_three_axes():
    draws, x, extents = Draws(), torch.zeros(1, 1, 20, 24, 28), []
    for _ in range(100):
        inside = draws.mix(Window(), 1, x).region.view(20, 24, 28).nonzero()
        extents.append(inside.amax(0) - inside.amin(0) + 1)
        assert extents[-1].prod() == len(inside) >= 0.6 * x.numel()
    assert all(len(axis.unique()) > 2 for axis in torch.stack(extents).T)


def test_win_takes_the_moments_of_its_box():
    x, layer = volumes((2, 8, 4, 6, 5)), WindowNorm2d(8, window=Window(ratio=0.3, mix=False))
    seed_layers(layer, 0)
    box = copy.deepcopy(layer.draws).mix(layer.window, 2, x).region.view(4, 6, 5)
    var, mean = (part[..., None, None, None] for part in torch.var_mean(x[:, :, box], 2, correction=0))
    y = layer(x)
    assert not box.all() and y.is_contiguous(memory_format=torch.channels_last_3d)
    assert_close(y, (x - mean) / (var + 1e-5).sqrt())
    assert_close(layer.eval()(x), nn.functional.instance_norm(x))


@pytest.mark.parametrize("layout", [torch.channels_last_3d, torch.contiguous_format])
def test_the_kernels_agree_with_the_reference(layout):
    x = volumes((4, 9, 4, 5, 6)).contiguous(memory_format=layout)
    assert_agrees(run_layer, window_layer(9, Window("block", alpha=1.0)), x)
    assert_agrees(run_views, conditioned_layer(9, (1, 2)), x)
    unseen = conditioned_layer(9, (2, 4))
    unseen.view = "unseen"
    assert_agrees(run_layer, unseen, x)


def test_batch_norm_3d_becomes_the_site_view():
    stages = (nn.Sequential(nn.Conv3d(width, 8, 3, (1, 2, 2), 1), nn.BatchNorm3d(8)) for width in (2, 8, 8))
    model, x = channels_last(nn.Sequential(*stages)), torch.randn(2, 2, 4, 16, 16)
    plain = copy.deepcopy(model)
    assert list(find_stages(model, (4, 16, 16)).values()) == [0, 1, 2]
    assert len(conditioned_layers(convert(model, "fedwin", image_size=(4, 16, 16)))) == 2
    assert_close(model(x), plain(x))
    assert_close(model.eval()(x), plain.eval()(x))
    with pytest.raises(UserError, match="2 x 8 x 8"):
        convert(plain, "win", image_size=(1, 4, 4))


@pytest.mark.parametrize("axes", [2, 3])
def test_monais_unet_gives_up_its_instance_norms(axes):
    monai = pytest.importorskip("monai")
    model = monai.networks.nets.UNet(axes, 1, 2, (8, 8, 8), (2, 2), num_res_units=1).eval()
    x = torch.randn(2, 1, *[8] * axes)
    win = convert(copy.deepcopy(model), "win", image_size=8)
    assert not find_stages(win, 8)
    assert_close(win(x), model(x), atol=1e-4, rtol=1e-4)
    site, unseen, _ = forward_views(convert(model, "fedwin", image_size=8).train(), x)
    assert site.shape == unseen.shape == (2, 2, *[8] * axes)


def test_instance_norm_stays_beside_batch_norm():
    model = convert(nn.Sequential(nn.InstanceNorm2d(4), nn.BatchNorm2d(4)), "win", image_size=4)
    assert [type(layer) for layer in model] == [nn.InstanceNorm2d, WindowNorm2d]


@pytest.mark.parametrize("change", [nn.SyncBatchNorm.convert_sync_batchnorm, freeze_batch_norm_2d])
def test_synchronised_and_frozen_batch_norms_are_converted(change):
    frozen = change is freeze_batch_norm_2d
    model = nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), (BatchNormAct2d if frozen else nn.BatchNorm2d)(4)
    )
    x = torch.randn(2, 3, 4, 4)
    model(x)
    expected = change(model).eval()(x)
    convert(model, "fedwin", keep_last=0, image_size=4)
    assert [layer.unseen.weight.requires_grad for layer in conditioned_layers(model).values()] == [
        not frozen
    ] * 2
    assert_close(model(x), expected)


def test_frozen_batch_norm_beside_ordinary_batch_norm_stays_with_a_warning():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), FrozenBatchNorm2d(4), nn.BatchNorm2d(4))
    with pytest.warns(UserWarning, match="1 frozen batch norms, such as 1, stay"):
        convert(model, "win", image_size=4)
    assert [type(layer) for layer in model[1:]] == [FrozenBatchNorm2d, WindowNorm2d]
