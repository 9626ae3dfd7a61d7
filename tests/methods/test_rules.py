"""Server rules, further terms and frozen tensors: by hand, and through whole runs."""

import json
import pickle

import pytest
import torch
from support import identical, tap, weights_of
from torch import nn

import fedwin
from fedwin.clients.folder import SiteFolder
from fedwin.configs.compose import compose
from fedwin.configs.schema import MethodConfig, RunConfig
from fedwin.errors import UserError
from fedwin.federation import protocol, tensors
from fedwin.federation.aggregators import Contribution, weighted_mean
from fedwin.federation.rounds import Extras, RuleState, ServerRound, SiteRound
from fedwin.methods import Method, build_method
from fedwin.methods.scaffold import CONTROL, reach
from fedwin.models import SmallNet
from fedwin.nn import convert, private_names
from fedwin.store.checkpoint import LATEST, load_checkpoint
from fedwin.strategies import rounds
from fedwin.tasks import Criterion
from fedwin.workflows.run import run_simulation

T = torch.tensor


def on_three_numbers(*arguments):
    """The method, and a round of a model with three weights and a buffer."""
    config, model = compose(RunConfig, arguments), nn.Module()
    model.w, model.mean = nn.Parameter(torch.zeros(3)), nn.Buffer(T(0.0))
    return build_method(config.method), ServerRound(1, config, model, {}, print, print)


def test_fedadam_on_three_numbers():
    args = [f"method.args.{pair}" for pair in ("lr=0.5", "beta1=0.5", "beta2=0.75", "tau=2")]
    method, server = on_three_numbers("method=fedadam", *args)

    def step(state, change):
        sent = Contribution({"w": state.weights["w"] + T(change), "mean": T(7.0)})
        return method.server_step(state, weighted_mean({"a": sent}, {"a": 1}), server)

    # m = change / 2, and v = 3/4 of tau^2 + change^2 / 4 = 4, 3 and 4. The step is m / 2 / (root v + 2).
    state = step(RuleState(weights={"w": T([1.0, 1, 1]), "mean": T(0.0)}), [2.0, 0, -2])
    assert state.weights["w"].tolist() == [1.125, 1, 0.875]
    assert state.weights["mean"] == 7
    # Now m = 1.5, 0 and 0.5, and v = 4, 2.25 and 4.
    state = step(state, [2.0, 0, 2])
    assert state.weights["w"].tolist() == [1.125 + 0.1875, 1, 0.875 + 0.0625]


def test_scaffold_at_a_site_on_three_numbers():
    method, server = on_three_numbers("method=scaffold", "train.momentum=0")
    model, control = server.model, {CONTROL: {"w": T([1.0, 0, -1])}}
    model.forward = lambda images: model.w
    own = {"w": T([3.0, 1, 0])}
    site = SiteRound({"w": torch.zeros(3)}, control, server.config.train, [0.25, 0.25], lambda: own, None)
    method.receive(model, site)
    criterion = Criterion(lambda w, _: w @ T([4.0, 2, 6]), None, torch.zeros(1))
    for rate in site.rates:
        loss = method.loss(model, torch.zeros(1), criterion)
        assert loss == criterion(model.w)
        model.w.data -= rate * torch.autograd.grad(loss, model.w)[0]
    assert model.w.tolist() == [-1, -0.5, -2.5]  # half of the gradient (4, 2, 6), less c_i, plus c
    extras = method.contribute(model, site)
    assert extras.memory["w"].tolist() == [4, 2, 6]
    assert extras.terms[CONTROL]["w"].tolist() == [1, 1, 6]


def test_scaffold_finds_the_gradient_whatever_rate_a_parameter_has():
    keys = ["method=scaffold", "train.lr=0.5", "train.backbone_lr=0.125", "train.momentum=0"]
    config, model = compose(RunConfig, keys), fedwin.network(*keys)
    start = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    for name, parameter in model.named_parameters():
        parameter.data -= 0.5 if name.startswith("head") else 0.125  # a step down a gradient of 1
    control = {CONTROL: {name: torch.zeros_like(tensor) for name, tensor in start.items()}}
    site = SiteRound(start, control, config.train, [0.5], dict, None)
    found = build_method(config.method).contribute(model, site).memory
    assert all(gradient.allclose(T(1.0)) for gradient in found.values())


def test_scaffold_on_the_server_on_three_numbers():
    method, server = on_three_numbers("method=scaffold", "method.args.lr=2")
    state = RuleState(
        weights={"w": T([1.0, 1, 1]), "mean": T(0.0)}, tensors={f"{CONTROL}/w": T([1.0, 0, -1])}
    )
    sent = {
        "a": Contribution({"w": T([2.0, 1, 0]), "mean": T(4.0)}, {CONTROL: {"w": T([8.0, 0, 0])}}),
        "b": Contribution({"w": T([2.0, 5, 0]), "mean": T(0.0)}, {CONTROL: {"w": T([0.0, 8, 0])}}),
    }
    state = method.server_step(state, weighted_mean(sent, {"a": 1, "b": 3, "absent": 4}), server)
    assert (state.weights["w"].tolist(), state.weights["mean"]) == ([3, 7, -1], 1)
    assert method.broadcast(state, server.model)[CONTROL]["w"].tolist() == [2, 3, -1]  # a is 1/8, b is 3/8


@pytest.mark.parametrize("nesterov", [True, False])
def test_reach_is_how_far_sgd_moves(nesterov):
    weight, rates = nn.Parameter(T(0.0)), [0.3, 0.2, 0.1]
    optimiser = torch.optim.SGD([weight], momentum=0.9, nesterov=nesterov)
    for rate in rates:
        weight.grad, optimiser.param_groups[0]["lr"] = T(1.0), rate
        optimiser.step()
    train = compose(RunConfig, ["train.momentum=0.9", f"train.nesterov={nesterov}"]).train
    assert reach(rates, train) == pytest.approx(-weight.item())


def stop_after_round_two(monkeypatch):
    def write_metrics(folder, state):
        if state.latest.round == 2:
            monkeypatch.undo()
            raise KeyboardInterrupt

    monkeypatch.setattr(rounds, "write_metrics", write_metrics)


def resume(folder):
    return run_simulation(
        compose(RunConfig, [f"config={folder}/config.yaml", f"resume={folder}"]), plots=False
    )


@pytest.mark.parametrize("name", ["fedadam", "scaffold", "ga"])
def test_a_rules_state_survives_a_resume(simulate, tmp_path, monkeypatch, name):
    keys = [f"method={name}", "rounds=4", "select=last"]
    whole = weights_of(simulate(tmp_path / "whole", *keys))
    stop_after_round_two(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        simulate(tmp_path / "cut", *keys)
    if name == "ga":  # as the first release stored it
        path = tmp_path / "cut" / LATEST
        header, stored = tensors.load(path.read_bytes(), 2, path)
        header |= {"format": 1, **header["latest"].pop("values")}
        del header["best"]["values"]
        path.write_bytes(tensors.dump(header, stored))
    assert identical(whole, weights_of(resume(tmp_path / "cut")))


def test_scaffolds_control_stays_the_mean_of_the_sites_when_a_reply_is_lost(simulate, tmp_path, monkeypatch):
    def spoil(exchanged):
        if (exchanged.client, exchanged.kind, exchanged.request.header.round) == ("hospital_02", "train", 2):
            return protocol.Packet(exchanged.reply.header, exchanged.reply.weights)
        return None

    tap(monkeypatch, spoil)
    folder = simulate(tmp_path, "method=scaffold", "rounds=3", "weighting=equal")
    assert "Round 2 goes on without hospital_02: it did not send the method's" in folder.summary()["notes"][0]
    roster = folder.roster()
    own = [SiteFolder(folder.site(name)).state(roster.run_id, 3).memory for name in roster.clients]
    control = tensors.under(CONTROL, load_checkpoint(tmp_path).latest.tensors)
    assert control["head.bias"].abs().min() > 0
    torch.testing.assert_close(control, {name: sum(site[name] for site in own) / 3 for name in control})

    log = (folder.site("hospital_01") / "audit.jsonl").read_text().splitlines()
    logged = [entry["terms"][CONTROL].keys() for entry in map(json.loads, log) if "terms" in entry]
    assert logged == [control.keys()] * 3


class Undeclared(Method):
    def contribute(self, model, site):
        return Extras({"spectrum": {"mean": torch.ones(3)}})


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (
            "method=scaffold policies.hospital_02.consents=[]",
            r"hospital_02: its policy refuses .*\(consents\)",
        ),
        (f"method=fedavg method._target_={__name__}.Undeclared", r"its policy refuses .*\(consents\)"),
        ("method=scaffold train.optimizer=adamw", "needs train.optimizer=sgd"),
        ("method=fedadam method.args.beta1=1", "method.args.beta1=1: .* less than 1"),
        ("method=fedadam method.args.lr=fast", "method.args.lr=fast: .* number"),
    ],
)
def test_what_is_refused(simulate, tmp_path, keys, cause):
    with pytest.raises(UserError, match=cause):
        simulate(tmp_path, *keys.split())


def frozen_stem(outputs, widths, drifts=False):
    network = SmallNet(outputs, widths)
    weight = network.stem[0].weight.requires_grad_(False)

    def drift(module, inputs):
        weight.data += 0.01 * module.training

    if drifts:
        network.register_forward_pre_hook(drift)
    return network


def test_frozen_tensors_are_in_no_round_and_are_in_the_bundle(simulate, tmp_path, monkeypatch):
    start, target = SmallNet(2, [8, 8, 12]).state_dict(), f"{__name__}.frozen_stem"
    torch.save(start, tmp_path / "start.pth")  # only the server reads it
    keys = ["method=scaffold", f"model._target_={target}", f"model.pretrained={tmp_path / 'start.pth'}"]
    with monkeypatch.context() as patch:
        seen = tap(patch)
        folder = simulate(tmp_path / "whole", *keys, "rounds=3")
    handed = [(e.kind, e.client) for e in seen if "stem.0.weight" in e.request.weights]
    assert handed == [
        *((protocol.CALIBRATE, f"hospital_0{n}") for n in "123"),
        (protocol.SCORE, "hospital_04"),
    ]
    assert not any("stem.0.weight" in {*e.reply.weights, *e.reply.terms.get(CONTROL, ())} for e in seen)
    assert b"weights/stem.0.weight" not in (folder.path / LATEST).read_bytes()
    model = fedwin.load(folder.bundle, targets={"model": target}).model
    assert model.stem[0].weight.equal(start["stem.0.weight"])

    stop_after_round_two(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        simulate(tmp_path / "cut", *keys, "rounds=3")
    for path in tmp_path.glob("cut/sites/*/frozen/*"):  # the first release stored none
        path.unlink()
    assert identical(weights_of(folder), weights_of(resume(tmp_path / "cut")))


def test_a_tensor_that_changes_without_a_gradient_still_travels(simulate, tmp_path, monkeypatch):
    seen = tap(monkeypatch)
    keys = [
        "method=fedavg",
        f"model._target_={__name__}.frozen_stem",
        "model.args.drifts=true",
        "select=last",
    ]
    last = weights_of(simulate(tmp_path, *keys))["stem.0.weight"]
    first = next(e.request.weights["stem.0.weight"] for e in seen if e.kind == protocol.CALIBRATE)
    torch.testing.assert_close(last, first + 0.04)  # two rounds of two steps


class Conditioned(Method):
    can_do_without_bank = False

    def convert(self, network, image_size, domains):
        return convert(network, "dcn", image_size=image_size)

    def private(self, model):
        return private_names(model)


def test_a_plug_in_with_dcn_layers_gets_the_bank(simulate, tmp_path):
    keys = ["method=fedavg", f"method._target_={__name__}.Conditioned"]
    folder = simulate(tmp_path / "three", *keys)
    assert weights_of(folder)["/bank"].shape[:2] == (1, 2)
    assert "episode_loss" in (folder.path / "metrics.csv").read_text()
    with pytest.raises(UserError, match="needs two training sites"):
        simulate(tmp_path / "one", *keys, "num_clients=1")
    method = build_method(MethodConfig(_target_=f"{__name__}.Conditioned"))
    assert type(pickle.loads(pickle.dumps(method))) is type(method)


@pytest.mark.parametrize(
    ("key", "attached"),
    [("method.args.detach_site=true", False), ("method.detach_plain=true", False), ("seed=0", True)],
)
def test_fedwin_takes_detach_plain_for_detach_site(key, attached):
    method = build_method(compose(RunConfig, [key]).method)
    criterion = Criterion(lambda *_: 0, lambda _, site: float(site.requires_grad), torch.zeros(2))
    loss = method.loss(fedwin.network().train(), torch.rand(2, 3, 48, 48), criterion)
    assert bool(loss) == attached
