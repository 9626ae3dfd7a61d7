"""The one model of a worker or a lane, which every client there uses in turn."""

import functools

import torch
from torch import Tensor

from fedwin.clients.private.step import PrivateStep
from fedwin.clients.step import Step
from fedwin.configs.plan import Plan
from fedwin.devices import is_gpu
from fedwin.federation.bank import by_layer, layer_widths
from fedwin.federation.protocol import ProtocolError
from fedwin.federation.roles import copies
from fedwin.federation.tensors import Tensors
from fedwin.methods import Method, build_method, build_model
from fedwin.models.features import remember_features
from fedwin.nn import conditioned_layers, set_bank, set_domain
from fedwin.tasks import build_task


class Learner:
    """A model with its method and task. `load` overwrites all that varies: no client sees another's."""

    def __init__(self, plan: Plan, domains: int, device: torch.device) -> None:
        self.plan, self.device = plan, device
        self.task = build_task(plan)
        self.method = build_method(plan.method)
        self.model = build_model(plan, self.method, domains=domains).to(device)
        self.widths = layer_widths(self.model)
        self.roles = self.method.roles(self.model)
        self._tensors = self.model.state_dict()  # shares memory with the model
        self._blank = {name: self._tensors[name].clone() for name in self.roles.private}
        self._shapes = {
            name: tensor.shape for name, tensor in self._tensors.items() if name in self.roles.public
        }
        self._received: tuple[Tensors, Tensors] | None = None  # the server's last weights, and on a GPU
        self._banks: dict[tuple[str, torch.Size], Tensor] = {}
        if _features_last(plan, self.method) and remember_features(
            self.model, self.roles.public | self.roles.private, plan.data.augment
        ):
            self.step.replayer.enabled = False  # looking an image up reads its hash on the host

    @functools.cached_property
    def step(self) -> Step:
        kind = Step if self.plan.privacy.epsilon is None else PrivateStep
        return kind(self.plan, self.model, self.method, self.task, self.device)

    def load(self, weights: Tensors, own: Tensors | None = None) -> None:
        """The server's weights, under the site's `own` tensors. It copies in place, so that graphs follow."""
        if {name: tensor.shape for name, tensor in weights.items()} != self._shapes:
            raise ProtocolError("the server's weights do not fit the model that its settings describe")
        if is_gpu(self.device):  # the same weights are validated, and then trained on, at each site in turn
            if self._received is None or self._received[0] is not weights:
                self._received = (
                    weights,
                    {name: tensor.to(self.device, non_blocking=True) for name, tensor in weights.items()},
                )
            weights = self._received[1]
        for name, tensor in (self._blank | weights | (own or {})).items():
            self._tensors[name].copy_(tensor, non_blocking=is_gpu(self.device))

    def split_bank(self, bank: Tensor | None) -> Tensors | None:
        return None if bank is None else by_layer(self.widths, bank.to(self.device))

    def turn_to(self, domain: int, bank: Tensors | None = None) -> None:
        """Use the DSBN of the client's site number `domain`, and that site's bank."""
        set_domain(self.model, domain)
        set_bank(self.model, bank)

    def fix_banks(self) -> tuple[tuple[str, torch.Size], ...]:
        """Move the layers' banks to the buffers that a graph reads, and tell which buffers those are."""
        places = []
        for name, layer in conditioned_layers(self.model).items():
            if (bank := layer.unseen.bank) is not None:
                places.append((name, bank.shape))
                if places[-1] not in self._banks:
                    self._banks[places[-1]] = torch.empty_like(bank)
                layer.unseen.bank = self._banks[places[-1]].copy_(bank)
        return tuple(places)

    def shared(self) -> Tensors:
        return copies(self._tensors, self.roles.public)

    def own(self) -> Tensors:
        return copies(self._tensors, self.roles.local)


def _features_last(plan: Plan, method: Method) -> bool:
    """Whether the backbone gives an image the same features in every round."""
    plain = type(method).convert is Method.convert and method.single_image and plan.privacy.epsilon is None
    return plan.model.tune == "head" and plan.model.holds_weights and plain
