"""The one way in and out of a hospital: every request and every reply passes through `answer`.

It admits a request or refuses it, strips from the reply what the policy withholds, and writes the
audit log. An error's text may name patients, so it goes to the site's log only.
"""

import contextlib
import logging
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from flwr.app import Context, Error, Message

from fedwin.clients import audit
from fedwin.clients.admission import Refusal, admit, role_of
from fedwin.clients.allocator import keep_freed_memory
from fedwin.clients.instruction import Instruction
from fedwin.clients.ledger import Ledger
from fedwin.clients.masking import masked_reply
from fedwin.clients.own_data import check_class_names, check_unchanged
from fedwin.clients.policy import POLICY, read_policy
from fedwin.clients.private.release import private_reply
from fedwin.clients.setup import Setup
from fedwin.clients.sources import Opener, open_sources
from fedwin.clients.store import open_store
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
from fedwin.turns import off_turn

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
        policy, ledger = read_policy(store.read(POLICY)), Ledger.load(store)
        try:
            packet = decode(message.content, Request)
            request = packet.header
            ins = Instruction(packet, setup, store, policy, opener)
        except (ProtocolError, UserError) as error:
            raise Refusal("settings", str(error)) from error
        admit(kind, ins, policy, ledger)
        if kind == protocol.DESCRIBE:
            check_class_names(ins)
        elif not request.unseen:
            check_unchanged(ins)
        sizes = f"train.batch_size={ins.plan.train.batch_size} and data.image_size={ins.plan.data.image_size}"
        with short_of_memory(f"with the server's {sizes}. Free some, or use device=cpu."):
            released = partial(private_reply, kind, ins, lambda: _released(ins, handler(ins)))
            reply = masked_reply(kind, ins, context, released)
        with off_turn():
            content = encode(reply.header, pack(reply.weights), reply.statistics, pack_terms(reply.terms))
            ledger.record(store, request.run, role_of(request), updates=int(bool(reply.weights)))
            audit.record_reply(store, kind, request, reply, content)
        return Message(content, reply_to=message)
    except Exception as error:
        return decline(message, context, error, request)


def decline(message: Message, context: Context, cause: Exception, request: Request | None = None) -> Message:
    """The reply to a request that was refused or that failed: a code, and for a refusal its rule."""
    kind = message.metadata.message_type if message.metadata.message_type in protocol.ALL_KINDS else "unknown"
    if isinstance(cause, Refusal):
        error = Error(int(Failure.REFUSED), cause.rule)
    elif isinstance(cause, OutOfMemory) and Setup.of(context).simulated:
        error = Error(int(Failure.MEMORY), "see the site's log")
    else:
        error = Error(int(Failure.FAILED), "see the site's log")
    expected = isinstance(cause, UserError | ProtocolError)
    details = f"{cause}\n" if expected else "".join(traceback.format_exception(cause))
    if Setup.of(context).simulated is None:
        logger.warning(f"{kind}: {details.splitlines()[-1]}")
    store = open_store(context)
    with contextlib.suppress(OSError):  # a full disk must not keep the server waiting
        store.append(LOG, f"{audit.timestamp()} {kind}: {details}".encode(errors="backslashreplace"))
        audit.record_error(store, kind, request, error)
    return Message(error, reply_to=message)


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
        enough = site.episode.images >= ins.policy.min_images
        return SiteEvaluation(
            episode=site.episode if enough else Episode(site.episode.images, site.episode.left_out)
        )
    part = "images" if ins.request.unseen else "validation"
    if site == SiteEvaluation() or _images(ins, name, part) >= ins.policy.min_images:
        return site
    own, unseen = (s and Scores(images=s.images, reason="too few images") for s in (site.site, site.unseen))
    return SiteEvaluation(site=own, unseen=unseen, unknown_images=site.unknown_images)


def _images(ins: Instruction, name: str | None, part: str) -> int:
    """Of the site of that name, or of all the client's."""
    return sum(len(getattr(source, part)) for source in ins.sources if name in (None, source.name))
