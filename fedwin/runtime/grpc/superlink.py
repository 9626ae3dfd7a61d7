"""A SuperLink inside the server's own process, and the `Grid` through which the ServerApp uses it.

Flower checks each call's signature. On top of that, a node may only answer the request that is open
for it, in its own name and within a size that the request explains; and it is told why it is refused.

It serves the Fleet API, over TLS, and nothing else. `flower-superlink` also opens a Control API that
has no authentication, keeps replies of any size, and blocks its ServerApp on a half-sent one.
"""

import logging
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NoReturn

import grpc
from cryptography import x509
from flwr.app import Error, Message

from fedwin import __version__
from fedwin.errors import UserError
from fedwin.federation.protocol import Failure, compatible, reply_room
from fedwin.runtime.grid import BaseGrid
from fedwin.runtime.grpc import connection, flower
from fedwin.runtime.grpc.connection import NAME_HEADER, REVOKED, UNKNOWN_KEY, VERSION_HEADER
from fedwin.runtime.grpc.flower import fleet, objects
from fedwin.runtime.grpc.kits import Registry, ServerKit

logger = logging.getLogger(__name__)

LONG_POLL = 2.0  # seconds for which a node's poll is held, in case a request comes
SPARE_OBJECTS = 16  # in a reply, besides the chunks of its arrays
MOST_WARNINGS = 100
CLOSED = "the request has closed, as it does at the server's deadline="

MOST_CALLS = 512  # at once; a waiting node holds one
PING_TIMEOUT = 3_600_000  # milliseconds: on a slow link, the answer to gRPC's ping waits behind the weights


@dataclass
class OpenRequest:
    message: Message
    room: int  # the bytes that the reply may take
    delivered: bool = False
    reply: objects.ObjectTree | None = None
    received: dict[str, int] = field(default_factory=dict)  # the sizes of the reply's objects
    failure: Failure | None = None


class GuardedFleet(flower.FleetServicer):
    def __init__(self, state: flower.SuperLinkState) -> None:
        super().__init__(*state.factories, enable_supernode_auth=True)
        self.state = state
        self.changed = threading.Condition()  # guards `open`, and tells of a new request or reply
        self.open: dict[int, OpenRequest] = {}  # by node
        self.names: dict[bytes, str] = {}  # by public key
        self.revoked: dict[bytes, str] = {}
        self.certificate_ends = ""
        self._warned: set[str] = set()

    def complete(self, request: OpenRequest) -> bool:
        return request.reply is not None and all(
            map(self.state.objects.get, flower.object_ids(request.reply))
        )

    def ActivateNode(
        self, request: fleet.ActivateNodeRequest, context: grpc.ServicerContext
    ) -> fleet.ActivateNodeResponse:
        headers = dict(context.invocation_metadata())
        key, version = request.public_key, str(headers.get(VERSION_HEADER, "unknown"))
        signed = key == headers[flower.PUBLIC_KEY_HEADER]
        if signed and key in self.revoked:
            self._turn_away(context, self.revoked[key], REVOKED)
        if not signed or key not in self.names:
            self._turn_away(context, f"a node at {context.peer().rpartition(':')[0]}", UNKNOWN_KEY)
        if not compatible(version):
            cause = f"the node runs fedwin {version!r:.20}, and the server {__version__}"
            self._turn_away(context, self.names[key], cause)
        welcome = {
            NAME_HEADER: self.names[key].encode(),
            VERSION_HEADER: __version__,
            connection.TIME_HEADER: datetime.now(UTC).isoformat(),
            connection.ENDS_HEADER: self.certificate_ends,
        }
        context.set_trailing_metadata(list(welcome.items()))
        if connection.CHECK_HEADER in headers:
            return fleet.ActivateNodeResponse()
        return super().ActivateNode(request, context)

    def SendNodeHeartbeat(
        self, request: flower.heartbeat.SendNodeHeartbeatRequest, context: grpc.ServicerContext
    ) -> flower.heartbeat.SendNodeHeartbeatResponse:
        context.set_trailing_metadata([(connection.ENDS_HEADER, self.certificate_ends)])
        return super().SendNodeHeartbeat(request, context)

    def PullMessages(
        self, request: fleet.PullMessagesRequest, context: grpc.ServicerContext
    ) -> fleet.PullMessagesResponse:
        node = request.node.node_id
        with self.changed:
            # A node works on one request at a time, so one that asks again has dropped the last.
            if (held := self.open.get(node)) and held.delivered and not self.complete(held):
                self._fail(held, Failure.LOST)
            waiting = self.changed.wait_for(
                lambda: node in self.open and not self.open[node].delivered, LONG_POLL
            )
            if not (waiting and context.is_active()):
                return fleet.PullMessagesResponse()
            self.open[node].delivered = True
            return super().PullMessages(request, context)

    def PushMessages(
        self, request: fleet.PushMessagesRequest, context: grpc.ServicerContext
    ) -> fleet.PushMessagesResponse:
        with self.changed:
            held = self._open_for(request.node.node_id, context)
            if len(request.messages_list) != 1 or len(request.message_object_trees) != 1:
                self._reject(held, Failure.MALFORMED, context)
            about, tree = request.messages_list[0].metadata, request.message_object_trees[0]
            if about.reply_to_message_id != held.message.metadata.message_id:
                context.abort(grpc.StatusCode.ABORTED, CLOSED)
            forged = about.src_node_id != request.node.node_id or about.message_id != tree.object_id
            if forged or held.reply not in (None, tree):
                self._reject(held, Failure.MALFORMED, context)
            if len(flower.object_ids(tree)) > held.room // flower.CHUNK + SPARE_OBJECTS:
                self._reject(held, Failure.OVERSIZED, context)
            response = super().PushMessages(request, context)
            self.state.end_sessions()
            if tree.object_id not in self.state.objects:
                self._reject(held, Failure.MALFORMED, context)
            held.reply = tree
            return response

    def PushObject(
        self, request: objects.PushObjectRequest, context: grpc.ServicerContext
    ) -> objects.PushObjectResponse:
        with self.changed:
            held = self._open_for(request.node.node_id, context)
            if held.reply is None or request.object_id not in flower.object_ids(held.reply):
                context.abort(grpc.StatusCode.ABORTED, CLOSED)
            held.received[request.object_id] = len(request.object_content)
            if sum(held.received.values()) > held.room:
                self._reject(held, Failure.OVERSIZED, context)
        try:
            self.state.objects.put(request.object_id, request.object_content)
        except flower.NoObjectInStoreError:
            context.abort(grpc.StatusCode.ABORTED, CLOSED)
        except Exception:  # it has another hash, or Flower's decoders raise one of many kinds
            with self.changed:
                self._reject(held, Failure.MALFORMED, context)
        with self.changed:
            self.changed.notify_all()
        return objects.PushObjectResponse(stored=True)

    def ConfirmMessageReceived(
        self, request: objects.ConfirmMessageReceivedRequest, context: grpc.ServicerContext
    ) -> objects.ConfirmMessageReceivedResponse:
        """Objects go when their request closes, and not at a node's word."""
        return objects.ConfirmMessageReceivedResponse()

    def _open_for(self, node: int, context: grpc.ServicerContext) -> OpenRequest:
        if node not in self.open or self.open[node].failure:
            context.abort(grpc.StatusCode.ABORTED, CLOSED)
        return self.open[node]

    def _fail(self, held: OpenRequest, failure: Failure) -> None:
        held.failure = held.failure or failure
        self.changed.notify_all()

    def _reject(self, held: OpenRequest, failure: Failure, context: grpc.ServicerContext) -> NoReturn:
        self._fail(held, failure)
        raise context.abort(grpc.StatusCode.ABORTED, f"the reply is {failure.name.lower()}")

    def _turn_away(self, context: grpc.ServicerContext, who: str, cause: str) -> NoReturn:
        text = f"Refused {who}: {cause}."
        if text not in self._warned and len(self._warned) < MOST_WARNINGS:
            self._warned.add(text)
            logger.warning(text)
        raise context.abort(grpc.StatusCode.PERMISSION_DENIED, cause)


class SuperLinkGrid(BaseGrid):
    def __init__(self) -> None:
        self._state = flower.SuperLinkState()
        self.fleet = GuardedFleet(self._state)
        self._ids: dict[bytes, int] = {}
        self.revoked: set[str] = set()  # the sites that have no valid key left
        self.stopping = False  # the run ends before its next round
        self.abandoned = False  # it ends at once
        self._certificates: deque[grpc.ServerCertificateConfiguration] = deque(maxlen=1)

    def certify(self, key: bytes, certificate: bytes) -> None:
        """Show this certificate to the nodes that connect from now on."""
        self._certificates.append(grpc.ssl_server_certificate_configuration([(key, certificate)]))
        ends = x509.load_pem_x509_certificate(certificate).not_valid_after_utc
        self.fleet.certificate_ends = ends.isoformat()

    def new_certificate(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC asks before each handshake, and rebuilds its TLS state for any answer: so each comes once."""
        try:
            return self._certificates.pop()
        except IndexError:
            return None

    def admit(self, registry: Registry) -> None:
        """Accept these keys from now on, and no others."""
        names = {flower.public_key_to_bytes(site.key): site.name for site in registry.active}
        for key in [key for key in self._ids if names.get(key) != self.fleet.names[key]]:
            self._state.unregister(self._ids.pop(key))
        for key in names.keys() - self._ids.keys():
            self._ids[key] = self._state.register(names[key], key)
        self.fleet.revoked = {
            flower.public_key_to_bytes(site.key): site.name for site in registry.sites if site.revoked
        }
        self.fleet.names = names
        self.revoked = {site.name for site in registry.sites} - set(registry.names)

    def activity(self) -> dict[str, str]:
        """What each connected site is doing."""
        with self.fleet.changed:
            return {node.name: _activity(self.fleet.open.get(node.node_id)) for node in self.get_nodes()}

    def set_run(self, run: flower.Run) -> None:
        self._state.run = run

    @property
    def run(self) -> flower.Run:
        return self._state.run

    def get_node_ids(self) -> list[int]:
        return [node.node_id for node in self.get_nodes()]

    def get_nodes(self) -> list[flower.NodeInfo]:
        return self._state.online()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """At most one for each node. Earlier requests close, so that late replies are turned away."""
        with self.fleet.changed:
            self.warn_of_uploads()
            for node in list(self.fleet.open):
                self._close(node)
            for message in messages:
                self._state.post(flower.Parcel.of(message))
                self.fleet.open[message.metadata.dst_node_id] = OpenRequest(
                    message, reply_room(message.content)
                )
            self.fleet.changed.notify_all()
            return [held.message.metadata.message_id for held in self.fleet.open.values()]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """The replies that have arrived whole, and an error for each that never will."""
        if self.abandoned:
            raise KeyboardInterrupt
        wanted, fleet = set(message_ids), self.fleet

        def settled() -> list[int]:
            online = set(self.get_node_ids())
            return [
                node
                for node, held in fleet.open.items()
                if held.message.metadata.message_id in wanted
                and (held.failure or fleet.complete(held) or node not in online)
            ]

        with fleet.changed:
            closed = [self._close(node) for node in fleet.changed.wait_for(settled, 0.25)]
        return [_reply(held, contents) for held, contents in closed]

    def warn_of_uploads(self) -> None:
        """Name the sites whose replies are still on their way, as their requests are about to close."""
        with self.fleet.changed:
            for key, node in list(self._ids.items()):
                if (held := self.fleet.open.get(node)) and held.reply and not held.failure:
                    logger.warning(
                        f"{self.fleet.names.get(key)} was still {_activity(held)} at the deadline. If its "
                        "link is slow, raise deadline=."
                    )

    def _close(self, node: int) -> tuple[OpenRequest, dict[str, bytes]]:
        """A request, and whatever has arrived of its reply."""
        held = self.fleet.open.pop(node)
        names = flower.object_ids(held.reply) if held.reply else []
        contents = {name: self._state.objects.get(name) or b"" for name in names}
        self._state.withdraw(held.message.metadata.message_id, held.reply.object_id if held.reply else None)
        return held, contents


def _activity(held: OpenRequest | None) -> str:
    if held is None:
        return "idle"
    kind = held.message.metadata.message_type
    if held.reply is None:
        return f"working on {kind}"
    return f"sending its reply to {kind} ({sum(held.received.values()) / 1e6:.1f} MB so far)"


def _reply(held: OpenRequest, contents: dict[str, bytes]) -> Message:
    """Only the content is the node's: the metadata come from the request."""
    failure = held.failure or Failure.LOST
    if held.reply and not held.failure and all(contents.values()):
        try:
            sent = flower.assemble(held.reply.object_id, contents, held.room)
            if sent.has_error():
                return Message(sent.error, reply_to=held.message)
            return Message(sent.content, reply_to=held.message)
        except flower.TooLarge:
            failure = Failure.OVERSIZED
        except Exception:  # Flower's decoders raise many kinds
            failure = Failure.MALFORMED
    return Message(Error(int(failure)), reply_to=held.message)


@contextmanager
def open_superlink(kit: ServerKit, address: str) -> Iterator[SuperLinkGrid]:
    """Listen on `address` for the kit's sites."""
    logging.getLogger("flwr").setLevel(logging.CRITICAL)  # it logs every call
    grid = SuperLinkGrid()
    grid.admit(kit.registry())
    grid.certify(*kit.identity())
    server = grpc.server(
        ThreadPoolExecutor(MOST_CALLS),
        interceptors=grid.fleet.state.interceptors,
        options=[
            ("grpc.max_receive_message_length", flower.LARGEST_CALL),
            ("grpc.so_reuseport", 0),
            ("grpc.http2.ping_timeout_ms", PING_TIMEOUT),
        ],
        maximum_concurrent_rpcs=MOST_CALLS,
    )
    flower.add_servicer(grid.fleet, server)
    credentials = grpc.dynamic_ssl_server_credentials(grid.new_certificate(), grid.new_certificate)
    try:
        server.add_secure_port(address, credentials)
    except RuntimeError as error:
        raise UserError(
            f"Cannot listen on {address}: the port is in use or reserved, or the address is not this "
            "machine's. Stop the other server, or set listen=HOST:PORT."
        ) from error
    server.start()
    try:
        yield grid
    finally:
        server.stop(None).wait()
