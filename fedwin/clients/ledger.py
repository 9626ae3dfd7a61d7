"""What a site remembers for its policy's sake: its role in each run, and how much has left."""

import json
from dataclasses import dataclass, field
from typing import Any

from fedwin.clients.store import Store, read_record

FORMAT = 1
LEDGER = "ledger.json"


@dataclass(frozen=True)
class Ledger:
    updates_sent: int = 0
    roles: dict[str, str] = field(default_factory=dict)  # by run: "train" or "unseen"
    paid: int = 0  # the payments that privacy.json held when the last reply left

    @classmethod
    def load(cls, store: Store) -> "Ledger":
        def checked(kept: dict[str, Any]) -> "Ledger":
            return cls(int(kept["updates_sent"]), dict(kept["roles"]), int(kept.get("paid", 0)))

        return read_record(store, LEDGER, FORMAT, checked) or cls()

    def record(self, store: Store, run: str, role: str, updates: int, paid: int) -> None:
        after = Ledger(self.updates_sent + updates, self.roles | {run: role}, paid)
        if after != self:
            store.write(LEDGER, json.dumps({"format": FORMAT, **vars(after)}).encode())
