"""What a training hospital does: describe its data, calibrate, train, and summarise."""

import math
from functools import partial

import numpy as np

from fedwin import __version__
from fedwin.clients.batches import rate_factors
from fedwin.clients.instruction import Instruction
from fedwin.clients.naming import in_place_of_names
from fedwin.clients.private.budget import Budget
from fedwin.clients.private.training import train_privately
from fedwin.clients.state import SiteState, prune_states
from fedwin.clients.training import round_steps, train_round
from fedwin.federation.bank import joined_summary
from fedwin.federation.classes import classes_at
from fedwin.federation.protocol import DataReport, Packet, SiteFacts, Update
from fedwin.federation.rounds import SiteRound
from fedwin.federation.tensors import Tensors
from fedwin.models.running import logits_of
from fedwin.seeding import derive_seed


def describe(ins: Instruction) -> Packet[DataReport]:
    for source in ins.sources:
        source.site.require_learnable()
    instead = in_place_of_names(ins)
    sites = {
        source.name: SiteFacts(
            classes=[] if instead else classes_at(source.site),
            train_images=len(source.train),
            validation_images=len(source.validation),
            synthetic=source.site.synthetic,
        )
        for source in ins.sources
    }
    return Packet(DataReport(nonce=ins.request.nonce, version=__version__, sites=sites, **instead))


def calibrate(ins: Instruction) -> Packet[Update]:
    ins.load_site()
    _save_state(ins, {})
    return Packet(Update(nonce=ins.request.nonce), statistics=_summaries(ins))


def train(ins: Instruction) -> Packet[Update]:
    request, learner = ins.request, ins.learner
    ins.load_site()
    images = sum(len(source.train) for source in ins.sources)
    seed = derive_seed(ins.plan.seed, ins.setup.name, request.round)
    factors = rate_factors(ins.plan, request.round, len(round_steps(learner, ins.sources, seed)))
    site = SiteRound(
        weights=ins.weights,
        terms=ins.terms,
        train=ins.plan.train,
        rates=[ins.plan.train.lr * factor for factor in factors],
        memory=lambda: ins.state.memory if request.state_round else {},
        validation_loss=partial(_validation_loss, ins),
    )
    learner.method.receive(learner.model, site)
    if ins.plan.privacy.epsilon is None:
        loss = train_round(learner, ins.sources, ins.banks, request.round, seed)
    else:
        account, loss = Budget.load(ins.store).runs[request.run], math.nan
        train_privately(learner, ins.sources, account, request.round)
    extras = learner.method.contribute(learner.model, site)
    _save_state(ins, extras.memory)
    update = Update(
        nonce=request.nonce,
        train_loss=loss if images >= ins.setup.min_images and math.isfinite(loss) else None,
        validation_loss=extras.validation_loss,
    )
    weights = {
        name: tensor
        for name, tensor in learner.shared().items()
        if not (name in learner.roles.frozen and tensor.equal(ins.weights[name]))
    }
    return Packet(update, weights, _summaries(ins), extras.terms)


def _save_state(ins: Instruction, memory: Tensors) -> None:
    if ins.learner.roles.local or memory:
        state = SiteState(ins.request.run, ins.request.round, ins.learner.own(), memory)
        state.save(ins.store)
        prune_states(ins.store, ins.request.run, [*ins.request.keep, ins.request.round])


def _summaries(ins: Instruction) -> Tensors:
    """Each site's summary, in the site view, of at least `min_images` unaugmented training images."""
    learner, summaries = ins.learner, {}
    for domain, source in enumerate(ins.sources):
        if learner.widths and len(source.train) >= ins.setup.min_images:
            learner.turn_to(domain)
            layers = learner.method.summary(learner.model, ins.batches(source, ins.sample(source)))
            summaries[source.name] = joined_summary(learner.model, layers, ins.plan.method.bank)
    return summaries


def _validation_loss(ins: Instruction) -> float | None:
    source, learner = ins.sources[0], ins.learner
    if len(ins.sources) > 1 or len(source.validation) < ins.setup.min_images:
        return None
    targets = source.targets(learner.task)[source.validation]
    collect = partial(learner.task.collect, targets=targets, thorough=False)
    logits = logits_of(
        learner.method.site_view(learner.model), ins.batches(source, source.validation)(), collect
    )
    if not np.isfinite(logits).all() or learner.task.known(targets).sum() < ins.setup.min_images:
        return None
    return learner.task.mean_loss(logits, targets)
