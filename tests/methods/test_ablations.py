"""The papers' variants and schedules, on values worked by hand."""

import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import tap
from torch.testing import assert_close

import fedwin
from fedwin import nn
from fedwin.clients import batches
from fedwin.clients.batches import rate_factor
from fedwin.configs.schema import TrainConfig
from fedwin.federation import protocol
from fedwin.methods.dcn import Dcn
from fedwin.nn.draws import Draws, Mix

X = torch.tensor([[1.0, 3.0], [5.0, 7.0]]).repeat(1, 8, 1, 1)  # mean 4, variance 5; its top row has 2 and 1
TOP, WHOLE = torch.tensor([[True, True], [False, False]]), torch.ones(2, 2, dtype=torch.bool)


@pytest.mark.parametrize(
    ("mix", "mean", "var"),
    [
        (Mix(TOP, 2, torch.ones(1, 8), "mean"), 2, 5),
        (Mix(TOP, 2, torch.ones(1, 8), "variance"), 4, 1),
        (Mix(WHOLE, 4, torch.ones(1, 8), speckle=torch.tensor([1.5, 2.0])[:, None, None]), 6, 20),
    ],
)
def test_one_local_moment_and_speckle(mix, mean, var):
    two_views = nn.FedWinNorm2d(8, eps=0)
    nn.set_view(two_views, "unseen")
    for layer in (nn.WindowNorm2d(8, eps=0), two_views):
        layer.draws.mix = lambda *_: mix
        assert_close(layer(X), (X - mean) / math.sqrt(var))


def test_regions():
    pixel, mask, whole = (
        Draws().mix(nn.Window(k, 0.75), 1, torch.empty(1, 1, 8, 12)).region
        for k in ("pixel", "mask", "global")
    )
    assert (pixel.sum(), mask.sum(), whole.sum()) == (72, 72, 96)
    assert ((~mask).any(1).sum(), (~mask).any(0).sum()) == (4, 6)
    assert (~pixel).any(0).sum() > 6


def test_speckle_has_the_strength_asked_for():
    layer = nn.WindowNorm2d(8, window=nn.Window("speckle", noise=0.2))
    nn.seed_layers(layer, 0)
    factors = layer.draws.mix(layer.window, 500, X).speckle
    assert (factors.mean().item(), factors.std().item()) == pytest.approx((1, 0.2), abs=0.01)


def test_nt_xent():
    # Each vector has its own image at cosine 1 and two others at 0.
    loss = nn.nt_xent(torch.eye(2), 3 * torch.eye(2), temperature=0.5)
    assert loss.item() == pytest.approx(math.log(1 + 2 * math.exp(-2)))


@pytest.mark.parametrize(
    "keys",
    [
        "method=win_win method.consistency_on=features",
        "method=fedwin method.consistency_on=features",
        "method=fedwin method.window.region=speckle",
        "method=fedwin method.window.moments=mean",
        "method=win method.window.region=pixel",
    ],
)
def test_a_variant_changes_what_is_learnt(simulate, tmp_path, keys):
    common = "rounds=1", "num_clients=2", "model.args.widths=[8,8,8,8]"
    runs = [simulate(tmp_path / str(count), *common, *keys.split()[:count]) for count in (1, 2)]
    assert len({(run.bundle / "weights.safetensors").read_bytes() for run in runs}) == 2


def test_schedules():
    warm = TrainConfig(warmup=0.2)
    assert [rate_factor(warm, at) for at in (0, 0.1, 0.2, 0.6, 1)] == pytest.approx([0, 0.5, 1, 0.5, 0])
    steps = TrainConfig(schedule="step", milestones=[0.5, 0.75], decay=0.1)
    assert [rate_factor(steps, at) for at in (0.49, 0.5, 0.8)] == pytest.approx([1, 0.1, 0.01])


def test_pooled_dcn_takes_the_other_sites_live_dsbn_as_its_bank(simulate, tmp_path, monkeypatch):
    steps, loss = [], Dcn.loss

    def checked(self, model, images, criterion):
        layer = next(iter(nn.conditioned_layers(model).values()))
        others = [one for number, one in enumerate(layer.site.domains) if number != layer.site.domain]
        rows = [torch.stack([one.running_mean, one.running_var, one.weight, one.bias]) for one in others]
        steps.append((layer.site.domain, torch.equal(layer.unseen.bank, torch.stack(rows))))
        return loss(self, model, images, criterion)

    monkeypatch.setattr(Dcn, "loss", checked)
    seen = tap(monkeypatch)
    simulate(tmp_path, "method=dcn", "pooled=true", "bank=per_site")
    assert set(steps) == {(0, True), (1, True), (2, True)}
    assert {one.client for one in seen if one.kind == protocol.TRAIN} == {"pooled"}


@pytest.mark.parametrize(
    ("keys", "same"),
    [("pooled=true bank=per_site", True), ("pooled=true", False), ("bank=per_site", False)],
)
def test_only_the_papers_form_of_dcn_predicts_from_dsbn_values(simulate, tmp_path, keys, same):
    simulate(tmp_path, "method=dcn", *keys.split())
    states = [load_file(path) for path in sorted(tmp_path.glob("sites/*/site_state.safetensors"))]
    for name, layer in nn.conditioned_layers(fedwin.load(tmp_path / "model").model).items():
        for row, kind in enumerate(("running_mean", "running_var")):
            names = [f"{name}.site.domains.{domain}.{kind}" for domain in range(3)]
            own = torch.stack([state[key] for state in states for key in names if key in state])
            assert len(own) == 3
            assert (
                torch.allclose(layer.unseen.bank[:, row].mean(0), own.mean(0), rtol=1e-5, atol=1e-7) == same
            )


def test_pooled_batch_norm_gets_batches_that_mix_sites():
    rows = [np.arange(10), np.arange(3, 17)]
    steps = batches.draw_steps(rows, False, TrainConfig(batch_size=8), np.random.default_rng(0))
    assert [[domain for domain, _ in parts] for parts in steps] == [[0, 1]] * 3
    for domain, own in enumerate(rows):
        assert sorted(np.concatenate([parts[domain][1] for parts in steps])) == own.tolist()
