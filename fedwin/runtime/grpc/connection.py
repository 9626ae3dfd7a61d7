"""A node's connection to a SuperLink: outbound only, over TLS, every call signed with the site's key."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import grpc
from flwr.app import Message
from pydantic import AwareDatetime, TypeAdapter

from fedwin import __version__
from fedwin.errors import UserError
from fedwin.runtime.grpc import flower
from fedwin.runtime.grpc.flower import fleet, objects
from fedwin.runtime.grpc.kits import SiteKit

VERSION_HEADER = "fedwin-version"  # from either side
CHECK_HEADER = "fedwin-check"  # from a node that only asks whether it could join
NAME_HEADER = "fedwin-site-bin"  # from the server: the name under which the node's key is registered
TIME_HEADER = "fedwin-time"  # from the server: its clock
ENDS_HEADER = "fedwin-certificate-ends"  # from the server, with each heartbeat too

UNKNOWN_KEY = "its key is not registered"
REVOKED = "its key was revoked"

_TIME = TypeAdapter(AwareDatetime)

OBJECT_TIMEOUT = 600  # seconds; an object is at most 6 MB
BEATS = 3  # in each `heartbeat`
NOT_STORED = (
    "it did not store a piece. Flower's own SuperLink gives each 5 MB only 180 s, which takes a link of "
    "30 kB/s; fedwin.serve has no such limit"
)


@dataclass(frozen=True)
class Welcome:
    """What the server says of itself. A stock SuperLink says none of it, and release 0.1.0 only the name."""

    name: str | None = None
    version: str | None = None
    time: datetime | None = None
    certificate_ends: datetime | None = None

    @classmethod
    def read(cls, metadata: Iterable[tuple[str, Any]] | None) -> "Welcome":
        headers = dict(metadata or ())
        name = headers[NAME_HEADER].decode(errors="replace") if NAME_HEADER in headers else None
        times = (_time(headers.get(key)) for key in (TIME_HEADER, ENDS_HEADER))
        return cls(name, headers.get(VERSION_HEADER), *times)


def _time(text: str | None) -> datetime | None:
    with contextlib.suppress(ValueError):
        return _TIME.validate_python(text)
    return None


Code = grpc.StatusCode
Step = Literal["certificate", "clock", "name", "version"]

CALL_TIMEOUT = 30  # seconds

# What gRPC's text holds, and what it means. Any other failure to connect may pass, and is retried.
_TLS_FAULTS = {
    "has expired": "its certificate has expired by this machine's clock. Check the clock, or have the "
    "certificate renewed",
    "not yet valid": "its certificate is not yet valid by this machine's clock. Check the clock",
    "certificate_verify_failed": "its certificate is not signed by the CA in this kit (ca.crt). The kit is "
    "for another federation, or a proxy opens TLS",
    "hostname verification": "its certificate is for another host name. Use the address in the kit",
    "not in peer certificate": "its certificate is for another host name. Use the address in the kit",
    "wrong_version_number": "it answers in plaintext, and a node connects only over TLS",
}
_REMEDIES = {
    UNKNOWN_KEY: "Ask the coordinator to add this site",
    REVOKED: "Ask the coordinator for a new kit",
}


class Disconnected(Exception):
    """The connection has failed in a way that may pass."""


class Refused(UserError):
    """The node and the server will not work together until someone mends `step`."""

    def __init__(self, step: Step, text: str) -> None:
        super().__init__(text)
        self.step = step


def open_channel(kit: SiteKit, address: str, proxy: str | None) -> grpc.Channel:
    """A TCP connection of its own, which is made at the first call."""
    options: list[tuple[str, object]] = [
        ("grpc.max_receive_message_length", flower.LARGEST_CALL),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.max_reconnect_backoff_ms", 2000),
        ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0),
    ]
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(kit.authority), options)


def join(
    channel: grpc.Channel, kit: SiteKit, address: str, heartbeat: float, *, check: bool = False
) -> tuple[int, Welcome]:
    """The node's number at the server. With `check`, a server that knows that header lets no node join: 0."""
    request = fleet.ActivateNodeRequest(
        public_key=flower.public_key_to_bytes(kit.key.public_key()), heartbeat_interval=heartbeat
    )
    headers = [(VERSION_HEADER, __version__)]
    if check:
        headers.append((CHECK_HEADER, "true"))
    try:
        response, call = flower.signed_stub(channel, kit.key).ActivateNode.with_call(
            request, timeout=CALL_TIMEOUT, metadata=headers
        )
    except grpc.RpcError as error:
        raise _why_not_joined(error, address) from error
    welcome = Welcome.read(call.trailing_metadata())
    if welcome.name not in (None, kit.name):
        leave(channel, kit, response.node_id)
        raise Refused(
            "name",
            f"The key in {kit.folder} is registered as {welcome.name!r:.80}, and the kit is that of "
            f"{kit.name!r}. Use each site's key with its own kit.",
        )
    return response.node_id, welcome


def leave(channel: grpc.Channel, kit: SiteKit, node_id: int) -> None:
    if node_id:
        with contextlib.suppress(grpc.RpcError):
            stub = flower.signed_stub(channel, kit.key)
            stub.DeactivateNode(fleet.DeactivateNodeRequest(node_id=node_id), timeout=3)


def _why_not_joined(error: grpc.RpcError, address: str) -> Exception:
    code, details = error.code(), error.details() or ""
    if code == Code.PERMISSION_DENIED:
        remedy = _REMEDIES.get(details, "Install the server's release")
        return Refused(
            "name" if details in _REMEDIES else "version",
            f"The server at {address} refuses this site: {details:.200}. {remedy}.",
        )
    if code == Code.UNAUTHENTICATED and "timestamp" in details:
        return Refused(
            "clock",
            f"This machine's clock is over 5 seconds ahead of the server's at {address}, or over "
            "5 minutes behind. Set both by NTP.",
        )
    if code == Code.FAILED_PRECONDITION:
        return Disconnected(
            "another connection with this key still counts as live or, on a stock SuperLink, "
            "the key is not registered"
        )
    for sign, cause in _TLS_FAULTS.items():
        if sign in details.lower():
            return Refused("certificate", f"Refused the server at {address}: {cause}.")
    return Disconnected(f"{details.rpartition(': ')[2]:.200}")


class Dropped(Exception):
    """The server no longer wants this request answered."""


class Connection:
    def __init__(self, kit: SiteKit, address: str, proxy: str | None, heartbeat: float) -> None:
        """Join the server. It counts the node as lost after two `heartbeat`s of silence."""
        self._kit, self._heartbeat = kit, heartbeat
        self._channel = open_channel(kit, address, proxy)
        try:
            node_id, welcome = join(self._channel, kit, address, heartbeat)
        except Exception:
            self._channel.close()
            raise
        self._stub = flower.signed_stub(self._channel, kit.key)
        self.node, self.certificate_ends = flower.Node(node_id=node_id), welcome.certificate_ends
        # On a slow link, a heartbeat in the same connection would wait behind the weights.
        self._pulse, self._closed = open_channel(kit, address, proxy), threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._pulse.close()
        leave(self._channel, self._kit, self.node.node_id)
        self._channel.close()

    def poll(self) -> tuple[Message, objects.ObjectTree] | None:
        """The next request, still without its content."""
        response = self._call(self._stub.PullMessages, fleet.PullMessagesRequest(node=self.node))
        if not (response.messages_list and response.message_object_trees):
            return None
        return flower.message_from_proto(response.messages_list[0]), response.message_object_trees[0]

    def fetch(self, envelope: Message, tree: objects.ObjectTree, largest: int) -> Message:
        """The whole request. Raises `TooLarge` as soon as it passes `largest` bytes."""
        about: dict[str, Any] = {"node": self.node, "run_id": envelope.metadata.run_id}
        contents, size = {}, 0
        for name in flower.object_ids(tree):
            request = objects.PullObjectRequest(object_id=name, **about)
            while not (found := self._call(self._stub.PullObject, request, OBJECT_TIMEOUT)).object_available:
                if not found.object_found:
                    raise Dropped("the request has closed")
                time.sleep(0.1)
            contents[name] = found.object_content
            if (size := size + len(contents[name])) > largest:
                raise flower.TooLarge
        receipt = objects.ConfirmMessageReceivedRequest(message_object_id=tree.object_id, **about)
        self._call(self._stub.ConfirmMessageReceived, receipt)
        return flower.assemble(tree.object_id, contents, largest)

    def send(self, reply: Message) -> None:
        parcel = flower.Parcel.of(reply)
        announcement = fleet.PushMessagesRequest(
            node=self.node, messages_list=[parcel.envelope], message_object_trees=[parcel.tree]
        )
        wanted = self._call(self._stub.PushMessages, announcement)
        start, sent = time.monotonic(), 0
        for name in flower.object_ids(parcel.tree):
            if name in wanted.objects_to_push:
                request = objects.PushObjectRequest(
                    node=self.node,
                    run_id=reply.metadata.run_id,
                    session_id=wanted.session_id,
                    object_id=name,
                    object_content=parcel.content(name),
                )
                sent += len(request.object_content)
                try:
                    if not self._call(self._stub.PushObject, request, OBJECT_TIMEOUT).stored:
                        raise Dropped(NOT_STORED)
                except (Dropped, Disconnected) as error:
                    seconds = time.monotonic() - start
                    raise type(error)(f"{error}; {sent / 1e6:.1f} MB had taken {seconds:.0f} s") from error

    def _call(self, method: Callable[..., Any], request: Any, timeout: float = CALL_TIMEOUT) -> Any:
        """An outage is sat out for as long as the server would wait for this node."""
        give_up = None
        while True:
            try:
                return method(request, timeout=timeout)
            except grpc.RpcError as error:
                if error.code() in (Code.ABORTED, Code.PERMISSION_DENIED):
                    raise Dropped(f"{error.details():.200}") from error
                if error.code() == Code.DEADLINE_EXCEEDED and timeout == OBJECT_TIMEOUT:
                    raise Disconnected(
                        f"a piece of a message did not get through in {timeout} s: the link is down, or "
                        f"slower than {flower.CHUNK / timeout / 1000:.0f} kB/s"
                    ) from error
                give_up = give_up or time.monotonic() + 2 * self._heartbeat
                if error.code() != Code.UNAVAILABLE or time.monotonic() > give_up:
                    raise Disconnected("the connection was lost") from error
            time.sleep(0.5)

    def _beat(self) -> None:
        request = flower.heartbeat.SendNodeHeartbeatRequest(
            node=self.node, heartbeat_interval=self._heartbeat
        )
        stub = flower.signed_stub(self._pulse, self._kit.key)
        while not self._closed.wait(self._heartbeat / BEATS):
            with contextlib.suppress(grpc.RpcError, ValueError):  # a closed channel raises ValueError
                _, call = stub.SendNodeHeartbeat.with_call(request, timeout=self._heartbeat)
                self.certificate_ends = Welcome.read(call.trailing_metadata()).certificate_ends
