"""Every method, on networks other than those of BatchNorm2d."""

import pytest
import torch
from nn.layer_cases import tiny_vit
from safetensors.torch import load_file
from torch import nn

import fedwin
from fedwin.configs.compose import compose, group_options
from fedwin.configs.schema import PROBING_METHODS, RunConfig
from fedwin.errors import UserError
from fedwin.federation.rounds import RuleState, ServerRound, SiteRound
from fedwin.methods import build_method
from fedwin.nn import channels_last, gated_layers, symmetric_kl
from fedwin.tasks import Criterion
from fedwin.workflows.run import run_simulation

NEAREST = {"group_norm": "fedavg", "rbn": "fedavg", "lcn": "win", "cnsn": "mixstyle"}
NEAREST |= dict.fromkeys(("ibn_a", "ibn_b", "bin", "sn", "snr"), "instance_norm")
NEAREST |= dict.fromkeys(("fedbn", "silobn", "adabn", "tent"), "fedwin")


class Block3d(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.conv1, self.bn1, self.act1 = nn.Conv3d(inputs, 8, 3, (1, 2, 2), 1), nn.BatchNorm3d(8), nn.ReLU()
        self.conv2, self.bn2, self.act2 = nn.Conv3d(8, 8, 1), nn.BatchNorm3d(8), nn.ReLU()

    def forward(self, x):
        x = self.act1(self.bn1(self.conv1(x)))
        return self.act2(x + self.bn2(self.conv2(x)))


def started(config, network, size):
    """The method and its model, as they are when the server asks for the first round."""
    method = build_method(config.method)
    model = channels_last(method.convert(network, size, 1))
    method.can_do_without_bank = True  # there is no other site
    state = RuleState(weights=model.state_dict())
    state = method.server_start(state, ServerRound(0, config, model, {}, print, print))
    terms = method.broadcast(state, model)
    method.receive(model, SiteRound(state.weights, terms, config.train, [0.1], dict, lambda: None))
    return method, model


def assert_trains_and_predicts(method, model, x, first_layer):
    method.prepare_site(model, lambda: [x])
    method.start_round(model.train())
    criterion = Criterion(nn.functional.cross_entropy, symmetric_kl, torch.arange(len(x)) % 2, x.flip(-1))
    method.loss(model, x, criterion).backward()
    assert 0 < first_layer.weight.grad.abs().sum() < torch.inf
    unseen = method.unseen_view(model, lambda: [x])
    torch.testing.assert_close(unseen(x[:1]), unseen(x)[:1])


@pytest.mark.parametrize("name", sorted({*group_options("method")} - {*PROBING_METHODS}))
def test_a_method_serves_thin_volumes_and_serves_a_transformer_or_names_the_nearest_that_does(name):
    config = compose(RunConfig, [f"method={name}"])
    blocks = map(Block3d, (1, 8, 8, 8))
    network = nn.Sequential(*blocks, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(8, 2))
    method, model = started(config, network, (4, 16, 16))
    assert_trains_and_predicts(method, model, torch.randn(4, 1, 4, 16, 16), network[0].conv1)
    assert method.kept(model) or name not in ("fedwin", "dcn", "fedbn", "silobn")

    network = tiny_vit(2, depth=2)
    if name in NEAREST:
        with pytest.raises(UserError, match=f"method={name} .* no batch norm .* method={NEAREST[name]}"):
            started(config, network, 32)
    else:
        method, model = started(config, network, 32)
        assert_trains_and_predicts(method, model, torch.randn(4, 3, 32, 32), network.patch_embed.proj)


def test_mixstyle_mixes_a_transformers_patches_only_in_training():
    config = compose(RunConfig, ["method=mixstyle", "method.args.probability=1", "method.args.alpha=5"])
    network, x = tiny_vit(2, depth=2), torch.randn(8, 3, 32, 32) + torch.randn(8, 3, 1, 1)
    expected = network(x)
    _, model = started(config, network, 32)
    assert not torch.allclose(model(x), expected, atol=1e-3)
    torch.testing.assert_close(model.eval()(x), expected)


def test_fedwin_opens_its_gates_towards_the_bank_and_keeps_dsbn_at_the_sites(tiny, tmp_path):
    keys = [key for key in tiny if not key.startswith("model.")]
    keys += ["model._target_=nn.layer_cases.tiny_vit", "model.args={depth:2}", "rounds=3", "num_clients=2"]
    keys += ["select=last", "method.gate.open=0.4", f"out={tmp_path}"]
    folder = run_simulation(compose(RunConfig, keys), plots=False)
    bundle = fedwin.load(folder.bundle, device="cpu", targets={"model": "nn.layer_cases.tiny_vit"})
    (layer,) = gated_layers(bundle.model).values()
    assert not any(".site." in name for name in load_file(folder.bundle / "weights.safetensors"))
    assert layer.opening.item() == pytest.approx(0.4) and layer.level.item() != 0
    assert torch.equal(layer.reference, layer.norm.unseen.bank[0])
    assert layer.norm.unseen.standardiser.decoder[:-1].any()
