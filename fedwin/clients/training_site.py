"""What a training hospital does: describe its data, calibrate, train, and summarise."""

import math
from functools import partial

import numpy as np

from fedwin import __version__
from fedwin.clients.job import Job
from fedwin.clients.state import SiteState, prune_states
from fedwin.clients.training import rate_factor, train_round
from fedwin.data import merge_classes
from fedwin.federation.bank import joined_summary
from fedwin.federation.protocol import Description, Packet, SiteFacts, Update
from fedwin.federation.rounds import SiteRound
from fedwin.federation.tensors import Tensors
from fedwin.models.running import logits_of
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
    _save_state(job, {})
    return Packet(Update(nonce=job.request.nonce), statistics=_summaries(job))


def train(job: Job) -> Packet[Update]:
    request, learner = job.request, job.learner
    job.load_site()
    images = sum(len(source.train) for source in job.sources)
    site = SiteRound(
        weights=job.weights,
        terms=job.terms,
        train=job.plan.train,
        rates=_rates(job, images),
        memory=lambda: job.state.memory if request.state_round else {},
        validation_loss=partial(_validation_loss, job),
    )
    learner.method.receive(learner.model, site)
    seed = derive_seed(job.plan.seed, job.setup.name, request.round)
    loss = train_round(learner, job.sources, job.banks, request.round, seed)
    extras = learner.method.contribute(learner.model, site)
    _save_state(job, extras.memory)
    update = Update(
        nonce=request.nonce,
        train_loss=loss if images >= job.setup.min_images and math.isfinite(loss) else None,
        validation_loss=extras.validation_loss,
    )
    weights = {
        name: tensor
        for name, tensor in learner.shared().items()
        if not (name in learner.roles.frozen and tensor.equal(job.weights[name]))
    }
    return Packet(update, weights, _summaries(job), extras.terms)


def _rates(job: Job, images: int) -> list[float]:
    keys, done = job.plan.train, job.request.round - 1
    steps = keys.epochs * math.ceil(images / keys.batch_size)
    return [keys.lr * rate_factor(keys, (done + step / steps) / job.plan.rounds) for step in range(steps)]


def _save_state(job: Job, memory: Tensors) -> None:
    if job.learner.roles.local or memory:
        SiteState(job.request.run, job.request.round, job.learner.own(), memory).save(job.store)
        prune_states(job.store, job.request.run, [*job.request.keep, job.request.round])


def _summaries(job: Job) -> Tensors:
    """Each site's summary, in the site view, of at least `min_images` unaugmented training images."""
    learner, summaries = job.learner, {}
    for domain, source in enumerate(job.sources):
        if learner.widths and len(source.train) >= job.setup.min_images:
            learner.turn_to(domain)
            layers = learner.method.summary(learner.model, job.batches(source, job.sample(source)))
            summaries[source.name] = joined_summary(learner.model, layers, job.plan.method.bank)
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
