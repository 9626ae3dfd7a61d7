import pytest
import torch
from torch import nn

from fedwin.clients.optimisers import Muon, optimisers_for, orthogonalised
from fedwin.configs.schema import TrainConfig


def filters(**keys):
    weight = nn.Parameter(torch.randn(4, 3, 3, 3, generator=torch.Generator().manual_seed(0)))
    optimiser = Muon([weight], **{"momentum": 0.9, "nesterov": True, "weight_decay": 0} | keys)
    optimiser.param_groups[0]["lr"] = torch.tensor(0.1)
    return weight, optimiser


@pytest.mark.parametrize("shape", [(4, 27), (27, 4)])
def test_orthogonalising_keeps_the_directions_and_levels_their_lengths(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=torch.Generator().manual_seed(0)), False)
    inner = left.T @ orthogonalised(left * torch.tensor([100.0, 30, 10, 2]) @ right) @ right.T
    assert torch.allclose(inner, inner.diag().diag(), atol=1e-4)
    assert inner.diag().min() > 0.6 and inner.diag().max() < 1.25


@pytest.mark.parametrize("nesterov", [True, False])
def test_steps_follow_torchs_muon_on_the_flattened_filters(nesterov):
    weight, optimiser = filters(nesterov=nesterov, weight_decay=0.05)
    flat = nn.Parameter(weight.detach().flatten(1).clone())
    reference = torch.optim.Muon([flat], 0.1, 0.05, 0.9, nesterov, ns_steps=4)
    for gradient in torch.randn(3, *weight.shape, generator=torch.Generator().manual_seed(1)):
        weight.grad, flat.grad = gradient.clone(), gradient.flatten(1).clone()
        optimiser.step()
        reference.step()
    assert torch.allclose(weight.flatten(1), flat, atol=0.005)  # torch's works in bfloat16


def test_a_step_that_overflowed_in_fp16_is_skipped():
    weight, optimiser = filters(weight_decay=0.05)
    before, scaler = weight.detach().clone(), torch.amp.GradScaler("cpu")
    for factor, moves in ((torch.inf, False), (1.0, True)):
        optimiser.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.unscale_(optimiser)
        scaler.step(optimiser)
        scaler.update()
        assert weight.isfinite().all() and weight.equal(before) != moves


@pytest.mark.parametrize("bias", [True, False])
def test_convolutions_get_muon_and_all_else_sgd(bias):
    model = nn.Conv2d(3, 4, 3, bias=bias)
    *others, (muon, muon_rate) = optimisers_for(model, list(model.parameters()), TrainConfig(lr=0.1))
    assert muon.param_groups[0]["params"] == [model.weight] and muon_rate == pytest.approx(0.06)
    found = [(type(each), each.param_groups[0]["params"], rate) for each, rate in others]
    assert found == ([(torch.optim.SGD, [model.bias], 0.1)] if bias else [])
