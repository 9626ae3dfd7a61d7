"""Scoring a model at a hospital. Per-image scores stay in its folder; only aggregates are returned.

A training hospital scores its validation images in both views. An unseen one scores all its images
in the unseen view, as the bundle would.
"""

import hashlib
import hmac
import secrets
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from fedwin.analysis.evidence import evidence_of
from fedwin.clients.client import Client
from fedwin.clients.home import keep_scores
from fedwin.clients.probing import network_batches, with_probes
from fedwin.clients.sources import Source
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.protocol import Evaluation, Packet, SiteEvaluation
from fedwin.models.running import logits_of
from fedwin.nn import record_conditioning
from fedwin.store.bundle.files import SITE_MODEL, dump_site_model, run_of
from fedwin.store.image_scores import image_scores_text, scores_name, site_columns
from fedwin.tasks import Decision, scores
from fedwin.tasks.evidence import Evidence

SECRET = "resampling.key"  # in the site's folder


def validate(ins: Client) -> Packet[Evaluation]:
    """Each site's headline score and loss, in both views."""
    task, least, sites = ins.learner.task, ins.policy.min_images, {}
    for source, rows, views in _outputs(ins, thorough=False):
        targets = source.targets(task)[rows]
        found = {view: task.score(outputs, targets, min_images=least) for view, outputs in views.items()}
        sites[source.name] = SiteEvaluation(site=found.get("site"), unseen=found["unseen"])
    return _reply(ins, sites)


def tune(ins: Client) -> Packet[Evaluation]:
    """Curves over candidate decisions, from each site that has enough images."""
    task, least, sites = ins.learner.task, ins.policy.min_images, {}
    ins.learner.load(ins.weights)
    for source, rows in _turns(ins):
        logits = _logits(ins, source, rows, unseen=True, thorough=False)
        logits, targets = task.scorable(logits, source.targets(task)[rows], least)
        tuning = task.tuning(logits, targets) if len(targets) >= least else None
        sites[source.name] = SiteEvaluation(tuning=tuning)
    return _reply(ins, sites)


def score(ins: Client) -> Packet[Evaluation]:
    """Every metric of the final model. A site's own view is also scored by patient, and kept by image."""
    learner, request, sites = ins.learner, ins.request, {}
    task, decision, own_weights = learner.task, request.decision or Decision(), _own_weights(ins)
    own_view = "unseen" if request.unseen else "site"
    for source, rows, views in _outputs(ins, thorough=True):
        targets, columns = source.targets(task)[rows], site_columns(source.site, rows)
        text = image_scores_text(columns, task.file_columns(views[own_view], decision))
        ins.store.write(scores_name(ins.setup.name, source.name), text.encode(errors="surrogateescape"))
        keep_scores(ins, text)
        tables = {
            view: task.table(outputs, targets, decision, columns if view == own_view else {})
            for view, outputs in views.items()
        }
        found = {view: scores.score(tables[view], task.metric, ins.policy.min_images) for view in tables}
        sites[source.name] = SiteEvaluation(
            site=found.get("site"),
            unseen=found["unseen"],
            unknown_images=int((~task.known(targets)).sum()),
            own_weight=own_weights.get(source.name, {}),
            evidence=_evidence(ins, source, tables[own_view]) if request.evidence else None,
        )
    if learner.roles.local and not request.unseen:
        _keep_site_model(ins)
    return _reply(ins, sites)


def _evidence(ins: Client, source: Source, table: scores.ScoreTable) -> Evidence:
    return evidence_of(
        table,
        ins.learner.task.metric,
        least=ins.policy.min_images,
        secret=_secret(ins).hex(),
        pairing=pairing_of(ins, source.fingerprint),
        columns=[column for column in ins.request.group_by if column in ins.policy.group_by],
    )


def _secret(ins: Client) -> bytes:
    """Return what draws the site's resamples. It never changes, so asking again tells nothing new."""
    if (secret := ins.store.read(SECRET)) is None:
        secret = secrets.token_bytes(32)
        ins.store.write(SECRET, secret)
    if len(secret) != 32:
        raise UserError(f"The site's {SECRET} is damaged. Put back a copy, or delete it between studies.")
    return secret


def pairing_of(ins: Client, fingerprint: str) -> str:
    """Return a mark of the site's data and secret, against which nobody else can try a guess."""
    return hmac.new(_secret(ins), fingerprint.encode(), hashlib.sha256).hexdigest()[:32]


def _keep_site_model(ins: Client) -> None:
    """A node serves run after run, and an earlier run's bundle may still be in use."""
    request, earlier = ins.request, ins.store.read(SITE_MODEL)
    if earlier and (run := run_of(earlier)) not in (None, request.run):
        ins.store.write(f"models/{run}/{SITE_MODEL}", earlier)
    names = [source.name for source in ins.sources]
    ins.store.write(
        SITE_MODEL, dump_site_model(request.run, request.round, names, ins.weights, ins.learner.own())
    )


def _turns(ins: Client) -> Iterator[tuple[Source, np.ndarray]]:
    """Turn the model to each of the client's sites, and give the rows to score there."""
    for domain, source in enumerate(ins.sources):
        ins.learner.turn_to(domain, ins.learner.split_bank(ins.banks.get(source.name)))
        yield source, np.arange(len(source.images)) if ins.request.unseen else source.validation


def _outputs(ins: Client, thorough: bool) -> list[tuple[Source, np.ndarray, dict[str, np.ndarray]]]:
    """Each site, its rows and, for each view in which it is scored, what `Task.collect` gives."""
    learner, logits = ins.learner, partial(_logits, ins, thorough=thorough)
    learner.load(ins.weights)
    found = [(source, rows, {"unseen": logits(source, rows, unseen=True)}) for source, rows in _turns(ins)]
    if not ins.request.unseen:
        views_differ = bool(learner.roles.local) or not learner.method.single_image
        if learner.roles.local:
            ins.load_site()
        for (*_, views), (source, rows) in zip(found, _turns(ins), strict=True):
            views["site"] = logits(source, rows, unseen=False) if views_differ else views["unseen"]
    return found


def _logits(ins: Client, source: Source, rows: np.ndarray, *, unseen: bool, thorough: bool) -> np.ndarray:
    """The network's outputs in one of its views, with the probes' if the request brings them."""
    learner, method, probed = ins.learner, ins.learner.method, protocol.PROBES in ins.terms
    collect = partial(learner.task.collect, targets=source.targets(learner.task)[rows], thorough=thorough)
    if not len(rows):
        return collect([])
    if probed and not ins.plan.has_network:
        return with_probes(ins, source, rows, None)
    batches = partial(network_batches, ins, source, rows) if probed else ins.batches(source, rows)
    model = method.unseen_view(learner.model, batches) if unseen else method.site_view(learner.model)
    logits = logits_of(model, batches(), collect)
    if not np.isfinite(logits).all():
        raise UserError("The model's outputs are not finite: training diverged. Lower train.lr.")
    return with_probes(ins, source, rows, logits) if probed else logits


@torch.no_grad()
def _own_weights(ins: Client) -> dict[str, dict[str, float]]:
    """DCN's weight on the image's own moments, by site and layer (the DCN paper's Fig. 4)."""
    learner, weights = ins.learner, {}
    learner.load(ins.weights)
    for source, rows in _turns(ins):
        if source.name in ins.banks and len(rows) >= ins.policy.min_images:
            count = max(ins.plan.train.summary_images, ins.policy.min_images)
            sample = rows[:: max(len(rows) // count, 1)]
            batches, totals = ins.batches(source, sample), dict[str, float]()
            model = learner.method.unseen_view(learner.model, batches)
            for batch in batches():
                with record_conditioning(model) as seen:
                    model(batch)
                for name, own in seen.items():
                    totals[name] = totals.get(name, 0) + own.weight.mean(1).sum().item() / len(sample)
            weights[source.name] = totals
    return weights


def _reply(ins: Client, sites: dict[str, SiteEvaluation]) -> Packet[Evaluation]:
    return Packet(Evaluation(nonce=ins.request.nonce, sites=sites))
