"""The server of a run: it begins, holds each round, and releases the model. It knows no method by name."""

import logging
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedwin.configs.plan import LabelScale
from fedwin.configs.schema import ModelConfig, RunConfig, columns_of
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.accounting import spent_record
from fedwin.federation.aggregators import Combination
from fedwin.federation.bank import layer_widths, moments_shape, summary_shape
from fedwin.federation.classes import run_classes, run_scale
from fedwin.federation.concerns import NO_PROBES, SKIPPED
from fedwin.federation.protocol import (
    Evaluation,
    Failure,
    Packet,
    SiteEvaluation,
    SiteFacts,
    Update,
    pack,
    pack_terms,
)
from fedwin.federation.rounds import ServerRound
from fedwin.federation.secure.messages import Breach
from fedwin.federation.tensors import Tensors
from fedwin.methods import held_weights, shared_weights
from fedwin.probes.backbone import fetch_weights
from fedwin.probes.episodes import cut_off, network_share
from fedwin.recipe import Recipe
from fedwin.store.bundle.files import probe_tensors, record_run, save_bundle
from fedwin.store.bundle.metadata import ProbesRecord
from fedwin.store.checkpoint import Measurement, ServerState, Snapshot
from fedwin.store.image_scores import store_evidence
from fedwin.store.run_folder import Roster, RunFolder
from fedwin.store.summary import site_entry, summary_of
from fedwin.strategies import checks, progress
from fedwin.strategies.attendance import Attendance, Census, revoked_sites
from fedwin.strategies.collector import Collector, PlainCollector, Work
from fedwin.strategies.exchange import Asked, Exchange, SitesLost
from fedwin.strategies.probing import NoProbes, Probing, hand_over
from fedwin.strategies.secure import collector_of
from fedwin.strategies.selection import Selection, sample
from fedwin.tasks import Decision, Tuning, decide
from fedwin.tasks.attention import Attention
from fedwin.tasks.metrics import mean
from fedwin.words import counted

logger = logging.getLogger(__name__)

REPEATS = 2  # of a round that broken connections spoil
SITE_FAILURES = set(Failure) - {Failure.LOST}  # any other code is that of a lost connection


@dataclass(frozen=True)
class Release:
    """What the finished model has besides the selected round's weights."""

    decision: Decision
    probes: Tensors = field(default_factory=dict)
    record: ProbesRecord | None = None


def first_state(
    config: RunConfig, sites: dict[str, SiteFacts], start: ModelConfig | Tensors | None
) -> ServerState:
    """The run's classes, and its first weights, which come from `start` as in `build_model`."""
    classes = run_classes(config.data, {name: facts.classes for name, facts in sites.items()})
    recipe = Recipe.of(config, classes)
    if config.data.bags:
        Attention.of(recipe.plan)  # it refuses classes of which none is known to be normal
    first = Snapshot(round=0, weights=shared_weights(recipe.model(start=start), recipe.method))
    scale = run_scale(config.data, [(facts.train_images, facts.label_scale) for facts in sites.values()])
    described = {name: facts.model_dump() for name, facts in sites.items()}
    return ServerState(classes, described, first, first, label_scale=asdict(scale) if scale else None)


class Server(Strategy):
    """A run is `begin`, then `round` after `round`, then `release`. Flower's `start` can hold the rounds too.

    `state` is replaced, never changed, and is all that a checkpoint holds.
    """

    def __init__(
        self,
        config: RunConfig,
        roster: Roster,
        state: ServerState,
        exchange: Exchange,
        attendance: Attendance,
    ) -> None:
        self.config, self.roster, self.state = config, roster, state
        self.exchange, self.attendance = exchange, attendance
        recipe = Recipe.of(config, state.classes)
        self.plan, self.method, self.metric = recipe.plan, recipe.method, recipe.task.metric
        self.plan.label_scale = LabelScale(**state.label_scale) if state.label_scale else None
        self.model = recipe.model()
        self.roles = self.method.roles(self.model)
        self.collector = collector_of(config)(exchange, roster)
        exchange.plan = self.plan.to_json()
        latest, best = state.latest.weights, state.best.weights
        self._frozen = {name for name in self.roles.frozen if latest[name].equal(best[name])}
        self._hold_frozen: set[str] = set()  # the clients that are known to have those tensors
        self._own_losses: dict[str, float] = {}
        self.arrays = self._packed(state.latest)

    @property
    def clients(self) -> list[str]:
        """The training clients that take part: those of the roster that have described their data."""
        return [name for name, sites in self.roster.clients.items() if self.state.sites.keys() >= set(sites)]

    @property
    def absent(self) -> list[str]:
        """The other training clients, which may yet come."""
        return sorted(self.roster.clients.keys() - set(self.clients))

    @property
    def selection(self) -> Selection:
        return Selection(self.config, self.state.history, self.metric)

    @property
    def last_round(self) -> int:
        """The round at which the run ends, as far as is known now. Probes alone need none."""
        return self.selection.last_round(self.state.latest.round) if self.plan.has_network else 0

    def summary(self) -> None:
        """Log what is trained, on what, and how."""
        data = progress.of_data(self.config, self.state, self.roster.unseen)
        if self.plan.has_network:
            lines = progress.of_training(self.config, self.state, self.model, data)
        else:
            lines = progress.of_probes(self.config, self.state, data)
        logger.info("\n".join(filter(None, [*lines, self.collector.notice])))

    def note(self, text: str) -> None:
        """Warn now, and again in the summary."""
        if text not in self.state.notes:
            logger.warning(text)
            self.state = replace(self.state, notes=[*self.state.notes, text])

    def wait_for_sites(self, *, patient: bool) -> None:
        """Wait until `min_sites` clients are connected; if `patient`, the others get their grace."""
        self.attendance.gather(self.exchange, self.clients, self.config.min_sites, patient=patient)

    # The start

    def begin(self) -> None:
        """Have the sites set up the network's private tensors, and send their first summaries."""
        if self.absent:
            self.note(f"The run starts without {', '.join(self.absent)}.")
        if not self.plan.has_network:
            return
        # Without DCN layers a site has no summary, so there is nothing to hide.
        collector = self.collector if layer_widths(self.model) else PlainCollector(self.exchange, self.roster)
        work = self._work(protocol.CALIBRATE, 0, self.arrays, self.clients)
        updates, combined = self._collect(collector, self.exchange.send(collector.requests(work)))
        for doubt in checks.doubtful_counts(self.config, self.state.sites):
            self.note(doubt)
        calibrated = replace(self.state.latest, summaries=combined.summaries if combined else {})
        first = replace(self.method.server_start(calibrated, work.server), accepted=dict.fromkeys(updates, 0))
        self.state, self.arrays = replace(self.state, latest=first, best=first), self._packed(first)

    # A round

    def round(self) -> tuple[MetricRecord, MetricRecord]:
        """Train and validate the next round. If broken connections cost its quorum, it is held again."""
        number, grid, send = self.state.latest.round + 1, self.exchange.grid, self.exchange.send
        self._take_in_late_sites()
        for repeats_left in range(0 if self.roster.simulated else REPEATS, -1, -1):
            try:
                self.wait_for_sites(patient=False)
                requests = self.configure_train(number, self.arrays, ConfigRecord(), grid)
                arrays, trained = self.aggregate_train(number, send(requests))
                break
            except SitesLost as error:
                if not repeats_left:
                    raise
                logger.warning(f"{error}\nIt will be held again.")
        return trained, self.aggregate_evaluate(number, self._validations(number, arrays))

    def _validations(self, number: int, arrays: ArrayRecord) -> list[Message]:
        """The replies to a round's validation. If broken connections cost its quorum, it is asked again."""
        for repeats_left in range(0 if self.roster.simulated else REPEATS, -1, -1):
            requests = self.configure_evaluate(number, arrays, ConfigRecord(), self.exchange.grid)
            replies = self.exchange.send(requests)
            lost = sum(reply.has_error() and reply.error.code not in SITE_FAILURES for reply in replies)
            if len(requests) - lost >= self.config.min_sites or not repeats_left:
                break
            logger.warning(f"Round {number} lost too many sites as they validated. They will be asked again.")
            self.wait_for_sites(patient=False)
        return replies

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Send the round's sites the weights, their banks and the method's terms."""
        last = self.state.latest
        terms = self.method.broadcast(last, self.model)
        drawn = sample(self.config, server_round, self.clients, self.exchange.connected())
        work = self._work(protocol.TRAIN, server_round, arrays, drawn, terms=pack_terms(terms))
        return self.collector.requests(
            replace(work, start=last.weights, shared=self.roles.shared, frozen=self._frozen, terms=terms)
        )

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        """Combine the updates, and have the method's rule make the next state."""
        before, latest = self.state, self.state.latest
        updates, combined = self._collect(self.collector, replies)
        losses = {client: update.train_loss for client, update in updates.items()}
        self._record(Measurement(server_round, name, "", "train_loss", loss) for name, loss in losses.items())
        for warning in checks.divergence(server_round, losses, self.state.history):
            self.note(warning)
        own = {client: update.validation_loss for client, update in updates.items()}
        self._own_losses = {client: loss for client, loss in own.items() if loss is not None}

        accepted = latest.accepted
        if combined:
            self._frozen -= combined.weights.keys()
            whole = replace(combined, weights=latest.weights | combined.weights)
            latest = self.method.server_step(latest, whole, self.collector.work.server)
            accepted = accepted | dict.fromkeys(updates, server_round)
        if self.config.sites_per_round:  # a site that has yet to train calibrates anew, on today's weights
            accepted = {client: number for client, number in accepted.items() if number}
        latest = replace(latest, round=server_round, accepted=accepted, score=None)
        retained = {client: before.needs(client) for client in self.clients}
        self.state, self.arrays = replace(self.state, latest=latest, retained=retained), self._packed(latest)
        return self.arrays, _metrics(train_loss=mean(list(losses.values())))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Ask every training site to validate the new weights, so that the rounds' scores can be compared."""
        asked = self._asked(protocol.VALIDATE, self.state.latest, arrays, self.clients)
        return self.exchange.requests(protocol.VALIDATE, server_round, asked)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        """Select the round with the training sites' best mean in the unseen view; of equals, the last."""
        sites = self._evaluations(f"Round {server_round}", replies, quorum=False)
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

    def _take_in_late_sites(self) -> None:
        """Add each absent site that is now connected. One that does not fit is asked again next round."""
        for name in self.absent:
            if name not in self.exchange.connected():
                continue
            try:
                found = Census(self.exchange, self.config, self.roster).late_site(name, self.state)
            except UserError as error:
                self.note(f"{error}.")
                continue
            self.state = replace(self.state, sites=dict(sorted((self.state.sites | found).items())))
            self.note(
                f"{name} was absent at the start, and takes part from round {self.state.latest.round + 1}."
            )
            for doubt in checks.doubtful_counts(self.config, self.state.sites):
                self.note(doubt)

    # The end

    def release(self, bundle: Path, folder: RunFolder | None = None) -> dict[str, Any]:
        """Fix the model, write its bundle, have every site score it, and give the run's summary.

        An unseen site hears of the model only once it is fixed. `folder` is the run's, if it has one.
        """
        self.wait_for_sites(patient=True)
        release, best = self.fix_model(folder), self.state.best
        weights = best.weights | held_weights(self.model, self.method)
        if release.probes:
            weights |= probe_tensors(release.probes, safetensors.torch.load(fetch_weights(self.plan.probe)))
        save_bundle(bundle, self.plan, weights, self.method.banks(best).without(None), release.decision)

        # Unseen sites may have joined since the start. A site that never came has had no part in the model.
        roster = folder.roster() if folder else self.roster
        unseen = [*roster.unseen, *sorted(set(self.absent) - revoked_sites(self.exchange.grid))]
        self.attendance.gather(self.exchange, unseen, 0, patient=True)
        sites = self.score(release, [*self.clients, *unseen], quorum=True, folder=folder)
        summary = summary_of(self.plan, self.state, release.decision, sites, release.record)
        record_run(bundle, self.plan, summary)
        return summary

    def fix_model(self, folder: RunFolder | None = None) -> Release:
        """Fit any probes, and choose the decision, from the training sites alone.

        The network and the probes are each calibrated alone, and the thresholds are those of the whole.
        """
        plan, best = self.plan, self.state.best
        network = decide(self._tunings({}), plan.classes) if plan.has_network else Decision()
        if not plan.probe.enabled:
            return Release(network)
        try:
            fitted = Probing(self.collector, plan, self._server_round(best.round), self.state.sites).fit(
                folder
            )
        except NoProbes as cause:
            if not plan.has_network:
                raise UserError(f"There can be no probes: {cause}.") from cause
            self.note(f"{NO_PROBES}: {cause}.")
            return Release(network)
        probes, record = fitted.probes.tensors(), fitted.record
        if plan.has_network:
            share = network_share(best.score, fitted.episodes)
            record = record.model_copy(update={"network_share": share})
            probes["network_temperature"] = torch.tensor(network.temperature)
            probes["network_share"] = torch.tensor(share)
        whole = decide([replace(tuning, loss=[]) for tuning in self._tunings(probes)], plan.classes)
        return Release(replace(whole, unfamiliar_above=cut_off(fitted.episodes)), probes, record)

    def score(
        self, release: Release, clients: list[str], *, quorum: bool, folder: RunFolder | None = None
    ) -> dict[str, dict[str, Any]]:
        """Send the finished model to these clients, and give their sites' entries for the summary.

        Real sites also send the evidence for a report, which is stored in the run's `folder`.
        """
        training = set(self.clients)
        unseen = [client for client in clients if client not in training]
        if release.probes:
            hand_over(self.exchange, self.state.best.round, self.plan.probe, unseen, unseen=True)
        columns = columns_of(self.config.group_by)
        wanted = {} if self.roster.simulated else {"evidence": True, "group_by": columns}
        replies = self._send_best(
            protocol.SCORE, clients, release.probes, decision=release.decision, **wanted
        )
        scored = self._evaluations("Scoring", replies, quorum=quorum)
        if folder and wanted:
            store_evidence(folder, {name: site.evidence for name, site in scored.items()})
        return {
            site: (self._unseen_entry if client in unseen else self._training_entry)(site, scored.get(site))
            for client in clients
            for site in self._sites_of(client)
        }

    def _tunings(self, probes: Tensors) -> list[Tuning]:
        replies = self._send_best(protocol.TUNE, self.clients, probes)
        sites = self._evaluations("Choosing the threshold", replies, quorum=True)
        return [site.tuning for site in sites.values() if site.tuning]

    def _training_entry(self, name: str, reply: SiteEvaluation | None) -> dict[str, Any]:
        site, facts = reply or SiteEvaluation(), self.state.sites[name]
        return site_entry(
            "train",
            site.site,
            train_images=facts["train_images"],
            unseen_view=asdict(site.unseen) if site.unseen else None,
            own_weight=site.own_weight,
            **spent_record(self.plan, site.spent, facts.get("unit")),
        )

    def _unseen_entry(self, name: str, reply: SiteEvaluation | None) -> dict[str, Any]:
        site = reply or SiteEvaluation()
        entry = site_entry(
            "unseen", site.unseen, unknown_images=site.unknown_images, own_weight=site.own_weight
        )
        if reply and not site.unseen:
            entry["reason"] = "its policy sends no score"
        if site.unknown_images:
            cause = (
                "with no known finding" if self.plan.data.findings else "of a class that no training site has"
            )
            self.note(f"{name} has {counted(site.unknown_images, 'image')} {cause}: not scored.")
        return entry

    # Requests and replies

    def _packed(self, snapshot: Snapshot) -> ArrayRecord:
        """The weights that travel in every request."""
        return pack({name: tensor for name, tensor in snapshot.weights.items() if name not in self._frozen})

    def _asked(
        self, kind: str, snapshot: Snapshot, arrays: ArrayRecord, clients: list[str], **more: Any
    ) -> Asked:
        """What each client is sent: the weights, its banks, and which of its states to use and to keep."""
        bank, training = self.method.banks(snapshot), set(self.clients)
        whole = pack(snapshot.weights) if self._frozen and set(clients) - self._hold_frozen else arrays
        return {
            client: {
                "weights": arrays if client in self._hold_frozen else whole,
                # The decision is chosen for the bundle, whose bank leaves no site out.
                "statistics": bank.sent_to(self._sites_of(client), whole=kind == protocol.TUNE),
                "unseen": client not in training,
                "state_round": snapshot.accepted.get(client),
                "keep": sorted({*self.state.needs(client), *self.state.retained.get(client, [])}),
                **more,
            }
            for client in clients
        }

    def _work(self, kind: str, number: int, arrays: ArrayRecord, clients: list[str], **more: Any) -> Work:
        """The work of sending summaries, to which a round adds weights and terms."""
        latest, shape = self.state.latest, summary_shape(self.model, self.plan.method.bank)
        return Work(
            kind=kind,
            server=self._server_round(number),
            asked=self._asked(kind, latest, arrays, clients, **more),
            statistic_problem=lambda site, summary: checks.summary_problem(summary, shape),
            total_problem=checks.moments_problem,
            total_shape=moments_shape(self.model, self.plan.method, number),
            bank_sum=self.method.banks(latest).as_sum(),
            states=latest.accepted,
        )

    def _collect(
        self, collector: Collector, replies: Iterable[Message]
    ) -> tuple[dict[str, Update], Combination | None]:
        """The usable updates' headers, if they make a quorum, and their combination, if there can be one."""
        found, server = collector.gather(replies), collector.work.server
        self._hold_frozen = (self._hold_frozen - found.rejected.keys()) | found.accepted.keys()
        advice = "\nTraining diverged: lower train.lr." if found.due_to("diverged") else ""
        found.require_quorum(f"Round {server.number}", server, advice)
        headers = {client: update.header for client, update in found.accepted.items()}
        shares = self.method.weigh(self.state.latest, server) if server.number else {}
        try:
            return headers, collector.combine(found.accepted, shares)
        except Breach as cause:
            self.note(f"Round {server.number} {SKIPPED} {cause}.")
            return headers, None

    def _send_best(self, kind: str, clients: list[str], probes: Tensors, **more: Any) -> list[Message]:
        """Send the selected round's weights and these probes, and give the replies."""
        best, terms = self.state.best, pack_terms({protocol.PROBES: probes})
        asked = self._asked(kind, best, self._packed(best), clients, terms=terms, **more)
        return self.exchange.send(self.exchange.requests(kind, best.round, asked))

    def _evaluations(
        self, when: str, replies: Iterable[Message], *, quorum: bool
    ) -> dict[str, SiteEvaluation]:
        """The usable evaluations, by site. With `quorum`, enough training sites must have sent one."""
        layers, server = layer_widths(self.model), self._server_round(self.state.latest.round)

        def problem(client: str, reply: Packet[Evaluation]) -> str | None:
            found = [checks.evaluation_problem(reply.header, self._sites_of(client), layers, self.metric)]
            for site in reply.header.sites.values():
                if site.evidence:
                    scores = site.site or site.unseen
                    found.append(site.evidence.problem(self.plan.classes, scores.images if scores else 0))
            return next(filter(None, found), None)

        found = self.exchange.sort(replies, Evaluation, problem)
        if quorum:
            found.require_quorum(when, server)
        else:
            found.note_rejected(when, server)
        return {name: site for reply in found.accepted.values() for name, site in reply.header.sites.items()}

    def _sites_of(self, client: str) -> list[str]:
        return self.roster.clients.get(client, [client])

    def _server_round(self, number: int) -> ServerRound:
        def record(metric: str, value: float) -> None:
            self._record([Measurement(number, "", "", metric, value)])

        images = {
            client: sum(self.state.sites[site]["train_images"] for site in self._sites_of(client))
            for client in self.clients
        }
        return ServerRound(number, self.config, self.model, images, self.note, record)

    def _record(self, rows: Iterable[Measurement]) -> None:
        self.state = replace(self.state, history=[*self.state.history, *rows])


def _metrics(**values: float | None) -> MetricRecord:
    return MetricRecord({name: value for name, value in values.items() if value is not None})
