"""Sending requests to named clients, telling whose each reply is, and why one cannot be used."""

import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, get_args

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from fedwin.errors import UserError
from fedwin.federation.concerns import BAD_UPDATE, WITHOUT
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
from fedwin.federation.rounds import ServerRound
from fedwin.federation.tensors import Tensors
from fedwin.words import counted

_FAILURES = {
    Failure.FAILED: "it failed (its site.log says why)",
    Failure.DISK_FULL: "its disk is full",
    Failure.REFUSED: "its policy refuses the request",
    Failure.OVERSIZED: "its reply is larger than the request can explain",
    Failure.MALFORMED: "its reply cannot be read",
}
_REFUSALS = {  # those that no key of a policy decides
    "settings": "it cannot use the run's settings; its own console says why",
    "changed_data": "its images, labels or data keys are not those with which it began the run",
    "classes": "its classes are not the run's; its own console shows the data.label_map that joins them",
    "masking": "it cannot go on with this secure sum",
    "repeated_round": "it has helped to unmask another sum of this round",
    "episodes": "it has answered as many episodes as one run may ask for",
    "update_range": f"{BAD_UPDATE}, or too large to be masked",
    "privacy_record": "its privacy.json is lost or rolled back, and it needs the latest copy",
    "already_paid": "it has paid for this from its privacy budget, and cannot give that reply again",
    "private_images": "its images have trained with differential privacy, and this run would expose them, "
    "which needs consents: [expose_private_images] in its policy",
    "overlapping_sums": "the folds' secure sums could be solved for its own terms, which needs consents: "
    "[overlapping_sums] in its policy. A study with one fold, as protocol=fixed gives, does not",
    "bad_model": "it cannot use the model that it was sent; its own console says why",
    "folder": "a private run needs its budget on disk, so its Hospital needs a folder=",
}
LIFETIME = 30 * 86400.0  # seconds: `deadline` ends a request, and not Flower's 12 hours
RESUME = "\nresume= goes on from here."

Asked = Mapping[str, dict[str, Any]]  # by client: the keywords of `Exchange.request`
Cause = Rule | Literal["lost", "diverged"]


class SitesLost(UserError):
    """Too few sites answered, and enough would have if every site had stayed connected."""


@dataclass(frozen=True)
class Rejection:
    """Why a client's reply is not used: in words, and as a `cause` on which the server can act."""

    text: str
    cause: Cause | None = None


Check = Callable[[str, Packet[H]], str | Rejection | None]  # the reason to reject a client's packet, if any


@dataclass(frozen=True)
class Replies(Generic[H]):
    """The accepted packets, in the order of their clients' names, and why the others are not."""

    accepted: dict[str, Packet[H]]
    rejected: dict[str, Rejection]

    def without(self, reasons: dict[str, str]) -> "Replies[H]":
        """Reject these clients too."""
        accepted = {client: packet for client, packet in self.accepted.items() if client not in reasons}
        return Replies(accepted, self.rejected | {name: Rejection(text) for name, text in reasons.items()})

    def due_to(self, *causes: Cause) -> list[str]:
        """The clients that were rejected for one of these causes."""
        return [client for client, rejection in self.rejected.items() if rejection.cause in causes]

    def reasons(self) -> list[str]:
        return [f"{client}: {self.rejected[client].text}" for client in sorted(self.rejected)]

    def shortfall(self, missing: int, heading: str, advice: str) -> UserError:
        """The error for a step that lacks so many replies."""
        lost = self.due_to("lost", "masking")  # a node that reconnects has lost its secrets
        text = "\n  - ".join([heading, *self.reasons()]) + advice
        return SitesLost(text) if len(lost) >= missing else UserError(text)

    def require_quorum(self, when: str, server: ServerRound, advice: str = RESUME) -> None:
        """Raise unless `min_sites` training clients are accepted, and note the rejected ones."""
        usable, needed = len(self.accepted.keys() & server.images.keys()), server.config.min_sites
        if usable < needed:
            found = counted(usable, "usable reply", "usable replies")
            raise self.shortfall(
                needed - usable, f"{when} has {found}, and needs min_sites={needed}.", advice
            )
        self.note_rejected(when, server)

    def note_rejected(self, when: str, server: ServerRound) -> None:
        for reason in self.reasons():
            server.note(f"{when} {WITHOUT} {reason}.")


class Exchange:
    """The requests of one run.

    A reply is known by the message that it answers and its nonce, never by the sender that it claims.
    """

    def __init__(
        self,
        grid: Grid,
        run: str,
        deadline: float | None,
        record: Callable[[dict[str, Any]], None] | None = None,
    ) -> None:
        """`record` is given a receipt for each reply that can be read."""
        self.grid, self.run, self.deadline, self._record = grid, run, deadline, record
        self.plan = ""  # as JSON, for the requests that name no other
        self.names: dict[int, str] = {}  # of nodes: they outrank the grid's own
        self._asked: dict[str, tuple[Request, Message]] = {}
        self._offline: list[str] = []

    def connected(self) -> dict[str, int]:
        """Each connected client's node."""
        return {self.names.get(node.node_id, node.name): node.node_id for node in self.grid.get_nodes()}

    def ask(
        self, kind: str, number: int, asked: Asked, reply: type[H], check: Check[H] = lambda *_: None
    ) -> Replies[H]:
        """Send these requests of round `number`, wait for the replies, and sort them."""
        return self.sort(self.send(self.requests(kind, number, asked)), reply, check)

    def requests(self, kind: str, number: int, asked: Asked) -> list[Message]:
        """A message for each of these clients that is connected. Replies to earlier ones no longer count."""
        nodes = self.connected()
        self._asked, self._offline = {}, [client for client in asked if client not in nodes]
        for client, contents in asked.items():
            if client in nodes:
                self._asked[client] = self.request(nodes[client], kind, round=number, **contents)
        return [message for _, message in self._asked.values()]

    def request(
        self,
        node: int,
        kind: str,
        weights: ArrayRecord | None = None,
        statistics: Tensors | None = None,
        terms: ArrayRecord | None = None,
        **fields: Any,
    ) -> tuple[Request, Message]:
        """A header with these `fields` and a fresh nonce, and the message that carries it."""
        fields.setdefault("plan", self.plan)
        header = Request(nonce=secrets.token_hex(16), run=self.run, **fields)
        return header, Message(encode(header, weights, statistics, terms), node, kind, ttl=LIFETIME)

    def send(self, requests: list[Message]) -> list[Message]:
        return send(self.grid, requests, self.deadline)

    def sort(self, replies: Iterable[Message], kind: type[H], check: Check[H]) -> Replies[H]:
        """Accept or reject each client of the last `requests`."""
        answers = {reply.metadata.reply_to_message_id: reply for reply in replies}
        accepted, rejected = {}, dict.fromkeys(self._offline, Rejection("it is not connected", "lost"))
        for client, (_, message) in sorted(self._asked.items()):
            found = self._read(client, answers.get(message.metadata.message_id), kind, check)
            if isinstance(found, Rejection):
                rejected[client] = found
            else:
                accepted[client] = found
        self._asked = {}
        return Replies(accepted, rejected)

    def _read(
        self, client: str, reply: Message | None, kind: type[H], check: Check[H]
    ) -> Packet[H] | Rejection:
        if reply is None:
            return Rejection("it did not reply before the deadline")
        if reply.has_error():
            return _failure(reply.error.code, reply.error.reason)
        request, message = self._asked[client]
        try:
            packet = decode(reply.content, kind)
        except ProtocolError as error:
            return Rejection(str(error))
        if not secrets.compare_digest(packet.header.nonce.encode(), request.nonce.encode()):
            return Rejection("its reply does not echo the request's nonce")
        problem = check(client, packet)
        rejection = Rejection(problem) if isinstance(problem, str) else problem
        if self._record:
            about = {"site": client, "round": request.round, "kind": message.metadata.message_type}
            tensors = {"weights": len(packet.weights), "statistics": len(packet.statistics)}
            self._record(
                about | measure(reply.content) | tensors | {"rejected": rejection and rejection.text}
            )
        return rejection or packet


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


def _failure(code: int, reason: Any) -> Rejection:
    """What an error reply means. Its reason counts only if it is a `Rule`, so no free text is shown."""
    if code == Failure.REFUSED and reason in get_args(Rule):
        return Rejection(f"{_REFUSALS.get(reason, _FAILURES[Failure.REFUSED])} ({reason})", reason)
    if code in _FAILURES:
        return Rejection(_FAILURES[Failure(code)])
    return Rejection("its connection was lost", "lost")
