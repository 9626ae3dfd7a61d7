"""The role of each of a model's tensors, which decides where it may go."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import nn

from fedwin.devices.streams import to_host
from fedwin.federation.tensors import Tensors


@dataclass(frozen=True)
class Roles:
    """Each name in the model's `state_dict` is in exactly one of the first three."""

    shared: set[str]  # they travel both ways in every round
    private: set[str]  # they never leave a site
    frozen: set[str]  # they are in no round's message: the server hands them to a site once
    local: set[str]  # a site goes on from its own values of these: the private ones, and FedBN's batch norm

    @classmethod
    def of(cls, model: nn.Module, private: set[str], local: set[str]) -> "Roles":
        """A parameter that takes no gradient is frozen, unless it is private."""
        parameters = model.named_parameters(remove_duplicate=False)
        frozen = {name for name, parameter in parameters if not parameter.requires_grad} - private
        return cls(model.state_dict().keys() - private - frozen, private, frozen, local)

    @property
    def public(self) -> set[str]:
        """What the server holds, and a bundle."""
        return self.shared | self.frozen


def copies(tensors: Tensors, names: Collection[str]) -> Tensors:
    """Of the named tensors, on the CPU."""
    return to_host({name: tensor for name, tensor in tensors.items() if name in names})
