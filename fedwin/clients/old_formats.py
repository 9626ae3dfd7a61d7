"""Reading the privacy record and the audit log that release 0.1.0 left in a site's folder."""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from fedwin.federation import tensors
from fedwin.federation.accounting import Mechanism, calibrated, count_noise, renyi_epsilon

_PAID_ROUNDS = re.compile(rb'"run": ?"(\w+)".*"paid_rounds": ?([1-9]\d*)')


def payments_in_old_log(lines: Iterable[bytes]) -> int:
    """Count the budget's payments in an audit log whose lines have no `paid`: a count and rounds a run."""
    rounds = {found[1]: int(found[2]) for found in map(_PAID_ROUNDS.search, lines) if found}
    return len(rounds) + sum(rounds.values())


def upgraded_budget(runs: dict[str, Any], files: dict[str, bytes]) -> dict[str, Any]:
    """Return format 2 of `privacy.json`, from the `runs` of format 1 and the `files` under `private/`.

    The split is that of the last run that trained, which may not have ended.
    """
    runs = dict(runs)
    keys = [account["settings"] for account in sorted(runs.values(), key=lambda each: bool(each["rounds"]))]
    split = {"seed": keys[-1]["seed"], "val_fraction": keys[-1]["data.val_fraction"]} if keys else None
    return {"runs": {run: _upgraded_account(run, runs[run], files) for run in runs}, "split": split}


def _upgraded_account(run: str, account: dict[str, Any], files: dict[str, bytes]) -> dict[str, Any]:
    """Add what format 1 implied: the image as the unit, Rényi's noise, and payment before a reply is kept."""
    keys, counts = account["settings"], dict(account["images"])
    mechanism = Mechanism(count_noise(keys["privacy.epsilon"]), keys["privacy.delta"]).sampling(
        sum(counts.values()), keys["train.batch_size"], keys["train.epochs"]
    )
    replies, numbers = {}, [keys["rounds"] if account["rounds"] >= keys["rounds"] else 0]
    for name in (name for name in files if name.startswith(f"private/{run}/")):
        with suppress(tensors.DamagedFile):
            header, _ = tensors.load(files[name], 1, name)
            if "basis" not in header:  # or else it was kept since, and its payment failed
                numbers.append(json.loads(header["question"])[0])
                replies[name] = hashlib.sha256(files[name]).hexdigest()
    return account | {
        "units": dict.fromkeys(counts, "image"),
        "mechanism": asdict(calibrated(mechanism, keys["rounds"], keys["privacy.epsilon"], renyi_epsilon)),
        "last_round": max(numbers),
        "replies": replies,
    }
