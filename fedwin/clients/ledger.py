"""What a site remembers for its policy's sake: its role in each run, and how many updates have left."""

import json
from dataclasses import dataclass, field

from fedwin.clients.store import Store
from fedwin.errors import UserError
from fedwin.files import check_format

FORMAT = 1
LEDGER = "ledger.json"


@dataclass(frozen=True)
class Ledger:
    updates_sent: int = 0
    roles: dict[str, str] = field(default_factory=dict)  # by run: "train" or "unseen"

    @classmethod
    def load(cls, store: Store) -> "Ledger":
        content = store.read(LEDGER)
        if content is None:
            return cls()
        try:
            values = json.loads(content)
            found, ledger = values["format"], cls(int(values["updates_sent"]), dict(values["roles"]))
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"The site's {LEDGER} is damaged. Restore it from a backup.") from error
        check_format(found, FORMAT, LEDGER)
        return ledger

    def record(self, store: Store, run: str, role: str, updates: int) -> None:
        after = Ledger(self.updates_sent + updates, self.roles | {run: role})
        if after != self:
            store.write(LEDGER, json.dumps({"format": FORMAT, **vars(after)}).encode())
