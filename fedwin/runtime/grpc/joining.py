"""A node's first call to its server, and why it may fail."""

import contextlib
from typing import Literal

import grpc

from fedwin import __version__
from fedwin.errors import UserError
from fedwin.runtime.grpc import flower
from fedwin.runtime.grpc.flower import fleet
from fedwin.runtime.grpc.greeting import CHECK_HEADER, REVOKED, UNKNOWN_KEY, VERSION_HEADER, Welcome
from fedwin.runtime.grpc.kits.site import SiteKit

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
