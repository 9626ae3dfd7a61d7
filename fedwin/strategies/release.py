"""The end of a run: fix the model and its decision, write the bundle, and have every site score it."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from flwr.serverapp import Grid

from fedwin.federation import protocol
from fedwin.federation.protocol import SiteEvaluation, pack_terms
from fedwin.federation.tensors import Tensors
from fedwin.methods import held_weights
from fedwin.probes.backbone import fetch_weights
from fedwin.store.bundle.files import probe_tensors, record_run, save_bundle
from fedwin.store.bundle.metadata import ProbesRecord
from fedwin.store.summary import site_entry, summary_of
from fedwin.strategies.attendance import Attendance
from fedwin.strategies.exchange import send
from fedwin.strategies.fedwin import FedWinStrategy
from fedwin.strategies.probing import fit_probes, hand_over
from fedwin.tasks import Decision, Tuning, decide
from fedwin.words import counted


def release_model(
    grid: Grid,
    strategy: FedWinStrategy,
    attendance: Attendance,
    bundle: Path,
    unseen_sites: Callable[[], list[str]],
    kept_total: Path | None = None,
) -> dict[str, Any]:
    """Fix the model from the training sites alone, have it scored, and give the run's summary.

    An unseen site hears of the model only once it is fixed. `kept_total` is as for `fit_probes`.
    """
    best, plan, clients = strategy.state.best, strategy.plan, [*strategy.roster.clients]
    attendance.gather(grid, clients, strategy.config.min_sites, patient=True)
    decision, probes, record = _decided(grid, strategy, kept_total)
    weights = best.weights | held_weights(strategy.model, strategy.method)
    if probes:
        weights |= probe_tensors(probes, safetensors.torch.load(fetch_weights(plan.probe)))
    bank = strategy.method.banks(best).without(None)
    save_bundle(bundle, plan, weights, bank, decision)

    unseen = unseen_sites()
    attendance.gather(grid, unseen, 0, patient=True)
    scored = score_at(grid, strategy, [*clients, *unseen], decision, probes, final=True)
    sites = {name: _training_entry(strategy, name, scored.get(name)) for name in strategy.state.sites}
    sites |= {name: unseen_entry(strategy, name, scored.get(name)) for name in unseen}
    summary = summary_of(plan, strategy.state, decision, sites, record)
    record_run(bundle, plan, summary)
    return summary


def score_at(
    grid: Grid,
    strategy: FedWinStrategy,
    clients: list[str],
    decision: Decision,
    probes: Tensors,
    *,
    final: bool = False,
) -> dict[str, SiteEvaluation]:
    """Send the finished model to these clients, and give their sites' scores."""
    best, terms = strategy.state.best, pack_terms({protocol.PROBES: probes})
    if probes:
        hand_over(grid, strategy, [client for client in clients if client not in strategy.roster.clients])
    arrays = strategy.packed(best)
    requests = strategy.requests(
        grid, protocol.SCORE, best.round, best, arrays, clients=clients, decision=decision, terms=terms
    )
    return strategy.evaluations("Scoring", send(grid, requests, strategy.config.deadline), final=final)


def unseen_entry(strategy: FedWinStrategy, name: str, reply: SiteEvaluation | None) -> dict[str, Any]:
    site = reply or SiteEvaluation()
    entry = site_entry("unseen", site.unseen, unknown_images=site.unknown_images, own_weight=site.own_weight)
    if reply and not site.unseen:
        entry["reason"] = "its policy sends no score"
    if site.unknown_images:
        findings = strategy.plan.data.findings
        cause = "with no known finding" if findings else "of a class that no training site has"
        strategy.note(f"{name} has {counted(site.unknown_images, 'image')} {cause}: not scored.")
    return entry


def _decided(
    grid: Grid, strategy: FedWinStrategy, kept_total: Path | None
) -> tuple[Decision, Tensors, ProbesRecord | None]:
    """The decision, and any probes. Each part is calibrated alone, and the thresholds are the whole's."""
    plan = strategy.plan
    network = decide(_tunings(grid, strategy, {}), plan.classes) if plan.has_network else Decision()
    if not plan.probe.enabled or (fitted := fit_probes(grid, strategy, kept_total)) is None:
        return network, {}, None
    probes = fitted.probes.tensors()
    if fitted.record.network_share is not None:
        probes["network_temperature"] = torch.tensor(network.temperature)
        probes["network_share"] = torch.tensor(fitted.record.network_share)
    whole = decide([replace(tuning, loss=[]) for tuning in _tunings(grid, strategy, probes)], plan.classes)
    return replace(whole, unfamiliar_above=fitted.unfamiliar_above), probes, fitted.record


def _tunings(grid: Grid, strategy: FedWinStrategy, probes: Tensors) -> list[Tuning]:
    best, terms = strategy.state.best, pack_terms({protocol.PROBES: probes})
    requests = strategy.requests(grid, protocol.TUNE, best.round, best, strategy.packed(best), terms=terms)
    replies = send(grid, requests, strategy.config.deadline)
    tuned = strategy.evaluations("Choosing the threshold", replies, final=True)
    return [site.tuning for site in tuned.values() if site.tuning]


def _training_entry(strategy: FedWinStrategy, name: str, reply: SiteEvaluation | None) -> dict[str, Any]:
    site, facts = reply or SiteEvaluation(), strategy.state.sites
    more = {
        "train_images": facts[name]["train_images"],
        "unseen_view": asdict(site.unseen) if site.unseen else None,
        "own_weight": site.own_weight,
    }
    if strategy.plan.privacy.epsilon is not None:
        # A site that does not say what it has spent may have spent it all.
        spent = asdict(site.spent) if site.spent else {"epsilon": strategy.plan.privacy.epsilon}
        told = {key: value for key, value in spent.items() if value is not None}
        more["privacy"] = {"unit": facts[name].get("unit") or "image", **told}
    return site_entry("train", site.site, **more)
