"""What would leave a site: one request of each kind through its real gate, with no server."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from flwr.app import Context, Message, RecordDict

from fedwin.clients.app import app as client_app
from fedwin.clients.audit import read_audit
from fedwin.clients.disclosure import check_settings
from fedwin.clients.folder import BUDGET, LEDGER, ContextFolder, SiteFolder
from fedwin.clients.policy import POLICY
from fedwin.configs.command_schema import NodeConfig, ServeConfig
from fedwin.configs.plan import Plan
from fedwin.configs.resume import compose_run
from fedwin.data import merge_classes, open_site
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.bank import Bank, layer_widths
from fedwin.federation.protocol import Naming, Request, Update, decode, encode, pack, pack_terms
from fedwin.federation.rounds import RuleState
from fedwin.federation.secure.messages import SAFE_SITES, Masking
from fedwin.federation.tensors import Tensors
from fedwin.files import read_file
from fedwin.methods import build_method, build_model, shared_weights
from fedwin.probes.model import layout_of
from fedwin.probes.sums import sums_of
from fedwin.runtime.grpc.flower import local_message
from fedwin.workflows.node import open_node
from fedwin.workflows.rehearsal import rehearse
from fedwin.workflows.rehearsed_names import rehearse_describing


@dataclass(frozen=True)
class DryRun:
    settings_hash: str
    training: list[dict[str, Any]]  # what the audit log would gain at a training site
    unseen: list[dict[str, Any]]  # and at an unseen one
    joins_pairs: bool  # whether the site would add to a secure sum of only two


def dry_run(config: NodeConfig) -> DryRun:
    """The site trains for a round on its real images, in memory. Its folder stays as it is."""
    kit, setup, policy = open_node(config)
    plan = _read_settings(config)
    check_settings(plan, policy, trains="train" in policy.roles)
    labelled = {"train", "evaluate"} & set(policy.roles)
    own = open_site(plan.site_data(config.data), kit.name).classes if labelled else []
    classes = merge_classes([own, [plan.data.positive_class] if plan.data.positive_class else []])
    plan = Plan.of(plan, classes + ["another class", "a third class"][: max(2 - len(classes), 0)])
    method = build_method(plan.method)
    model, banks = build_model(plan, method), Tensors()
    state = RuleState(weights=shared_weights(model, method))
    arrays, terms = pack(state.weights), pack_terms(method.broadcast(state, model))

    context = Context(0, 0, replace(setup, folder=None, dry_run=True).node_config(), RecordDict(), {})
    store = ContextFolder(context)
    for name in (POLICY, LEDGER, BUDGET):
        if content := SiteFolder(kit.folder).read(name):
            store.write(name, content)

    def ask(
        kind: str, number: int, unseen: bool = False, statistics: Tensors | None = None, **more: Any
    ) -> Message:
        run = str(int(unseen)) * 16
        request = Request(nonce="dry run", run=run, round=number, plan=plan.to_json(), unseen=unseen, **more)
        return client_app(local_message(encode(request, arrays, statistics or banks, terms), kind), context)

    def work(kind: str, number: int, state_round: int | None = None) -> None:
        states = {} if state_round is None else {kit.name: state_round}

        def step(name: str, masking: Masking) -> Message:
            return ask(
                name, number, state_round=state_round, masking=masking.model_copy(update={"states": states})
            )

        if plan.privacy.secure_aggregation:
            rehearse(
                step,
                kind,
                ("0" * 16, number, plan),
                kit.name,
                max(policy.min_summed_sites, SAFE_SITES),
                store,
            )
        else:
            ask(kind, number, state_round=state_round)

    def describe(naming: Naming | None) -> Message:
        request = Request(nonce="dry run", run="0" * 16, round=0, plan=Plan.of(plan).to_json(), naming=naming)
        return client_app(local_message(encode(request), protocol.DESCRIBE), context)

    if "train" in policy.roles and rehearse_describing(describe, kit.name, own).has_content():
        if plan.has_network:
            if plan.privacy.secure_aggregation and layer_widths(model):
                work(protocol.CALIBRATE, 0)
            elif (calibrated := ask(protocol.CALIBRATE, 0)).has_content():
                # The site's own summary stands in for the others'.
                bank = Bank(decode(calibrated.content, Update).statistics, plan.method.bank).without(None)
                banks = {} if bank is None else {kit.name: bank}
            work(protocol.TRAIN, 1, state_round=0)
            ask(protocol.VALIDATE, 1, state_round=1)
        if plan.probe.enabled:
            ask(protocol.BACKBONE, 1)
            work(protocol.SUMS, 1)
            total, probes = {protocol.TOTAL: _invented_total(plan)}, len(layout_of(plan).widths)
            for shares in ([], [1 / probes] * probes):
                ask(protocol.EPISODE, 1, statistics=total, shares=shares)
        for kind in (protocol.TUNE, protocol.SCORE):
            ask(kind, 1, state_round=1)
    count = len(read_audit(store))
    if {"evaluate", "predict"} & set(policy.roles):
        for kind in (protocol.BACKBONE, protocol.SCORE) if plan.probe.enabled else (protocol.SCORE,):
            ask(kind, 1, unseen=True)
    entries = read_audit(store)
    joins_pairs = bool(count) and plan.privacy.secure_aggregation and policy.min_summed_sites < SAFE_SITES
    return DryRun(plan.digest(), entries[:count], entries[count:], joins_pairs)


def _invented_total(plan: Plan) -> torch.Tensor:
    """Sums of random features, which stand in for the other sites'."""
    layout = layout_of(plan)
    groups = torch.eye(layout.groups, dtype=torch.float64).repeat(2, 1)
    return layout.flat(sums_of([(torch.randn(len(groups), sum(layout.widths)), groups)], layout))


def _read_settings(config: NodeConfig) -> Plan:
    """Those in the file `settings`, or else those that a server has by default for such images."""
    if (file := config.settings) is None:
        keys = {"method": "fedwin"} if config.data.is_synthetic else {}
        return Plan.of(compose_run(ServeConfig, {"dry_run": True, **keys}))
    content = read_file(Path(file).expanduser())
    try:
        values = json.loads(content)
    except ValueError as error:
        raise UserError(f"{file} is not JSON. Give what `fedwin.serve dry_run=true` printed.") from error
    return Plan.from_dict(values, file)
