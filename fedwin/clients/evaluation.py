"""Scoring a model at a hospital. Per-image scores stay in its folder; only aggregates are returned.

A training hospital scores its validation images in both views. An unseen one scores all its images
in the unseen view, as the bundle would.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from fedwin.analysis.patients import with_patient_score
from fedwin.clients.client import Client
from fedwin.clients.probing import network_batches, with_probes
from fedwin.clients.sources import Source
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.protocol import Evaluation, Packet, SiteEvaluation
from fedwin.models.running import logits_of
from fedwin.nn import record_conditioning
from fedwin.store.bundle.files import SITE_MODEL, dump_site_model, run_of
from fedwin.store.image_scores import image_scores_text, parse_image_scores, scores_name
from fedwin.tasks import Decision, Scores


@dataclass
class _Outputs:
    source: Source
    rows: np.ndarray
    unseen: np.ndarray  # as `Task.collect` gives them
    site: np.ndarray | None = None


def validate(ins: Client) -> Packet[Evaluation]:
    return _reply(ins, {out.source.name: _both_views(ins, out, None) for out in _outputs(ins, False)})


def tune(ins: Client) -> Packet[Evaluation]:
    """Curves over candidate decisions."""
    task, least, sites = ins.learner.task, ins.setup.min_images, {}
    ins.learner.load(ins.weights)
    for source, rows in _turns(ins):
        targets, tuning = source.targets(task)[rows], None
        if task.known(task.reportable(targets, least)).sum() >= least:
            logits = _logits(ins, source, rows, unseen=True, thorough=False)
            tuning = task.tuning(*task.scorable(logits, targets, least))
        sites[source.name] = SiteEvaluation(tuning=tuning)
    return _reply(ins, sites)


def score(ins: Client) -> Packet[Evaluation]:
    learner, request, sites = ins.learner, ins.request, {}
    decision = request.decision or Decision()
    own_weights = _own_weights(ins)
    for out in _outputs(ins, True):
        name = out.source.name
        columns = learner.task.columns(out.unseen if out.site is None else out.site, decision)
        text = image_scores_text(out.source.site, out.rows, columns)
        ins.store.write(scores_name(ins.setup.name, name), text.encode(errors="surrogateescape"))
        unknown = int((~learner.task.known(out.source.targets(learner.task))[out.rows]).sum())
        more = {"unknown_images": unknown, "own_weight": own_weights.get(name, {})}
        views, view = _both_views(ins, out, decision), "unseen" if out.site is None else "site"
        if (stated := getattr(views, view)).score is not None:
            per_image = parse_image_scores(text, learner.task, least := ins.setup.min_images, name)
            more[view] = with_patient_score(stated, per_image, learner.task.metric, least)
        sites[name] = views.model_copy(update=more)
    if learner.roles.local and not request.unseen:
        _keep_site_model(ins)
    return _reply(ins, sites)


def _keep_site_model(ins: Client) -> None:
    """A node serves run after run, and an earlier run's bundle may still be in use."""
    request, earlier = ins.request, ins.store.read(SITE_MODEL)
    if earlier and (run := run_of(earlier)) not in (None, request.run):
        ins.store.write(f"models/{run}/{SITE_MODEL}", earlier)
    names = [source.name for source in ins.sources]
    ins.store.write(
        SITE_MODEL, dump_site_model(request.run, request.round, names, ins.weights, ins.learner.own())
    )


def _rows(ins: Client, source: Source) -> np.ndarray:
    return np.arange(len(source.images)) if ins.request.unseen else source.validation


def _turns(ins: Client) -> Iterator[tuple[Source, np.ndarray]]:
    """Turn the model to each of the client's sites, and give the rows to score there."""
    for domain, source in enumerate(ins.sources):
        ins.learner.turn_to(domain, ins.learner.split_bank(ins.banks.get(source.name)))
        yield source, _rows(ins, source)


def _outputs(ins: Client, thorough: bool) -> list[_Outputs]:
    learner, logits = ins.learner, partial(_logits, ins, thorough=thorough)
    learner.load(ins.weights)
    outputs = [_Outputs(source, rows, logits(source, rows, unseen=True)) for source, rows in _turns(ins)]
    if not ins.request.unseen:
        views_differ = bool(learner.roles.local) or not learner.method.single_image
        if learner.roles.local:
            ins.load_site()
        for out, (source, rows) in zip(outputs, _turns(ins), strict=True):
            out.site = logits(source, rows, unseen=False) if views_differ else out.unseen
    return outputs


def _logits(ins: Client, source: Source, rows: np.ndarray, *, unseen: bool, thorough: bool) -> np.ndarray:
    """The network's in one of its views, with the probes' if the request brings them."""
    learner, method, probed = ins.learner, ins.learner.method, protocol.PROBES in ins.terms
    collect = partial(learner.task.collect, targets=source.targets(learner.task)[rows], thorough=thorough)
    if not len(rows):
        return collect([])
    if probed and not ins.plan.has_network:
        return with_probes(ins, source, rows, None)
    batches = partial(network_batches, ins, source, rows) if probed else ins.batches(source, rows)
    model = method.unseen_view(learner.model, batches) if unseen else method.site_view(learner.model)
    logits = _finite(logits_of(model, batches(), collect))
    return with_probes(ins, source, rows, logits) if probed else logits


def _finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise UserError("The model's outputs are not finite: training diverged. Lower train.lr.")
    return logits


def _both_views(ins: Client, out: _Outputs, decision: Decision | None) -> SiteEvaluation:
    task, least = ins.learner.task, ins.setup.min_images

    def scores(outputs: np.ndarray) -> Scores:
        outputs, targets = task.scorable(outputs, out.source.targets(task)[out.rows], least)
        if len(targets) < least:
            return Scores(images=len(targets), reason="too few images")
        return task.disclosed(task.score(outputs, targets, decision), targets, least)

    return SiteEvaluation(unseen=scores(out.unseen), site=None if out.site is None else scores(out.site))


@torch.no_grad()
def _own_weights(ins: Client) -> dict[str, dict[str, float]]:
    """DCN's weight on the image's own moments, by site and layer (the DCN paper's Fig. 4)."""
    learner, weights = ins.learner, {}
    learner.load(ins.weights)
    for source, rows in _turns(ins):
        if source.name in ins.banks and len(rows) >= ins.setup.min_images:
            count = max(ins.plan.train.summary_images, ins.setup.min_images)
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
