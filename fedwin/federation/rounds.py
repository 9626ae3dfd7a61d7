"""What a method is told of a round, at a site and on the server, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import nn

from fedwin.configs.schema import RunConfig, TrainConfig
from fedwin.federation.aggregators import Terms
from fedwin.federation.tensors import Tensors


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
