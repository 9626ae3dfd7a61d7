"""The first release's way for a method to change the server's work: three flags and `shares`."""

import functools
from typing import Any


class ReleasedHooks:
    conditioned = False  # sites send summaries and get a bank
    needs_bank = False  # it cannot run without another site to draw on
    weighs_by_gap = False  # `shares` decides each site's share of the average

    def shares(self, last: dict[str, float], gaps: dict[str, float], progress: float) -> dict[str, float]:
        return last


@functools.cache
def with_released_rules(plug_in: Any, bank_rule: type, gap_rule: type) -> Any:
    """The plug-in with the server rules that its flags ask for. DCN layers got a bank without a flag, too."""
    wanted = [gap_rule, bank_rule] if plug_in.weighs_by_gap else [bank_rule]
    if any(issubclass(rule, plug_in) for rule in wanted):  # it is `Method` itself
        return plug_in
    rules = [rule for rule in wanted if not issubclass(plug_in, rule)]
    own: dict[str, Any] = {"can_do_without_bank": False} if plug_in.needs_bank else {}
    own["__reduce__"] = lambda self: (_unpickled, (plug_in, bank_rule, gap_rule), vars(self))
    return type(plug_in.__name__, (plug_in, *rules), own)


def _unpickled(*classes: type) -> Any:
    return object.__new__(with_released_rules(*classes))
