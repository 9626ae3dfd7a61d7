"""A dry run, as a summary and then a list of the messages that would leave."""

import json
import re
import textwrap
from typing import Any

from fedwin.cli.console import console
from fedwin.clients.plain_words import READABLE, contents_of, is_private
from fedwin.federation import protocol
from fedwin.federation.secure.layout import MASKED
from fedwin.reports.hospital_page import NEVER, STILL_EXPOSED, size_text
from fedwin.words import counted
from fedwin.workflows.dry_run import DryRun


def print_dry_run(result: DryRun) -> None:
    _print_summary(result)
    console.print("Every message, in full\n", style="bold")
    for role, entries in (("a training site", result.training), ("an unseen site", result.unseen)):
        console.print(f"As {role}, {'this' if entries else 'nothing'} would leave:", style="bold")
        for entry in entries:
            console.print(_text(entry))
        console.print()
    console.print("`train` and `evaluate` repeat every round. Nothing was sent. The summary is at the top.")
    console.print(_approval(result))


def _print_summary(result: DryRun) -> None:
    plans = result.plans
    console.print(f"Summary for {result.site}. Nothing was sent.\n", style="bold")
    _say(
        f"The node connects out to {result.address} over TLS. It opens no port, and runs no code from there."
    )
    _say(f"{NEVER} leaves. audit.jsonl records each message.")
    if result.training:
        most = max((plan.rounds for plan in plans if plan.has_network), default=0)
        methods = ", ".join(dict.fromkeys(plan.method.name for plan in plans))
        rounds = counted(most, "round") if most else "no rounds"
        console.print(f"\nIf this hospital trains ({methods}, {rounds}), this leaves:", style="bold")
        _print_by_protection(result.training)
        if updates := [entry["bytes"] for entry in result.training if entry.get("weights")]:
            each, total = size_text(max(updates)), size_text(max(updates) * most)
            span = "at most in each of the study's runs" if result.is_study else "in all"
            _say(f"The weights take {each} a round, and {total} {span}.", "  ")
    if result.unseen:
        console.print("\nIf it only tests the model, this leaves:", style="bold")
        _print_by_protection(result.unseen)
    console.print("\nBefore you agree", style="bold")
    _say(STILL_EXPOSED)
    if result.is_study:
        _say(
            "A study with several folds sums overlapping sets of hospitals, so the server and the other "
            "hospitals can work out this one's own first update, first statistics and probes' sums. A policy "
            "that demands secure sums refuses such a study, unless its consents list overlapping_sums."
        )
    if result.joins_pairs:
        _say(
            "If only two sites are summed, each can work out what the other has masked. "
            "min_summed_sites: 3 in policy.yaml refuses such a sum."
        )
    console.print(f"{_approval(result)}\n")


def _print_by_protection(entries: list[dict[str, Any]]) -> None:
    """Print each thing that leaves once, under who can read it."""
    groups: dict[str, dict[str, None]] = {}
    for entry in entries:
        private = is_private([other for other in entries if other["run"] == entry["run"]])
        for what, how in contents_of(entry, private):
            groups.setdefault(how, {})[what] = None
    for how in sorted(groups, key=lambda how: how == READABLE):
        _say(how, "  ")
        for what in groups[how]:
            _say(what, "    - ")


def _say(text: str, start: str = "") -> None:
    console.print(textwrap.fill(text, 100, initial_indent=start, subsequent_indent=" " * len(start)))


def _approval(result: DryRun) -> str:
    return f"To allow these settings only, put in policy.yaml: approved_config: {result.settings_hash}"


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
