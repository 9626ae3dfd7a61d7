"""The papers' comparisons: each method's defining equation, on numbers small enough to check by hand."""

import math

import pytest
import torch
from support import COMPARISONS, slow_but
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn.functional import cross_entropy

import fedwin
from fedwin import export
from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig, TrainConfig
from fedwin.errors import UserError
from fedwin.federation.rounds import SiteRound
from fedwin.methods import bin, build_method, cnsn, fact, fedsr, harmofl, lcn, rbn, rsc, sn, snr
from fedwin.models import build_network
from fedwin.models.small import Block
from fedwin.nn import symmetric_kl
from fedwin.store.checkpoint import load_checkpoint
from fedwin.tasks import Criterion

# Two images of one channel: means 1 and 7, variances 1 and 49. The batch has mean 4 and variance 34.
PAIR = torch.tensor([[0.0, 2], [0, 14]]).view(2, 1, 1, 2)
SHORT = ["data.image_size=16", "data.augment.twice=false", "num_clients=2", "model.args.widths=[8,8]"]


def method(name, *keys):
    return build_method(compose(RunConfig, [f"method={name}", *keys]).method)


def close(tensor, expected):
    return tensor.flatten().tolist() == pytest.approx(expected, abs=1e-3)


def filled(module, **values):
    for name, value in values.items():
        module.get_parameter(name.replace("__", ".")).data.copy_(torch.tensor(value))
    return module


def criterion_of(task, targets=(0,)):
    return Criterion(lambda logits, _: task(logits), lambda a, b: a.new_zeros(()), torch.tensor(targets))


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


def test_bin_blends_batch_and_instance_norm_and_clips_its_gate():
    layer = filled(bin.BatchInstanceNorm(1), opening=0.75 / bin.GAIN)
    batch = [value / math.sqrt(34) for value in (-4, -2, -4, 10)]
    assert close(layer(PAIR), [b / 4 + 0.75 * own for b, own in zip(batch, (-1, 1, -1, 1), strict=True)])
    assert close(torch.cat([layer.running_mean, layer.running_var]), [0.4, 4.3])
    bin.clip_gates(filled(layer, opening=5.0))
    assert close(layer.eval()(PAIR), [-1, 1, -1, 1])
    bin.clip_gates(filled(layer, opening=-5.0))
    assert close(layer(PAIR[:1]), [-0.4 / math.sqrt(4.3), 1.6 / math.sqrt(4.3)])


def test_sn_mixes_instance_layer_and_batch_moments():
    x = torch.cat([PAIR, PAIR + 6], 1)  # the first image's layer has mean 4 and variance 10
    layer = filled(sn.SwitchableNorm(2), switches=[[math.log(2), 0, 0], [0, 0, 0]])
    mean, deviation = 1 / 2 + 4 / 4 + 4 / 4, math.sqrt((1 + 10 + 34) / 3)
    assert close(layer(x)[0, 0], [-mean / deviation, (2 - mean) / deviation])


def test_rbn_calibrates_before_and_after_batch_norm():
    layer = filled(rbn.RepresentativeNorm(1), centring=1.0, scaling=2.0)
    deviation = math.sqrt(61)  # of 1, 3, 7 and 21, whose mean is 8
    gate = sigmoid(2 * -6 / deviation + 1)
    assert close(layer(PAIR)[0], [-7 / deviation * gate, -5 / deviation * gate])


def test_lcn_takes_moments_over_a_window_and_a_group():
    x = torch.tensor([[0.0, 0, 0, 6], [0, 0, 6, 6]]).view(1, 2, 1, 4)
    # The left windows have mean 1 and variance 5, the right ones 3 and 9.
    left = -1 / math.sqrt(5)
    assert close(lcn.LocalContextNorm(2, 2, 3)(x), [left, left, -1, 1, left, left, 1, 1])
    assert close(lcn.LocalContextNorm(2, 2, 3)(x.view(1, 2, 4, 1, 1)), [left, left, -1, 1, left, left, 1, 1])
    assert close(lcn.LocalContextNorm(2, 1, 4)(x)[0, 1], [-1, -1, 1, 1])


def test_snr_gives_back_a_share_of_what_instance_norm_took():
    layer = snr.Restitution(1, 2)
    filled(layer, attention__2__weight=0.0, attention__2__bias=-math.log(3), judge__weight=[[1.0], [0]])
    filled(layer, judge__bias=0.0)
    assert close(layer(PAIR)[1], [-1 + (0 + 1) / 4, 1 + (14 - 1) / 4])
    assert close(layer.judged(PAIR)[:, 1, 0], [0, 7 / 4, 21 / 4])
    # Entropies of ln 2 alone, 0 restored and ln 2 spoilt.
    logits = torch.tensor([[[0.0, 0]], [[50, 0]], [[0, 0]]])
    assert close(snr.restitution_loss(logits), [math.log(1.5) + math.log(2)])


def test_cnsn_swaps_moments_and_gates_by_them():
    assert close(cnsn.cross_norm(PAIR, torch.tensor([1, 0])), [0, 14, 0, 2])
    layer = filled(cnsn.SelfNorm(1), weights=[[1.0], [-0.5]]).eval()
    assert close(layer(PAIR), [0, 2 * sigmoid(1 - 0.5), 0, 14 * sigmoid(7 - 3.5)])


def test_rsc_mutes_the_largest_gradients_in_the_images_that_lose_most():
    head = filled(nn.Linear(3, 2), weight=[[1.0, 3, 2], [0, 0, 0]], bias=0.0)
    z = torch.tensor([[[0.0, 0], [2, 0], [0, 0.4]], [[4, 4], [2, 0], [0, 0]]])
    targets, challenge = torch.zeros(2, dtype=torch.long), method("rsc").challenge
    assert close(challenge(z, head, targets, torch.tensor(False)), [0, 0, 0.2, 4, 1, 0])
    assert close(challenge(z, head, targets, torch.tensor(True)), [0, 0, 0.2, 4, 1, 0])
    every = method("rsc", "method.args.challenged=1.0").challenge
    assert close(every(z, head, targets, torch.tensor(False))[1], [4, 0, 0])
    assert close(every(z, head, targets, torch.tensor(True))[1], [2, 0, 0])
    network = fedwin.network("method=fedavg", "model.args.widths=[8,8]")
    assert rsc.averaged_map(network, torch.randn(1, 3, 16, 16)) == "stages"


def test_fact_mixes_amplitudes_and_keeps_the_phase():
    x = torch.tensor([[1.0, 0, -1, 0], [-2, 1, -2, -5]]).view(2, 1, 1, 4)  # a cosine; 3 sines - 2
    mixed = fact.mix_amplitudes(x, torch.tensor([0.5, 0.5]), torch.tensor([1, 0]))
    assert close(mixed, [1, -1, -3, -1, -1, 1, -1, -3])
    # The teacher's second view says 3 : 1, and the student's first 1 : 1.
    teachers = torch.tensor([[0.0, 0], [10 * math.log(3), 0]])
    expected = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert close(fact.co_teacher_loss(torch.zeros(2, 2), teachers, 10), [expected])
    assert close(fact.co_teacher_loss(teachers.flip(0), teachers, 10), [0])


def test_facts_teacher_averages_a_sites_weights_across_rounds():
    model, own, memory = nn.Sequential(nn.Flatten(), nn.Linear(2, 2)), method("fact"), {}
    for weight in (1.0, 2.0, 6.0):
        site = SiteRound({}, {}, TrainConfig(), [0.1], memory.copy, lambda: None)
        own.receive(filled(model, **{"1__weight": weight}), site)
        own.loss(model, PAIR, criterion_of(torch.sum))
        memory = own.contribute(model, site).memory
    assert close(memory["teacher/1.weight"], [3] * 4)


def test_fedsr_adds_the_norm_and_the_divergence_from_the_class():
    own = method("fedsr", "method.args.l2r=1.0", "method.args.cmi=0.5")
    model = own.convert(nn.Sequential(nn.Linear(2, 2)), 8, 1).eval()
    one, two = (math.log(math.expm1(deviation)) for deviation in (1, 2))
    filled(model[0], encoder__weight=0.0, encoder__bias=[3, 4, one, one])
    filled(model[0], centres=[[0.0, 0], [3, 2]], spreads=[[0, 0], [one, two]])
    divergence = math.log(2) + (1 + 4) / 8 - 0.5  # of N(4, 1) from N(2, 4); the other is 0
    loss = own.loss(model, torch.zeros(1, 2), criterion_of(lambda logits: logits.new_tensor(10.0), [1]))
    assert close(loss, [10 + 5 + 0.5 * divergence])
    assert own.private(model) == {f"0.{name}" for name in fedsr.PRIVATE}


def test_harmofl_gives_each_image_the_first_rounds_mean_amplitude():
    x = torch.tensor([[1.0, 0, -1, 0], [-2, 1, -2, -5]]).view(2, 1, 1, 4)
    layer = harmofl.AmplitudeNorm(x.shape[1:], 1)
    layer.start()
    layer(x[:1])
    assert close(layer(x[1:]), [-1, 1, -1, -3])
    layer.start()
    assert close(layer(5 * x[:1]), [1, -1, -3, -1])
    assert close(harmofl.AmplitudeNorm(x.shape[1:], 0)(x), [0, -1, -2, -1, -1, 2, -1, -4])


def test_harmofl_takes_the_gradient_a_step_uphill():
    model = filled(nn.Linear(2, 1, bias=False), weight=[[3.0, 4]])
    criterion = criterion_of(lambda y: y.square().sum() / 2)  # of the weights, whose gradient they are
    method("harmofl", "method.args.alpha=0.5").loss(model, torch.eye(2), criterion).backward()
    assert close(model.weight.grad, [3.3, 4.4])
    assert close(model.weight, [3, 4])


def test_harmofl_needs_consent_and_fixes_its_spectrum(simulate, tmp_path):
    keys = ["method=harmofl", *SHORT]
    with pytest.raises(UserError, match="consents"):
        simulate(tmp_path / "refused", *keys, "policies.hospital_02.consents=[]")
    spectra = [
        load_checkpoint(simulate(tmp_path / str(rounds), *keys, f"rounds={rounds}").path).latest.weights
        for rounds in (1, 2)
    ]
    first, second = (weights["mean_spectrum.amplitude"] for weights in spectra)
    assert first.any() and first.equal(second)


@pytest.mark.parametrize("name", ["snr", "rsc", "fedsr", "fact"])
def test_a_method_of_one_class_refuses_findings(name):
    config = compose(RunConfig, [f"method={name}", "task=multilabel", "data.findings=[a]", "data.path=x"])
    with pytest.raises(UserError, match=f"method={name} .* task=multilabel. The nearest"):
        build_method(config.method).check(config, 2)


@pytest.mark.parametrize("name", COMPARISONS)
def test_a_comparison_trains_pooled(simulate, tmp_path, name):
    summary = simulate(tmp_path, f"method={name}", *SHORT, "pooled=true", "rounds=1").summary()
    assert 0 <= summary["unseen_mean"] <= 1
    assert not any("without" in note for note in summary["notes"])


@pytest.mark.parametrize("name", COMPARISONS)
def test_a_comparison_learns_masks_or_refuses_them(name):
    keys = [f"method={name}", "task=segmentation", "data.image_size=16", "model.args.widths=[8,8]"]
    config = compose(RunConfig, keys)
    own = build_method(config.method)
    if name in ("snr", "rsc", "fedsr"):
        with pytest.raises(UserError, match="cannot serve task=segmentation"):
            own.check(config, 2)
        return
    own.check(config, 2)
    model = own.convert(build_network(config.model, 2), 16, 1)
    own.receive(model, SiteRound({}, {}, TrainConfig(), [0.1], dict, lambda: None))
    masks = torch.randint(2, (2, 16, 16))
    own.loss(model, torch.randn(2, 3, 16, 16), Criterion(cross_entropy, symmetric_kl, masks)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("name", slow_but(COMPARISONS, "harmofl"))
def test_a_comparison_exports(simulate, tmp_path, name):
    """The command refuses a graph whose outputs are not the bundle's."""
    pytest.importorskip("onnxscript")
    keys = [f"method={name}", *SHORT, "rounds=1", *["method.args.side=3"] * (name == "lcn")]
    folder = simulate(tmp_path / "run", *keys)
    assert export.main([f"bundle={folder.bundle}", f"out={tmp_path / 'model.onnx'}"]) == 0


def learns(name, network, shape):
    """Whether a step reaches every weight, and an image's prediction is then the same alone."""
    own, images = method(name), torch.randn(4, *shape)
    model = own.convert(network, shape[1:], 1)
    own.receive(model, SiteRound({}, {}, TrainConfig(), [0.1], dict, lambda: None))
    criterion = Criterion(cross_entropy, symmetric_kl, torch.tensor([0, 1, 0, 1]), images.flip(-1))
    own.loss(model, images, criterion).backward()
    reached = all(parameter.grad.isfinite().all() for parameter in model.parameters())
    return reached and torch.allclose(model.eval()(images[:1]), model(images)[:1], atol=1e-4)


@pytest.mark.parametrize("name", COMPARISONS)
def test_a_comparison_takes_volumes(name):
    blocks = [Block(8, 8, 1), Block(8, 8, 1)]
    for block in blocks:
        block.conv1, block.conv2 = nn.Conv3d(8, 8, 1), nn.Conv3d(8, 8, 1)
        block.bn1, block.bn2 = nn.BatchNorm3d(8), nn.BatchNorm3d(8)
    layers = [nn.Conv3d(1, 8, 1), blocks[0], nn.MaxPool3d(2), blocks[1], nn.AdaptiveAvgPool3d(1)]
    assert learns(name, nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 2)), (1, 4, 6, 8))


@pytest.mark.parametrize("name", COMPARISONS)
def test_a_comparison_takes_a_transformer_or_names_the_nearest_that_does(name):
    network = VisionTransformer(16, 8, num_classes=2, embed_dim=8, depth=1, num_heads=1)
    if name in ("rsc", "fact", "fedsr", "harmofl"):
        assert learns(name, network, (3, 16, 16))
    else:
        with pytest.raises(UserError, match=f"method={name} .* no batch norm .* nearest"):
            learns(name, network, (3, 16, 16))
