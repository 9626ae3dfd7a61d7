"""What a hospital gains from a federation, from its own per-image scores of two runs."""

import logging
from dataclasses import dataclass

import numpy as np

from fedwin.analysis.intervals import Estimate, compared, resampled_metrics
from fedwin.errors import UserError
from fedwin.store.site_runs import SiteRun, stored_runs
from fedwin.tasks import build_task
from fedwin.tasks.metrics import smallest
from fedwin.tasks.scores import ScoreTable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gain:
    """The headline metric of a federated run and of a `local` one, and their paired difference."""

    federated: SiteRun
    local: SiteRun
    together: Estimate
    alone: Estimate
    gain: Estimate


def gains_of(run: SiteRun, table: ScoreTable) -> list[Gain]:
    """Compare a run, whose scores are `table`, with the site's others on the same validation images.

    A federated run is set beside the latest `local` one, and a `local` run beside every federated one.
    """
    found, own = [], _in_order(table)
    for other in stored_runs(run.folder)[::-1] if run.role == "train" else []:
        if other.role != "train" or other.alone == run.alone or _question(other) != _question(run):
            continue
        try:
            theirs = _in_order(other.table())
        except UserError as error:
            logger.warning(f"The report leaves out the run {other.run}: {error}")
            continue
        if not _same_images(own, theirs):
            continue
        if not run.alone:
            return [_gain(run, own, other, theirs)]
        found.append(_gain(other, theirs, run, own))
    return found


def _gain(federated: SiteRun, together: ScoreTable, local: SiteRun, alone: ScoreTable) -> Gain:
    """Both tables get the same resamples of the patients, so the difference is paired."""
    metric = build_task(federated.plan).metric
    one, other = (
        {0: resampled_metrics(table, federated.site, only=metric)[metric]} for table in (together, alone)
    )
    return Gain(federated, local, *compared(one, other, smallest(metric)))


def _question(run: SiteRun) -> tuple[object, ...]:
    """What a run's model is asked of an image."""
    return run.plan.task, run.plan.classes, run.plan.data.structures


def _in_order(table: ScoreTable) -> ScoreTable:
    return table.only(np.argsort(table.columns["path"], kind="stable"))


def _same_images(one: ScoreTable, other: ScoreTable) -> bool:
    """Tell whether two tables have the same images, of the same patients, with the same answers."""
    pairs = [(one.columns.get(name), other.columns.get(name)) for name in ("path", "patient", "mask")]
    pairs.append((getattr(one, "targets", None), getattr(other, "targets", None)))
    return all(np.array_equal(np.asarray(first), np.asarray(second)) for first, second in pairs)
