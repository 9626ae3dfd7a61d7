"""A round under secure aggregation: from masked replies to the combination that a method's rule sees."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from flwr.app import Message
from flwr.serverapp import Grid

from fedwin.configs.plan import Plan
from fedwin.configs.schema import OR_PLAIN, RunConfig
from fedwin.errors import raise_problems
from fedwin.federation.aggregators import Combination, Terms, update_norm
from fedwin.federation.bank import ROW, moments_shape, summed
from fedwin.federation.protocol import MaskedUpdate, Packet
from fedwin.federation.rounds import RuleState, ServerRound
from fedwin.federation.secure.layout import Layout, as_numbers
from fedwin.federation.secure.messages import FEWEST_SITES, MOST_SITES, Breach
from fedwin.federation.tensors import Tensors, mismatch
from fedwin.methods import Method
from fedwin.store.run_folder import Roster
from fedwin.strategies.attempt import Attempt, Repeated
from fedwin.strategies.exchange import Exchange, Replies, send
from fedwin.strategies.plausibility import OUTLIER, model_norm
from fedwin.strategies.replies import LARGEST_STATISTIC

logger = logging.getLogger(__name__)

LARGE_UPDATE = 2  # times the norm of the whole model
LARGEST_LOG_VARIANCE = 80.0  # its exponential still fits in float32


def check_secure(config: RunConfig, method: Method, sites: int) -> None:
    """Raise a `UserError` if the run asks for secure aggregation and cannot have it."""
    if config.privacy.secure_aggregation:
        problems = [f"{obstacle}, or {OR_PLAIN}" for obstacle in _obstacles(config, method, sites)]
        raise_problems("Secure aggregation cannot serve this run", problems)


def _obstacles(config: RunConfig, method: Method, sites: int) -> Iterator[str]:
    if config.pooled:
        yield "pooled=true trains in one place, which leaves nothing to sum; use pooled=false"
    elif sites < FEWEST_SITES:
        yield "one training site leaves nothing to sum; let a second train (see held_out and data.sites)"
    elif (config.sites_per_round or sites) < FEWEST_SITES:
        yield f"sites_per_round={config.sites_per_round} leaves nothing to sum; draw more"
    elif sites > MOST_SITES:
        yield f"it sums at most {MOST_SITES:,} sites, and the run has {sites:,}; choose fewer with data.sites"
    if config.method.bank == "per_site":
        yield "method.bank=per_site hands out each site's own row; use method.bank=pooled"
    if type(method).weigh is not Method.weigh:
        yield (
            f"method={config.method._target_ or config.method.name} sets each site's share from that site's "
            "own results, and a server that sets shares could give one site all; use method=fedavg or fedwin"
        )


@dataclass(frozen=True)
class Summed:
    """The means of the sites' weights and terms, and the sum of the `summarising` sites' moments."""

    weights: Tensors
    terms: Terms
    moments: torch.Tensor
    summarising: list[str]


@dataclass
class SecureSum:
    """One sum of numbers in this `layout`. `ask` makes the requests for the work itself."""

    grid: Grid
    exchange: Exchange
    roster: Roster
    plan: Plan
    server: ServerRound
    ask: Callable[..., list[Message]]
    layout: Layout
    subject: Literal["round", "probes"] = "round"

    def begin(self, clients: list[str]) -> list[Message]:
        """Each call starts another attempt, with fresh keys and masks."""
        server = self.server
        header = {"run": self.roster.run_id, "round": server.number, "plan": self.plan.to_json()}
        self.attempt = Attempt(
            self.grid, self.exchange, server.config, self.roster, server.images, header, self.subject
        )
        maskings = self.attempt.open(clients)
        return self.ask(clients=[*maskings], maskings=maskings)

    def gather(self, replies: Iterable[Message]) -> Replies[MaskedUpdate]:
        """The replies that can be summed."""
        attempt, updates = self.attempt, self._agreeing(replies)
        attempt.require(updates, "sent masked terms")
        if cause := attempt.cohort.exposure(updates):
            logger.warning(f"The sum is begun again with the sites that are left, as {cause}.")
            requests = self.begin([*updates])
            self.attempt.rejected |= attempt.rejected
            return self.gather(send(self.grid, requests, self.server.config.deadline))
        return Replies(updates, dict(sorted(attempt.rejected.items())), set(attempt.lost))

    def _agreeing(self, replies: Iterable[Message]) -> dict[str, Packet[MaskedUpdate]]:
        def check(client: str, packet: Packet[MaskedUpdate]) -> str | None:
            counted = packet.header.counters.keys() == self.layout.counters.keys()
            fits = counted and not packet.terms and self.layout.fits(packet.weights, packet.statistics)
            return None if fits else "its masked numbers do not fit the model"

        updates = self.attempt.sort(replies, MaskedUpdate, check)
        starts = Counter(update.header.start for update in updates.values())
        odd = [client for client in updates if updates[client].header.start != starts.most_common(1)[0][0]]
        self.attempt.rejected |= dict.fromkeys(
            odd, "it started from other weights, banks or states than the rest"
        )
        return {client: update for client, update in updates.items() if client not in odd}

    def unmasked(self, updates: dict[str, Packet[MaskedUpdate]]) -> Summed:
        """It raises `Repeated` or `Breach` if the sites will not, or cannot, take their masks off."""
        clients, cohort, headers = (
            sorted(updates),
            self.attempt.cohort,
            [each.header for each in updates.values()],
        )
        total, *others = (as_numbers(update.weights, update.statistics) for update in updates.values())
        total.short = total.short.copy()  # the reply's own stays as it came
        for numbers in others:
            total.add(numbers)
        self.attempt.close(total, clients, headers[0].start)
        if notice := cohort.pair_notice(clients):
            self.server.note(notice)
        weights, terms, moments = self.layout.decode(total, cohort.fraction(clients))
        for name, like in self.layout.counters.items():
            weights[name] = torch.full_like(like, max(header.counters[name] for header in headers))
        return Summed(weights, terms, moments, cohort.summarising(clients))


def round_layout(plan: Plan, method: Method, state: RuleState, terms: Terms, server: ServerRound) -> Layout:
    """Of calibration, which is round 0, or of a round of training."""
    model = server.model
    shared = {name: state.weights[name] for name in method.roles(model).shared if server.number}
    return Layout.of(model, shared, terms, moments_shape(model, plan.method, server.number))


def secure_combination(
    secure: SecureSum, updates: dict[str, Packet[MaskedUpdate]], method: Method, state: RuleState
) -> Combination | None:
    """None, with a note, where the round must leave the model as it is."""
    server = secure.server
    try:
        total = secure.unmasked(updates)
        if total.weights:
            _check_weights(total.weights, state.weights, server)
        _check_moments(total.moments, len(total.summarising))
    except Repeated:
        cause = "it was summed before, with other sites or inputs, and a second sum would bare the difference"
    except Breach as error:
        cause = f"{error}, and secure aggregation hides which site is at fault"
    else:
        return Combination(
            weights=total.weights,
            terms=total.terms,
            summaries=summed(total.moments, total.summarising, server.number) if total.summarising else {},
            shares=method.weigh(state, server),
            clients=sorted(updates),
        )
    server.note(f"Round {server.number} leaves the model as it is: {cause}.")
    return None


def _check_weights(weights: Tensors, start: Tensors, server: ServerRound) -> None:
    if problem := mismatch(weights, {name: start[name] for name in weights}):
        raise Breach(f"in the sum, {problem}")
    size, whole = update_norm(weights, start, server.model), model_norm(server.model, start)
    text = f"the mean update's norm is {size:.3g}, against {whole:.3g} for the whole model"
    if size > OUTLIER * whole:
        raise Breach(text)
    if size > LARGE_UPDATE * whole:
        server.note(f"In round {server.number} {text}. Secure aggregation hides which site is the cause.")


def _check_moments(total: torch.Tensor, sites: int) -> None:
    squares = total[ROW + 1 :]
    if total.numel() and not (
        total.abs().max() < LARGEST_STATISTIC
        and (total[1] >= 0).all()
        and (squares >= 0).all()
        and (squares[2:] <= sites * LARGEST_LOG_VARIANCE**2).all()
    ):
        raise Breach("the sum of the summaries is impossible")
