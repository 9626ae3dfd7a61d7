"""A dry run, as a list of the messages that would leave."""

import json
import re
from typing import Any

from fedwin.cli.console import console
from fedwin.federation import protocol
from fedwin.federation.secure.layout import MASKED
from fedwin.workflows.dry_run import DryRun


def print_dry_run(result: DryRun) -> None:
    for role, entries in (("a training site", result.training), ("an unseen site", result.unseen)):
        console.print(f"As {role}, {'this' if entries else 'nothing'} would leave:", style="bold")
        for entry in entries:
            console.print(_text(entry))
        console.print()
    if result.joins_pairs:
        console.print(
            "If only two sites are summed, each can work out what the other has masked. "
            "min_summed_sites: 3 in policy.yaml refuses such a sum."
        )
    console.print("`train` and `evaluate` repeat every round. Nothing was sent.")
    console.print(
        f"To allow these settings only, put in policy.yaml: approved_config: {result.settings_hash}"
    )


def _text(entry: dict[str, Any]) -> str:
    if "error" in entry:
        return f"\n{entry['kind']}: only the error {json.dumps(entry['error'])}"
    header = {key: value for key, value in entry["header"].items() if key != "nonce"}
    text = re.sub(
        r'"draws": "(\w+)"', lambda found: f'"draws": "{len(found[1]) // 2} bytes"', json.dumps(header)
    )
    lines = [f"\n{entry['kind']}: {entry['bytes']:,} bytes", f"  header: {text}"]
    statistic = "probes' sums" if entry["kind"] == protocol.SUMS else "summary"
    if MASKED in entry["statistics"] and "start" in header:
        held = f"the weights, and any terms and {statistic}" if entry["weights"] else f"any {statistic}"
        return "\n".join([*lines, f"  masked: {held}, which the server can only add up"])
    lines += [f"  {statistic} of {name} {shape}" for name, shape in entry["statistics"].items()]
    lines += [f"  weight {name} {shape}" for name, shape in entry["weights"].items()]
    for term, shapes in entry.get("terms", {}).items():
        lines += [f"  {term} of {name} {shape}" for name, shape in shapes.items()]
    return "\n".join(lines)
