"""The one way in and out of a hospital: every request and every reply passes through `answer`."""

import traceback
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import torch
from flwr.app import Context, Error, Message

from fedwin.clients.job import Job
from fedwin.clients.setup import Setup
from fedwin.clients.store import open_store
from fedwin.errors import UserError
from fedwin.protocol import Failure, Packet, ProtocolError, Request, decode, encode, pack

LOG = "site.log"


def answer(message: Message, context: Context, handler: Callable[[Job], Packet[Any]]) -> Message:
    """The reply to `message`. An error's text may name patients, so it goes to the site's log only."""
    try:
        torch.set_num_threads(Setup.of(context).threads)
        reply = handler(Job(decode(message.content, Request), context))
        return Message(encode(reply.header, pack(reply.weights), reply.statistics), reply_to=message)
    except Exception as error:
        details = f"{error}\n" if isinstance(error, UserError | ProtocolError) else traceback.format_exc()
        entry = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {message.metadata.message_type}: {details}"
        open_store(context).append(LOG, entry.encode(errors="backslashreplace"))
        return Message(Error(int(Failure.FAILED), "see the site's log"), reply_to=message)
