"""A node's connection to a SuperLink: outbound only, over TLS, every call signed with the site's key."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

import grpc
from flwr.app import Message

from fedwin import __version__
from fedwin.errors import UserError
from fedwin.runtime.grpc import flower
from fedwin.runtime.grpc.flower import fleet, objects
from fedwin.runtime.grpc.greeting import NAME_HEADER, REVOKED, UNKNOWN_KEY, VERSION_HEADER
from fedwin.runtime.grpc.kits.site import SiteKit

Code = grpc.StatusCode

CALL_TIMEOUT, OBJECT_TIMEOUT = 30, 600  # seconds; an object is at most 6 MB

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


class Dropped(Exception):
    """The server no longer wants this request answered."""


class Connection:
    def __init__(self, kit: SiteKit, address: str, proxy: str | None, heartbeat: float) -> None:
        """Join the server. It counts the node as lost after two `heartbeat`s of silence."""
        self._address, self._heartbeat = address, heartbeat
        options: list[tuple[str, object]] = [
            ("grpc.max_receive_message_length", flower.LARGEST_CALL),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.max_reconnect_backoff_ms", 2000),
            ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0),
        ]
        self._channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(kit.authority), options)
        self._stub = flower.signed_stub(self._channel, kit.key)
        self._closed = threading.Event()
        request = fleet.ActivateNodeRequest(
            public_key=flower.public_key_to_bytes(kit.key.public_key()), heartbeat_interval=heartbeat
        )
        try:
            response, call = self._stub.ActivateNode.with_call(
                request, timeout=CALL_TIMEOUT, metadata=[(VERSION_HEADER, __version__)]
            )
        except grpc.RpcError as error:
            self._channel.close()
            raise self._why_not_joined(error) from error
        self.node = flower.Node(node_id=response.node_id)
        name = dict(call.trailing_metadata() or ()).get(NAME_HEADER)
        self.registered_as = None if name is None else name.decode(errors="replace")
        threading.Thread(target=self._beat, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(grpc.RpcError):
            self._stub.DeactivateNode(fleet.DeactivateNodeRequest(node_id=self.node.node_id), timeout=3)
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
        for name in flower.object_ids(parcel.tree):
            if name in wanted.objects_to_push:
                request = objects.PushObjectRequest(
                    node=self.node,
                    run_id=reply.metadata.run_id,
                    session_id=wanted.session_id,
                    object_id=name,
                    object_content=parcel.content(name),
                )
                self._call(self._stub.PushObject, request, OBJECT_TIMEOUT)

    def _call(self, method: Callable[..., Any], request: Any, timeout: float = CALL_TIMEOUT) -> Any:
        """An outage is sat out for as long as the server would wait for this node."""
        give_up = None
        while True:
            try:
                return method(request, timeout=timeout)
            except grpc.RpcError as error:
                if error.code() in (Code.ABORTED, Code.PERMISSION_DENIED):
                    raise Dropped(f"{error.details():.200}") from error
                give_up = give_up or time.monotonic() + 2 * self._heartbeat
                if error.code() != Code.UNAVAILABLE or time.monotonic() > give_up:
                    raise Disconnected("the connection was lost") from error
            time.sleep(0.5)

    def _beat(self) -> None:
        request = flower.heartbeat.SendNodeHeartbeatRequest(
            node=self.node, heartbeat_interval=self._heartbeat
        )
        while not self._closed.wait(self._heartbeat / 3):
            with contextlib.suppress(grpc.RpcError, ValueError):  # a closed channel raises ValueError
                self._stub.SendNodeHeartbeat(request, timeout=self._heartbeat)

    def _why_not_joined(self, error: grpc.RpcError) -> Exception:
        code, details = error.code(), error.details() or ""
        if code == Code.PERMISSION_DENIED:
            remedy = _REMEDIES.get(details, "Install the server's release")
            return UserError(f"The server at {self._address} refuses this site: {details:.200}. {remedy}.")
        if code == Code.UNAUTHENTICATED and "timestamp" in details:
            return UserError(
                f"This machine's clock is over 5 seconds ahead of the server's at {self._address}, or over "
                "5 minutes behind. Set both by NTP."
            )
        if code == Code.FAILED_PRECONDITION:
            return Disconnected(
                "another connection with this key still counts as live or, on a stock SuperLink, "
                "the key is not registered"
            )
        for sign, cause in _TLS_FAULTS.items():
            if sign in details.lower():
                return UserError(f"Refused the server at {self._address}: {cause}.")
        return Disconnected(f"{details.rpartition(': ')[2]:.200}")
