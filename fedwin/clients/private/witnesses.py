"""What shows that `privacy.json` was lost or rolled back: others who know how many payments it had.

They are the ledger, the audit log, a mark outside the site's folder and, within a run, the server.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from fedwin.clients import audit
from fedwin.clients.admission import Refusal
from fedwin.clients.instruction import Instruction
from fedwin.clients.ledger import Ledger
from fedwin.clients.private.budget import BUDGET, Budget
from fedwin.errors import UserError
from fedwin.federation.secure.identity import SITE_KEY
from fedwin.files import read_small, write_atomically
from fedwin.words import counted

_REMEDY = (
    "Put back the latest copy, as an older one is refused too. If there is none, go on in a new kit, and "
    f"lower its max_epsilon by what the lines of {audit.AUDIT} say was spent."
)


def witnessed(ins: Instruction, ledger: Ledger) -> int:
    """The most payments that the site is known to have made."""
    return max(ledger.paid, audit.paid(ins.store), _marked(_mark_file(ins)))


def require_latest(ins: Instruction, budget: Budget, paid: int) -> None:
    """Refuse, unless the record holds all that was `paid`, and every round that the server has accepted."""
    if budget.payments < paid:
        raise Refusal(
            "privacy_record",
            f"{BUDGET} is lost or rolled back: it holds {counted(budget.payments, 'payment')}, and the site "
            f"has made {paid}. {_REMEDY}",
        )
    account, accepted = budget.runs.get(ins.request.run), ins.request.state_round or 0
    trains = ins.plan.privacy.epsilon is not None and ins.plan.has_network
    if trains and accepted > (account.last_round if account else 0):
        raise Refusal(
            "privacy_record",
            f"{BUDGET} is lost or rolled back: it lacks round {accepted}, which the server has. {_REMEDY}",
        )


def mark(ins: Instruction, paid: int) -> None:
    """Leave the mark, which outlasts a restore of the whole folder. A node's home may be read-only."""
    if (file := _mark_file(ins)) and paid > _marked(file):
        with suppress(UserError, OSError):
            write_atomically(file, str(paid))


def _marked(file: Path | None) -> int:
    with suppress(OSError, ValueError):
        return int(read_small(file)) if file else 0
    return 0


def _mark_file(ins: Instruction) -> Path | None:
    """A simulated site has none: copies of a run's folder are the user's to resume."""
    if ins.setup.folder is None or ins.setup.simulated:
        return None
    place = os.fsencode(Path(ins.setup.folder).resolve() / ins.setup.name)
    name = hashlib.sha256(place + (ins.store.read(SITE_KEY) or b"")).hexdigest()[:32]
    data = os.path.expanduser(os.environ.get("XDG_DATA_HOME") or "~/.local/share")  # noqa: PTH111  (no home)
    return Path(data, "fedwin", "budgets", name)
