"""A hospital that trains alone. It does for itself what the server does for a federation.

Its weights, probes, temperature and threshold stay in its folder, as a bundle. Only scores leave.
"""

import copy
from dataclasses import replace
from typing import Any

import torch

from fedwin.clients import evaluation, handlers, home, probing
from fedwin.clients.client import Client, Refusal
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.protocol import Evaluation, Packet, Update
from fedwin.federation.tensors import Tensors
from fedwin.probes.episodes import Episode, best_scale, cut_off, mean_over, network_share, shares_of
from fedwin.probes.model import layout_of
from fedwin.probes.solving import solve
from fedwin.tasks import Decision, Tuning, decide

_AS_USUAL = (protocol.DESCRIBE, protocol.CALIBRATE, protocol.BACKBONE, protocol.BUNDLE)


def answer(client: Client) -> Packet[Any]:
    """Answer any request of a run whose sites train alone. The server's weights are never scored or kept."""
    if client.kind in _AS_USUAL:
        return Packet(handlers.HANDLERS[client.kind](client).header)
    own: dict[str, handlers.Handler] = {
        protocol.TRAIN: _train,
        protocol.VALIDATE: _validate,
        protocol.SCORE: _score,
    }
    if client.request.unseen or client.kind not in own:
        raise Refusal("settings", f"each site trains alone, so there is no common model for {client.kind}.")
    return own[client.kind](client)


def _train(client: Client) -> Packet[Update]:
    return Packet(handlers.train(client).header)


def _validate(client: Client) -> Packet[Evaluation]:
    return evaluation.validate(_with_own_weights(client))


def _score(client: Client) -> Packet[Evaluation]:
    """Fix the site's model as `Server.fix_model` does a federation's, keep its bundle, and score it."""
    if not client.request.state_round:
        raise UserError("The site trained in no round, so it has no model.")
    own = _with_own_weights(client)
    decision = decide(_tunings(own), own.plan.classes)
    if own.plan.probe.enabled:
        decision = _add_probes(own, decision)
    own = _asked(own, decision=decision)
    handlers.keep_bundle(own)
    scores = evaluation.score(own)
    home.describe_own_model(own)
    return scores


def _add_probes(own: Client, network: Decision) -> Decision:
    """Give `own` the probes of its training images, and return the decision of network and probes together.

    Its validation images weigh them, as no other site can play the unseen one.
    """
    name, layout = own.setup.name, layout_of(own.plan)
    own.policy = replace(own.policy, min_class_images=1)  # that limit is for sums that leave
    total = probing.sums(own).statistics[name]
    candidates = solve(layout.read(total), layout, None)
    if candidates.known.sum().item() < layout.fewest_known:
        return network

    def episodes(shares: list[float]) -> list[Episode]:
        asked = _asked(own, summed=[name], shares=shares)
        asked.sent_banks = {protocol.TOTAL: total}
        sites = probing.episode(asked, lambda *_: total).header.sites
        return [site.episode for site in sites.values() if site.episode]

    shares = shares_of(mean_over(episodes([]), "scores"), len(layout.widths))
    played, validated = episodes(shares.tolist()), evaluation.validate(own).header.sites[name].site
    probes: Tensors = candidates.weighed(shares * best_scale(played)).tensors()
    probes["network_temperature"] = torch.tensor(network.temperature)
    probes["network_share"] = torch.tensor(network_share(validated.score if validated else None, played))
    own.terms = {protocol.PROBES: probes}
    whole = decide([replace(tuning, loss=[]) for tuning in _tunings(own)], own.plan.classes)
    return replace(whole, unfamiliar_above=cut_off(played))


def _tunings(own: Client) -> list[Tuning]:
    return [site.tuning for site in evaluation.tune(own).header.sites.values() if site.tuning]


def _with_own_weights(client: Client) -> Client:
    """Return the client as if the server had sent it the weights that it has trained, and nothing else."""
    own = copy.copy(client)
    own.weights, own.terms = client.weights | client.state.tensors, {}
    return own


def _asked(client: Client, **fields: Any) -> Client:
    """Return the client as if its request had these fields."""
    asked = copy.copy(client)
    asked.request = client.request.model_copy(update=fields)
    return asked
