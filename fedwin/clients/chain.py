"""The hashes that chain an audit log's lines.

A line's `previous` is the SHA-256 of the chained line before it and of any others since: those of release
0.1.0, which have no `previous`, and those that a crash cut short. Each line is hashed with one line feed,
however it ends, and blank lines are left out. The head is what the next line's `previous` will be.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

LINK = "previous"
FIRST_LOOK = 2**16  # bytes at the end of a log


@dataclass
class Chain:
    """What a reading of a whole log finds. Lines count from 1."""

    head: str = hashlib.sha256().hexdigest()
    lines: dict[str, int] = field(default_factory=dict)  # the line at which the log had each head
    chained: int = 0
    old: int = 0
    torn: list[int] = field(default_factory=list)
    broken: list[tuple[int, int]] = field(default_factory=list)  # each link that fails: from, to
    loose: int = 0  # the lines that follow the last chained one


def endings(log: BinaryIO) -> Iterator[Iterable[bytes]]:
    """The last lines of an open log, then ever more of them, and in the end all."""
    size, look = log.seek(0, os.SEEK_END), FIRST_LOOK
    while log.seek(max(size - look, 0)):
        log.readline()  # it may have begun earlier
        yield log
        look *= 8
    yield log


def head_of(log: BinaryIO) -> str:
    """The head of an open log. It reads only the end, and further back until that holds a chained line."""
    for lines in endings(log):
        digest, chained = hashlib.sha256(), False
        for line in filter(None, map(bytes.strip, lines)):
            if LINK in (_entry(line) or {}):
                digest, chained = hashlib.sha256(), True
            digest.update(line + b"\n")
        if chained:
            break
    return digest.hexdigest()


def read_chain(lines: Iterable[bytes]) -> Chain:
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
