"""Making a site's `Evidence` from its per-image scores, and reading the draws in it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedwin.analysis.intervals import (
    BLANK,
    MOST_GROUPS,
    RESAMPLES,
    Grouping,
    patient_draws,
    resampled_metrics,
)
from fedwin.configs.schema import GroupBy, columns_of
from fedwin.data.labels import in_order, spellings
from fedwin.tasks.evidence import Counts, Drawn, Evidence, Group, without_small
from fedwin.tasks.metrics import BY_PATIENT
from fedwin.tasks.scores import ScoreTable, score

MOST_METRICS = 600  # whose draws fit in a header. The findings' own come last
MOST_CURVES = 200


def evidence_of(
    table: ScoreTable, metric: str, *, least: int, secret: str, pairing: str, columns: Sequence[str] = ()
) -> Evidence:
    """Return what may leave of a table, for a site whose `min_images` is `least`.

    Only a metric that the site states gets draws. They follow from `secret` and the number of patients, so
    they are paired across runs, and nobody else can tell who was drawn.
    """
    stated, table = score(table, metric, least), table.reportable(least)
    if len(table) < least:
        return Evidence(pairing)
    counts, draws = table.counts(least), {}
    if _patients(table) >= least:
        if stated.patient_score is not None:
            draws = patient_draws(table, metric, secret)
        every = resampled_metrics(table, secret)
        draws |= {name: values for name, values in every.items() if stated.metrics[name] is not None}
    return Evidence(
        pairing,
        {name: Drawn.of(draws[name]) for name in list(draws)[:MOST_METRICS]},
        counts if len(counts.curves) <= MOST_CURVES else Counts(),
        {column: _groups(table, column, metric, least, secret) for column in columns},
    )


def _patients(table: ScoreTable) -> int:
    return len(set(table.patients()))


def _groups(table: ScoreTable, column: str, metric: str, least: int, secret: str) -> dict[str, Group]:
    """Score each value that `least` patients have, so long as those of no such value are none or as many."""
    cells = table.columns.get(column, [""] * len(table))
    spelt = spellings(cell for cell in cells if cell.strip())
    values = np.array([spelt.get(cell, BLANK) for cell in cells], dtype=object)
    parts = {name: table.only(values == name) for name in in_order(set(values))}
    sizes = without_small([_patients(part) for part in parts.values()], least)
    large = [name for name, size in zip(parts, sizes, strict=True) if size]
    found = {}
    for name in sorted(large, key=lambda name: -len(parts[name]))[:MOST_GROUPS]:
        part = parts[name].reportable(least)
        if score(part, metric, least, thorough=False).score is not None:
            draws = resampled_metrics(part, f"{secret} {column} {name}", only=metric)[metric]
            found[name] = Group(len(parts[name]), Drawn.of(draws))
    return found


def sent_draws(
    entry: dict[str, Any], sent: Evidence | None, resamples: int = RESAMPLES
) -> dict[str, np.ndarray]:
    """Return each metric of a site's `entry` in a summary as `resampled_metrics` would, by what it `sent`."""
    stated = entry["metrics"] | {BY_PATIENT: entry.get("patient_score")}
    drawn = sent.metrics if sent else {}
    return {
        name: np.r_[value, drawn.get(name, Drawn(value)).values(resamples)[1:]]
        for name, value in stated.items()
        if value is not None
    }


class SentGroups(Grouping):
    """The groups that real sites sent, under one spelling of each."""

    def __init__(self, group_by: GroupBy, sites: Sequence[Evidence]) -> None:
        self._spelt = {
            column: spellings(name for site in sites for name in site.groups.get(column, {}))
            for column in columns_of(group_by)
        }
        values = {column: in_order(set(spelt.values())) for column, spelt in self._spelt.items()}
        super().__init__({column: sorted(own, key=BLANK.__eq__) for column, own in values.items()})

    def divide(self, site: Evidence) -> dict[str, Group]:
        own = {
            self.name(column, spelt[value]): group
            for column, spelt in self._spelt.items()
            for value, group in site.groups.get(column, {}).items()
        }
        return {name: own[name] for name in self.names if name in own}
