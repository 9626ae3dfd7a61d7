"""The Flower strategy: it asks the sites, checks their replies, and hands them to the method's rule."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedwin.configs.plan import Plan
from fedwin.configs.schema import OR_PLAIN, RunConfig
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.aggregators import (
    Aggregator,
    Combination,
    Contribution,
    Terms,
    aggregator_of,
    weighted_mean,
)
from fedwin.federation.bank import layer_widths
from fedwin.federation.protocol import Evaluation, SiteEvaluation, Update, pack, pack_terms
from fedwin.federation.rounds import ServerRound
from fedwin.federation.secure.messages import Masking
from fedwin.federation.tensors import Tensors
from fedwin.methods import build_method, build_model
from fedwin.store.checkpoint import Measurement, ServerState, Snapshot
from fedwin.store.run_folder import Roster
from fedwin.strategies.combining import bounded, usable_updates
from fedwin.strategies.exchange import Exchange, Replies, SitesLost, send
from fedwin.strategies.narration import introduction
from fedwin.strategies.plausibility import divergence, doubtful_counts
from fedwin.strategies.replies import evaluation_problem
from fedwin.strategies.sampling import sample
from fedwin.strategies.secure import SecureSum, round_layout, secure_combination
from fedwin.strategies.selection import Selection
from fedwin.tasks import build_task
from fedwin.tasks.metrics import mean
from fedwin.words import counted

logger = logging.getLogger(__name__)


class FedWinStrategy(Strategy):
    """It serves every method. `state` is replaced, never changed, and is all that a checkpoint holds."""

    def __init__(
        self,
        config: RunConfig,
        roster: Roster,
        state: ServerState,
        exchange: Exchange | None = None,
        aggregator: Aggregator | None = None,
    ) -> None:
        self.config, self.roster, self.state = config, roster, state
        self.plan = Plan.of(config, state.classes)
        self.metric = build_task(self.plan).metric
        self.method = build_method(config.method)
        self.model = build_model(self.plan, self.method)
        self.exchange, self.aggregator = (
            exchange or Exchange(),
            aggregator or aggregator_of(config.aggregation),
        )
        if aggregator and config.privacy.secure_aggregation:
            raise UserError(f"An aggregator reads each site's update. Give none, or {OR_PLAIN}.")
        latest, best = state.latest.weights, state.best.weights
        self._frozen = {
            name for name in self.method.roles(self.model).frozen if latest[name].equal(best[name])
        }
        self._hold_frozen: set[str] = set()  # the clients that are known to have those tensors
        self._own_losses: dict[str, float] = {}
        self._sent_terms: Terms = {}
        self._secure: SecureSum | None = None

    def summary(self) -> None:
        logger.info(introduction(self.config, self.state, self.roster.unseen, self.model))

    def packed(self, snapshot: Snapshot) -> ArrayRecord:
        """The weights that travel in every request."""
        return pack({name: tensor for name, tensor in snapshot.weights.items() if name not in self._frozen})

    def requests(
        self,
        grid: Grid,
        kind: str,
        number: int,
        snapshot: Snapshot,
        arrays: ArrayRecord,
        *,
        clients: list[str] | None = None,
        maskings: dict[str, Masking] | None = None,
        **more: Any,
    ) -> list[Message]:
        """A request for each of `clients`: by default, those that train."""
        self.exchange.open(grid)
        bank, asked = self.method.banks(snapshot), [*self.roster.clients] if clients is None else clients
        whole = pack(snapshot.weights) if self._frozen and set(asked) - self._hold_frozen else arrays
        common = {"run": self.roster.run_id, "round": number, "plan": self.plan.to_json(), **more}
        messages = []
        for client in asked:
            if masking := (maskings or {}).get(client):  # masks cancel only if all sites get the same
                masking, banks = masking.model_copy(update={"states": snapshot.accepted}), bank.as_sum()
            else:  # the decision is chosen for the bundle, whose bank leaves no site out
                banks = bank.sent_to(self.sites_of(client), whole=kind == protocol.TUNE)
            messages += self.exchange.ask(
                client,
                kind,
                arrays if client in self._hold_frozen else whole,
                banks,
                unseen=client not in self.roster.clients,
                state_round=snapshot.accepted.get(client),
                keep=sorted({*self.state.needs(client), *self.state.retained.get(client, [])}),
                masking=masking,
                **common,
            )
        return messages

    def brief_requests(
        self,
        grid: Grid,
        kind: str,
        *,
        clients: list[str],
        maskings: dict[str, Masking] | None = None,
        arrays: ArrayRecord | None = None,
        statistics: Tensors | None = None,
        **more: Any,
    ) -> list[Message]:
        """Requests about the probes, which need nothing of the network."""
        self.exchange.open(grid)
        common = {
            "run": self.roster.run_id,
            "round": self.state.best.round,
            "plan": self.plan.to_json(),
            **more,
        }
        return [
            message
            for client in clients
            for message in self.exchange.ask(
                client,
                kind,
                arrays,
                statistics or {},
                unseen=client not in self.roster.clients,
                masking=(maskings or {}).get(client),
                **common,
            )
        ]

    def sites_of(self, client: str) -> list[str]:
        return self.roster.clients.get(client, [client])

    def calibrate(self, grid: Grid, deadline: float | None) -> None:
        """Have the sites set up the network's private tensors, and send their first summaries."""
        if self.plan.has_network:
            requests = self.configure_calibrate(self.packed(self.state.latest), grid)
            self.aggregate_calibrate(send(grid, requests, deadline))

    def configure_calibrate(self, arrays: ArrayRecord, grid: Grid) -> list[Message]:
        return self._work(grid, protocol.CALIBRATE, 0, arrays, [*self.roster.clients], {})

    def aggregate_calibrate(self, replies: Iterable[Message]) -> None:
        updates, combined = self._gathered(0, replies, {}, {})
        for doubt in doubtful_counts(self.config, self.state.sites):
            self.note(doubt)
        summaries = combined.summaries if combined else {}
        start = self.method.server_start(
            replace(self.state.latest, summaries=summaries), self.server_round(0)
        )
        first = replace(start, accepted=dict.fromkeys(updates, 0))
        self.state = replace(self.state, latest=first, best=first)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._sent_terms = self.method.broadcast(self.state.latest, self.model)
        drawn = sample(self.config, server_round, self.roster.clients, self.exchange.connected(grid))
        return self._work(grid, protocol.TRAIN, server_round, arrays, drawn, self._sent_terms)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        before, last, server = self.state, self.state.latest, self.server_round(server_round)
        updates, combined = self._gathered(server_round, replies, last.weights, self._sent_terms)
        losses = {client: update.train_loss for client, update in updates.items()}
        self._record(
            Measurement(server_round, client, "", "train_loss", loss) for client, loss in losses.items()
        )
        for warning in divergence(server_round, losses, self.state.history):
            self.note(warning)
        own = {client: update.validation_loss for client, update in updates.items()}
        self._own_losses = {client: loss for client, loss in own.items() if loss is not None}

        state, accepted = last, last.accepted
        if combined:
            whole = replace(combined, weights=last.weights | combined.weights)
            state = self.method.server_step(last, whole, server)
            accepted = accepted | dict.fromkeys(updates, server_round)
        if self.config.sites_per_round:  # a site that has yet to train calibrates anew, on today's weights
            accepted = {client: number for client, number in accepted.items() if number}
        self.state = replace(
            self.state,
            latest=replace(state, round=server_round, accepted=accepted, score=None),
            retained={client: before.needs(client) for client in self.roster.clients},
        )
        return self.packed(self.state.latest), _metrics(train_loss=mean(list(losses.values())))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        return self.requests(grid, protocol.VALIDATE, server_round, self.state.latest, arrays)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        """Select the round with the training sites' best mean in the unseen view; of equals, the last."""
        sites = self.evaluations(f"Round {server_round}", replies)
        for name, site in sites.items():
            for view, scores in (("site", site.site), ("unseen", site.unseen)):
                if scores:
                    values = {self.metric: scores.score, "loss": scores.loss}
                    self._record(Measurement(server_round, name, view, *item) for item in values.items())
        losses = {name: s.site.loss for name, s in sites.items() if s.site and s.site.loss is not None}
        state = self.method.observe(self.state.latest, self._own_losses, losses)
        score = mean([site.unseen.score for site in sites.values() if site.unseen])
        if len(sites) < self.config.min_sites:
            score = None  # too few sites answered for this round to compete with the others
        latest, best = replace(state, score=score), self.state.best
        if self.selection.replaces(latest, best):
            best = replace(latest, tensors={})  # no round goes on from it
        self.state = replace(self.state, latest=latest, best=best)
        return _metrics(score=score)

    @property
    def selection(self) -> Selection:
        return Selection(self.config, self.state.history, self.metric)

    def evaluations(
        self, when: str, replies: Iterable[Message], *, final: bool = False
    ) -> dict[str, SiteEvaluation]:
        """If they are `final`, the training sites among them must make a quorum."""
        layers = layer_widths(self.model)
        found = self.exchange.sort(
            replies,
            Evaluation,
            lambda client, packet: evaluation_problem(packet.header, self.sites_of(client), layers),
        )
        if final:
            self.require_quorum(when, found, "\nresume= goes on from here.")
        self.note_rejected(when, found)
        return {
            name: site for packet in found.accepted.values() for name, site in packet.header.sites.items()
        }

    def note(self, text: str) -> None:
        """Warn now, and again in the summary."""
        if text not in self.state.notes:
            logger.warning(text)
            self.state = replace(self.state, notes=[*self.state.notes, text])

    def server_round(self, number: int) -> ServerRound:
        def record(metric: str, value: float) -> None:
            self._record([Measurement(number, "", "", metric, value)])

        images = {
            client: sum(self.state.sites[site]["train_images"] for site in sites)
            for client, sites in self.roster.clients.items()
        }
        return ServerRound(number, self.config, self.model, images, self.note, record)

    def _work(
        self, grid: Grid, kind: str, number: int, arrays: ArrayRecord, clients: list[str], terms: Terms
    ) -> list[Message]:
        """The requests whose replies are to be combined. Calibration has none to mask without DCN layers."""
        last, self._secure = self.state.latest, None
        ask = partial(self.requests, grid, kind, number, last, arrays, terms=pack_terms(terms))
        if not (self.config.privacy.secure_aggregation and (number or layer_widths(self.model))):
            return ask(clients=clients)
        server = self.server_round(number)
        layout = round_layout(self.plan, self.method, last, terms, server)
        self._secure = SecureSum(grid, self.exchange, self.roster, self.plan, server, ask, layout)
        return self._secure.begin(clients)

    def _gathered(
        self, number: int, replies: Iterable[Message], weights: Tensors, terms: Terms
    ) -> tuple[dict[str, Update], Combination | None]:
        """The usable replies' headers, if they make a quorum, and their combination, if there can be one."""
        server, combined, diverged = self.server_round(number), None, False
        found: Replies[Any]
        if self._secure:
            found = masked = self._secure.gather(replies)
        else:
            sort = partial(self.exchange.sort, replies, Update)
            found, diverged = usable_updates(sort, weights, terms, self._frozen, self.sites_of, server)
        self._hold_frozen = (self._hold_frozen - found.rejected.keys()) | found.accepted.keys()
        self.require_quorum(f"Round {number}", found, "\nTraining diverged: lower train.lr." * diverged)
        self.note_rejected(f"Round {number}", found)
        if self._secure:  # only with a quorum: once unmasked, the round could not be summed again
            combined = secure_combination(self._secure, masked.accepted, self.method, self.state.latest)
        else:
            # A tensor that a site has changed, such as a moving average, only seemed frozen.
            self._frozen -= {name for update in found.accepted.values() for name in update.weights}
            shared = {name: tensor for name, tensor in weights.items() if name not in self._frozen}
            sent = {
                client: Contribution(shared | update.weights, update.terms, update.statistics)
                for client, update in found.accepted.items()
            }
            combined = self._combined(sent, weights, server)
        return {client: update.header for client, update in found.accepted.items()}, combined

    def _combined(self, sent: dict[str, Contribution], start: Tensors, server: ServerRound) -> Combination:
        if not server.number:  # calibration gives summaries alone
            return weighted_mean(sent, dict.fromkeys(sent, 1.0))
        return self.aggregator(bounded(sent, start, server), self.method.weigh(self.state.latest, server))

    def require_quorum(self, when: str, found: Replies[Any], advice: str) -> None:
        usable, needed = len(found.accepted.keys() & self.roster.clients), self.config.min_sites
        if usable < needed:
            reasons = "".join(f"\n  - {client}: {reason}" for client, reason in found.rejected.items())
            raise (SitesLost if usable + len(found.lost) >= needed else UserError)(
                f"{when} has {counted(usable, 'usable reply', 'usable replies')}, "
                f"and needs min_sites={needed}.{reasons}{advice}"
            )

    def note_rejected(self, when: str, found: Replies[Any]) -> None:
        for client, reason in found.rejected.items():
            self.note(f"{absence(when, client)}{reason}.")

    def _record(self, rows: Iterable[Measurement]) -> None:
        self.state = replace(self.state, history=[*self.state.history, *rows])


def absence(when: str, client: str) -> str:
    """How the note of a client's absence starts."""
    return f"{when} goes on without {client}: "


def _metrics(**values: float | None) -> MetricRecord:
    return MetricRecord({name: value for name, value in values.items() if value is not None})
