"""The one model in a process, which every client in it uses in turn."""

import functools
import json

import torch
from torch import Tensor

from fedwin.clients.setup import Setup
from fedwin.configs.plan import Plan
from fedwin.federation.bank import by_layer, layer_widths
from fedwin.federation.protocol import ProtocolError
from fedwin.federation.roles import copies
from fedwin.federation.tensors import Tensors
from fedwin.methods import build_method, build_model
from fedwin.models.running import pick_device
from fedwin.nn import set_bank, set_domain
from fedwin.tasks import build_task


class Learner:
    """A model with its method and task. `load` overwrites all of it, so no client sees another's tensors."""

    def __init__(self, plan: Plan, domains: int, device: torch.device) -> None:
        self.plan, self.device = plan, device
        self.task = build_task(plan)
        self.method = build_method(plan.method)
        self.model = build_model(plan, self.method, domains=domains).to(device)
        self.widths = layer_widths(self.model)
        self.roles = self.method.roles(self.model)
        self._tensors = self.model.state_dict()  # shares memory with the model
        self._blank = copies(self._tensors, self.roles.private)
        self._shapes = {
            name: tensor.shape for name, tensor in self._tensors.items() if name in self.roles.public
        }

    def load(self, weights: Tensors, own: Tensors | None = None) -> None:
        """The server's weights, under the site's `own` tensors."""
        if {name: tensor.shape for name, tensor in weights.items()} != self._shapes:
            raise ProtocolError("the server's weights do not fit the model that its settings describe")
        for name, tensor in (self._blank | weights | (own or {})).items():
            self._tensors[name].copy_(tensor)

    def split_bank(self, bank: Tensor | None) -> Tensors | None:
        return None if bank is None else by_layer(self.widths, bank.to(self.device))

    def turn_to(self, domain: int, bank: Tensors | None = None) -> None:
        """Use the DSBN of the client's site number `domain`, and that site's bank."""
        set_domain(self.model, domain)
        set_bank(self.model, bank)

    def shared(self) -> Tensors:
        return copies(self._tensors, self.roles.public)

    def own(self) -> Tensors:
        return copies(self._tensors, self.roles.local)


def read_plan(text: str, setup: Setup) -> Plan:
    return _read_plan(text, tuple(setup.targets.items()))


def open_learner(text: str, setup: Setup, domains: int) -> Learner:
    return _open_learner(text, tuple(setup.targets.items()), domains, setup.device)


@functools.lru_cache(maxsize=2)
def _read_plan(text: str, targets: tuple[tuple[str, str], ...]) -> Plan:
    try:
        values = json.loads(text)
    except ValueError as error:
        raise ProtocolError("the server's settings are not JSON") from error
    return Plan.from_dict(values, "the server", dict(targets))


@functools.lru_cache(maxsize=1)
def _open_learner(text: str, targets: tuple[tuple[str, str], ...], domains: int, device: str) -> Learner:
    return Learner(_read_plan(text, targets), domains, pick_device(device))
