"""The Flower strategy: it validates replies, averages, keeps the bank and runs meta-episodes."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.bank import SUMMARY_ROWS, Bank, layer_widths
from fedwin.federation.protocol import Evaluation, H, Packet, SiteEvaluation, Update, pack
from fedwin.federation.tensors import Tensors, mismatch
from fedwin.methods import build_method, build_model, shared_weights
from fedwin.seeding import derive_seed
from fedwin.store.checkpoint import Measurement, ServerState, Snapshot
from fedwin.store.run_folder import Roster
from fedwin.strategies.aggregation import average, evaluation_problem, summaries_problem
from fedwin.strategies.episodes import run_episodes
from fedwin.strategies.exchange import LOST, OFFLINE, Exchange, Replies
from fedwin.tasks import build_task
from fedwin.tasks.metrics import mean

logger = logging.getLogger(__name__)


class SitesLost(UserError):
    """A round fell short of its quorum, and would not have if every site had stayed connected."""


class FedWinStrategy(Strategy):
    """It serves every method. `state` is replaced, never changed, and is all that a checkpoint holds."""

    def __init__(
        self, config: RunConfig, roster: Roster, state: ServerState, exchange: Exchange | None = None
    ) -> None:
        self.config, self.roster, self.state = config, roster, state
        self.plan = Plan.of(config, state.classes)
        self.metric = build_task(self.plan).metric
        self.method = build_method(config.method)
        self.model = build_model(self.plan, self.method)  # the episodes train its auto-encoders
        self.exchange = exchange or Exchange()
        self._widths = layer_widths(self.model)
        self._summary_shape = (SUMMARY_ROWS[config.method.bank], sum(self._widths.values()))
        self._own_losses: dict[str, float | None] = {}

    def summary(self) -> None:
        config, sites = self.config, len(self.state.sites)
        logger.info(
            f"Training {config.model._target_ or config.model.name} "
            f"with {config.method._target_ or config.method.name} "
            f"at {sites} site{'s' * (sites != 1)} for {config.rounds} round{'s' * (config.rounds != 1)}. "
            f"Classes: {', '.join(self.plan.classes)}."
        )

    def requests(
        self,
        grid: Grid,
        kind: str,
        number: int,
        shot: Snapshot,
        arrays: ArrayRecord,
        *,
        clients: list[str] | None = None,
        **more: Any,
    ) -> list[Message]:
        """A request for each of `clients`: by default, those that train."""
        self.exchange.open(grid)
        bank = self.bank(shot)
        common = {"run": self.roster.run_id, "round": number, "plan": self.plan.to_json(), **more}
        messages = []
        for client in self.roster.clients if clients is None else clients:
            # The decision is chosen for the bundle, whose bank leaves no site out.
            left_out = {site: None if kind == protocol.TUNE else site for site in self.sites_of(client)}
            banks = {site: rows for site, own in left_out.items() if (rows := bank.without(own)) is not None}
            messages += self.exchange.ask(
                client,
                kind,
                arrays,
                banks,
                unseen=client not in self.roster.clients,
                state_round=shot.accepted.get(client),
                keep=sorted({*self.state.needs(client), *self.state.retained.get(client, [])}),
                **common,
            )
        return messages

    def sites_of(self, client: str) -> list[str]:
        return self.roster.clients.get(client, [client])

    def bank(self, shot: Snapshot) -> Bank:
        return Bank(shot.summaries, self.config.method.bank)

    def configure_calibrate(self, arrays: ArrayRecord, grid: Grid) -> list[Message]:
        return self.requests(grid, protocol.CALIBRATE, 0, self.state.latest, arrays)

    def aggregate_calibrate(self, replies: Iterable[Message]) -> None:
        updates = self._updates(0, replies, expected={})
        shot = replace(
            self.state.latest, accepted=dict.fromkeys(updates, 0), summaries=self._summaries(0, updates)
        )
        self.state = replace(self.state, latest=shot, best=shot)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        return self.requests(grid, protocol.TRAIN, server_round, self.state.latest, arrays)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        before = self.state
        updates = self._updates(server_round, replies, expected=before.latest.weights)
        shares = self._shares(server_round)
        weights = average({client: update.weights for client, update in updates.items()}, shares)
        summaries = self._summaries(server_round, updates)
        losses = {client: update.header.train_loss for client, update in updates.items()}
        self._record(
            Measurement(server_round, client, "", "train_loss", loss) for client, loss in losses.items()
        )
        self._own_losses = {client: update.header.validation_loss for client, update in updates.items()}
        weights = self._episodes(server_round, weights, summaries)
        accepted = before.latest.accepted | dict.fromkeys(updates, server_round)
        self.state = replace(
            self.state,
            latest=Snapshot(server_round, weights, summaries, accepted),
            retained={client: before.needs(client) for client in self.roster.clients},
            shares=shares,
        )
        return pack(weights), _metrics(train_loss=mean(list(losses.values())))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        return self.requests(grid, protocol.VALIDATE, server_round, self.state.latest, arrays)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        """Keep the candidate with the training sites' best mean in the unseen view; of equals, the last."""
        sites = self.evaluations(f"Round {server_round}", replies)
        gaps = {}
        for name, site in sites.items():
            for view, scores in (("site", site.site), ("unseen", site.unseen)):
                if scores:
                    values = {self.metric: scores.score, "loss": scores.loss}
                    self._record(Measurement(server_round, name, view, *item) for item in values.items())
            if site.site and site.site.loss is not None and (own := self._own_losses.get(name)) is not None:
                gaps[name] = site.site.loss - own
        score = mean([site.unseen.score for site in sites.values() if site.unseen])
        if len(sites) < self.config.min_sites:
            score = None  # too few sites answered for this round to compete with the others
        latest, best = replace(self.state.latest, score=score), self.state.best
        competes = best.round >= first_candidate(self.config) and best.score is not None
        if not competes or (score is not None and score >= (best.score or 0)):
            best = latest
        self.state = replace(self.state, latest=latest, best=best, gaps=gaps)
        return _metrics(score=score)

    def evaluations(self, when: str, replies: Iterable[Message]) -> dict[str, SiteEvaluation]:
        found = self.exchange.sort(
            replies,
            Evaluation,
            lambda client, packet: evaluation_problem(packet.header, self.sites_of(client), self._widths),
        )
        self._note_rejected(when, found)
        return {
            name: site for packet in found.accepted.values() for name, site in packet.header.sites.items()
        }

    def note(self, text: str) -> None:
        """Warn now, and again in the summary."""
        if text not in self.state.notes:
            logger.warning(text)
            self.state = replace(self.state, notes=[*self.state.notes, text])

    def _updates(
        self, number: int, replies: Iterable[Message], expected: Tensors
    ) -> dict[str, Packet[Update]]:
        def check(client: str, packet: Packet[Update]) -> str | None:
            return mismatch(packet.weights, expected) or summaries_problem(
                packet.statistics, self.sites_of(client), self._summary_shape
            )

        found = self.exchange.sort(replies, Update, check)
        if len(found.accepted) < self.config.min_sites:
            reasons = "".join(f"\n  - {client}: {reason}" for client, reason in found.rejected.items())
            advice = "\nTraining diverged: lower train.lr." if "NaN" in reasons else ""
            lost = sum(reason in (LOST, OFFLINE) for reason in found.rejected.values())
            raise (SitesLost if len(found.accepted) + lost >= self.config.min_sites else UserError)(
                f"Round {number} has {len(found.accepted)} usable replies, and needs "
                f"min_sites={self.config.min_sites}.{reasons}{advice}"
            )
        self._note_rejected(f"Round {number}", found)
        return found.accepted

    def _note_rejected(self, when: str, found: Replies[H]) -> None:
        for client, reason in found.rejected.items():
            self.note(f"{when} goes on without {client}: {reason}.")

    def _shares(self, number: int) -> dict[str, float]:
        clients = self.roster.clients
        if self.method.weighs_by_gap:
            last = self.state.shares or dict.fromkeys(clients, 1 / len(clients))
            return self.method.shares(last, self.state.gaps, (number - 1) / self.config.rounds)
        if self.config.weighting == "equal":
            return dict.fromkeys(clients, 1.0)
        return {
            client: float(sum(self.state.sites[site]["train_images"] for site in sites))
            for client, sites in clients.items()
        }

    def _summaries(self, number: int, updates: dict[str, Packet[Update]]) -> Tensors:
        """This round's summaries if there are enough to pool, and otherwise those of the last bank."""
        fresh = {site: summary for update in updates.values() for site, summary in update.statistics.items()}
        least = self.config.min_contributors
        if not self.method.conditioned or len(fresh) >= least:
            return fresh
        if self.state.latest.summaries:
            self.note(f"Round {number} keeps the last bank: only {len(fresh)} sites sent a summary.")
        elif self.method.needs_bank:
            raise UserError(
                f"method={self.config.method.name} needs summaries from at least "
                f"{least} training sites, and has {len(fresh)}. Use method=fedwin."
            )
        else:
            self.note(
                "Too few sites sent a summary to make a bank, so the unseen view fixes w = 1, "
                "which is plain WIN, and no episodes run."
            )
        return self.state.latest.summaries

    def _episodes(self, number: int, weights: Tensors, summaries: Tensors) -> Tensors:
        keys = self.config.method
        if not (
            keys.episodes.every and number % keys.episodes.every == 0 and keys.dcn.standardise and summaries
        ):
            return weights
        self.model.load_state_dict(weights, strict=False)
        loss = run_episodes(self.model, summaries, keys, derive_seed(self.config.seed, "episodes", number))
        self._record([Measurement(number, "", "", "episode_loss", loss)])
        return shared_weights(self.model, self.method)

    def _record(self, rows: Iterable[Measurement]) -> None:
        self.state = replace(self.state, history=[*self.state.history, *rows])


def first_candidate(config: RunConfig) -> int:
    """The first round that may be kept. Early ones top small validation sets by chance, and travel worse."""
    return {"best": 1, "late": config.rounds - config.rounds // 4, "last": config.rounds}[config.select]


def _metrics(**values: float | None) -> MetricRecord:
    return MetricRecord({name: value for name, value in values.items() if value is not None})
