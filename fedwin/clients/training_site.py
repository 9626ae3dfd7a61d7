"""What a training hospital does: describe its data, calibrate, train, and summarise."""

import math
from functools import partial

import numpy as np
import torch

from fedwin import __version__
from fedwin.clients.job import Job
from fedwin.clients.state import SiteState, prune_states
from fedwin.clients.training import train_round
from fedwin.data import merge_classes
from fedwin.federation.protocol import Description, Packet, SiteFacts, Update
from fedwin.federation.tensors import Tensors
from fedwin.models.running import logits_of
from fedwin.nn import conditioned_layers
from fedwin.seeding import derive_seed


def describe(job: Job) -> Packet[Description]:
    sites = {
        source.name: SiteFacts(
            classes=merge_classes([source.site.classes]),
            train_images=len(source.train),
            validation_images=len(source.validation),
            synthetic=source.site.synthetic,
        )
        for source in job.sources
    }
    return Packet(Description(nonce=job.request.nonce, version=__version__, sites=sites))


def calibrate(job: Job) -> Packet[Update]:
    job.load_site()
    _save_state(job)
    return Packet(Update(nonce=job.request.nonce), statistics=_summaries(job))


def train(job: Job) -> Packet[Update]:
    request, learner = job.request, job.learner
    job.load_site()
    seed = derive_seed(job.plan.seed, job.setup.name, request.round)
    loss = train_round(learner, job.sources, job.banks, request.round, seed)
    _save_state(job)
    enough = sum(len(source.train) for source in job.sources) >= job.setup.min_images
    update = Update(
        nonce=request.nonce,
        train_loss=loss if enough and math.isfinite(loss) else None,
        validation_loss=_validation_loss(job) if learner.method.weighs_by_gap else None,
    )
    return Packet(update, learner.shared(), _summaries(job))


def _save_state(job: Job) -> None:
    if job.learner.kept:
        SiteState(job.request.run, job.request.round, job.learner.own()).save(job.store)
        prune_states(job.store, job.request.run, [*job.request.keep, job.request.round])


def _summaries(job: Job) -> Tensors:
    """Each site's summary, in the site view, of at least `min_images` unaugmented training images."""
    learner, summaries = job.learner, {}
    for domain, source in enumerate(job.sources):
        if learner.widths and len(source.train) >= job.setup.min_images:
            learner.turn_to(domain)
            layers = learner.method.summary(learner.model, job.batches(source, job.sample(source)))
            summary = torch.cat([layers[name] for name in learner.widths], dim=1)
            if job.plan.method.bank == "per_site":
                norms = [layer.site.current for layer in conditioned_layers(learner.model).values()]
                affine = torch.cat([torch.stack([norm.weight, norm.bias]) for norm in norms], dim=1)
                summary = torch.cat([summary, affine.detach()])
            summaries[source.name] = summary.float().cpu()
    return summaries


def _validation_loss(job: Job) -> float | None:
    source, learner = job.sources[0], job.learner
    if len(job.sources) > 1 or len(source.validation) < job.setup.min_images:
        return None
    targets = source.targets(learner.task)[source.validation]
    collect = partial(learner.task.collect, targets=targets, thorough=False)
    logits = logits_of(
        learner.method.site_view(learner.model), job.batches(source, source.validation)(), collect
    )
    if not np.isfinite(logits).all() or learner.task.known(targets).sum() < job.setup.min_images:
        return None
    return learner.task.mean_loss(logits, targets)
