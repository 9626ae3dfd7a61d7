"""A SuperLink inside the server's own process, and the `Grid` through which the ServerApp uses it.

It serves the Fleet API, over TLS, and nothing else. `flower-superlink` also opens a Control API that
has no authentication, keeps replies of any size, and blocks its ServerApp on a half-sent one.
"""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from cryptography import x509
from flwr.app import Error, Message

from fedwin.errors import UserError
from fedwin.federation.protocol import Failure, reply_room
from fedwin.runtime.grid import BaseGrid
from fedwin.runtime.grpc import flower
from fedwin.runtime.grpc.fleet_server import GuardedFleet, OpenRequest
from fedwin.runtime.grpc.kits.server import Registry, ServerKit

logger = logging.getLogger(__name__)

MOST_CALLS = 512  # at once; a waiting node holds one
PING_TIMEOUT = 3_600_000  # milliseconds: on a slow link, the answer to gRPC's ping waits behind the weights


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
