"""The role of each of a model's tensors, which decides where it may go."""

from collections.abc import Collection
from dataclasses import dataclass, field

from torch import nn

from fedwin.devices import to_host
from fedwin.federation.tensors import Tensors
from fedwin.models.tuning import held_names


@dataclass(frozen=True)
class Roles:
    """Each name in the model's `state_dict` is in exactly one of `shared`, `private`, `frozen` and `held`."""

    shared: set[str]  # they travel both ways in every round
    private: set[str]  # they never leave a site
    frozen: set[str]  # they are in no round's message: the server hands them to a site once
    local: set[str]  # a site goes on from its own values of these: the private ones, and FedBN's batch norm
    held: set[str] = field(default_factory=set)  # frozen, and in no message: each party loads its own copy

    @classmethod
    def of(cls, model: nn.Module, private: set[str], local: set[str]) -> "Roles":
        """Sort a model's tensors. A parameter that takes no gradient is frozen, unless it is private."""
        parameters = model.named_parameters(remove_duplicate=False)
        names = model.state_dict().keys() - private
        held = held_names(model) & names
        frozen = {name for name, parameter in parameters if not parameter.requires_grad} - private - held
        return cls(names - frozen - held, private, frozen, local - held, held)

    @property
    def public(self) -> set[str]:
        """What the server's state holds. A bundle has the `held` ones too."""
        return self.shared | self.frozen


def copies(tensors: Tensors, names: Collection[str]) -> Tensors:
    """Copies of the named tensors, on the CPU."""
    return to_host({name: tensor for name, tensor in tensors.items() if name in names})
