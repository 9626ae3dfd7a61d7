"""A site's audit log: a line of JSON for every message that leaves, written before it does, and chained."""

import contextlib
import json
import re
from datetime import UTC, datetime
from typing import Any

from flwr.app import Error, RecordDict

from fedwin.clients.chain import LINK, endings, head_of
from fedwin.clients.store import Store
from fedwin.federation.protocol import Packet, Request, measure
from fedwin.federation.tensors import Tensors

FORMAT = 1
AUDIT = "audit.jsonl"
_PAID = re.compile(rb'"paid": ?(\d+)')
_PAID_ROUNDS = re.compile(rb'"run": ?"(\w+)".*"paid_rounds": ?([1-9]\d*)')  # as release 0.1.0 told it


def record_reply(
    store: Store, kind: str, request: Request, reply: Packet[Any], content: RecordDict, paid: int
) -> None:
    """`paid` is the number of payments that the site has made from its privacy budget."""
    values = {
        "paid": paid,
        **measure(content),
        "header": reply.header.model_dump(mode="json"),
        "weights": _shapes(reply.weights),
        "statistics": _shapes(reply.statistics),
    }
    if reply.terms:
        values["terms"] = {name: _shapes(tensors) for name, tensors in reply.terms.items()}
    _append(store, kind, request, values)


def record_error(store: Store, kind: str, request: Request | None, error: Error) -> None:
    """`request` is None if it could not be read."""
    _append(store, kind, request, {"error": {"code": error.code, "reason": error.reason}})


def read_audit(store: Store) -> list[dict[str, Any]]:
    """A line that a crash cut short is passed over. Its message never left."""
    entries = []
    for line in (store.read(AUDIT) or b"").splitlines():
        with contextlib.suppress(ValueError):
            entries.append(json.loads(line))
    return entries


def paid(store: Store) -> int:
    """The payments from the privacy budget that the log's last reply knew of."""
    with store.open(AUDIT) as log:
        for lines in endings(log):
            last, rounds = None, {}
            for line in lines:
                if found := _PAID.search(line):
                    last = int(found[1])
                elif found := _PAID_ROUNDS.search(line):
                    rounds[found[1]] = int(found[2])
            if last is not None:
                return last
    return len(rounds) + sum(rounds.values())


def timestamp() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


def _shapes(tensors: Tensors) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def _append(store: Store, kind: str, request: Request | None, values: dict[str, Any]) -> None:
    with store.open(AUDIT) as log:
        head = head_of(log)
    entry = {
        "format": FORMAT,
        "time": timestamp(),
        "run": request and request.run,
        "round": request and request.round,
        "kind": kind,
        **values,
        LINK: head,
    }
    store.append(AUDIT, json.dumps(entry, separators=(",", ":")).encode() + b"\n")
