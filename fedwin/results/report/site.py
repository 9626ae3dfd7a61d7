"""What one site's per-image scores show, and a report of that alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedwin.results.bootstrap import RESAMPLES, resampled_metrics
from fedwin.results.groups import Groups
from fedwin.results.image_scores import ImageScores, read_image_scores
from fedwin.results.intervals import Estimate, estimate
from fedwin.results.report import figures
from fedwin.results.report.page import write_page
from fedwin.results.table import Column, Row, Table
from fedwin.tasks import Task
from fedwin.tasks.metrics import LABELS

INTERVALS = "In brackets: 95% bootstrap intervals, resampling patients where they are known and else images."

Pixels = Callable[[str], np.ndarray]  # an image's uint8 [H, W, 3], from its `path`


@dataclass(frozen=True)
class Example:
    picture: str
    path: str
    truth: str
    prediction: str


def write_site_report(
    out: Path,
    scores: Path,
    task: Task,
    *,
    site: str,
    facts: Mapping[str, object] | None = None,
    notes: Sequence[str] = (),
    synthetic: bool = False,
    group_by: str | None = None,
    resamples: int = RESAMPLES,
    seed: int = 0,
    min_images: int = 1,
    example_images: int = 0,
    pixels: Pixels | None = None,
) -> None:
    """Write the HTML file `out` from the per-image scores file `scores`.

    `facts` are listed at the top and `notes` shown as warnings. Its figures are those of `site_intervals`
    with the same arguments. `example_images` needs `pixels`, and shows that many of the worst errors.
    """
    found = read_image_scores(scores, task, min_images)
    metrics = estimates_of(found, site, resamples, seed)
    tables = [metrics_table("Metrics", "site", [("", site, len(found), metrics)], synthetic)]
    if found.multilabel:
        tables.append(findings_table({site: metrics}, task.classes, synthetic))
    if group_by:
        tables.append(groups_table(group_by, {site: found}, synthetic, resamples, seed))
    patients = {"patients": len(set(found.patients()))} if any(found.columns.get("patient", [])) else {}
    write_page(
        out,
        "site.html",
        title=f"The model at {site}",
        synthetic=synthetic,
        headline={LABELS[task.metric]: Column("", "interval").parts(metrics[task.metric])},
        facts={"images scored": len(found), **patients, **(facts or {})},
        notes=notes,
        tables=tables,
        roc=figures.roc_figure({site: figures.roc_by_class(found)}),
        confusions=[figures.confusion(site, [found])],
        examples={site: worst_errors(found, pixels, example_images)} if pixels and example_images else {},
    )


def estimates_of(
    scores: ImageScores, site: str, resamples: int = RESAMPLES, seed: int = 0
) -> dict[str, Estimate]:
    metrics = resampled_metrics(scores, site, resamples, seed)
    return {name: estimate({0: values}, bounded=True) for name, values in metrics.items()}


def metrics_table(
    title: str, heading: str, rows: Sequence[tuple[str, str, int, dict[str, Estimate]]], synthetic: bool
) -> Table:
    """`rows` hold a section, a name, a number of images and its metrics."""
    names = [name for name in LABELS if any(name in metrics for *_, metrics in rows)]
    return Table(
        title,
        [Column(heading), Column("images", "count"), *(Column(LABELS[name], "interval") for name in names)],
        [
            Row([name, images, *(metrics.get(metric, Estimate()) for metric in names)], section)
            for section, name, images, metrics in rows
        ],
        INTERVALS * any(one.low is not None for *_, metrics in rows for one in metrics.values()),
        synthetic,
    )


def findings_table(sites: Mapping[str, dict[str, Estimate]], findings: list[str], synthetic: bool) -> Table:
    names = ("auc", "sensitivity", "specificity", "calibration_error")
    rows = [
        Row([finding, *(metrics.get(f"{name}/{finding}", Estimate()) for name in names)], site)
        for site, metrics in sites.items()
        for finding in findings
    ]
    columns = [Column("finding"), *(Column(LABELS[name], "interval") for name in names)]
    return Table("By finding", columns, rows, synthetic=synthetic)


def groups_table(
    column: str, sites: Mapping[str, ImageScores], synthetic: bool, resamples: int = RESAMPLES, seed: int = 0
) -> Table:
    groups = Groups(column, list(sites.values()))
    rows = [
        (site, name, len(part), estimates_of(part, site, resamples, seed))
        for site, scores in sites.items()
        for name, part in groups.divide(scores).items()
    ]
    return metrics_table(f"By {column}", column, rows, synthetic)


def worst_errors(scores: ImageScores, pixels: Pixels, count: int) -> list[Example]:
    """The wrongly predicted images whose true answer got the least probability."""
    targets, classes = scores.targets, np.array(scores.classes, dtype=object)
    if scores.multilabel:
        wrong = (targets >= 0) & (targets != scores.predicted)
        error = np.where(wrong, np.abs(targets - scores.probabilities), -1).max(axis=1)
    else:
        error = np.where(
            targets != scores.predicted, 1 - scores.probabilities[range(len(scores)), targets], -1
        )

    def named(answer: np.ndarray) -> str:
        return (", ".join(classes[answer == 1]) or "none") if scores.multilabel else classes[int(answer)]

    paths = scores.columns["path"]
    return [
        Example(figures.thumbnail(pixels(paths[i])), paths[i], named(targets[i]), named(scores.predicted[i]))
        for i in np.argsort(-error, kind="stable")[:count]
        if error[i] >= 0
    ]
