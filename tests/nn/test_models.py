"""Whole converted models: both views at once, prediction, calibration and summaries."""

import copy

import pytest
import torch
from nn.layer_cases import maps
from torch.testing import assert_close

from fedwin import nn
from fedwin.errors import UserError
from fedwin.models.small import SmallNet


def with_bank(model, x):
    for parameter in nn.autoencoder_parameters(model):
        torch.nn.init.normal_(parameter, std=0.1)
    nn.calibrate(model, [x])
    nn.set_bank(
        model, {name: nn.summary_row(summary)[None] for name, summary in nn.summarise(model, [x]).items()}
    )
    return model


@pytest.fixture
def x():
    return maps((4, 3, 32, 32))


@pytest.fixture
def model(x):
    conditioning = nn.Conditioning(bank_noise=0.5)
    model = nn.convert(SmallNet(3), "fedwin", image_size=32, domains=2, conditioning=conditioning)
    return with_bank(model.to(memory_format=torch.channels_last), x)


@pytest.mark.parametrize("view", ["site", "unseen"])
def test_a_prediction_ignores_its_batch_and_changes_no_state(model, x, view):
    nn.set_view(model.eval(), view)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        together, alone = model(x), torch.cat([model(image[None]) for image in x])
    assert_close(together, alone, rtol=0, atol=1e-5)
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


class Detour(torch.nn.Module):
    """Its input goes round the first layer, as in a pre-activation block."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = torch.nn.Conv2d(3, 8, 3), nn.FedWinNorm2d(8)

    def forward(self, x):
        x = self.stem(x)
        return (x + self.norm(x).relu()).mean((2, 3))


class Reshaping(Detour):
    def forward(self, x):
        return self.norm(self.stem(x)).relu().reshape(len(x), 8, -1).mean(2)


@pytest.mark.parametrize(
    ("build", "stem_batch"),
    [(lambda: nn.convert(SmallNet(3), "fedwin", keep_last=0, image_size=32), 4), (Detour, 8), (Reshaping, 8)],
)
def test_one_joint_pass_equals_a_pass_in_each_view(build, stem_batch, x):
    joint = with_bank(build(), x)
    nn.seed_layers(joint, 0)
    apart, batches = copy.deepcopy(joint), []
    next(m for m in joint.modules() if isinstance(m, torch.nn.Conv2d)).register_forward_pre_hook(
        lambda _, inputs: batches.append(len(inputs[0]))
    )
    found, expected = nn.forward_views(joint, x)[:2], []
    for view in ("site", "unseen"):
        nn.set_view(apart, view)
        expected.append(apart(x))
    assert batches[-1] == stem_batch
    assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert_close(joint.state_dict(), apart.state_dict())


def step(model, x):
    nn.seed_layers(model, 0)
    site, unseen, regression = nn.forward_views(model, x)
    (nn.symmetric_kl(site, unseen) + regression).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("images", [1, 4])
def test_a_step_repeats_exactly_and_reaches_all_but_the_idle_domain(model, x, images):
    twin = copy.deepcopy(model)
    gradients = step(model, x[:images])
    assert_close(step(twin, x[:images]), gradients, rtol=0, atol=0)
    assert set(gradients) == {name for name, _ in model.named_parameters() if ".domains.1." not in name}
    assert model.stages[3].bn1.num_batches_tracked == 1


def test_a_step_reads_no_value_back(model, x):
    """A tensor on the meta device has no values, so whatever would make a GPU wait fails here."""
    nn.forward_views(model, x)
    assert all(gradient.is_meta for gradient in step(model.to("meta"), x.to("meta")).values())


def test_a_step_under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        site, unseen, regression = nn.forward_views(model, x)
    assert regression.dtype == torch.float32 and nn.symmetric_kl(site, unseen).isfinite()


def test_private_names_are_the_dsbn_tensors_and_the_bank_is_not_saved(model):
    names = nn.private_names(model)
    assert len(names) == 9 * 2 * 4 and "stages.1.shortcut.1.site.domains.1.running_var" in names
    assert names == {key for key in model.state_dict() if ".site." in key}
    assert not any("bank" in key for key in model.state_dict())
    assert len(nn.autoencoder_parameters(model)) == 9 * 4


def test_calibration_averages_batches_and_leaves_the_rest():
    model = torch.nn.Sequential(nn.FedWinNorm2d(8, domains=2), torch.nn.BatchNorm2d(8))
    nn.set_view(model, "unseen"), nn.set_domain(model, 1)
    before, batches = copy.deepcopy(model.state_dict()), [maps((3, 8, 4, 4)), maps((1, 8, 4, 4))]
    nn.calibrate(model, batches)
    changed = {key for key, value in model.state_dict().items() if not torch.equal(value, before[key])}
    assert changed == {"0.site.domains.1.running_mean", "0.site.domains.1.running_var"}
    values = model[0].site.current
    assert_close(values.running_mean, torch.cat(batches).mean((0, 2, 3)))
    assert_close(values.running_var, 0.75 * batches[0].var((0, 2, 3)) + 0.25 * batches[1].var((0, 2, 3)))
    assert model[0].view == "unseen" and model[0].site.momentum == 0.1 and model.training


def test_a_summary_describes_per_image_moments():
    x = maps((5, 8, 4, 4))
    mean, log_var = x.mean((2, 3)), (x.var((2, 3), correction=0) + 1e-5).log()
    expected = [mean.mean(0), mean.std(0, correction=0), log_var.mean(0), log_var.std(0, correction=0)]
    assert_close(nn.summarise(nn.FedWinNorm2d(8), x.split(2)), {"": torch.stack(expected)})


def test_the_unseen_view_exports_with_a_dynamic_batch(x):
    layers = torch.nn.Conv2d(3, 8, 3), nn.FedWinNorm2d(8), torch.nn.ReLU(inplace=True), nn.WindowNorm2d(8)
    model = with_bank(torch.nn.Sequential(*layers), x).eval()
    nn.set_view(model, "unseen")
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert_close(program.module()(x[:3]), model(x[:3]), rtol=1e-4, atol=1e-4)


def test_mistakes_are_named(model, x):
    bank = {name: layer.unseen.bank for name, layer in nn.conditioned_layers(model).items()}
    mistakes = {
        "no rows for stem.1": lambda: nn.set_bank(model, {}),
        "bank of stem.1 must be": lambda: nn.set_bank(model, bank | {"stem.1": torch.ones(2, 16)}),
        "domains 0 to 1": lambda: nn.set_domain(model, 2),
        "'site' or 'unseen'": lambda: nn.set_view(model, "server"),
        "no two-view layer": lambda: nn.forward_views(SmallNet(2), x),
        "at least one batch": lambda: nn.summarise(model, []),
        r"expects \[N, 8, H, W\]": lambda: nn.WindowNorm2d(8)(x),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(UserError, match=message):
            mistake()
