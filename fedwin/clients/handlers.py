"""What a hospital does for each kind of request. The gate decides what of a handler's reply may leave.

A new kind needs a function here, in `HANDLERS`, its name in `protocol.ALL_KINDS`, and words in
`plain_words.py`.
"""

import math
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fedwin import __version__
from fedwin.clients import evaluation, home, probing
from fedwin.clients.batches import rate_factors
from fedwin.clients.client import Client, Refusal
from fedwin.clients.folder import SiteState
from fedwin.clients.training import round_steps, train_round
from fedwin.data import Site, merge_classes
from fedwin.data.labels import are_grades
from fedwin.federation import protocol
from fedwin.federation.bank import joined_summary
from fedwin.federation.classes import classes_at, disagreement, scale_at, seems_renamed
from fedwin.federation.protocol import DataReport, Evaluation, Packet, Update
from fedwin.federation.rounds import SiteRound
from fedwin.federation.secure.cohort import AUTHORITY, certified_key, sign, verify
from fedwin.federation.secure.messages import Breach
from fedwin.federation.secure.names import Namer
from fedwin.federation.tensors import Tensors
from fedwin.methods import held_weights
from fedwin.models.running import logits_of
from fedwin.seeding import derive_seed
from fedwin.store.bundle.files import probe_tensors

Handler = Callable[[Client], Packet[Any]]


def describe(client: Client) -> Packet[DataReport]:
    """Tell each site's counts, and its class names or what stands in for them."""
    for source in client.sources:
        source.site.require_learnable()
    instead = in_place_of_names(client, client.sources[0].site)
    tells_scale = client.policy.summaries and not client.plan.data.label_range
    least = client.policy.min_images
    sites = {
        source.name: protocol.SiteFacts(
            classes=[] if instead else classes_at(source.site),
            train_images=len(source.train),
            validation_images=len(source.validation),
            synthetic=source.site.synthetic,
            label_scale=scale_at(source.site, source.train, least) if tells_scale else None,
        )
        for source in client.sources
    }
    return Packet(DataReport(nonce=client.request.nonce, version=__version__, sites=sites, **instead))


def in_place_of_names(client: Client, site: Site) -> dict[str, Any]:
    """Return the fields of the report that stand in for the site's class names, or none if these may leave.

    Folders may be named after patients. Their names leave only if the server has named them all, or proves
    that another site has each. Masks have only numbers, and most grades are a few small ones.
    """
    naming, store, run = client.request.naming, client.store, client.request.run
    if client.plan.classes or client.setup.simulated or site.synthetic or site.has_masks:
        return {}
    if client.plan.data.label_kind == "grades" and are_grades(site.classes):
        return {}

    def statement(key: str) -> bytes:
        return f"fedwin class names {run} {key}".encode()

    # Only under secure aggregation is every site sure to have a certificate.
    signed = client.plan.privacy.secure_aggregation and not client.setup.dry_run
    if (secret := store.read(f"naming/{run}")) is None:
        secret = secrets.token_bytes(32)
        store.write(f"naming/{run}", secret)  # so that a node may restart between two steps
    namer = Namer(secret, classes_at(site))
    if naming is None:
        signature = sign(store.signing_key(), statement(namer.key)) if signed else ""
        return {"key": protocol.NamingKey(key=namer.key, signature=signature)}
    peers = {name: offered.key for name, offered in naming.keys.items() if name != site.name}
    try:
        for name in peers if signed else ():
            key = certified_key(name, naming.certificates.get(name, ""), store.kit_file(AUTHORITY))
            verify(name, key, naming.keys[name].signature, statement(peers[name]))
    except Breach as error:
        raise Refusal("masking", f"{error}.") from error
    if naming.proofs is None:
        return {"tags": namer.tags(peers)}
    if (proven := namer.proven(peers, naming.proofs)) != namer.names:
        raise other_classes(client, naming.known or proven, [site])
    return {}


def other_classes(client: Client, classes: list[str], sites: list[Site] | None = None) -> Refusal:
    """Return the refusal whose text shows the site's names, and what would join them to `classes`."""
    names = merge_classes(map(classes_at, sites or [source.site for source in client.sources]))
    alone = client.setup.simulated is None
    return Refusal("classes", disagreement(client.plan.data, client.setup.name, names, classes, alone=alone))


def calibrate(client: Client) -> Packet[Update]:
    """Fit the site's own statistics to the first weights, and summarise its images."""
    client.load_site()
    _save_state(client, {})
    return Packet(Update(nonce=client.request.nonce), statistics=_summaries(client))


def _seeded_loop(client: Client, seed: int) -> float:
    return train_round(client.learner, client.sources, client.banks, client.request.round, seed)


def train(client: Client, loop: Callable[[Client, int], float] = _seeded_loop) -> Packet[Update]:
    """Train a round, and save the site's state. `loop` takes the steps from a seed, and returns the loss."""
    request, learner = client.request, client.learner
    client.load_site()
    seed = derive_seed(client.plan.seed, client.setup.name, request.round)
    factors = rate_factors(client.plan, request.round, len(round_steps(learner, client.sources, seed)))
    site = SiteRound(
        weights=client.weights,
        terms=client.terms,
        train=client.plan.train,
        rates=[client.plan.train.lr * factor for factor in factors],
        memory=lambda: client.state.memory if request.state_round else {},
        validation_loss=partial(_validation_loss, client),
    )
    learner.method.receive(learner.model, site)
    loss = loop(client, seed)
    extras = learner.method.contribute(learner.model, site)
    _save_state(client, extras.memory)
    update = Update(
        nonce=request.nonce,
        train_loss=loss if client.train_images >= client.policy.min_images and math.isfinite(loss) else None,
        validation_loss=extras.validation_loss,
    )
    weights = {
        name: tensor
        for name, tensor in learner.shared().items()
        if not (name in learner.roles.frozen and tensor.equal(client.weights[name]))
    }
    return Packet(update, weights, _summaries(client), extras.terms)


def _save_state(client: Client, memory: Tensors) -> None:
    if client.learner.roles.local or memory:
        request, state = client.request, SiteState(client.learner.own(), memory)
        client.store.save_state(request.run, request.round, state, request.keep)


def _summaries(client: Client) -> Tensors:
    """Return each site's summary, in the site view, of at least `min_images` unaugmented training images."""
    learner, summaries = client.learner, {}
    for domain, source in enumerate(client.sources):
        if learner.widths and len(source.train) >= client.policy.min_images:
            learner.turn_to(domain)
            layers = learner.method.summary(learner.model, client.batches(source, client.sample(source)))
            summaries[source.name] = joined_summary(learner.model, layers, client.plan.method.bank)
    return summaries


def _validation_loss(client: Client) -> float | None:
    source, learner = client.sources[0], client.learner
    if len(client.sources) > 1 or len(source.validation) < client.policy.min_images:
        return None
    targets = source.targets(learner.task)[source.validation]
    collect = partial(learner.task.collect, targets=targets, thorough=False)
    logits = logits_of(
        learner.method.site_view(learner.model), client.batches(source, source.validation)(), collect
    )
    if not np.isfinite(logits).all() or learner.task.known(targets).sum() < client.policy.min_images:
        return None
    return learner.task.mean_loss(logits, targets)


def score(client: Client) -> Packet[Evaluation]:
    """Score the final model. An unseen site keeps it, scores it or both, as its policy's roles say."""
    at_a_node = client.request.unseen and not client.setup.simulated  # a simulation has one bundle for all
    if at_a_node and "predict" in client.policy.roles:
        keep_bundle(client)
    if client.request.unseen and "evaluate" not in client.policy.roles:
        nothing = {client.setup.name: protocol.SiteEvaluation()}
        return Packet(Evaluation(nonce=client.request.nonce, sites=nothing))
    if at_a_node and seems_renamed(classes_at(client.sources[0].site), client.plan.classes):
        raise other_classes(client, client.plan.classes)
    return evaluation.score(client)


def keep_bundle(client: Client) -> None:
    """Keep the model that the site is asked to score, if it has a folder."""
    if client.setup.folder is not None:
        client.learner.load(client.weights)  # which checks that they fit
        weights = client.weights | held_weights(client.learner.model, client.learner.method)
        if protocol.PROBES in client.terms:
            weights |= probe_tensors(client.terms[protocol.PROBES], probing.backbone_weights(client))
        home.store_bundle(client, weights, client.banks.get(client.setup.name))


HANDLERS: dict[str, Handler] = {
    protocol.DESCRIBE: describe,
    protocol.CALIBRATE: calibrate,
    protocol.TRAIN: train,
    protocol.VALIDATE: evaluation.validate,
    protocol.BACKBONE: probing.receive_backbone,
    protocol.SUMS: probing.sums,
    protocol.EPISODE: probing.episode,
    protocol.TUNE: evaluation.tune,
    protocol.SCORE: score,
    protocol.BUNDLE: home.receive,
}
