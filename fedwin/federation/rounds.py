"""What a method is told of a round and gives back, and the role of each of a model's tensors."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import nn

from fedwin.configs.schema import RunConfig, TrainConfig
from fedwin.devices import to_host
from fedwin.federation.aggregators import Terms
from fedwin.federation.tensors import Tensors
from fedwin.models.tuning import held_names


@dataclass(frozen=True)
class SiteRound:
    weights: Tensors  # the server's, from which training starts
    terms: Terms  # what the method's `broadcast` gave
    train: TrainConfig
    rates: list[float]  # the learning rate of each step
    memory: Callable[[], Tensors]  # `Extras.memory` of the last round that the server accepted
    validation_loss: Callable[[], float | None]  # of the model as it is now


@dataclass(frozen=True)
class Extras:
    """What a site has after training, besides its weights."""

    terms: Terms = field(default_factory=dict)  # sent: each has the names and shapes that were broadcast
    memory: Tensors = field(default_factory=dict)  # it stays in the site's folder
    validation_loss: float | None = None  # sent, for `Method.observe`


@dataclass(frozen=True)
class ServerRound:
    number: int  # 0 before the first
    config: RunConfig
    model: nn.Module  # for the rule to compute with: its values are left over from any earlier use
    images: dict[str, int]  # each training client's number of training images
    note: Callable[[str], None]  # a warning, for the log and the summary
    record: Callable[[str, float], None]  # a metric's name and value, for metrics.csv


@dataclass(frozen=True, kw_only=True)
class RuleState:
    """All that a server rule remembers. It is checkpointed, and changed only by `dataclasses.replace`."""

    weights: Tensors
    summaries: Tensors = field(default_factory=dict)  # by site: those that make the bank
    tensors: Tensors = field(default_factory=dict)  # the rule's own, such as an optimiser's moments
    values: dict[str, Any] = field(default_factory=dict)  # likewise, of what JSON can hold


State = TypeVar("State", bound=RuleState)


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
