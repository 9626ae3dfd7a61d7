"""A resident node: it stays connected, and gives each request to the ClientApp that is installed here.

It listens on no port, and never asks for the server's app bundle.
"""

import contextlib
import json
import logging
import time
from typing import NoReturn

from flwr.app import Context, Message, RecordDict

from fedwin.clients.app import app as client_app
from fedwin.clients.audit import timestamp
from fedwin.clients.client import Refusal
from fedwin.clients.folder import open_folder
from fedwin.clients.gate import LOG, decline
from fedwin.clients.plain_words import purpose_of
from fedwin.clients.policy import POLICY, Policy, read_policy
from fedwin.clients.setup import Setup
from fedwin.configs.plan import Plan
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.runtime.grpc.connection import Connection, Disconnected, Dropped
from fedwin.runtime.grpc.flower import TooLarge, objects
from fedwin.runtime.grpc.kits import Reminder, SiteKit

logger = logging.getLogger(__name__)

RETRY, POLL = 2.0, 0.25  # seconds between attempts to join, and at least between empty polls
BYTES_A_PARAMETER, SPARE_BYTES = 8, 64 * 2**20  # a method adds layers, and a request a bank
_AFTER_ROUNDS = (*protocol.PROBE_KINDS, protocol.TUNE, protocol.SCORE)


def run_node(kit: SiteKit, setup: Setup, address: str, proxy: str | None, heartbeat: float) -> NoReturn:
    """Serve until interrupted, or until the server refuses this site for a cause that will not pass."""
    shown, reminder = None, Reminder()
    while True:
        reminder.remind(kit.endings())
        try:
            with contextlib.closing(Connection(kit, address, proxy, heartbeat)) as connection:
                logger.info(f"Connected to {address} as {kit.name}")
                shown = None
                context = Context(0, connection.node.node_id, setup.node_config(), RecordDict(), {})
                while True:
                    reminder.remind(kit.endings(connection.certificate_ends))
                    answer_next(connection, context)
        except Disconnected as error:
            if shown != str(error):
                shown = str(error)
                logger.info(f"Waiting for {address}: {shown}")
        time.sleep(RETRY)


def answer_next(connection: Connection, context: Context) -> None:
    """Answer the next request, if one comes soon."""
    next_poll = time.monotonic() + POLL
    try:
        if found := connection.poll():
            request, reply = _reply(connection, context, *found)
            connection.send(reply)
            if reply.has_content() and request.metadata.message_type != protocol.BUNDLE:  # which says its own
                logger.info(_answered(request))
            return
    except Dropped as error:
        logger.warning(text := f"The server dropped this site's reply: {error}.")
        with contextlib.suppress(OSError):
            open_folder(context).append(LOG, f"{timestamp()} {text}\n".encode(errors="backslashreplace"))
    time.sleep(max(next_poll - time.monotonic(), 0))


def _answered(request: Message) -> str:
    """Return the console's line for a request that the gate has read and answered."""
    kind = request.metadata.message_type
    header = protocol.Request.model_validate_json(str(request.content["header"]["json"]))
    if kind in _AFTER_ROUNDS or (header.masking and header.masking.rules.subject == "probes"):
        stage = "Finishing"
    elif header.round:
        stage = f"Round {header.round} of {json.loads(header.plan).get('rounds', Plan.rounds)}"
    else:
        stage = f"Run {header.run}"
    return f"{stage}. Answered {kind}: {purpose_of(kind)}."


def _reply(
    connection: Connection, context: Context, envelope: Message, tree: objects.ObjectTree
) -> tuple[Message, Message]:
    """Return the request, or its envelope if it cannot be read, and the reply."""
    largest = _largest_request(context)
    try:
        request = connection.fetch(envelope, tree, largest)
    except (Dropped, Disconnected):
        raise
    except TooLarge:
        refusal = Refusal("max_parameters", f"the request is over {largest:,} bytes.")
        return envelope, decline(envelope, context, refusal)
    except Exception as error:  # Flower's decoders raise many kinds
        refusal = Refusal("settings", f"the request cannot be read: {error!r:.200}")
        return envelope, decline(envelope, context, refusal)
    if request.metadata.message_type not in protocol.ALL_KINDS or not request.has_content():
        refusal = Refusal("settings", "the request is of no kind that fedwin knows.")
        return request, decline(request, context, refusal)
    return request, client_app(request, context)


def _largest_request(context: Context) -> int:
    try:
        policy = read_policy(open_folder(context).read(POLICY))
    except (UserError, OSError):
        policy = Policy()  # the gate will report it
    return BYTES_A_PARAMETER * (policy.max_parameters or 2**40) + SPARE_BYTES
