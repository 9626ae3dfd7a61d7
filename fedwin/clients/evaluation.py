"""Scoring a model at a hospital. Per-image scores stay in its folder; only aggregates are returned.

A training hospital scores its validation images in both views. An unseen one scores all its images
in the unseen view, as the bundle would.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from fedwin.clients.job import Job
from fedwin.clients.sources import Source
from fedwin.errors import UserError
from fedwin.federation.protocol import Evaluation, Packet, SiteEvaluation
from fedwin.models.running import logits_of
from fedwin.nn import record_conditioning
from fedwin.store.bundle.familiarity import log_spread, outputs_of
from fedwin.store.bundle.site_model import SITE_MODEL, dump_site_model, run_of
from fedwin.store.image_scores import image_scores_text, scores_name
from fedwin.tasks import Decision, Scores


@dataclass
class _Outputs:
    source: Source
    rows: np.ndarray
    unseen: np.ndarray  # as `Task.collect` gives them
    site: np.ndarray | None = None


def validate(job: Job) -> Packet[Evaluation]:
    return _reply(job, {out.source.name: _both_views(job, out, None) for out in _outputs(job, False)})


def tune(job: Job) -> Packet[Evaluation]:
    """Curves over candidate decisions, and the spread of distances from the bank."""
    learner, sites = job.learner, {}
    learner.load(job.weights)
    for source, rows in _turns(job):
        task, least, tuning = learner.task, job.setup.min_images, None
        targets = source.targets(task)[rows]
        if task.known(task.reportable(targets, least)).sum() >= least:
            batches = job.batches(source, rows)
            model = learner.method.unseen_view(learner.model, batches)
            logits, distances = outputs_of(
                model, batches(), partial(task.collect, targets=targets, thorough=False)
            )
            tuning = task.tuning(*task.scorable(_finite(logits), targets, least))
            tuning = replace(tuning, log_distance=[] if distances is None else log_spread(distances))
        sites[source.name] = SiteEvaluation(tuning=tuning)
    return _reply(job, sites)


def score(job: Job) -> Packet[Evaluation]:
    learner, request, sites = job.learner, job.request, {}
    decision = request.decision or Decision()
    own_weights = _own_weights(job)
    for out in _outputs(job, True):
        name = out.source.name
        columns = learner.task.columns(out.unseen if out.site is None else out.site, decision)
        text = image_scores_text(out.source.site, out.rows, columns)
        job.store.write(scores_name(job.setup.name, name), text.encode(errors="surrogateescape"))
        unknown = int((~learner.task.known(out.source.targets(learner.task))[out.rows]).sum())
        more = {"unknown_images": unknown, "own_weight": own_weights.get(name, {})}
        sites[name] = _both_views(job, out, decision).model_copy(update=more)
    if learner.roles.local and not request.unseen:
        _keep_site_model(job)
    return _reply(job, sites)


def _keep_site_model(job: Job) -> None:
    """A node serves run after run, and an earlier run's bundle may still be in use."""
    request, earlier = job.request, job.store.read(SITE_MODEL)
    if earlier and (run := run_of(earlier)) not in (None, request.run):
        job.store.write(f"models/{run}/{SITE_MODEL}", earlier)
    names = [source.name for source in job.sources]
    job.store.write(
        SITE_MODEL, dump_site_model(request.run, request.round, names, job.weights, job.learner.own())
    )


def _rows(job: Job, source: Source) -> np.ndarray:
    return np.arange(len(source.images)) if job.request.unseen else source.validation


def _turns(job: Job) -> Iterator[tuple[Source, np.ndarray]]:
    """Turn the model to each of the client's sites, and give the rows to score there."""
    for domain, source in enumerate(job.sources):
        job.learner.turn_to(domain, job.learner.split_bank(job.banks.get(source.name)))
        yield source, _rows(job, source)


def _outputs(job: Job, thorough: bool) -> list[_Outputs]:
    learner, method = job.learner, job.learner.method

    def logits(source: Source, rows: np.ndarray, unseen: bool) -> np.ndarray:
        collect = partial(learner.task.collect, targets=source.targets(learner.task)[rows], thorough=thorough)
        if not len(rows):
            return collect([])
        batches = job.batches(source, rows)
        model = method.unseen_view(learner.model, batches) if unseen else method.site_view(learner.model)
        return _finite(logits_of(model, batches(), collect))

    learner.load(job.weights)
    outputs = [_Outputs(source, rows, logits(source, rows, True)) for source, rows in _turns(job)]
    if not job.request.unseen:
        views_differ = bool(learner.roles.local) or not method.single_image
        if learner.roles.local:
            job.load_site()
        for out, (source, rows) in zip(outputs, _turns(job), strict=True):
            out.site = logits(source, rows, False) if views_differ else out.unseen
    return outputs


def _finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise UserError("The model's outputs are not finite: training diverged. Lower train.lr.")
    return logits


def _both_views(job: Job, out: _Outputs, decision: Decision | None) -> SiteEvaluation:
    task, least = job.learner.task, job.setup.min_images

    def scores(outputs: np.ndarray) -> Scores:
        outputs, targets = task.scorable(outputs, out.source.targets(task)[out.rows], least)
        if len(targets) < least:
            return Scores(images=len(targets), reason="too few images")
        return task.score(outputs, targets, decision)

    return SiteEvaluation(unseen=scores(out.unseen), site=None if out.site is None else scores(out.site))


@torch.no_grad()
def _own_weights(job: Job) -> dict[str, dict[str, float]]:
    """DCN's weight on the image's own moments, by site and layer (the DCN paper's Fig. 4)."""
    learner, weights = job.learner, {}
    learner.load(job.weights)
    for source, rows in _turns(job):
        if source.name in job.banks and len(rows) >= job.setup.min_images:
            count = max(job.plan.train.summary_images, job.setup.min_images)
            sample = rows[:: max(len(rows) // count, 1)]
            batches, totals = job.batches(source, sample), dict.fromkeys(learner.widths, 0.0)
            model = learner.method.unseen_view(learner.model, batches)
            for batch in batches():
                with record_conditioning(model) as seen:
                    model(batch)
                for name in totals:
                    totals[name] += seen[name].weight.mean(1).sum().item() / len(sample)
            weights[source.name] = totals
    return weights


def _reply(job: Job, sites: dict[str, SiteEvaluation]) -> Packet[Evaluation]:
    return Packet(Evaluation(nonce=job.request.nonce, sites=sites))
