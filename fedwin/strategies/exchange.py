"""Sending requests to named clients, and telling whose each reply is."""

import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, get_args

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from fedwin.errors import UserError
from fedwin.federation.protocol import (
    Failure,
    H,
    Packet,
    ProtocolError,
    Request,
    Rule,
    decode,
    encode,
    measure,
)
from fedwin.federation.tensors import Tensors

_FAILURES = {
    Failure.FAILED: "it failed (its site.log says why)",
    Failure.DISK_FULL: "its disk is full",
    Failure.REFUSED: "its policy refuses the request",
    Failure.OVERSIZED: "its reply is larger than the request can explain",
    Failure.MALFORMED: "its reply cannot be read",
}
_REFUSALS = {  # those that no key of a policy decides
    "classes": "its classes are not the run's; its own console shows the data.label_map that joins them",
    "masking": "it cannot go on with this secure sum",
    "repeated_round": "it has helped to unmask another sum of this round",
    "episodes": "it has answered as many episodes as one run may ask for",
    "update_range": "its update is not finite, or too large to be masked",
    "privacy_record": "its privacy.json is lost or rolled back, and it needs the latest copy",
    "already_paid": "it has paid for this from its privacy budget, and cannot give that reply again",
    "private_images": "its images have trained with differential privacy, and this run would expose them, "
    "which needs consents: [expose_private_images] in its policy",
    "folder": "a private run needs its budget on disk, so its Hospital needs a folder=",
}
LIFETIME = 30 * 86400.0  # seconds: `deadline` ends a request, and not Flower's 12 hours


class ConnectionLost(ProtocolError):
    """Nothing was wrong with the client's answer, as none arrived."""


class SitesLost(UserError):
    """A round fell short of its quorum, and would not have if every site had stayed connected."""


class _Asked(NamedTuple):
    client: str
    request: Request
    message: Message


@dataclass(frozen=True)
class Replies(Generic[H]):
    """Accepted packets, and why each other client's reply is absent: both in the order of client names."""

    accepted: dict[str, Packet[H]]
    rejected: dict[str, str]
    lost: set[str]  # those of the rejected whose connection is to blame

    def without(self, reasons: dict[str, str]) -> "Replies[H]":
        accepted = {client: packet for client, packet in self.accepted.items() if client not in reasons}
        return Replies(accepted, dict(sorted((self.rejected | reasons).items())), self.lost)


class Exchange:
    """A reply is known by the message that it answers and its nonce, never by the sender that it claims."""

    def __init__(
        self, record: Callable[[dict[str, Any]], None] | None = None, names: dict[int, str] | None = None
    ) -> None:
        """`record` is given a receipt for each reply that can be read. `names` outrank the grid's own."""
        self._record, self.names = record, names or {}
        self._asked: list[_Asked] = []
        self._offline: list[str] = []
        self._nodes: dict[str, int] = {}

    def open(self, grid: Grid) -> None:
        """Begin an exchange. Replies to any earlier one no longer count."""
        self._asked, self._offline = [], []
        self._nodes = self.connected(grid)

    def connected(self, grid: Grid) -> dict[str, int]:
        """Each connected client's node."""
        return {self.names.get(node.node_id, node.name): node.node_id for node in grid.get_nodes()}

    def ask(
        self,
        client: str,
        kind: str,
        weights: ArrayRecord | None,
        banks: Tensors,
        terms: ArrayRecord | None = None,
        **header: Any,
    ) -> list[Message]:
        """The request for a client: one message, or none if the client is not connected."""
        if client not in self._nodes:
            self._offline.append(client)
            return []
        request = Request(nonce=secrets.token_hex(16), **header)
        message = Message(encode(request, weights, banks, terms), self._nodes[client], kind, ttl=LIFETIME)
        self._asked.append(_Asked(client, request, message))
        return [message]

    def sort(
        self, replies: Iterable[Message], kind: type[H], check: Callable[[str, Packet[H]], str | None]
    ) -> Replies[H]:
        """`check` gives the reason to reject a client's packet, or None."""
        answers = {reply.metadata.reply_to_message_id: reply for reply in replies}
        accepted, rejected = {}, dict.fromkeys(self._offline, "it is not connected")
        lost = set(self._offline)
        for client, request, message in sorted(self._asked, key=lambda asked: asked.client):
            try:
                reply = _answered(answers.pop(message.metadata.message_id, None))
                packet = decode(reply.content, kind)
                if not secrets.compare_digest(packet.header.nonce.encode(), request.nonce.encode()):
                    raise ProtocolError("its reply does not echo the request's nonce")
                problem = check(client, packet)
                if self._record:
                    about = {"site": client, "round": request.round, "kind": message.metadata.message_type}
                    tensors = {"weights": len(packet.weights), "statistics": len(packet.statistics)}
                    self._record(about | measure(reply.content) | tensors | {"rejected": problem})
                if problem:
                    raise ProtocolError(problem)
                accepted[client] = packet
            except ProtocolError as error:
                rejected[client] = str(error)
                if isinstance(error, ConnectionLost):
                    lost.add(client)
        self._asked = []
        return Replies(accepted, dict(sorted(rejected.items())), lost)


def send(grid: Grid, messages: Iterable[Message], deadline: float | None) -> list[Message]:
    """The replies that arrive within `deadline` seconds. Flower's own loop would sleep 3 s between looks."""
    requests = list(messages)
    waiting = set(grid.push_messages(requests)) if requests else set()
    replies: list[Message] = []
    start, pause = time.monotonic(), 0.01
    while waiting:
        next_look = time.monotonic() + pause  # a grid that waits for replies itself needs no sleep
        arrived = [
            reply for reply in grid.pull_messages(waiting) if reply.metadata.reply_to_message_id in waiting
        ]
        replies += arrived
        waiting -= {reply.metadata.reply_to_message_id for reply in arrived}
        if deadline is not None and time.monotonic() - start > deadline:
            break
        if waiting and not arrived:
            time.sleep(max(next_look - time.monotonic(), 0))
            pause = min(pause * 1.5, 0.25)
    return replies


def _answered(reply: Message | None) -> Message:
    if reply is None:
        raise ProtocolError("it did not reply before the deadline")
    if not reply.has_error():
        return reply
    code, rule = reply.error.code, reply.error.reason
    if code == Failure.REFUSED and rule in get_args(Rule):
        raise ProtocolError(f"{_REFUSALS.get(str(rule), _FAILURES[Failure.REFUSED])} ({rule})")
    if code in _FAILURES:
        raise ProtocolError(_FAILURES[Failure(code)])
    raise ConnectionLost("its connection was lost")
