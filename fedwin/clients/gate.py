"""The one way in and out of a hospital: every request and every reply passes through `answer`.

It admits a request or refuses it, strips from the reply what the policy withholds, and writes the
audit log. An error's text may name patients, so it goes to the site's log only.
"""

import contextlib
import errno
import logging
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from flwr.app import Context, Error, Message, RecordDict

from fedwin.clients import audit
from fedwin.clients.admission import Refusal, admit, role_of
from fedwin.clients.allocator import keep_freed_memory
from fedwin.clients.instruction import Instruction
from fedwin.clients.ledger import Ledger
from fedwin.clients.masking import masked_reply
from fedwin.clients.own_data import check_class_names, check_unchanged
from fedwin.clients.policy import POLICY, Policy, read_policy
from fedwin.clients.private import witnesses
from fedwin.clients.private.budget import Budget, is_private
from fedwin.clients.private.protection import protect
from fedwin.clients.private.release import open_account, private_reply
from fedwin.clients.setup import Setup
from fedwin.clients.sources import Opener, Source, open_sources
from fedwin.clients.store import Store, open_store
from fedwin.configs.plan import Plan
from fedwin.devices.memory import OutOfMemory, short_of_memory
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.protocol import (
    Evaluation,
    Failure,
    Packet,
    ProtocolError,
    Request,
    SiteEvaluation,
    Update,
    decode,
    encode,
    pack,
    pack_terms,
)
from fedwin.probes.episodes import Episode
from fedwin.tasks import Scores

logger = logging.getLogger(__name__)

LOG = "site.log"


def answer(
    message: Message,
    context: Context,
    handler: Callable[[Instruction], Packet[Any]],
    opener: Opener = open_sources,
) -> Message:
    kind, request = message.metadata.message_type, None
    try:
        setup, store = Setup.of(context), open_store(context)
        torch.set_num_threads(setup.threads)
        keep_freed_memory()
        policy = read_policy(store.read(POLICY))
        try:
            packet = decode(message.content, Request)
            request = packet.header
            ins = Instruction(packet, setup, store, policy, partial(_open_with_split, opener, store))
        except (ProtocolError, UserError) as error:
            raise Refusal("settings", str(error)) from error
        with store.locked() if is_private(ins) else contextlib.nullcontext():
            return Message(_reply(kind, ins, context, handler), reply_to=message)
    except Exception as error:
        return decline(message, context, error, request)


def decline(message: Message, context: Context, cause: Exception, request: Request | None = None) -> Message:
    """The reply to a request that was refused or that failed: a code, and for a refusal its rule.

    It never raises, since Flower would send the server the exception's text.
    """
    kind = message.metadata.message_type if message.metadata.message_type in protocol.ALL_KINDS else "unknown"
    simulated = logged = False
    with contextlib.suppress(Exception):
        simulated = Setup.of(context).simulated is not None
    error = _error(cause, simulated)
    expected = isinstance(cause, UserError | ProtocolError)
    details = f"{cause}\n" if expected else "".join(traceback.format_exception(cause))
    with contextlib.suppress(Exception):
        audit.record_error(open_store(context), kind, request, error)
    with contextlib.suppress(Exception):
        line = f"{audit.timestamp()} {kind}: {details}"
        open_store(context).append(LOG, line.encode(errors="backslashreplace"))
        logged = True
    if not logged:
        logger.warning(f"{kind}, which cannot be written to the site's {LOG}: {details.rstrip()}")
    elif not simulated:
        logger.warning(f"{kind}: {details.splitlines()[-1]}")
    return Message(error, reply_to=message)


def _error(cause: BaseException | None, simulated: bool) -> Error:
    """All that the server learns of the cause."""
    if isinstance(cause, Refusal):
        return Error(int(Failure.REFUSED), cause.rule)
    if isinstance(cause, OutOfMemory) and simulated:
        return Error(int(Failure.MEMORY), "see the site's log")
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
        return Error(int(Failure.DISK_FULL), "the site's disk is full")
    return (
        Error(int(Failure.FAILED), "see the site's log")
        if cause is None
        else _error(cause.__cause__, simulated)
    )


def _open_with_split(opener: Opener, store: Store, setup: Setup, plan: Plan, run: str) -> list[Source]:
    return opener(setup, plan if plan.privacy.epsilon is None else Budget.load(store).with_split(plan), run)


def _reply(
    kind: str, ins: Instruction, context: Context, handler: Callable[[Instruction], Packet[Any]]
) -> RecordDict:
    """What leaves, once it is admitted, paid for, masked and logged."""
    request, store, ledger = ins.request, ins.store, Ledger.load(ins.store)
    admit(kind, ins, ins.policy, ledger)
    protect(kind, ins, paid := witnesses.witnessed(ins, ledger))
    if not request.unseen:
        if kind != protocol.DESCRIBE:
            check_unchanged(ins)
        check_class_names(ins)
    if is_private(ins):
        open_account(kind, ins, ledger)
    sizes = f"train.batch_size={ins.plan.train.batch_size} and data.image_size={ins.plan.data.image_size}"
    with short_of_memory(f"with the server's {sizes}. Free some, or use device=cpu."):
        released = partial(private_reply, kind, ins, lambda: _released(ins, handler(ins)))
        reply = masked_reply(kind, ins, context, released)
    if is_private(ins):
        witnesses.mark(ins, paid := Budget.load(store).payments)
    content = encode(reply.header, pack(reply.weights), reply.statistics, pack_terms(reply.terms))
    ledger.record(store, request.run, role_of(request), int(bool(reply.weights)), paid)
    audit.record_reply(store, kind, request, reply, content, paid)
    return content


def _released(ins: Instruction, reply: Packet[Any]) -> Packet[Any]:
    """What may leave of a reply, whatever its handler put in it."""
    header = reply.header
    names = {name for tensors in (reply.weights, *reply.terms.values()) for name in tensors}
    if names and names & ins.learner.roles.private:
        raise ProtocolError("the reply holds a private tensor")
    if unagreed := sorted(reply.terms.keys() - set(ins.policy.consents)):
        raise Refusal("consents", f"the reply holds {', '.join(unagreed)}, which the policy does not list.")
    if isinstance(header, Update) and _images(ins, None, "validation") < ins.policy.min_images:
        header = header.model_copy(update={"validation_loss": None})
    if isinstance(header, Evaluation):
        sites = {name: _aggregates(ins, name, site) for name, site in header.sites.items()}
        header = header.model_copy(update={"sites": sites})
    statistics = {
        name: summary
        for name, summary in reply.statistics.items()
        if ins.policy.summaries and _images(ins, name, "train") >= ins.policy.min_images
    }
    return Packet(header, reply.weights, statistics, reply.terms)


def _aggregates(ins: Instruction, name: str, site: SiteEvaluation) -> SiteEvaluation:
    """Of a site with too few images to score, only their number."""
    if site.episode:
        return SiteEvaluation(episode=_of_episode(site.episode, ins.policy))
    part = "images" if ins.request.unseen else "validation"
    if site == SiteEvaluation() or _images(ins, name, part) >= ins.policy.min_images:
        return site
    own, unseen = (s and Scores(images=s.images, reason="too few images") for s in (site.site, site.unseen))
    return SiteEvaluation(site=own, unseen=unseen, unknown_images=site.unknown_images)


def _of_episode(episode: Episode, policy: Policy) -> Episode:
    """Its distances are statistics of the site's features, as a summary is."""
    if episode.images < policy.min_images:
        return Episode(episode.images, episode.left_out)
    return episode if policy.summaries else replace(episode, log_distance=[])


def _images(ins: Instruction, name: str | None, part: str) -> int:
    """Of the site of that name, or of all the client's."""
    return sum(len(getattr(source, part)) for source in ins.sources if name in (None, source.name))
