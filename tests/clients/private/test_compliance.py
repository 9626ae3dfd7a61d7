"""What may train privately, and what a refusal says."""

import pytest
import torch
from torch import nn

from fedwin.clients.compliance import check_compliance
from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import MethodConfig, RunConfig
from fedwin.data import augmentation
from fedwin.errors import UserError
from fedwin.methods import Method, build_method, build_model, built_in
from fedwin.methods.win import Win

COMPLIANT = ("win", "win_win", "group_norm", "lcn", "fedavg", "fedprox", "fedadam")


def plan_of(*keys):
    common = ["privacy.epsilon=8", "data.image_size=16", "model.args.widths=[8,8]"]
    return Plan.of(compose(RunConfig, [*common, *keys]), ["a", "b"])


@pytest.fixture(scope="module")
def plan():
    return plan_of("method=fedavg")


def around(layer):
    return nn.Sequential(nn.Conv2d(3, 4, 3), layer, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("method=fedavg", r"batch norm \(stem.1 and 5 more\) mixes.*method=group_norm or method=win"),
        ("method=win_win_early method.keep_last=1", r"batch norm.*method=win_win in all stages"),
        ("method=mixstyle method.keep_last=1", r"mixes each image's style.*Use method=win\."),
        ("method=fedwin method.keep_last=1", r"summaries.*Use method=win_win"),
        ("method=win_win method.consistency_on=features train.graph=true", r"(?s)=logits.*train.graph=auto"),
    ],
)
def test_a_refusal_names_the_cause_and_the_nearest_method(keys, words):
    plan = plan_of(*keys.split())
    method = build_method(plan.method)
    with pytest.raises(UserError, match=words):
        check_compliance(plan, method, build_model(plan, method))


@pytest.mark.parametrize("name", built_in())
def test_only_listed_methods_pass_even_on_a_network_that_keeps_images_apart(plan, name, monkeypatch):
    monkeypatch.setattr(plan, "method", MethodConfig(name=name))
    if name in (*COMPLIANT, "probe"):  # which trains no network
        check_compliance(plan, build_method(plan.method), around(nn.GroupNorm(2, 4)))
    else:
        with pytest.raises(
            UserError, match=rf"method={name}: .* Use method=(win|win_win|group_norm|probe)\.$"
        ):
            check_compliance(plan, build_method(plan.method), around(nn.GroupNorm(2, 4)))


class Centred(nn.Module):
    def forward(self, x):
        return x - x.detach().mean(0)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > -torch.inf else -x


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (Centred(), "depends on the others of its batch"),
        (nn.InstanceNorm2d(4, track_running_stats=True), r"running statistic.*1.running_mean"),
        (nn.BatchNorm2d(4, track_running_stats=False).requires_grad_(False), "batch norm"),
        (Branching(), "torch.func.vmap"),
    ],
)
def test_an_unknown_layer_is_probed(plan, layer, words):
    with pytest.raises(UserError, match=words):
        check_compliance(plan, Method(plan.method), around(layer))


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(4).requires_grad_(False), nn.Dropout()])
def test_frozen_batch_norm_and_dropout_comply_and_the_probe_leaves_no_trace(plan, layer):
    model, state = around(layer).eval(), torch.get_rng_state()
    check_compliance(plan, Method(plan.method), model)
    assert not model.training
    assert torch.get_rng_state().equal(state)


class Ghosting:
    last = None

    def __call__(self, image):
        earlier, self.last = image if self.last is None else self.last, image.clone()
        return image // 2 + earlier // 2


def test_a_users_transform_may_not_carry_one_image_into_the_next(plan, monkeypatch):
    keys, model = plan.data.augment.transform, around(nn.Identity())
    monkeypatch.setattr(keys, "_target_", "torchvision.transforms.v2.RandomVerticalFlip")
    check_compliance(plan, Method(plan.method), model)
    monkeypatch.setattr(augmentation, "own_transform", lambda keys: Ghosting())
    with pytest.raises(UserError, match="depends on earlier ones"):
        check_compliance(plan, Method(plan.method), model)


class Silent(Method):
    pass


class Declared(Method):
    separates_images = True


class Inheriting(Win):
    pass


class Peeking(Declared):
    def prepare_site(self, model, batches):
        model[0].bias.data += next(iter(batches())).mean()


def test_a_plug_in_method_must_say_so_and_read_no_image_outside_the_step(plan, monkeypatch):
    monkeypatch.setattr(plan, "method", MethodConfig(name="win", _target_="own.Method"))
    model = around(nn.Identity())
    check_compliance(plan, Declared(plan.method), model)
    for kind in (Silent, Inheriting):
        with pytest.raises(UserError, match="separates_images = True"):
            check_compliance(plan, kind(plan.method), model)
    with pytest.raises(UserError, match=r"\(prepare_site\)"):
        check_compliance(plan, Peeking(plan.method), model)
