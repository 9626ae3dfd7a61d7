"""Comparing class names in a dry run: an invented site, in memory, has the same ones."""

import secrets
from collections.abc import Callable

from flwr.app import Message

from fedwin.federation.protocol import DataReport, Naming, NamingKey, decode
from fedwin.federation.secure.names import DIGITS, Namer

PEER = "another site with the same class names"


def rehearse_describing(ask: Callable[[Naming | None], Message], site: str, names: list[str]) -> Message:
    """Ask a site to describe itself in as many steps as it takes, and return its last reply."""
    reply = ask(None)
    if reply.has_error() or (own := decode(reply.content, DataReport).header.key) is None:
        return reply
    peer = Namer(secrets.token_bytes(32), names)
    keys = {PEER: NamingKey(key=peer.key, signature="")}
    ask(Naming(keys=keys, certificates={}))
    proofs = [tag[DIGITS:] for tag in peer.tags({site: own.key})[site]]
    return ask(Naming(keys=keys, certificates={}, proofs=proofs))
