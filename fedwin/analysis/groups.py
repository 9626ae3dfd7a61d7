"""Dividing images by one of the manifest's columns, for `group_by=`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from fedwin.data.labels import in_order, spellings
from fedwin.errors import UserError
from fedwin.tasks.scores import ScoreTable

MOST_GROUPS = 12
BLANK, OTHERS = "(blank)", "(others)"
_IDENTIFYING = ("path", "patient", "mask")


def check_column(group_by: str | None, columns: Iterable[str]) -> None:
    """`columns` are those of every site together."""
    usable = [name for name in dict.fromkeys(columns) if name not in _IDENTIFYING]
    if group_by in _IDENTIFYING:
        raise UserError(f"group_by={group_by} would identify patients. Choose from {', '.join(usable)}.")
    if group_by is not None and group_by not in usable:
        raise UserError(f"group_by={group_by} is not a column of the data. Choose from {', '.join(usable)}.")


class Groups:
    """Each value is a group. Too many become quartiles if they are numbers, or else the commonest stay."""

    def __init__(self, column: str, sites: Sequence[ScoreTable]) -> None:
        check_column(column, (name for site in sites for name in site.columns))
        self.column = column
        values = [value for site in sites for value in self._values(site)]
        filled = [value for value in values if value.strip()]
        self.group_of = spellings(filled)
        self.names = in_order(set(self.group_of.values()))
        if len(self.names) > MOST_GROUPS:
            self._merge(filled)
        if len(filled) < len(values):
            self.names.append(BLANK)

    def divide(self, scores: ScoreTable) -> dict[str, ScoreTable]:
        """The groups that have images here."""
        groups = np.array([self.group_of.get(value, BLANK) for value in self._values(scores)], dtype=object)
        return {name: scores.only(groups == name) for name in self.names if name in groups}

    def _values(self, scores: ScoreTable) -> Iterable[str]:
        return scores.columns.get(self.column, [""] * len(scores))

    def _merge(self, values: list[str]) -> None:
        numbers = pd.to_numeric(pd.Series(values, dtype=object), errors="coerce").to_numpy(float)
        finite = numbers[np.isfinite(numbers)]
        if len(np.unique(finite)) > MOST_GROUPS:
            edges = np.unique(np.quantile(finite, [0, 0.25, 0.5, 0.75, 1], method="inverted_cdf"))
            self.names = [f"over {low:g} to {high:g}" for low, high in pairwise(edges)]
            self.names[0] = self.names[0].removeprefix("over ")
            places = np.searchsorted(edges[1:-1], numbers)
            self.group_of = {
                value: self.names[place] if np.isfinite(number) else OTHERS
                for value, number, place in zip(values, numbers, places, strict=True)
            }
        else:
            top = dict(Counter(self.group_of[value] for value in values).most_common(MOST_GROUPS - 1))
            self.names = in_order(top)
            self.group_of = {value: name if name in top else OTHERS for value, name in self.group_of.items()}
        if OTHERS in self.group_of.values():
            self.names.append(OTHERS)
