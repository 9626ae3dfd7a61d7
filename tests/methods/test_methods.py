"""Every method runs end to end, and each baseline does what its paper says."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import COMPARISONS, identical, slow_but, tap, weights_of
from torch import nn

import fedwin
from fedwin.configs.compose import compose, group_options
from fedwin.configs.plan import Plan
from fedwin.configs.schema import PROBING_METHODS, RunConfig
from fedwin.data import Preprocessing, open_site
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.methods import build_method, build_model
from fedwin.methods.mixstyle import mix_style
from fedwin.nn import FedWinNorm2d, WindowNorm2d, conditioned_layers
from fedwin.store.checkpoint import load_checkpoint
from fedwin.tasks import Criterion, Decision


def built(*arguments):
    config = compose(RunConfig, arguments)
    method = build_method(config.method)
    return method, build_model(Plan.of(config, ["a", "b"]), method, start=config.model)


USUAL = [name for name in group_options("method") if name not in (*COMPARISONS, *PROBING_METHODS, "local")]


def names_of(model, kind):
    return [name for name, module in model.named_modules() if isinstance(module, kind)]


@pytest.mark.parametrize("name", [*USUAL, *slow_but(COMPARISONS, "fact", "fedsr", "harmofl")])
def test_a_method_trains_and_its_bundle_gives_the_runs_score(simulate, tmp_path, name):
    folder = simulate(tmp_path, f"method={name}", "model.args.widths=[8,8,8,12]")
    summary, config, bundle = folder.summary(), folder.config(), fedwin.load(folder.bundle, device="cpu")
    assert not any("without" in note for note in summary["notes"])
    assert all(0 <= site["score"] <= 1 for site in summary["sites"].values())
    site = open_site(config.data, "hospital_04")
    found = bundle.predict_many(list(site.images(Preprocessing.of(config.data))))
    logits = np.log([list(one.probabilities.values()) for one in found])
    assert bundle.task.score(logits, bundle.task.targets(site), Decision()).score == pytest.approx(
        summary["unseen_mean"]
    )


def test_where_fedwin_puts_each_layer_in_resnet18():
    layers = conditioned_layers(built("model=resnet18", "data.image_size=64")[1])
    assert {name.split(".")[0] for name in layers} == {"bn1", "layer1"}
    _, model = built("model=resnet18", "data.image_size=64", "method.early_win=true")
    for kind, parts in (
        (WindowNorm2d, "bn1 layer1"),
        (FedWinNorm2d, "layer2"),
        (nn.BatchNorm2d, "layer3 layer4"),
    ):
        assert {name.split(".")[0] for name in names_of(model, kind)} == set(parts.split())
    for keys in (["method.early_win=false", "method.keep_last=1"], ["method=dcn"]):
        assert len(conditioned_layers(built("model=resnet18", "data.image_size=64", *keys)[1])) == 15
    with pytest.raises(UserError, match="leaves none for DSBN"):
        built("method.stages=[0]", "method.early_win=true")


@pytest.mark.parametrize(
    ("keys", "parts"),
    [
        ([], "stem.1 stages.0"),
        (["method.keep_last=2"], "stem.1 stages.0 stages.1"),
        (["method.early_win=true"], "stages.1"),
        (["model.args.widths=[8,8,8]"], "stem.1 stages.0"),
    ],
)
def test_the_default_leaves_a_stage_for_dcn(keys, parts):
    layers = conditioned_layers(built(*keys)[1])
    assert {".".join(name.split(".")[:2]) for name in layers} == set(parts.split())


def test_a_plug_in_with_the_default_keys_converts_a_network_of_three_stages():
    _, model = built("method._target_=fedwin.methods.win.Win", "model._target_=examples.own_model.plain_net")
    assert list(names_of(model, WindowNorm2d)) == ["1"]


def test_network_is_the_one_that_the_command_starts_from(simulate, tiny, tmp_path, monkeypatch):
    seen = tap(monkeypatch)
    simulate(tmp_path, "rounds=1")
    first = next(exchanged.request.weights for exchanged in seen if exchanged.kind == protocol.TRAIN)
    tensors = fedwin.network(*tiny).state_dict()
    assert identical(first, {name: tensor for name, tensor in tensors.items() if ".site." not in name})


def test_the_consistency_loss_is_what_win_win_adds():
    images, losses = torch.randn(4, 3, 48, 48, generator=torch.Generator().manual_seed(0)), {}
    criterion = Criterion(
        lambda logits, _: logits.new_tensor(2.0), lambda a, b: a.new_tensor(10.0), torch.zeros(4)
    )
    for keys in ("objective=win", "objective=win_win", "method=win", "method=win_win"):
        method, model = built(keys, "method.consistency=0.5")
        losses[keys] = method.loss(model.train(), images, criterion).item()
    assert list(losses.values()) == [2, 7, 2, 7]


def test_fedprox_adds_half_mu_times_the_squared_distance():
    method = build_method(compose(RunConfig, ["method=fedprox", "method.args.mu=0.1"]).method)
    model = nn.Linear(2, 1)
    method.start_round(model)
    model.weight.data += torch.tensor([[3.0, 4.0]])
    criterion = Criterion(lambda logits, _: logits.new_tensor(1.0), None, torch.zeros(1))
    assert method.loss(model, torch.zeros(1, 2), criterion).item() == pytest.approx(1 + 0.05 * 25)


def test_ga_moves_shares_towards_the_largest_gap(simulate, tmp_path):
    method = build_method(compose(RunConfig, ["method=ga", "method.args.step=0.6"]).method)
    # Half-way through, the step is 0.6 / 2 / 3: the shares become 0.6 and 0.45 before renormalising.
    assert method.shares({"a": 0.5, "b": 0.5}, {"a": 2, "b": -1}, 0.5) == pytest.approx(
        {"a": 4 / 7, "b": 3 / 7}
    )
    assert method.shares({"a": 0.5, "b": 0.5}, {"a": 0, "b": 0}, 0.5) == {"a": 0.5, "b": 0.5}
    assert (
        len(set(load_checkpoint(simulate(tmp_path, "method=ga").path).latest.values["shares"].values())) == 3
    )


def test_silobn_sends_no_statistics_and_fedbn_keeps_its_own(simulate, tmp_path, monkeypatch):
    fedavg, fedbn = (
        weights_of(simulate(tmp_path / name, f"method={name}", "select=last")) for name in ("fedavg", "fedbn")
    )
    assert fedavg.keys() == fedbn.keys()
    assert not identical(fedavg, fedbn)
    method, model = built("method=fedbn")
    assert "stages.1.shortcut.1.weight" in method.kept(model)

    seen = tap(monkeypatch)
    simulate(tmp_path / "silobn", "method=silobn")
    sent = {
        name for exchanged in seen if exchanged.kind == protocol.TRAIN for name in exchanged.reply.weights
    }
    assert sent == {name for name in fedavg if "running" not in name and "tracked" not in name}


def test_ibn_follows_the_papers_placement_in_resnet18():
    _, model = built("method=ibn_a", "model=resnet18", "data.image_size=64")
    assert names_of(model, WindowNorm2d) == [
        f"layer{n}.{block}.bn1.instance" for n in (1, 2, 3) for block in (0, 1)
    ]
    _, model = built("method=ibn_b", "model=resnet18", "data.image_size=64")
    assert names_of(model, WindowNorm2d) == ["bn1", "layer1.1.act2.0", "layer2.1.act2.0"]


@pytest.mark.parametrize("name", ["ibn_a", "ibn_b", "mixstyle", "snr"])
def test_a_method_with_no_stage_to_change_is_refused_and_a_stored_one_is_built(simulate, tmp_path, name):
    keys = f"method={name}", "method.keep_last=2", "model.args.widths=[8,8]"
    with pytest.raises(UserError, match=f"method={name} no stage to change.*2 stages. Set it to 1 or less"):
        simulate(tmp_path / "run", *keys)
    assert not (tmp_path / "run").exists()
    assert built(*keys)[1].state_dict().keys() <= built("method=fedavg", keys[2])[1].state_dict().keys()


def test_mixstyle_swaps_mean_and_deviation():
    x = torch.tensor([[1.0, 3.0], [10.0, 30.0]]).view(2, 1, 1, 2)
    mixed = mix_style(x, torch.tensor([0.0, 0.5]).view(2, 1, 1, 1), torch.tensor([1, 0]))
    assert mixed.flatten().tolist() == pytest.approx([10, 30, 5.5, 16.5], abs=1e-4)


def test_adabn_takes_the_sites_statistics_even_from_sorted_batches():
    model = nn.Sequential(nn.BatchNorm2d(1))
    batches = [torch.zeros(64, 1, 2, 2), torch.full((64, 1, 2, 2), 4.0)]
    adapted = build_method(compose(RunConfig, ["method=adabn"]).method).unseen_view(model, lambda: batches)
    assert (adapted[0].running_mean.item(), adapted[0].running_var.item()) == pytest.approx((2, 4), abs=0.15)
    assert model[0].running_mean.item() == 0


def test_tent_lowers_entropy_through_batch_norm_alone():
    images, entropy = [torch.randn(128, 3, 16, 16, generator=torch.Generator().manual_seed(0))], {}
    for name in ("adabn", "tent"):
        method, model = built(f"method={name}")
        adapted = method.unseen_view(model, lambda: images)
        entropy[name] = torch.distributions.Categorical(logits=adapted(images[0])).entropy().mean()
    assert entropy["tent"] < entropy["adabn"]
    changed = {
        name.rpartition(".")[0]
        for name, p in adapted.named_parameters()
        if not p.equal(model.get_parameter(name))
    }
    assert changed == set(names_of(model, nn.BatchNorm2d))


def test_pretrained_weights_from_a_file_reach_the_shared_and_the_private_layers(simulate, tmp_path):
    from safetensors.torch import load_file

    from fedwin.models import SmallNet

    source = SmallNet(1000, [8, 8, 12]).state_dict()
    source["stem.1.weight"].fill_(3.0)
    torch.save(source, tmp_path / "weights.pth")
    folder = simulate(tmp_path / "run", f"model.pretrained={tmp_path / 'weights.pth'}", "train.lr=1e-9")
    torch.testing.assert_close(weights_of(folder)["stem.0.weight"], source["stem.0.weight"])
    own = load_file(folder.site("hospital_01") / "site_state.safetensors")
    assert own["stem.1.site.domains.0.weight"].tolist() == pytest.approx([3] * 8)
    with pytest.raises(UserError, match="does not fit resnet18"):
        built("model=resnet18", f"model.pretrained={tmp_path / 'weights.pth'}")


def test_a_model_and_a_method_from_outside_the_package(tiny, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2])
    targets = {"model": "examples.own_model.plain_net", "method": "examples.own_method.QuietLogits"}
    arguments = [argument for argument in tiny if not argument.startswith("model.")]
    arguments += ["select=last", f"model._target_={targets['model']}", "model.args.width=4"]

    run = fedwin.run(*arguments, out=tmp_path / "model")
    with pytest.raises(UserError, match=r"plain_net.* is not built in or installed"):
        fedwin.load(run.bundle)  # a bundle cannot name code
    bundle = fedwin.load(run.bundle, targets={"model": targets["model"]})
    assert len(conditioned_layers(bundle.model)) == 1
    assert bundle.predict(np.zeros((32, 32, 3), np.uint8)).prediction in bundle.classes

    losses = []
    for penalty in (0, 1):
        keys = ["method=fedavg", f"method._target_={targets['method']}", f"method.args.penalty={penalty}"]
        metrics = fedwin.run(*arguments, *keys, out=tmp_path / str(penalty)).metrics
        losses.append(metrics.query("metric == 'train_loss'")["value"].iloc[0])
    assert losses[1] > losses[0]
