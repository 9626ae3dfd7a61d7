"""Gated layers in networks without batch norm."""

import copy
from functools import partial

import pytest
import timm
import torch
import torchvision
from nn.layer_cases import maps, tiny_vit
from torch import nn
from torch.testing import assert_close

from fedwin.errors import UserError
from fedwin.nn import (
    DomainBatchNorm2d,
    FedWinNorm2d,
    GatedNorm,
    WindowNorm2d,
    autoencoder_parameters,
    calibrate,
    convert,
    forward_views,
    gated_layers,
    set_bank,
    set_view,
    summarise,
    summary_row,
)
from fedwin.nn.structure import Layout, find_blocks


class Pooled(nn.Module):
    def __init__(self, kind, **settings):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        self.backbone = getattr(transformers, f"{kind}Model")(
            getattr(transformers, f"{kind}Config")(**settings)
        )

    def forward(self, images):
        return self.backbone(pixel_values=images).last_hidden_state.flatten(1)[:, :16]


VIT = {"image_size": 32, "patch_size": 8, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SWIN = {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 1), "window_size": 2}
# Each with the layouts of its first and last block. ConvNeXt and Swin start with as many channels as columns.
NETWORKS = {
    "timm vit": (partial(tiny_vit, 3, reg_tokens=2), [Layout(16, (4, 4), special=3)] * 2),
    "torchvision vit": (
        partial(torchvision.models.VisionTransformer, 32, 8, 2, 2, 16, 16, num_classes=3),
        [Layout(16, (4, 4), special=1)] * 2,
    ),
    "timm convnext": (
        partial(timm.models.ConvNeXt, num_classes=3, depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
        [Layout(8, (8, 8), 1), Layout(16, (2, 2), 1)],
    ),
    "timm swin": (
        partial(timm.models.SwinTransformer, 32, num_classes=3, drop_path_rate=0, **SWIN),
        [Layout(8, (8, 8)), Layout(16, (4, 4))],
    ),
    "vit": (partial(Pooled, "ViT", intermediate_size=16, **VIT), [Layout(16, (4, 4), special=1)] * 2),
    "dinov2": (partial(Pooled, "Dinov2WithRegisters", **VIT), [Layout(16, (4, 4), special=5)] * 2),
    "convnext": (
        partial(Pooled, "ConvNext", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
        [Layout(8, (8, 8), 1), Layout(16, (4, 4), 1)],
    ),
    "swin": (
        partial(Pooled, "Swin", image_size=32, drop_path_rate=0.0, **SWIN),
        [Layout(8, (8, 8)), Layout(16, (4, 4))],
    ),
}


def give_bank(model, images):
    calibrate(model, [images])
    set_bank(
        model, {name: summary_row(one)[None] for name, one in summarise(model, [2 * images + 1]).items()}
    )


@pytest.mark.parametrize("name", NETWORKS)
def test_they_start_as_the_exact_identity_and_rename_nothing(name):
    build, layouts = NETWORKS[name]
    plain, x = build(), torch.randn(2, 3, 32, 32)
    for parameter in plain.parameters():  # some heads and layer scales start at zero
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    blocks = find_blocks(plain, 32)
    assert [blocks[0].layout, blocks[-1].layout] == layouts
    model = convert(copy.deepcopy(plain), "fedwin", keep_last=0, image_size=32)
    win = convert(copy.deepcopy(plain), "win", image_size=32)
    assert len(gated_layers(model)) == len(blocks) and plain.state_dict().keys() < model.state_dict().keys()
    give_bank(model, x)
    for training in (True, False):
        expected = plain.train(training)(x)
        assert torch.equal(win.train(training)(x), expected)
        for view in ("site", "unseen"):
            set_view(model.train(training), view)
            assert torch.equal(model(x), expected)
        assert_close(forward_views(model, x)[:2], (expected, expected))
    for layer in gated_layers(model).values():
        layer.opening.fill_(0.5)
    assert not torch.allclose(model(x), expected, atol=1e-3)
    assert_close(copy.deepcopy(model)(x[:1]), model(x)[:1])


def test_stages_are_shares_of_the_depth():
    assert [block.stage for block in find_blocks(tiny_vit(2, depth=12), 32)] == [0, 1, 1, 2, 2, 2, *[3] * 6]
    assert list(gated_layers(convert(tiny_vit(2, depth=1), "fedwin", keep_last=2, image_size=32))) == [
        "blocks.0.gated"
    ]


def test_an_open_gate_gives_patches_the_reference_and_leaves_special_tokens_alone():
    layer = GatedNorm(WindowNorm2d(8)).eval()
    layer.reference.copy_(torch.tensor([[3.0], [4.0]]))
    layer.opening.fill_(1)
    tokens, layout = torch.randn(2, 14, 8), Layout(8, (3, 4), special=2)
    moved = layout.apply(layer, tokens)
    assert torch.equal(moved[:, :2], tokens[:, :2])
    assert_close(moved[:, 2:].mean(1), torch.full((2, 8), 3.0))
    assert_close(moved[:, 2:].var(1, correction=0), torch.full((2, 8), 4.0), atol=1e-3, rtol=0)
    layer.opening.fill_(0.25)
    assert_close(layout.apply(layer, tokens), tokens.lerp(moved, 0.25))
    assert layout.apply(layer, torch.randn(1, 9, 8)).shape == (1, 9, 8)  # an image of another size


def test_only_a_norm_without_dcn_learns_its_reference_from_the_images():
    x = maps((4, 8, 3, 3))
    two_view, alone = GatedNorm(FedWinNorm2d(8)), GatedNorm(DomainBatchNorm2d(8))
    two_view.opening.fill_(1)
    assert torch.equal(two_view(x), x) and not two_view.reference.any()
    alone(x), alone(x + 10)
    assert_close(alone.reference[0], x.mean((0, 2, 3)) + 1)


def test_the_task_loss_opens_a_gate_within_a_hundred_steps_of_a_frozen_network():
    plain = tiny_vit(2, depth=1, global_pool="avg").requires_grad_(False)
    model, x = convert(copy.deepcopy(plain), "fedwin", image_size=32), torch.randn(8, 3, 32, 32)
    calibrate(model, [x])
    set_bank(model, {name: summary_row(one)[None] for name, one in summarise(model, [x]).items()})
    set_view(model, "unseen")
    optimiser, losses = torch.optim.Adam(autoencoder_parameters(model), 3e-4), []
    for _ in range(100):
        loss = (model(x + torch.randn(8, 3, 1, 1)) - plain(x)).square().mean()
        optimiser.zero_grad(), loss.backward(), optimiser.step()
        losses.append(loss.item())
    assert model.blocks[0].gated.gate.mean() > 0.6 and sum(losses[-10:]) < 0.25 * sum(losses[:10])


def test_half_precision_keeps_the_identity():
    plain, x = tiny_vit(2, depth=2), torch.randn(2, 3, 32, 32)
    model = convert(copy.deepcopy(plain), "win", image_size=32)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(x), plain(x))


@pytest.mark.parametrize(
    ("build", "kind", "message"),
    [
        (partial(tiny_vit, 2, patch_size=32), "win", "two patches or more"),
        (partial(tiny_vit, 2, img_size=16), "win", "image_size"),
        (partial(tiny_vit, 2), lambda bn, _: nn.GroupNorm(1, bn.num_features), "GroupNorm"),
        (lambda: convert(tiny_vit(2), "win", image_size=32), "win", "converted already"),
    ],
)
def test_mistakes_are_named(build, kind, message):
    with pytest.raises(UserError, match=message):
        convert(build(), kind, image_size=32)
