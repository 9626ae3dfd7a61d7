"""What would leave a site: the real server holds a run of one round with it and invented peers, in memory."""

import json
import logging
import secrets
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from flwr.app import Context, Error, Message, RecordDict

from fedwin import __version__
from fedwin.clients.app import app as client_app
from fedwin.clients.audit import read_audit
from fedwin.clients.disclosure import STUDIES, check_settings
from fedwin.clients.folder import BUDGET, LEDGER, ContextFolder, SiteFolder
from fedwin.clients.policy import POLICY
from fedwin.clients.setup import Setup
from fedwin.configs.command_schema import NodeConfig, ServeConfig
from fedwin.configs.plan import LabelScale, Plan, study_digest
from fedwin.configs.resume import compose_run
from fedwin.configs.schema import PrivacyConfig, RunConfig, TrainingKeys
from fedwin.data import merge_classes, open_site
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.bank import moments, summary_shape
from fedwin.federation.classes import classes_at, outside
from fedwin.federation.protocol import (
    DataReport,
    Delivery,
    MaskedUpdate,
    NamingKey,
    Overview,
    Packet,
    Receipt,
    Request,
    SiteFacts,
    StepReply,
    Study,
    Update,
)
from fedwin.federation.secure.cohort import AUTHORITY, SITE_KEY, context_of
from fedwin.federation.secure.layout import Layout, as_tensor, as_tensors
from fedwin.federation.secure.masks import Participant
from fedwin.federation.secure.messages import FEWEST_SITES, SAFE_SITES, Masking
from fedwin.federation.secure.names import Namer
from fedwin.files import check_format, read_file
from fedwin.probes.model import layout_of
from fedwin.probes.sums import sums_of
from fedwin.runtime.grid import SimulationGrid
from fedwin.runtime.grpc.keys import private_bytes
from fedwin.runtime.grpc.vouching import stand_in_keys
from fedwin.runtime.pool import Pool, Worker
from fedwin.store.run_folder import Roster
from fedwin.strategies.alone import server_for
from fedwin.strategies.attendance import Attendance, Census
from fedwin.strategies.exchange import Exchange
from fedwin.strategies.server import first_state
from fedwin.workflows.node import needs_data, open_node

PEER_IMAGES = 100_000  # enough for the counts in any invented sums


@dataclass(frozen=True)
class DryRun:
    settings_hash: str
    training: list[dict[str, Any]]  # what the audit log would gain at a training site
    unseen: list[dict[str, Any]]  # and at an unseen one
    joins_pairs: bool  # whether the site would add to a secure sum of only two
    site: str
    address: str  # of the server
    plans: list[Plan]  # those that were rehearsed
    is_study: bool


def dry_run(config: NodeConfig) -> DryRun:
    """The site trains for a round on its real images, in memory. Its folder stays as it is."""
    kit, setup, policy = open_node(config)
    plans, digest = _read_settings(config)
    plan, study = plans[0], [each.digest() for each in plans]
    for each in plans:
        check_settings(each, policy, trains="train" in policy.roles, study=study)
    shown = [each for each in plans if each.seed == plan.seed]  # seeds send the same kinds
    context = Context(0, 0, replace(setup, folder=None, dry_run=True).node_config(), RecordDict(), {})
    store = ContextFolder(context)
    for name in (POLICY, LEDGER, BUDGET):
        if content := SiteFolder(kit.folder).read(name):
            store.write(name, content)
    store.write(f"{STUDIES}/{digest}", "\n".join(study).encode())

    site = open_site(plan.site_data(config.data), kit.name) if needs_data(policy) else None
    own, synthetic = (classes_at(site), site.synthetic) if site else ([], False)
    classes = plan.data.classes or merge_classes([own, [*filter(None, [plan.data.positive_class])]])
    further = ["0", "1"] if plan.data.label_kind == "grades" else ["another class", "a third class"]
    classes = classes + outside(further, classes)[: max(2 - len(classes), 0)]
    facts = SiteFacts(
        classes=classes,
        train_images=PEER_IMAGES,
        validation_images=0,
        synthetic=synthetic,
        label_scale=LabelScale(),
    )
    # The peers are enough for any sum without the site, so the run goes on whatever the site refuses.
    federation = _Federation(kit.name, context, max(policy.min_summed_sites, SAFE_SITES), facts)
    # The site signs with a stand-in key too, as no certificate for its own is at hand.
    store.write(SITE_KEY, private_bytes(federation.keys[kit.name]))
    store.write(AUTHORITY, federation.authority.encode())

    server_log = logging.getLogger("fedwin.strategies")
    level = server_log.level
    server_log.setLevel(logging.ERROR)  # it would tell of the invented sites
    try:
        if is_study := digest != plan.digest():
            federation.ask_overview(plans)
        overview = read_audit(store)
        for each in shown if "train" in policy.roles else ():
            federation.run(_server_settings(each), trains=True)
        training = read_audit(store)
        for each in shown if {"evaluate", "predict"} & set(policy.roles) else ():
            if not each.trains_alone:  # which asks nothing of an unseen site
                federation.run(_server_settings(each), trains=False)
    finally:
        server_log.setLevel(level)
    masks = any(entry["kind"] == protocol.KEYS for entry in training)
    unseen = overview + read_audit(store)[len(training) :]
    training = training if "train" in policy.roles else []
    joins_pairs = masks and policy.min_summed_sites < SAFE_SITES
    address = config.address or kit.address
    return DryRun(digest, training, unseen, joins_pairs, kit.name, address, shown, is_study)


class _Federation(Worker):
    """A worker that answers for the site and for its invented peers. The peers score nothing."""

    def __init__(self, site: str, context: Context, peers: int, facts: SiteFacts) -> None:
        super().__init__("cpu")
        self.site, self.context, self.facts = site, context, facts
        self.names = [site, *(f"{site}'s peer {number + 1}" for number in range(peers))]
        (self.authority, self.certificates), self.keys = stand_in_keys(self.names)
        self._namers = {name: Namer(secrets.token_bytes(32), facts.classes) for name in self.names}
        self._parts: dict[str, Participant] = {}
        self._start = "0" * 64  # the digest of the site's inputs, which the peers' masks must share

    def ask_overview(self, plans: list[Plan]) -> None:
        """Ask the site what a study asks before its first run. The peers are taken to share its classes."""
        keys = Plan(task=plans[0].task, data=plans[0].data, privacy=PrivacyConfig(secure_aggregation=True))
        study = Study(plans=[each.to_json() for each in plans], runs=[], folds=1, group_by=[])
        asked = {"plan": Plan.of(keys, self.facts.classes).to_json(), "study": study}
        exchange = Exchange(SimulationGrid([Setup(self.site)], Pool([self])), secrets.token_hex(8), None)
        exchange.ask(protocol.OVERVIEW, 0, {self.site: asked}, Overview)

    def run(self, config: RunConfig, *, trains: bool) -> None:
        """Hold a run in which the site trains for a round, or else only scores the model."""
        clients = {name: [name] for name in self.names if trains or name != self.site}
        roster = Roster(
            clients, [], simulated=False, authority=self.authority, certificates=self.certificates
        )
        grid = SimulationGrid([Setup(name) for name in self.names], Pool([self]))
        exchange = Exchange(grid, roster.run_id, None)
        census = Census(exchange, config, roster)
        try:
            sites = census.agree(census.describe(clients))
        except UserError:
            if trains and "error" in read_audit(ContextFolder(self.context))[-1]:
                return  # the listing shows the site's refusal
            raise
        self.server = server = server_for(
            config, roster, first_state(config, sites, None), exchange, Attendance()
        )
        server.begin()
        if trains and server.last_round:
            server.round()
        server.score(server.fix_model(), [self.site], quorum=False)
        ending = Delivery(weights_sha256=None, last_round=1, synthetic=self.facts.synthetic)
        exchange.ask(protocol.BUNDLE, 0, {self.site: {"unseen": not trains, "delivery": ending}}, Receipt)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keys: Any) -> Future:
        return super().submit(self._answer, *arguments)

    def _answer(self, device: str, message: Message, context: Context) -> tuple[Message, RecordDict]:
        name, kind = Setup.of(context).name, message.metadata.message_type
        request = protocol.decode(message.content, Request)
        if name == self.site:
            torch.manual_seed(0)  # the site invents the probes' features, and must find the same each time
            reply = client_app(message, self.context)
            if request.header.masking and kind not in protocol.STEPS and reply.has_content():
                self._start = protocol.decode(reply.content, MaskedUpdate).header.start
        elif own := self._peer_reply(name, kind, request):
            weights, terms = protocol.pack(own.weights), protocol.pack_terms(own.terms)
            reply = Message(protocol.encode(own.header, weights, own.statistics, terms), reply_to=message)
        else:
            reply = Message(Error(int(protocol.Failure.FAILED)), reply_to=message)
        return reply, context.state

    def _peer_reply(self, name: str, kind: str, request: Packet[Request]) -> Packet[Any] | None:
        """A peer has the site's classes, leaves the weights as they are, and invents its statistics."""
        header = request.header
        if kind == protocol.DESCRIBE:
            namer, keys = self._namers[name], header.naming.keys if header.naming else {}
            tags = namer.tags({other: offered.key for other, offered in keys.items() if other != name})
            key, sites = NamingKey(key=namer.key, signature=""), {name: self.facts}
            return Packet(
                DataReport(nonce=header.nonce, version=__version__, sites=sites, key=key, tags=tags)
            )
        if header.masking and kind in protocol.STEPS:
            return self._peer_step(name, kind, header, header.masking)
        if kind not in (protocol.CALIBRATE, protocol.TRAIN, protocol.SUMS):
            return None
        plan, weights = self.server.plan, request.weights if kind == protocol.TRAIN else {}
        summary = torch.zeros(summary_shape(self.server.model, plan.method.bank))
        own = _invented_sums(plan) if kind == protocol.SUMS else summary
        if header.masking is None:
            return Packet(
                Update(nonce=header.nonce), weights, {name: own} if own.numel() else {}, request.terms
            )
        part, work = self._parts[name], self.server.collector.work
        layout = Layout.of(self.server.model, weights, request.terms, work.total_shape)
        added = own if kind == protocol.SUMS else moments(summary)[: work.total_shape[0]]
        numbers = layout.encode(weights, request.terms, added, part.cohort.fraction([name]))
        part.receive({peer: bytes.fromhex(sealed) for peer, sealed in header.masking.sealed.items()})
        part.mask(numbers, self._start)
        counters = dict.fromkeys(layout.counters, 0)
        return Packet(
            MaskedUpdate(nonce=header.nonce, start=self._start, counters=counters), *as_tensors(numbers)
        )

    def _peer_step(self, name: str, kind: str, request: Request, masking: Masking) -> Packet[StepReply]:
        """A peer's reply to a step of a secure sum."""
        key, nonce, authority = self.keys[name], request.nonce, self.authority.encode()
        if kind == protocol.KEYS:
            context = context_of(request.run, request.round, request.plan, masking.rules)
            self._parts[name] = Participant.join(
                context, masking.rules, key, name=name, images=PEER_IMAGES, summary=True, least=FEWEST_SITES
            )
            return Packet(StepReply(nonce=nonce, offer=self._parts[name].offer))
        part = self._parts[name]
        if kind == protocol.CONFIRM:
            return Packet(StepReply(nonce=nonce, signature=part.confirm(masking.summed, key)))
        if kind == protocol.SHARES:
            shares = {protocol.SEALED: part.share(masking.offers, masking.certificates, authority)}
        else:
            seeds, keys = part.reveal(masking.signatures, authority)
            shares = {protocol.SEED_SHARES: seeds, protocol.KEY_SHARES: keys}
        terms = {
            term: {site: as_tensor(share) for site, share in held.items()} for term, held in shares.items()
        }
        return Packet(StepReply(nonce=nonce), terms=terms)


def _server_settings(plan: Plan) -> RunConfig:
    """Those of a server that sends this plan, and goes on with any number of replies."""
    keys = {key.name: getattr(plan, key.name) for key in fields(TrainingKeys)}
    config = RunConfig(**keys, weighting="equal" if plan.shares.equal else "images", min_sites=0)
    config.aggregation.max_share = plan.shares.most
    return config


def _invented_sums(plan: Plan) -> torch.Tensor:
    """The probes' sums of a few random features."""
    layout = layout_of(plan)
    groups = torch.eye(layout.groups, dtype=torch.float64).repeat(2, 1)
    return layout.flat(sums_of([(torch.randn(len(groups), sum(layout.widths)), groups)], layout))


def _read_settings(config: NodeConfig) -> tuple[list[Plan], str]:
    """The plans of the run or study in the file `settings`, or else the default one, and their hash."""
    if (file := config.settings) is None:
        keys = {"method": "fedwin"} if config.data.is_synthetic else {}
        plan = Plan.of(compose_run(ServeConfig, {"dry_run": True, **keys}))
        return [plan], plan.digest()
    content = read_file(Path(file).expanduser())
    try:
        values = json.loads(content)
    except ValueError as error:
        raise UserError(f"{file} is not JSON. Give what `fedwin.serve dry_run=true` printed.") from error
    if isinstance(values, dict) and isinstance(values.get("study"), list) and values["study"]:
        check_format(values.get("format"), 1, file)
        plans = [Plan.from_dict(each, file) for each in values["study"]]
        return plans, study_digest(plans)
    plan = Plan.from_dict(values, file)
    return [plan], plan.digest()
