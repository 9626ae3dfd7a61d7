"""`data.augment.twice`."""

from dataclasses import fields, replace

import pytest
import torch

import fedwin
from examples.own_method import QuietLogits
from fedwin.configs.compose import compose, group_options
from fedwin.configs.data_schema import AugmentConfig
from fedwin.configs.schema import PROBING_METHODS, RunConfig, TrainConfig
from fedwin.data.augmentation import (
    MEAN,
    STD,
    apply_changes,
    apply_second_draw,
    draw_changes,
    with_second_draw,
)
from fedwin.federation.rounds import SiteRound
from fedwin.methods import Method, build_method
from fedwin.nn import forward_views, seed_layers, use_reference
from fedwin.tasks import Classification, Criterion

OFF = AugmentConfig(**{field.name: field.name == "crop" for field in fields(AugmentConfig)})
PIXELS = torch.randint(30, 220, (16, 8, 8, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def both_draws(same_geometry=False, **keys):
    """Each from 0 to 1, channels last."""
    config, generator = replace(OFF, **keys), torch.Generator().manual_seed(0)
    changes = with_second_draw(draw_changes(len(PIXELS), config, generator), config, generator, same_geometry)
    draws = (apply(PIXELS, changes, config) for apply in (apply_changes, apply_second_draw))
    return [draw.permute(0, 2, 3, 1) * torch.tensor(STD) + torch.tensor(MEAN) for draw in draws]


def test_only_the_second_draw_has_an_exponent_for_each_channel():
    first, second = both_draws(second_gamma=0.3)
    assert torch.allclose(first, PIXELS / 255, atol=1e-5)
    logs = (second.log() / first.log()).log().flatten(1, 2)
    assert logs.std(1).max() < 1e-4 and logs[:, 0].std(1).mean() > 0.1
    assert 0.25 < logs.abs().max() <= 0.3001


def test_the_second_draw_moves_as_the_first_only_where_a_mask_needs_it():
    assert torch.equal(*both_draws(True, crop=0.5, rotation=30))
    assert not any(map(torch.equal, *both_draws(False, crop=0.5, rotation=30)))


@pytest.mark.parametrize("name", sorted({*group_options("method")} - {*PROBING_METHODS}))
def test_every_method_learns_from_both_draws(name):
    keys = [f"method={name}", "data.image_size=32", "model.args.widths=[8,8,8,8]"]
    method, model = build_method(compose(RunConfig, keys).method), fedwin.network(*keys).train()
    if name == "scaffold":
        method._correction = {"head.bias": torch.zeros(())}
    if name == "fact":
        method.receive(model, SiteRound({}, {}, TrainConfig(), [0.1], dict, lambda: None))
    method.start_round(model)
    first, second = (torch.randn(2, 3, 32, 32, requires_grad=True) for _ in range(2))
    criterion = Criterion(
        lambda logits, _: logits.square().sum(), lambda *_: 0, torch.zeros(2).long(), second
    )
    with use_reference():
        method.loss(model, first, criterion).backward()
    assert first.grad.any() and second.grad.any()


def test_a_method_of_one_view_adds_the_draws_disagreement_to_their_mean_loss():
    method = build_method(compose(RunConfig, ["method=fedavg"]).method)
    second = torch.tensor([5.0])
    criterion = Criterion(lambda x, _: x.sum(), lambda a, b: (a - b).square().sum(), torch.zeros(1), second)
    assert method.loss(torch.nn.Identity(), torch.tensor([1.0]), criterion) == 3 + 16


def test_the_unseen_view_gets_the_second_draw():
    model, (first, second) = fedwin.network().eval(), torch.randn(2, 2, 3, 48, 48)
    with torch.no_grad(), use_reference():
        site, unseen, _ = forward_views(model, first, second)
        assert torch.allclose(site, forward_views(model, first)[0], atol=1e-5)
        assert torch.allclose(unseen, forward_views(model, second)[1], atol=1e-5)


def adding_nothing(parent):
    class Own(parent):
        def loss(self, model, images, criterion):
            return super().loss(model, images, criterion) + 0 * images.sum()

    return Own


@pytest.mark.parametrize("name", ["fedavg", "win_win", "fedwin", "snr"])
def test_a_plug_in_that_adds_nothing_has_its_parents_gradient(name):
    keys = [f"method={name}", "data.image_size=32", "model.args.widths=[8,8,8,8]"]
    parent, (first, second) = build_method(compose(RunConfig, keys).method), torch.randn(2, 3, 3, 32, 32)
    plug_ins = [adding_nothing(type(parent))(parent.settings, **parent.settings.args)]
    plug_ins += [QuietLogits(parent.settings, penalty=0)] * (name == "fedavg")
    task, gradients = Classification(["a", "b"]), []
    criterion = Criterion(
        task.loss_with(torch.randn(3, 2), True), task.consistency, torch.arange(3) % 2, second
    )
    for method in (parent, *plug_ins):
        seed_layers(model := fedwin.network(*keys).train(), 0)
        with use_reference():
            method.loss(model, first, criterion).backward()
        gradients.append(next(model.parameters()).grad)
    assert all(gradient.equal(gradients[0]) for gradient in gradients)


def test_a_plug_in_that_reads_the_second_draw_gets_it_apart():
    class Own(Method):
        def loss(self, model, images, criterion):
            return criterion(images) - criterion.second

    criterion = Criterion(lambda x, _: x, None, torch.zeros(1), torch.tensor([5.0]))
    assert Own(RunConfig().method).loss(None, torch.tensor([1.0]), criterion) == -4


def test_a_plug_in_that_reads_the_second_draw_in_nested_code_gets_it_apart():
    class Own(Method):
        def loss(self, model, images, criterion):
            def second_draws():
                return sum(share * criterion.second for share in (0.5, 0.5))

            return criterion(images) - second_draws()

    criterion = Criterion(lambda x, _: x, None, torch.zeros(1), torch.tensor([5.0]))
    assert Own(RunConfig().method).loss(None, torch.tensor([1.0]), criterion) == -4
