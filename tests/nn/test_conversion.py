import copy
from functools import partial

import pytest
import timm
import torch
import torchvision
from timm.layers import BatchNormAct2d
from torch import nn
from torch.testing import assert_close

from fedwin.errors import UserError
from fedwin.models.small import SmallNet
from fedwin.nn import (
    FedWinNorm2d,
    Window,
    WindowNorm2d,
    conditioned_layers,
    convert,
    find_stages,
    forward_views,
)

NETWORKS = {
    "torchvision resnet18": torchvision.models.resnet18,
    "torchvision mobilenet_v3_small": torchvision.models.mobilenet_v3_small,
    "torchvision shufflenet": torchvision.models.shufflenet_v2_x0_5,
    "torchvision densenet": partial(torchvision.models.DenseNet, 8, (2, 2, 2), 16),
    "timm efficientnet": partial(timm.create_model, "test_efficientnet"),
    "timm regnet": partial(timm.create_model, "regnetx_002"),
    "timm sknet": partial(timm.create_model, "skresnet18", channels=(16, 32, 32, 32)),
}


def trained(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for values in (module.weight, module.bias, module.running_mean, module.running_var):
                values.data.add_(0.2 * torch.rand_like(values))
    return model


def batch_norms(model):
    return [name for name, module in model.named_modules() if isinstance(module, nn.BatchNorm2d)]


@pytest.mark.parametrize("name", NETWORKS)
def test_the_site_view_is_the_network_it_came_from_and_both_views_train(name):
    model, x = trained(NETWORKS[name](num_classes=3)).eval(), torch.randn(2, 3, 64, 64)
    expected = model(x)
    assert convert(model, "fedwin", image_size=64) is model
    assert conditioned_layers(model) and not any(module.training for module in model.modules())
    assert_close(model(x), expected)
    site, unseen, _ = forward_views(model.train(), x)
    (site.square().sum() + unseen.square().sum()).backward()
    assert site.shape == unseen.shape == (2, 3)
    assert all(layer.unseen.weight.grad.isfinite().all() for layer in conditioned_layers(model).values())


def test_resnet_18():
    model = trained(torchvision.models.resnet18())
    assert len(conditioned_layers(convert(copy.deepcopy(model), "dcn", image_size=32))) == 15
    weight = model.layer2[0].downsample[1].weight
    assert convert(model, "win") is model and not batch_norms(model)
    assert torch.equal(model.layer2[0].downsample[1].weight, weight)
    assert model(torch.randn(1, 3, 128, 128)).isfinite().all()


def test_stages_are_resolutions_and_the_probe_leaves_no_trace():
    model = SmallNet(2)
    model.stem.eval()
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert list(find_stages(model, (48, 32)).values()) == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.training and not model.stem.training and torch.equal(torch.get_rng_state(), random_state)


def test_choosing_stages_and_options():
    assert len(batch_norms(convert(SmallNet(2), "win", keep_last=2, image_size=32))) == 6
    model = convert(SmallNet(2), "fedwin", stages=[3], image_size=32, window=Window("block"), domains=2)
    assert [name[:8] for name in conditioned_layers(model)] == ["stages.3"] * 3
    assert model.stages[3].bn1.window.region == "block" and len(model.stages[3].bn1.site.domains) == 2


def test_a_function_chooses_each_layer_and_timms_activation_stays():
    model = trained(
        nn.Sequential(*(nn.Sequential(nn.Conv2d(4, 4, 1, 2), BatchNormAct2d(4)) for _ in range(3)))
    )
    before = [stage[1] for stage in model]
    convert(model, lambda bn, stage: [nn.GroupNorm(2, 4), WindowNorm2d(4), bn][stage], image_size=16)
    assert torch.equal(model[0][1][0].bias, before[0].bias) and torch.equal(model[1][1].bias, before[1].bias)
    assert model[2][1] is before[2]
    assert all(stage[1](torch.randn(2, 4, 4, 4)).min() == 0 for stage in model)


def test_type_eps_freezing_and_sharing_are_kept():
    bn = nn.BatchNorm2d(4, eps=1e-3, momentum=0.01).requires_grad_(False)
    model = convert(nn.Sequential(nn.Conv2d(1, 4, 1), bn, bn).double(), "fedwin", keep_last=0, image_size=8)
    layer = model[1]
    assert isinstance(layer, FedWinNorm2d) and model[2] is layer
    assert layer.site.eps == layer.unseen.eps == 1e-3 and layer.site.momentum == 0.01
    assert {tensor.dtype for tensor in model.state_dict().values()} == {torch.float64}
    assert not layer.unseen.weight.requires_grad


def test_batch_norm_after_global_pooling_stays():
    model = nn.Sequential(nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(4))
    assert batch_norms(convert(model, "win", image_size=8)) == ["2"]


def test_a_map_of_one_pixel_is_refused_with_a_size_that_works():
    model = SmallNet(2)
    with pytest.raises(UserError, match=r"stages\.2\.bn1 gets a 1 x 1 map.*32 x 32"):
        convert(model, "win", image_size=8)
    assert len(batch_norms(model)) == 12
    convert(model, "win", image_size=32)(torch.randn(1, 3, 32, 32))
    with pytest.raises(UserError, match="1 x 1 map"):
        model(torch.randn(1, 3, 16, 16))


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (SmallNet(2), {"kind": "wim"}, "win, dsbn, dcn, fedwin"),
        (SmallNet(2), {"kind": "win", "stages": [4]}, "stages 0 to 3"),
        (SmallNet(2), {"kind": "win", "keep_last": 4}, "keep_last"),
        (SmallNet(2), {"kind": lambda bn, _: bn, "domains": 2}, "domains"),
        (nn.Conv2d(3, 3, 1), {"kind": "win"}, "no BatchNorm2d"),
        (nn.Sequential(nn.BatchNorm2d(3), nn.Linear(5, 5)), {"kind": "win"}, "image_size"),
    ],
)
def test_mistakes_are_named(model, arguments, message):
    with pytest.raises(UserError, match=message):
        convert(model, image_size=32, **arguments)
