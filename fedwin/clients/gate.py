"""The one way in and out of a hospital: every request passes through `respond`, and is logged first.

An error's text may name patients, so it goes to the site's log only.
"""

import contextlib
import errno
import logging
import traceback
from functools import partial
from typing import Any, Protocol

import torch
from flwr.app import Context, Error, Message, RecordDict

from fedwin.clients import audit, dp, overview
from fedwin.clients.client import Client, Refusal
from fedwin.clients.disclosure import Disclosure, check_data
from fedwin.clients.folder import Ledger, open_folder
from fedwin.clients.learner import keep_freed_memory
from fedwin.clients.masking import SecureSum
from fedwin.clients.policy import POLICY, read_policy
from fedwin.clients.setup import Setup
from fedwin.clients.sources import Opener, forget_sites, open_sources
from fedwin.devices import OutOfMemory, short_of_memory
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.protocol import Failure, Packet, ProtocolError, Request
from fedwin.federation.tensors import Tensors

logger = logging.getLogger(__name__)

LOG = "site.log"


class Protection(Protocol):
    """One of the steps between a handler and the server. Each holds the one before it as `inner`."""

    def admit(self) -> None:
        """Raise a `Refusal` unless the request may be answered. It stores nothing."""

    def answer(self) -> Packet[Any]:
        """Return what may leave of the inner reply. It may strip, replay or mask that."""


def respond(message: Message, context: Context, opener: Opener = open_sources) -> Message:
    """Answer a request, or decline it. `opener` gives the site's images."""
    kind, request = message.metadata.message_type, None
    try:
        setup, store = Setup.of(context), open_folder(context)
        torch.set_num_threads(setup.threads)
        keep_freed_memory()
        policy = read_policy(store.read(POLICY))
        try:
            packet = protocol.decode(message.content, Request)
            request = packet.header
            client = Client(kind, packet, setup, store, policy, partial(dp.open_with_split, opener))
        except (ProtocolError, UserError) as error:
            raise Refusal("settings", str(error)) from error
        if kind == protocol.DESCRIBE and not (request.naming or setup.simulated):
            forget_sites()  # a run that could not start begins again here, perhaps with mended data
        return Message(_reply(client, context), reply_to=message)
    except Exception as error:
        return decline(message, context, error, request)


def _reply(client: Client, context: Context) -> RecordDict:
    """Return what leaves, once it is admitted, paid for, masked and logged."""
    disclosure = Disclosure(client)
    privacy = dp.privacy_of(client, disclosure)
    if client.kind == protocol.OVERVIEW:  # it belongs to no run, and is neither paid for nor masked
        return _logged(client, overview.answer(client), dp.Privacy(client, disclosure).witness())
    protections: list[Protection] = [disclosure, privacy]
    plan = client.plan
    if plan.sums_securely:
        protections.append(SecureSum(client, privacy, context.state))
    sizes = f"train.batch_size={plan.train.batch_size} and data.image_size={plan.data.image_size}"
    with privacy.lock():
        for protection in protections:
            protection.admit()
        check_data(client)
        privacy.open_account()
        with short_of_memory(f"with the server's {sizes}. Free some, or use device=cpu."):
            reply = protections[-1].answer()
        return _logged(client, reply, privacy.witness())


def _logged(client: Client, reply: Packet[Any], paid: int) -> RecordDict:
    """Encode a reply, and enter it in the ledger and the audit log with the number of budget payments."""

    def shapes(tensors: Tensors) -> dict[str, list[int]]:
        return {name: list(tensor.shape) for name, tensor in tensors.items()}

    weights, terms = protocol.pack(reply.weights), protocol.pack_terms(reply.terms)
    content = protocol.encode(reply.header, weights, reply.statistics, terms)
    before, updates = client.ledger, int(bool(reply.weights))
    role = {} if client.kind == protocol.OVERVIEW else {client.request.run: client.role}
    ledger = Ledger(before.updates_sent + updates, before.roles | role, paid)
    if ledger != before:
        client.store.save(ledger)
    entry = {
        "paid": paid,
        **protocol.measure(content),
        "header": reply.header.model_dump(mode="json"),
        "weights": shapes(reply.weights),
        "statistics": shapes(reply.statistics),
    }
    if reply.terms:
        entry["terms"] = {name: shapes(tensors) for name, tensors in reply.terms.items()}
    audit.record(client.store, client.kind, client.request, entry)
    return content


def decline(message: Message, context: Context, cause: Exception, request: Request | None = None) -> Message:
    """Reply to a request that was refused or that failed: a code, and for a refusal its rule.

    It never raises, since Flower would send the server the exception's text.
    """
    kind = message.metadata.message_type if message.metadata.message_type in protocol.ALL_KINDS else "unknown"
    simulated = logged = False
    with contextlib.suppress(Exception):
        simulated = Setup.of(context).simulated is not None
    error = _error(cause, simulated)
    # The hospital may mend its data before a resume. One that trains goes on with the images that it has.
    if not simulated and request and (request.unseen or error.reason == "changed_data"):
        forget_sites()
    expected = isinstance(cause, UserError | ProtocolError)
    details = f"{cause}\n" if expected else "".join(traceback.format_exception(cause))
    with contextlib.suppress(Exception):
        audit.record_error(open_folder(context), kind, request, error)
    with contextlib.suppress(Exception):
        line = f"{audit.timestamp()} {kind}: {details}"
        open_folder(context).append(LOG, line.encode(errors="backslashreplace"))
        logged = True
    if not logged:
        logger.warning(f"{kind}, which cannot be written to the site's {LOG}: {details.rstrip()}")
    elif not simulated:
        logger.warning(f"{kind}: {details.splitlines()[-1]}")
    return Message(error, reply_to=message)


def _error(cause: BaseException | None, simulated: bool) -> Error:
    """Return all that the server learns of the cause."""
    if cause is None:
        return Error(int(Failure.FAILED), "see the site's log")
    if isinstance(cause, Refusal):
        return Error(int(Failure.REFUSED), cause.rule)
    if isinstance(cause, OutOfMemory) and simulated:
        return Error(int(Failure.MEMORY), "see the site's log")
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
        return Error(int(Failure.DISK_FULL), "the site's disk is full")
    return _error(cause.__cause__, simulated)
