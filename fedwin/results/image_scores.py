"""A site's per-image scores: a CSV file that stays in its own folder."""

import numpy as np

from fedwin.data import Site
from fedwin.files import csv_text, safe_name
from fedwin.tasks import Decision, Task


def scores_name(client: str, site: str) -> str:
    """The file's name in the client's folder. A pooled client has one for each of its sites."""
    return "scores.csv" if client == site else f"scores-{safe_name(site)}.csv"


def image_scores_text(
    site: Site, rows: np.ndarray, task: Task, probabilities: np.ndarray, decision: Decision
) -> str:
    """The site's own columns for `rows`, then `prediction`, and `p_<class>` for each class."""
    ours = ["prediction", *(f"p_{name}" for name in task.classes)]
    table = site.table.iloc[rows]
    header = [f"manifest_{column}" if column in ours else column for column in table.columns]
    predictions = task.predictions(probabilities, decision)
    cells = zip(table.itertuples(index=False), predictions, probabilities.tolist(), strict=True)
    return csv_text([*header, *ours], ([*own, prediction, *values] for own, prediction, values in cells))
