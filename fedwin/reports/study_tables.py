"""A study's tables, and their files."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from fedwin.analysis.intervals import Draws, Estimate, estimate, mean_of
from fedwin.analysis.study import Analysis
from fedwin.data import merge_classes
from fedwin.data.labels import name_key
from fedwin.data.listing import some
from fedwin.files import csv_text, write_atomically
from fedwin.reports.for_print import for_print
from fedwin.reports.latex import article
from fedwin.reports.table import Cell, Column, Row, Table
from fedwin.store.study_folder import DEEPALL, MANY_IMAGES, POOLED, SINGLE_IMAGE
from fedwin.tasks.metrics import BY_PATIENT, LABELS, headings_of

SECTIONS = {
    SINGLE_IMAGE: "",
    MANY_IMAGES: "These need many images from the unseen site",
    POOLED: "References that pool images",
    DEEPALL: "References that pool images",
}
UNRANKED = "Not ranked, as its runs went wrong"
VERDICTS = {1: "better", -1: "worse", 0: "no clear difference"}
_PARTS = {
    "findings": ("auc", "finding"),
    "structures": ("dice", "structure"),
    "distances": ("hd95", "structure, in pixels"),
    "distances_mm": ("hd95_mm", "structure"),
}
_OPTIONAL = ("differences", *_PARTS, "groups", "patients", "sweep")


def study_tables(analysis: Analysis) -> dict[str, Table]:
    """By the stem of their files' names."""
    tables = {"unseen_sites": _unseen_sites(analysis)}
    if analysis.reference:
        tables["differences"] = _differences(analysis)
    tables |= {"metrics": _metrics(analysis), "training_sites": _training_sites(analysis)}
    for stem, (metric, kind) in _PARTS.items():
        if parts := [name for name in analysis.metrics if name.startswith(f"{metric}/")]:
            tables[stem] = _breakdown(analysis, f"{LABELS[metric]} by {kind}", parts, "")
    if groups := analysis.groups:
        note = (
            f" A site counts towards a group if it has {analysis.design.shared['min_images']} of its "
            "images, so compare methods within a column, and columns with care."
        )
        title = f"{_label(analysis)} by {groups.column}"
        tables["groups"] = _breakdown(analysis, title, [f"group/{name}" for name in groups.names], note)
    if BY_PATIENT in analysis.metrics:
        tables["patients"] = _patients(analysis)
    if analysis.design.sweep:
        tables["sweep"] = _sweep(analysis)
    return tables | {"data": _data(analysis)}


def write_tables(folder: Path, analysis: Analysis, tables: dict[str, Table]) -> None:
    for name in (name for name in _OPTIONAL if name not in tables):  # left by an earlier report
        for suffix in ("csv", "md", "tex"):
            (folder / f"{name}.{suffix}").unlink(missing_ok=True)
    for name, table in tables.items():
        latex = for_print(table, analysis).latex(name)
        for suffix, text in (("csv", table.csv()), ("md", table.markdown()), ("tex", latex)):
            write_atomically(folder / f"{name}.{suffix}", text)
    write_atomically(folder / "estimates.csv", _estimates(analysis))
    chart = {"../figures/chart.pdf": f"{tables['unseen_sites'].heading}, with 95% intervals."}
    write_atomically(folder / "all.tex", article([*tables], chart))


def sections(analysis: Analysis) -> dict[str, list[str]]:
    """The methods under each heading of a table or chart."""
    found: dict[str, list[str]] = {}
    for name in sorted(analysis.methods, key=lambda name: name in analysis.unranked):
        heading = UNRANKED if name in analysis.unranked else SECTIONS[analysis.design.arms[name].kind]
        found.setdefault(heading, []).append(name)
    return found


def _by_method(
    analysis: Analysis, title: str, columns: list[Column], cells: Callable[[str], list[Cell]], note: str
) -> Table:
    rows = [
        Row([method, *found], heading)
        for heading, methods in sections(analysis).items()
        for method in methods
        if (found := cells(method))
    ]
    return Table(title, [Column("method"), *columns], rows, note, analysis.design.synthetic)


def _label(analysis: Analysis) -> str:
    label = LABELS[analysis.metric]
    return label[0].upper() + label[1:]


def _spread(analysis: Analysis) -> str:
    known = [bool(site["patients"]) for site in analysis.design.sites.values()]
    units = "patients" if all(known) else "patients (images, where unknown)" if any(known) else "images"
    if len({run.job.seed for run in analysis.runs}) > 1:
        return f"Mean ± deviation over seeds. In brackets: 95% intervals over {units} and seeds."
    return f"In brackets: 95% intervals over {units}. With one seed they leave out the variation of training."


def _unseen_sites(analysis: Analysis) -> Table:
    places, reference, note = analysis.columns(), analysis.reference, _spread(analysis)
    columns = [*(Column(name, "sd") for name in places), Column("mean", "both"), Column("seeds", "count")]
    if reference:
        columns += [Column(f"difference from {reference}", "difference"), Column("verdict")]
        note += " Differences are paired; one whose interval holds zero is no clear difference."
    if analysis.deepall:
        note += " deepall trains at every site, and is scored on the images that it kept for validation."
    least, sites = analysis.design.shared.get("min_images", 0), analysis.design.sites
    if small := {
        name: sites[name]["images"] for name in places if name in sites and sites[name]["images"] < least
    }:
        note += (
            f" A site with under min_images={least} images sends no score ({some(small)}): "
            f"a study with min_images={min(small.values())} has them all."
        )

    def cells(method: str) -> list[Cell]:
        mean, gain = analysis.score(method), analysis.gain(method)
        own: list[Cell] = [
            *(analysis.score(method, places=part) for part in places.values()),
            mean,
            mean.seeds,
        ]
        if not reference:
            return own
        if method in (reference, analysis.deepall):
            return [*own, "", ""]
        if not gain.ranks:
            return [*own, gain, "not ranked"]
        return [*own, gain, "" if gain.low is None else VERDICTS[gain.sign]]

    return _by_method(analysis, f"{_label(analysis)} at unseen sites", columns, cells, note)


def _differences(analysis: Analysis) -> Table:
    places = [*analysis.columns().items(), ("mean", None)]

    def cells(method: str) -> list[Cell]:
        paired = method not in (analysis.reference, analysis.deepall)
        return [analysis.gain(method, places=part) for _, part in places if paired]

    return _by_method(
        analysis,
        f"{_label(analysis)}: difference from {analysis.reference}",
        [Column(name, "difference") for name, _ in places],
        cells,
        "Paired, with 95% intervals. Bold where the interval leaves out zero; no correction for multiple "
        "comparisons.",
    )


def _metrics(analysis: Analysis) -> Table:
    names, note = headings_of(analysis.metrics, analysis.metric, analysis.positive_class), _spread(analysis)
    columns = [Column(heading, "both") for heading in names.values()]
    if BY_PATIENT in names:
        note += " The mean by patient is over the sites whose patients are known."
    if corrects := analysis.deepall and "auc" in names:
        columns.append(Column("m-cAUC", "both"))
        note += " m-cAUC is the mean over unseen sites of the AUC divided by deepall's AUC there."
    if "sensitivity" in names:
        note += " The threshold is chosen on the training sites."
    columns += [Column(f"lowest {LABELS[analysis.metric]}", "both"), Column("worst site")]

    def cells(method: str) -> list[Cell]:
        site, worst = analysis.worst_site(method)
        corrected: list[Cell] = []
        if corrects:
            corrected.append("" if method == analysis.deepall else analysis.corrected_auc(method))
        return [*(analysis.score(method, name) for name in names), *corrected, worst, site]

    return _by_method(analysis, "Every metric, as the mean over unseen sites", columns, cells, note)


def _patients(analysis: Analysis) -> Table:
    places = analysis.columns()
    columns = [Column(f"{name}, by {unit}", "sd") for name in places for unit in ("image", "patient")]

    def cells(method: str) -> list[Cell]:
        return [analysis.score(method, name, part) for part in places.values() for name in (None, BY_PATIENT)]

    note = "A patient counts once for each label that they have, with the mean over those images."
    return _by_method(analysis, f"{_label(analysis)} by image and by patient", columns, cells, note)


def _training_sites(analysis: Analysis) -> Table:
    draws: dict[tuple[str, str], Draws] = {}
    for run in analysis.runs:
        if run.train_mean is not None:
            draws.setdefault((run.job.method, run.fold), {})[run.job.seed] = np.array([run.train_mean])
    folds = [fold for fold in analysis.design.folds if any(fold == other for _, other in draws)]

    def cells(method: str) -> list[Cell]:
        parts = [draws.get((method, fold), {}) for fold in folds]
        return [estimate(part) for part in (*parts, mean_of(parts))]

    without = "without " * (analysis.design.protocol == "leave_one_out")
    return _by_method(
        analysis,
        f"{_label(analysis)} at the training sites",
        [*(Column(without + fold, "sd") for fold in folds), Column("mean", "sd")],
        cells,
        "Each fold's mean over its training sites, on their validation images in the site view; ± deviation "
        "over seeds. The same images choose the round, so these scores are somewhat high.",
    )


def _breakdown(analysis: Analysis, title: str, metrics: list[str], note: str) -> Table:
    def cells(method: str) -> list[Cell]:
        found = [analysis.score(method, metric) for metric in metrics]
        return [*found] if method != analysis.deepall or any(one.seeds for one in found) else []

    columns = [Column(metric.partition("/")[2], "both") for metric in metrics]
    return _by_method(
        analysis, title, columns, cells, f"The mean over unseen sites. {_spread(analysis)}{note}"
    )


def _sweep(analysis: Analysis) -> Table:
    columns = [Column(name) for name in ("method", "fold", "setting")]
    columns += [
        Column(f"validation {LABELS[analysis.metric]}", "sd"),
        Column("seeds", "count"),
        Column("chosen"),
    ]
    rows = [
        Row([one.method, one.fold, one.setting, Estimate(one.validation), len(one.runs), "yes" * one.chosen])
        for one in analysis.candidates
    ]
    note = "A setting is chosen on the validation images of the fold's training sites alone."
    return Table("The sweep", columns, rows, note, analysis.design.synthetic)


def _data(analysis: Analysis) -> Table:
    sites = analysis.design.sites
    spelt = {name_key(name): name for name in merge_classes([*site["classes"]] for site in sites.values())}
    classes = list(
        dict.fromkeys(spelt[name_key(name)] for site in sites.values() for name in site["classes"])
    )
    rows = [
        Row(
            [
                name,
                site["images"],
                site["patients"] or "unknown",
                *(sum(n for own, n in site["classes"].items() if spelt[name_key(own)] == c) for c in classes),
            ]
        )
        for name, site in sites.items()
    ]
    columns = [Column("site"), *(Column(name, "count") for name in ("images", "patients", *classes))]
    return Table("The data", columns, rows, synthetic=analysis.design.synthetic)


def _estimates(analysis: Analysis) -> str:
    """Every method, metric and held-out site, unrounded. A row without a site is the mean over sites."""
    design, rows = analysis.design, []
    places = [(fold, site) for fold, sites in design.folds.items() for site in sites]
    for method in analysis.methods:
        for metric in analysis.metrics:
            for place in [*places, None]:
                score = analysis.score(method, metric, [place] if place else None)
                if score.value is not None:
                    gain = analysis.gain(method, metric, [place] if place else None)
                    figures = score.value, score.sd, score.low, score.high, score.seeds
                    rows.append(
                        [method, metric, *(place or ("", "")), *figures, gain.value, gain.low, gain.high]
                    )
    header = "method metric fold site value sd low high seeds difference difference_low difference_high data"
    same = "synthetic" if design.synthetic else "real", analysis.positive_class
    return csv_text([*header.split(), "positive_class"], ([*row, *same] for row in rows))
