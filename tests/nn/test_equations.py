"""Each layer against the papers' equations, on values worked out by hand."""

import math

import pytest
import torch
from nn.layer_cases import conditioned_layer, maps, run_views
from torch.autograd import gradcheck
from torch.func import functional_call
from torch.testing import assert_close

from fedwin import nn
from fedwin.nn.base import JointPass
from fedwin.nn.draws import Mix
from fedwin.nn.statistics import with_row

C = 8  # enough channels for the kernels; all hold the same numbers
MAP = [[1.0, 3.0], [5.0, 7.0]]  # mean 4, variance 5; its top row has mean 2, variance 1
TOP = torch.tensor([[True, True], [False, False]])


@pytest.fixture(params=["kernels", "reference"])
def path(request):
    if request.param == "kernels":
        yield
    else:
        with nn.use_reference():
            yield


def images(*rows):
    return torch.tensor(rows)[:, None].repeat(1, C, 1, 1)


def bank(*rows):
    return {"": torch.tensor(rows)[:, :, None].repeat(1, 1, C)}


def take_top_row(layer, share):
    layer.draws.mix = lambda *_: Mix(TOP, torch.tensor([2.0]), torch.full((1, C), share))


@pytest.mark.parametrize(("share", "mean", "var"), [(0.0, 4, 5), (0.25, 3.5, 4), (1.0, 2, 1)])
def test_win_mixes_means_and_variances(path, share, mean, var):
    layer, x = nn.WindowNorm2d(C, eps=0), images(MAP)
    layer.weight.data.fill_(2), layer.bias.data.fill_(1)
    take_top_row(layer, share)
    assert_close(layer(x), 2 * (x - mean) / math.sqrt(var) + 1)


def test_win_is_instance_norm_in_eval_mode_unmixed_or_without_a_window(path):
    x, unmixed = images(MAP), nn.WindowNorm2d(C)
    nn.set_mixing(unmixed, False)
    for layer in (nn.WindowNorm2d(C).eval(), unmixed, nn.WindowNorm2d(C, window=None, affine=False)):
        take_top_row(layer, 1.0)
        assert_close(layer(x), (x - 4) / math.sqrt(5 + 1e-5))


def test_dsbn_touches_only_its_current_domain():
    layer, x = nn.DomainBatchNorm2d(C, 2), images(MAP)
    nn.set_domain(layer, 1)
    y = layer(x)
    y.sum().backward()
    idle, used = layer.domains
    assert_close(y, (x - 4) / math.sqrt(5 + 1e-5))
    assert_close(used.running_mean, torch.full((C,), 0.4))
    assert_close(used.running_var, torch.full((C,), 0.9 + 0.1 * 20 / 3))
    assert used.bias.grad is not None
    assert idle.bias.grad is None and idle.weight.grad is None and not idle.running_mean.any()


def test_dcn_blends_with_each_row_and_averages(path):
    layer = nn.DomainConditionedNorm2d(C, conditioning=nn.Conditioning(start_weight=0.25), eps=0)
    nn.set_bank(layer, bank([0.0, 1.0, 1.0, 0.0], [6.0, 4.0, 3.0, 1.0]))
    x = images(MAP)
    with nn.record_conditioning(layer) as seen:
        y = layer(x)
    assert_close(y, 2 * (x - (0.25 * 4 + 0.75 * 3)) / math.sqrt(0.25 * 5 + 0.75 * 2.5) + 0.5)
    own = 4 / math.sqrt(5)
    distance = (abs(0 - own) + abs(6 / 2 - own)) / 2
    assert_close(torch.stack(seen[""])[:, 0, 0], torch.tensor([4, 5, 0.25, distance]))


@pytest.mark.parametrize("scale_free", [True, False])
def test_dcn_auto_encoders(path, scale_free):
    layer = nn.DomainConditionedNorm2d(C, conditioning=nn.Conditioning(scale_free=scale_free), eps=0)
    layer.weight.data.fill_(2), layer.bias.data.fill_(0.5)
    for parameter in nn.autoencoder_parameters(layer):
        parameter.data.fill_(0.05)
    layer.rescaler.decoders.data[1] = -0.05
    nn.set_bank(layer, bank([-4.0, 4.0]))

    def dense(total):  # every weight and bias is 0.05
        return 0.05 * total + 0.05

    distance = 3 if scale_free else 2 + 4 / math.sqrt(5)
    w = 1 / (1 + math.exp(-dense(C / 2 * dense(C * distance))))
    of_var, of_mean = (math.log(5 / 4), 3) if scale_free else (5, 4)
    scale = 2 * (1 + math.tanh(dense(C * dense(C * (of_var + 2)))))
    shift = 0.5 * (1 - math.tanh(dense(C * dense(C * (of_mean + 0.5)))))
    x = images(MAP)
    assert_close(layer(x), scale * (x - (4 * w - 4 * (1 - w))) / math.sqrt(5 * w + 4 * (1 - w)) + shift)


def test_dcn_without_a_bank_or_without_standardising(path):
    layer, x = (
        nn.DomainConditionedNorm2d(C, conditioning=nn.Conditioning(standardise=False), eps=0),
        images(MAP),
    )
    assert_close(layer(x), (x - 4) / math.sqrt(5))
    nn.set_bank(layer, bank([1.0, 4.0]))
    assert_close(layer(x), (x - 1) / 2)


@pytest.mark.parametrize("scale_free", [True, False])
def test_fedwin_views_and_regression(path, scale_free):
    layer = nn.FedWinNorm2d(C, conditioning=nn.Conditioning(scale_free=scale_free), eps=1e-12)
    layer.site.current.weight.data.fill_(3), layer.site.current.bias.data.fill_(1)
    nn.set_bank(layer, bank([0.0, 3.0]))
    take_top_row(layer, 1.0)
    x = images(MAP)
    site, unseen, error = nn.forward_views(layer, x)
    assert_close(site, 3 * (x - 4) / math.sqrt(5) + 1)
    assert_close(unseen, (x - 1) / math.sqrt(2))
    mean, var = 0.4, 0.9 + 0.1 * 20 / 3  # the running values, after this step
    eq9 = (1 - mean) ** 2 / var + math.log(2 / var) ** 2 if scale_free else (1 - mean) ** 2 + (2 - var) ** 2
    assert error.item() == pytest.approx(eq9 + (1 - 3) ** 2 + (0 - 1) ** 2, rel=1e-5)
    error.backward()
    assert not any(p.grad is not None and p.grad.any() for p in layer.site.parameters())


def test_bank_noise_moves_the_bank_but_not_the_target_in_training_only(path):
    conditioning = nn.Conditioning(standardise=False, scale_free=False, bank_noise=1.0)
    layer, x = nn.FedWinNorm2d(C, conditioning=conditioning, eps=1e-12), images(MAP)
    layer.site.momentum = 0.0
    nn.set_bank(layer, bank([1.0, 4.0]))
    layer.unseen.draws.shift = lambda *_: torch.tensor([0.5, math.log(4)]).view(2, 1, 1).repeat(1, 1, C)
    y, error = run_views(layer, x, shared=True)
    assert_close(y[1:], (x - 2) / 4)
    assert error.item() == pytest.approx((2 - 0) ** 2 + (16 - 1) ** 2, rel=1e-5)
    assert_close(layer.unseen.eval()(x), (x - 1) / 2)


@pytest.mark.parametrize("shared", [True, False])
def test_win_mixes_only_the_unseen_view(path, shared):
    layer, x = nn.WindowNorm2d(C, eps=1e-12), images(MAP)
    layer.draws.mix = lambda *_: Mix(TOP, torch.tensor([2.0]), torch.ones(1, C))
    (y,) = run_views(layer, x if shared else torch.cat([x, x]), shared)
    assert_close(y[:1], (x - 4) / math.sqrt(5))
    assert_close(y[1:], x - 2)


def test_dead_channels_stay_finite(path):
    layer, x = conditioned_layer(C, None), maps((4, C, 3, 3))
    x[:, :4], x[:, 4:] = 0, 54 * x[:, 4:]
    nn.set_bank(layer, {"": torch.tensor([[[0.0, 50] * 4, [0.0, 0, 2900, 2900] * 2]])})
    layer.site.current.running_var.zero_()
    y, error = run_views(layer, x.requires_grad_())
    (y.sum() + error).backward()
    assert all(t.isfinite().all() for t in (y, error, x.grad, *(p.grad for p in layer.parameters())))


def test_summary_row_and_widening():
    assert_close(
        nn.summary_row(torch.tensor([[1.0], [3], [math.log(2) - 2], [2]])), torch.tensor([[1.0], [11]])
    )
    moved = nn.widen(torch.ones(1), torch.full((1,), 4.0), torch.tensor([[0.5], [math.log(3)]]))
    assert_close(torch.cat(moved), torch.tensor([2.0, 12]))
    spread = nn.draw_shift(4000, 8, 2.0).flatten(1).std(1)
    assert_close(spread, 2 * torch.tensor([0.5, 0.7]) / math.sqrt(3), rtol=0.05, atol=0)


def test_a_summary_is_moved_to_a_given_row():
    summary = torch.tensor([[1.0], [3], [math.log(2) - 2], [2]]).repeat(1, 2)  # its row is 1 and 11
    moved = with_row(summary, torch.tensor([5.0, 0]), torch.tensor([44.0, 0]))
    assert_close(moved[:, 0], torch.tensor([5.0, 6, math.log(8) - 2, 2]))
    assert moved.isfinite().all()
    assert_close(nn.summary_row(moved), torch.tensor([[5.0, 0], [44, 0]]))


def test_win_win_loss():
    mixed = torch.tensor([[0.5, 0.5], [0.5, 0.5]]).log().requires_grad_()
    plain = torch.tensor([[0.25, 0.75], [0.5, 0.5]]).log().requires_grad_()
    divergence = math.log(3) / 4 / 2 / 2
    assert nn.symmetric_kl(mixed, plain).item() == pytest.approx(divergence)
    loss = nn.win_win_loss(mixed, plain, lambda logits: -logits[0, 0], weight=3, detach_plain=True)
    assert loss.item() == pytest.approx(math.log(8) / 2 + 3 * divergence)
    loss.backward()
    assert mixed.grad.any() and plain.grad is None


def passes_gradcheck(layer, x, names, run):
    def function(x, *values):
        nn.seed_layers(layer, 0)
        return run(lambda: functional_call(layer, dict(zip(names, values, strict=True)), x))

    values = [layer.get_parameter(name).detach().clone().requires_grad_() for name in names]
    return gradcheck(function, (x, *values), fast_mode=True)


@pytest.mark.parametrize("region", ["window", "block"])
def test_gradients_of_win(region):
    layer = nn.WindowNorm2d(3, window=nn.Window(region, alpha=1.0)).double()
    x = maps((2, 3, 5, 4)).double().requires_grad_()
    assert passes_gradcheck(layer, x, ["weight", "bias"], lambda call: call())


@pytest.mark.parametrize("rows", [(1, 2), (2, 4)])
def test_gradients_of_fedwin(rows):
    layer, x = conditioned_layer(4, rows).double(), maps((4, 4, 3, 3)).double()
    layer.site.momentum = 0.0

    def both_views(call):
        layer.joint = JointPass(None)
        return call(), *layer.joint.errors

    names = [name for name, _ in layer.named_parameters()]
    assert passes_gradcheck(layer, x, [name for name in names if "coder" in name], both_views)
    # What the auto-encoders read is detached, so finite differences agree only once they ignore it.
    layer.unseen.standardiser.encoder.data[:-1] = 0
    layer.unseen.rescaler.encoder.data[:-1] = 0
    assert passes_gradcheck(layer, x.requires_grad_(), names, lambda call: both_views(call)[0])
