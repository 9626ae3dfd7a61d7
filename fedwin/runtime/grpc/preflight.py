"""A node's way to its server, tried step by step. The node does not join, and no request is answered."""

import socket
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, get_args
from urllib.parse import urlsplit

from fedwin import __version__
from fedwin.runtime.grpc.connection import Disconnected, Refused, Step, Welcome, join, leave, open_channel
from fedwin.runtime.grpc.kits import SiteKit

STEPS = ("host", "port", *get_args(Step))
PATIENCE = 10  # seconds, for the port
MOST_AHEAD, MOST_BEHIND = 5, 305  # seconds: Flower's limits on a node's clock


@dataclass(frozen=True)
class Finding:
    step: str
    verdict: Literal["ok", "warning", "failed", "not tried"]
    text: str = ""


def try_server(kit: SiteKit, address: str, proxy: str | None) -> list[Finding]:
    """A finding for each of `STEPS`. Each needs those before it."""
    found = {finding.step: finding for finding in _findings(kit, address, proxy)}
    return [found.get(step, Finding(step, "not tried")) for step in STEPS]


def _findings(kit: SiteKit, address: str, proxy: str | None) -> Iterator[Finding]:
    """Behind a proxy, only the proxy need be known here. No text repeats its password."""
    first = urlsplit(proxy or f"//{address}")
    host, port, whose = first.hostname, first.port or 0, "the proxy " if proxy else ""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        remedy = "Check the name and this machine's DNS, or set proxy="
        yield Finding("host", "failed", f"Cannot look up {whose}{host}: {error}. {remedy}.")
        return
    yield Finding("host", "ok", f"{whose}{host} is {found[0][4][0]}")
    try:
        socket.create_connection((host, port), PATIENCE).close()
    except OSError as error:
        remedy = "It must be running, and the firewall must let this machine out to that port"
        yield Finding("port", "failed", f"Cannot reach {whose}{host} on port {port}: {error}. {remedy}.")
        return
    yield Finding("port", "ok", f"{whose}{host} answers on port {port}")
    with open_channel(kit, address, proxy) as channel:
        try:
            node_id, welcome = join(channel, kit, address, 10, check=True)
        except Disconnected as error:
            yield Finding("port", "failed", f"No server answers at {address}: {error}.")
        except Refused as error:
            yield from (Finding(step, "ok") for step in STEPS[2 : STEPS.index(error.step)])
            yield Finding(error.step, "failed", str(error))
        else:
            leave(channel, kit, node_id)
            yield from _welcomed(kit, welcome)


def _welcomed(kit: SiteKit, welcome: Welcome) -> Iterator[Finding]:
    ends = f", and valid until {welcome.certificate_ends:%Y-%m-%d}" if welcome.certificate_ends else ""
    if warnings := kit.endings(welcome.certificate_ends):
        yield Finding("certificate", "warning", " ".join(warnings))
    else:
        yield Finding("certificate", "ok", f"signed by this kit's CA{ends}")
    yield _clock(welcome.time)
    name = f" as {welcome.name}" if welcome.name else ""
    yield Finding("name", "ok", f"the key is registered{name}")
    theirs = f", and {welcome.version:.20} at the server" if welcome.version else ""
    yield Finding("version", "ok", f"fedwin {__version__} here{theirs}")


def _clock(server: datetime | None) -> Finding:
    if server is None:
        return Finding("clock", "ok")
    ahead = (datetime.now(UTC) - server).total_seconds()
    text = f"{abs(ahead):.1f} s {'ahead of' if ahead >= 0 else 'behind'} the server's"
    if -MOST_BEHIND / 2 < ahead < MOST_AHEAD / 2:
        return Finding("clock", "ok", text)
    return Finding("clock", "warning", f"{text}. At 5 s ahead or 5 minutes behind it is refused. Use NTP.")
