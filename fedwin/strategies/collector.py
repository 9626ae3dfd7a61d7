"""Collecting the sites' terms of a sum: of calibration, of a round, or of the probes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from flwr.app import Message
from torch import Tensor

from fedwin.configs.schema import RunConfig
from fedwin.errors import raise_problems
from fedwin.federation.aggregators import (
    Combination,
    Contribution,
    Terms,
    aggregator_of,
    shortened,
    update_norm,
)
from fedwin.federation.protocol import Packet, Update
from fedwin.federation.rounds import ServerRound
from fedwin.federation.tensors import Tensors, mismatch
from fedwin.methods import Method
from fedwin.store.run_folder import Roster
from fedwin.strategies.checks import outsized_updates, terms_problem
from fedwin.strategies.exchange import Asked, Exchange, Rejection, Replies

FEWEST_TO_TRIM = 3


@dataclass(frozen=True, kw_only=True)
class Work:
    """What the sites are asked for: weights and terms to average, and a statistic of each site to add."""

    kind: str
    server: ServerRound
    asked: Asked
    statistic_problem: Callable[[str, Tensor], str | None]  # what is wrong with a site's own, if anything
    total_problem: Callable[[Tensor, list[str]], str | None]  # and with these sites' total
    total_shape: tuple[int, int]
    start: Tensors = field(default_factory=dict)  # the weights that the sites train from, if they train
    shared: set[str] = field(default_factory=set)  # the names of those that training should change
    frozen: set[str] = field(default_factory=set)  # and of those that a reply may leave out
    terms: Terms = field(default_factory=dict)  # as they were broadcast
    bank_sum: Tensors = field(default_factory=dict)  # the bank in the form that is the same for every site
    states: dict[str, int] = field(default_factory=dict)  # the round of each site's own state


class Collector(ABC):
    """It takes one `Work` at a time through `requests`, `gather` and `combine`.

    The caller checks the quorum between the last two, since a sum that is unmasked cannot be made again.
    """

    notice: str | None = None  # for the run's introduction
    sums_once = False  # whether sites refuse to add the same statistics into a second total
    statistic_bytes = 8  # that each number of a statistic takes on its way
    work: Work

    def __init__(self, exchange: Exchange, roster: Roster) -> None:
        self.exchange, self.roster = exchange, roster

    @classmethod
    def check(cls, config: RunConfig, method: Method, sites: int) -> None:
        """Raise a `UserError` if a run with so many training sites cannot combine them as it asks."""
        raise_problems("Invalid configuration", _aggregation_problems(config, method, sites))

    @classmethod
    def fewest_sites(cls, config: RunConfig, sites: int) -> int:
        """The replies that a sum needs, in a run with so many training sites."""
        return 1

    @abstractmethod
    def requests(self, work: Work) -> list[Message]:
        """Begin the work, and give the messages that ask for it."""

    @abstractmethod
    def gather(self, replies: Iterable[Message]) -> Replies[Any]:
        """Sort the replies into the updates that can be combined and the rest."""

    @abstractmethod
    def combine(self, updates: dict[str, Packet[Any]], shares: dict[str, float]) -> Combination:
        """Combine the accepted updates, or raise a `Breach` if their sum must not be used."""


class PlainCollector(Collector):
    """The server reads each site's update, and combines them as the keys under `aggregation.` say."""

    def requests(self, work: Work) -> list[Message]:
        self.work = work
        return self.exchange.requests(work.kind, work.server.number, work.asked)

    def gather(self, replies: Iterable[Message]) -> Replies[Update]:
        found, server = self.exchange.sort(replies, Update, self._problem), self.work.server
        if not self.work.start:
            return found
        sent = {client: update.weights for client, update in found.accepted.items()}
        return found.without(outsized_updates(sent, self.work.start, server.model, server.images))

    def combine(self, updates: dict[str, Packet[Update]], shares: dict[str, float]) -> Combination:
        start = self.work.start
        if not start:
            statistics = {site: own for each in updates.values() for site, own in each.statistics.items()}
            return Combination(weights={}, summaries=statistics, shares=shares, clients=sorted(updates))
        # A tensor that a site has changed, such as a moving average, only seemed frozen.
        changed = {name for update in updates.values() for name in update.weights}
        before = {name: tensor for name, tensor in start.items() if name in changed}
        sent = {
            client: Contribution(before | update.weights, update.terms, update.statistics)
            for client, update in updates.items()
        }
        return aggregator_of(self.work.server.config.aggregation)(self._bounded(sent), shares)

    def _problem(self, client: str, update: Packet[Update]) -> str | Rejection | None:
        work, left_out = self.work, self.work.frozen - update.weights.keys()
        expected = {name: tensor for name, tensor in work.start.items() if name not in left_out}
        problems = [mismatch(update.weights, expected), terms_problem(update.terms, work.terms)]
        for site, statistic in update.statistics.items():
            if site in self.roster.clients[client]:
                problems.append(work.statistic_problem(site, statistic))
            else:
                problems.append("it sent a summary for a site that is not its own")
        problem = next(filter(None, problems), None)
        sent = [*update.weights.values(), *update.statistics.values()]
        if problem and not all(tensor.isfinite().all() for tensor in sent):
            return Rejection(problem, "diverged")
        return problem

    def _bounded(self, sent: dict[str, Contribution]) -> dict[str, Contribution]:
        """Scale down each update that is over `aggregation.max_norm`."""
        server, start = self.work.server, self.work.start
        keys, result = server.config.aggregation, dict(sent)
        if keys.rule != "mean" and len(sent) < FEWEST_TO_TRIM:
            server.note(
                f"Round {server.number} has too few sites for aggregation.rule={keys.rule} to outvote one."
            )
        if keys.max_norm is None:
            return result
        sizes = {client: update_norm(each.weights, start, server.model) for client, each in sent.items()}
        server.record("largest_update_norm", max(sizes.values()))
        for client, size in sizes.items():
            if size > keys.max_norm:
                result[client] = shortened(sent[client], start, keys.max_norm / size)
                server.note(f"aggregation.max_norm={keys.max_norm:g} has scaled down updates from {client}.")
        return result


def _aggregation_problems(config: RunConfig, method: Method, sites: int) -> Iterator[str]:
    keys, count = config.aggregation, 1 if config.pooled else config.sites_per_round or sites
    if keys.rule != "mean" and count < FEWEST_TO_TRIM:
        yield f"aggregation.rule={keys.rule} needs {FEWEST_TO_TRIM} sites in a round, not {count}"
    if keys.rule != "mean" and type(method).weigh is not Method.weigh:
        name = config.method._target_ or config.method.name
        yield f"method={name} sets the sites' shares, which aggregation.rule={keys.rule} would ignore"
    if keys.max_share is not None and keys.max_share * count < 1 - 1e-9:
        yield f"aggregation.max_share={keys.max_share:g} is under 1/{count}, each site's equal share"
