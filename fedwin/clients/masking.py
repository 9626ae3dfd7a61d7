"""The gate's part in secure aggregation: it answers the protocol's steps, and masks what would leave.

An attempt's secrets live in `Context.state`, which is memory. A node that restarts drops out of that attempt.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import ConfigRecord, Context
from torch import Tensor

from fedwin.clients.admission import Refusal
from fedwin.clients.instruction import Instruction
from fedwin.clients.own_row import keep_row
from fedwin.clients.private.budget import Budget
from fedwin.clients.promises import Promises
from fedwin.configs.plan import Shares
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.bank import ROW, is_summed, moments, moments_shape
from fedwin.federation.protocol import MaskedUpdate, Packet, StepReply, Update
from fedwin.federation.secure.cohort import context_of
from fedwin.federation.secure.identity import AUTHORITY, SITE_KEY
from fedwin.federation.secure.layout import Layout, OutOfRange, as_tensor, as_tensors, start_digest
from fedwin.federation.secure.messages import Breach, Masking, TooFew
from fedwin.federation.secure.participant import Participant
from fedwin.federation.tensors import Tensors
from fedwin.probes.readout import layout_of

logger = logging.getLogger(__name__)

SECRETS = "secure aggregation"
Handler = Callable[[], Packet[Any]]


def masked_reply(kind: str, ins: Instruction, context: Context, handler: Handler) -> Packet[Any]:
    """`handler()`. In a run with secure aggregation, none of its tensors leaves unmasked."""
    secure, masking = ins.plan.privacy.secure_aggregation, ins.request.masking
    work = protocol.SUMS if ins.masks_probes else protocol.TRAIN if ins.request.round else protocol.CALIBRATE
    summed = kind in (*protocol.STEPS, work)
    if masking is None and kind not in protocol.STEPS and not (secure and kind == protocol.TRAIN):
        return Packet(handler().header) if secure else handler()
    if not (secure and summed and masking):
        raise Refusal("masking", f"the request {kind} does not fit privacy.secure_aggregation={secure}.")
    held = context.state.pop(SECRETS, None)  # whatever goes wrong from here on ends the attempt
    try:
        if kind == protocol.KEYS:
            site = _join(ins, masking)
            reply: Packet[Any] = Packet(StepReply(nonce=ins.request.nonce, offer=site.offer))
        else:
            kept = Participant.model_validate_json(str(held["json"])) if held else None
            if kept is None or kept.context != _context(ins, masking):
                raise Breach("this site has no keys for the attempt, as after a restart")
            site = kept
            if kind in protocol.STEPS:
                reply = _step(kind, ins, masking, site)
            else:
                site.receive({peer: bytes.fromhex(content) for peer, content in masking.sealed.items()})
                _require_common_start(ins, masking)
                reply = (_masked_sums if ins.masks_probes else _masked_round)(kind, ins, site, handler())
    except TooFew as error:
        raise Refusal("min_summed_sites", f"{error}.") from error
    except Breach as error:
        raise Refusal("masking", f"{error}.") from error
    except OutOfRange as error:
        raise Refusal("update_range", f"{error}. Training has diverged: lower train.lr.") from error
    if site.next_step != "done":
        context.state[SECRETS] = ConfigRecord({"json": site.model_dump_json()})
    return reply


def _context(ins: Instruction, masking: Masking) -> str:
    return context_of(ins.request.run, ins.request.round, ins.request.plan, masking.rules)


def _join(ins: Instruction, masking: Masking) -> Participant:
    if len(ins.sources) > 1 or ins.plan.method.bank != "pooled":
        raise Breach("only one site's terms, with bank=pooled, can be masked")
    if ins.plan.shares != Shares(masking.rules.equal_shares, masking.rules.max_share):
        raise Breach("the sum's shares are not those of the settings")
    Promises.load(ins.store, ins.request.run).hold_threshold(masking.rules.threshold)
    policy, images = ins.policy, len(ins.sources[0].train)
    private = ins.plan.privacy.epsilon is not None
    has_statistics = ins.masks_probes or (bool(ins.learner.widths) and not private)
    summary = has_statistics and policy.summaries and images >= policy.min_images
    if private:  # the true count is then as private as a summary
        images = sum(Budget.load(ins.store).runs[ins.request.run].images.values())
    return Participant.join(
        _context(ins, masking),
        masking.rules,
        site_key(ins),
        name=ins.setup.name,
        images=images,
        summary=summary,
        least=policy.min_summed_sites,
    )


def _require_common_start(ins: Instruction, masking: Masking) -> None:
    """Refuse inputs for this site alone. With those a server could silence all sites but one."""
    if ins.sent_banks and not is_summed(ins.sent_banks):
        raise Breach("the bank is not the sum that every site gets")
    if ins.request.state_round != masking.states.get(ins.setup.name):
        raise Breach("the site is to start from another state than the other sites are told")


@functools.lru_cache(maxsize=256)
def _tell_once(run: str, text: str) -> None:
    """Warn on the node's console, unless it has said this of the run already."""
    logger.warning(f"In run {run}: {text}")


def _step(kind: str, ins: Instruction, masking: Masking, site: Participant) -> Packet[StepReply]:
    """Shares travel as terms, of which the audit log records whose they are and not their values."""
    header = StepReply(nonce=ins.request.nonce)
    if kind == protocol.SHARES:
        sealed = site.share(masking.offers, masking.certificates, kit_file(ins, AUTHORITY))
        return Packet(header, terms={protocol.SEALED: _tensors(sealed)})
    promises = Promises.load(ins.store, ins.request.run)
    subject = "the probes" if ins.masks_probes else str(ins.request.round)
    if kind == protocol.CONFIRM:
        signature = site.confirm(masking.summed, site_key(ins))
        promises.require_one_sum(subject, site.recipe)
        if not ins.setup.simulated and (text := site.cohort.pair_notice(site.summed)):
            _tell_once(ins.request.run, text)
        return Packet(StepReply(nonce=header.nonce, signature=signature, summed=site.summed))
    seeds, keys = site.reveal(masking.signatures, kit_file(ins, AUTHORITY))
    promises.record_sum(subject, site.recipe)
    shares = {protocol.SEED_SHARES: _tensors(seeds), protocol.KEY_SHARES: _tensors(keys)}
    return Packet(header, terms={name: part for name, part in shares.items() if part})


def _own_statistic(site: Participant, reply: Packet[Update]) -> Tensor | None:
    """What the site adds besides weights, if it is among those that do."""
    if not site.cohort.summarising([site.name]):
        return None
    if not reply.statistics:
        raise Breach("the site offered a summary, and now has none that may leave")
    return reply.statistics[site.name]


def _masked_sums(
    kind: str, ins: Instruction, site: Participant, reply: Packet[Update]
) -> Packet[MaskedUpdate]:
    """The sums rest on the settings alone, which every mask is bound to already."""
    numbers = Layout.of_sums(layout_of(ins.plan).size).encode({}, {}, _own_statistic(site, reply), 1)
    site.mask(numbers, start := start_digest(kind, {}, {}, {}, {}))
    return Packet(MaskedUpdate(**dict(reply.header), start=start, counters={}), *as_tensors(numbers))


def _masked_round(
    kind: str, ins: Instruction, site: Participant, reply: Packet[Update]
) -> Packet[MaskedUpdate]:
    learner, cohort, trained = ins.learner, site.cohort, kind == protocol.TRAIN
    if changed := sorted(reply.weights.keys() - learner.roles.shared):
        raise UserError(
            f"Training changed {changed[0]}, which takes no gradient. Secure aggregation sums no frozen "
            "parameter: make it a buffer, or have the server set privacy.secure_aggregation=false."
        )
    shape = moments_shape(learner.model, ins.plan.method, ins.request.round)
    shared = {name: ins.weights[name] for name in learner.roles.shared if trained}
    layout, summary = (
        Layout.of(learner.model, shared, ins.terms if trained else {}, shape),
        _own_statistic(site, reply),
    )
    own = None if summary is None else moments(summary)[: shape[0]]
    weights, states = ins.weights, ins.request.masking.states if ins.request.masking else {}
    numbers = layout.encode(reply.weights, reply.terms, own, cohort.fraction([site.name]))
    site.mask(numbers, start := start_digest(kind, states, weights, ins.sent_banks, ins.terms))
    if own is not None:
        keep_row(ins.store, ins.request, site.name, own[:ROW], ins.sent_banks)
    counters = {name: int(reply.weights[name]) for name in layout.counters}
    return Packet(MaskedUpdate(**dict(reply.header), start=start, counters=counters), *as_tensors(numbers))


def _tensors(shares: dict[str, bytes]) -> Tensors:
    return {name: as_tensor(share) for name, share in shares.items()}


def kit_file(ins: Instruction, name: str) -> bytes:
    """A file that only a kit has."""
    if (content := ins.store.read(name)) is None:
        raise UserError(f"Secure aggregation needs {name}. Make the site's kit its folder.")
    return content


def site_key(ins: Instruction) -> ec.EllipticCurvePrivateKey:
    """The key with which the site signs."""
    content = kit_file(ins, SITE_KEY)
    load = serialization.load_ssh_private_key if b"OPENSSH" in content else serialization.load_pem_private_key
    if not isinstance(key := load(content, None), ec.EllipticCurvePrivateKey):
        raise UserError(f"The site's {SITE_KEY} is not an ECDSA key.")
    return key
