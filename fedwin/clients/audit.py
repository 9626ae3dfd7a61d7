"""A site's audit log: a line of JSON for every message that leaves, written before it does, and chained.

A line's `previous` is the SHA-256 of the chained line before it and of any others since: those of release
0.1.0, which have no `previous`, and those that a crash cut short. Each line is hashed with one line feed,
however it ends, and blank lines are left out. The head is what the next line's `previous` will be.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, BinaryIO

if TYPE_CHECKING:  # `fedwin audit` starts without PyTorch and Flower
    from flwr.app import Error

    from fedwin.clients.folder import SiteFolder
    from fedwin.federation.protocol import Request

FORMAT = 1
AUDIT = "audit.jsonl"
LINK = "previous"
FIRST_LOOK = 2**16  # bytes at the end of a log


def record(store: "SiteFolder", kind: str, request: "Request | None", values: dict[str, Any]) -> None:
    """Add a line to the log. `request` is None if it could not be read."""
    with store.open(AUDIT) as log:
        for lines in endings(log):
            if (chain := read_chain(lines)).chained:  # the head rests on no line before a chained one
                break
    entry = {
        "format": FORMAT,
        "time": timestamp(),
        "run": request and request.run,
        "round": request and request.round,
        "kind": kind,
        **values,
        LINK: chain.head,
    }
    store.append(AUDIT, json.dumps(entry, separators=(",", ":")).encode() + b"\n")


def record_error(store: "SiteFolder", kind: str, request: "Request | None", error: "Error") -> None:
    record(store, kind, request, {"error": {"code": error.code, "reason": error.reason}})


def read_audit(store: "SiteFolder") -> list[dict[str, Any]]:
    """Return the log's entries. A line that a crash cut short is passed over, as its message never left."""
    entries = map(_entry, (store.read(AUDIT) or b"").splitlines())
    return [entry for entry in entries if entry is not None]


def entries_of(store: "SiteFolder", run: str, kind: str) -> list[dict[str, Any]]:
    """Return one run's entries and all those of one kind, from a log that may hold years of others."""
    with store.open(AUDIT) as log:
        entries = [_entry(line) for line in log if run.encode() in line or kind.encode() in line]
    return [entry for entry in entries if entry and (entry.get("run") == run or entry.get("kind") == kind)]


def timestamp() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


@dataclass
class Chain:
    """What a reading of a log finds. Lines count from 1."""

    head: str = hashlib.sha256().hexdigest()
    lines: dict[str, int] = field(default_factory=dict)  # the line at which the log had each head
    chained: int = 0
    old: int = 0
    torn: list[int] = field(default_factory=list)
    broken: list[tuple[int, int]] = field(default_factory=list)  # each link that fails: from, to
    loose: int = 0  # the lines that follow the last chained one


def endings(log: BinaryIO) -> Iterator[Iterable[bytes]]:
    """Yield the last lines of an open log, then ever more of them, and in the end all."""
    size, look = log.seek(0, os.SEEK_END), FIRST_LOOK
    while log.seek(max(size - look, 0)):
        log.readline()  # it may have begun earlier
        yield log
        look *= 8
    yield log


def read_chain(lines: Iterable[bytes]) -> Chain:
    """Follow the links of a log's lines."""
    chain, digest, start = Chain(), hashlib.sha256(), 1
    for number, ended in enumerate(lines, 1):
        if not (line := ended.strip()):
            continue
        entry = _entry(line)
        if entry is None:
            chain.torn.append(number)
            chain.loose += 1
        elif LINK not in entry:
            chain.old += 1
            chain.loose += 1
        else:
            if entry[LINK] != chain.head:
                chain.broken.append((start, number))
            chain.chained += 1
            digest, start, chain.loose = hashlib.sha256(), number, 0
        digest.update(line + b"\n")
        chain.head = digest.hexdigest()
        chain.lines[chain.head] = number
    return chain


def _entry(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) else None
