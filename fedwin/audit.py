"""Verify a site's audit log: that no line was changed, removed or put in before a later one.

  python -m fedwin.audit log=KITS/sites/a                 the site's folder, or the audit.jsonl in it
  python -m fedwin.audit log=KITS/sites/a head=HASH       and that it still holds all that it held then

It prints the log's head. Keep that off the machine: the chain has no secret, so only an earlier head shows
that the log's end was changed or cut off, or that its hashes were made anew. It exits with 1 on a fault.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedwin.cli import console, run_command
from fedwin.clients.audit import Chain, read_chain
from fedwin.configs.typed import Keys
from fedwin.errors import UserError, os_errors, raise_problems


@dataclass
class AuditConfig(Keys):
    log: str | None = None
    """A site's folder, or its `audit.jsonl`."""
    head: str | None = None
    """A head that an earlier check printed. The log must still hold everything up to it."""

    def conflicts(self) -> Iterator[str]:
        if self.log is None:
            yield "log= is needed: a site's folder, or its audit.jsonl"


def _faults(chain: Chain, head: str | None) -> Iterator[str]:
    for start, end in chain.broken:
        if start == end:
            yield f"line {end} follows a line that is missing, or was changed"
        else:
            yield f"between lines {start} and {end}, a line was changed, removed or put in"
    if head and head.lower() not in chain.lines:
        yield f"it never had the head {head}: its end was changed or cut off, or it is another log"


def _audit(config: AuditConfig) -> None:
    path = Path(str(config.log)).expanduser()
    path = path / "audit.jsonl" if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"There is no file {path}. A site's log begins with its first reply.")
    with os_errors(f"Cannot read {path}"), path.open("rb") as file:
        chain = read_chain(file)
    if not (chain.chained or chain.old):
        raise UserError(f"{path} holds no line of an audit log.")
    raise_problems(f"{path} does not verify", _faults(chain, config.head))
    console.print(f"{path}: no link is broken. Chained lines: {chain.chained}. Older lines: {chain.old}.")
    if chain.torn:
        console.print(f"Unreadable, as after a crash: line {', '.join(map(str, chain.torn[:20]))}.")
    if chain.loose:
        console.print(f"Lines at the end that no later one vouches for: {chain.loose}.")
    if config.head:
        console.print(f"The earlier head is that of line {chain.lines[config.head.lower()]}.")
    console.print(f"Head: {chain.head}")


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(AuditConfig, _audit, __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main())
