"""SCAFFOLD (Karimireddy et al., 2020, Algorithm 1, option II): each gradient is corrected by c - c_i.

A site's control variate c_i estimates its gradient, and the server's c the mean of those. Two things are
generalised: sites weigh as they do in the average, and the paper's K steps times the learning rate
becomes `reach`, as the rate here follows a schedule and SGD has momentum.
"""

from dataclasses import replace

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from fedwin.configs.schema import MethodConfig, RunConfig, TrainConfig
from fedwin.errors import UserError
from fedwin.federation.aggregators import Combination, Terms
from fedwin.federation.rounds import Extras, RuleState, ServerRound, SiteRound, State
from fedwin.federation.tensors import Tensors, prefixed, under
from fedwin.methods.base import Method
from fedwin.models.tuning import backbone_parameters
from fedwin.tasks import Criterion

CONTROL = "control_variates"


class Scaffold(Method):
    dp_obstacle = "it sends control variates, which the accountant does not cover", "group_norm"

    def __init__(self, settings: MethodConfig, lr: PositiveFloat = 1.0) -> None:
        super().__init__(settings)
        self.lr = lr  # the server's
        self._correction: Tensors = {}

    def disclosures(self) -> set[str]:
        return super().disclosures() | {CONTROL}

    def check(self, config: RunConfig, sites: int) -> None:
        super().check(config, sites)
        if config.train.optimizer != "sgd":
            raise UserError(
                "method=scaffold reads a site's gradient from how far SGD moved it, so it needs "
                "train.optimizer=sgd. method=fedprox limits drift with any optimiser."
            )

    def receive(self, model: nn.Module, site: SiteRound) -> None:
        own = site.memory()
        for name, server in site.terms[CONTROL].items():
            if name not in self._correction:
                self._correction[name] = torch.empty_like(model.get_parameter(name))
            self._correction[name].copy_(server - own.get(name, 0))

    def loss(self, model: nn.Module, images: Tensor, criterion: Criterion) -> Tensor:
        """The added term is zero, and its gradient is the correction."""
        products = [(model.get_parameter(name) * by).sum() for name, by in self._correction.items()]
        linear = torch.stack(products).sum()
        return super().loss(model, images, criterion) + (linear - linear.detach())

    def contribute(self, model: nn.Module, site: SiteRound) -> Extras:
        own, changes, backbone = site.memory(), {}, backbone_parameters(model)
        head_reach = reach(site.rates, site.train)
        backbone_reach = head_reach * ((site.train.backbone_lr or site.train.lr) / site.train.lr)
        for name, server in site.terms[CONTROL].items():
            parameter = model.get_parameter(name)
            moved = site.weights[name] - parameter.detach().cpu()
            distance = backbone_reach if parameter in backbone else head_reach
            changes[name] = (moved / distance - server).contiguous() if distance else torch.zeros_like(server)
        return Extras({CONTROL: changes}, {name: own.get(name, 0) + by for name, by in changes.items()})

    def broadcast(self, state: RuleState, model: nn.Module) -> Terms:
        names = dict(model.named_parameters()).keys() & self.roles(model).shared
        zeros = {name: torch.zeros_like(state.weights[name]) for name in sorted(names)}
        return super().broadcast(state, model) | {CONTROL: zeros | under(CONTROL, state.tensors)}

    def server_step(self, state: State, combined: Combination, server: ServerRound) -> State:
        total = sum(combined.shares.values())
        present = sum(combined.shares[client] for client in combined.clients) / total
        # A site that joins late brings a control variate of zero into the mean.
        known = state.values.get("clients", combined.shares)
        earlier = sum(combined.shares[client] for client in known) / total
        control, weights = under(CONTROL, state.tensors), dict(combined.weights)
        for name, change in combined.terms[CONTROL].items():
            control[name] = earlier * control.get(name, 0) + present * change
            weights[name] = state.weights[name].lerp(weights[name], self.lr)
        values = state.values | {"clients": list(combined.shares)}
        state = replace(state, tensors=state.tensors | prefixed(CONTROL, control), values=values)
        return super().server_step(state, replace(combined, weights=weights), server)


def reach(rates: list[float], train: TrainConfig) -> float:
    """How far SGD moves a weight under a constant gradient of 1, starting from rest."""
    velocity = total = 0.0
    for rate in rates:
        velocity = train.momentum * velocity + 1
        total += rate * (train.momentum * velocity + 1 if train.nesterov else velocity)
    return total


METHOD = Scaffold
PRINTED_NAME = "SCAFFOLD"
