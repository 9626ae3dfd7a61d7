"""From format 1 of `privacy.json`, which release 0.1.0 wrote, to format 2."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from fedwin.clients.store import Store
from fedwin.federation import tensors
from fedwin.federation.accounting import Mechanism, calibrated, count_noise, renyi_epsilon


def upgraded(runs: dict[str, Any], store: Store) -> dict[str, Any]:
    """The record's keys. The split is that of the last run that trained, which may not have ended."""
    runs = dict(runs)
    keys = [account["settings"] for account in sorted(runs.values(), key=lambda each: bool(each["rounds"]))]
    split = {"seed": keys[-1]["seed"], "val_fraction": keys[-1]["data.val_fraction"]} if keys else None
    return {"runs": {run: _account(run, runs[run], store) for run in runs}, "split": split}


def _account(run: str, account: dict[str, Any], store: Store) -> dict[str, Any]:
    """Its unit was the image, its noise was the Rényi accountant's, and it paid before it kept a reply."""
    keys, counts = account["settings"], dict(account["images"])
    mechanism = Mechanism(count_noise(keys["privacy.epsilon"]), keys["privacy.delta"]).sampling(
        sum(counts.values()), keys["train.batch_size"], keys["train.epochs"]
    )
    replies, numbers = {}, [keys["rounds"] if account["rounds"] >= keys["rounds"] else 0]
    for name in store.names(f"private/{run}"):
        with suppress(tensors.DamagedFile):
            content = store.read(name) or b""
            header, _ = tensors.load(content, 1, name)
            if "basis" not in header:  # or else it was kept since, and its payment failed
                numbers.append(json.loads(header["question"])[0])
                replies[name] = hashlib.sha256(content).hexdigest()
    return account | {
        "units": dict.fromkeys(counts, "image"),
        "mechanism": asdict(calibrated(mechanism, keys["rounds"], keys["privacy.epsilon"], renyi_epsilon)),
        "last_round": max(numbers),
        "replies": replies,
    }
