"""A study's page: its verdict in words, its chart, and the curves of the best methods."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedwin.analysis.intervals import Estimate
from fedwin.analysis.study import Analysis
from fedwin.data.bags import BAGS_NOTE
from fedwin.reports import COLOURS, curves, plotting, sections
from fedwin.reports.agreement import agreement_section
from fedwin.reports.page import Example, Page, Section
from fedwin.reports.plotting import GREY, INK, Panel, print_files, shortened
from fedwin.reports.study_tables import method_sections, printed_names
from fedwin.reports.table import Difference, Table, shown
from fedwin.store.study_folder import SINGLE_IMAGE, Run, StudyFolder, undecided
from fedwin.tasks.evidence import Countable
from fedwin.tasks.metrics import LABELS
from fedwin.words import counted

FEATURED = 6  # methods in a plot of curves; more could not be told apart
PROTOCOLS = {
    "leave_one_out": "leave one site out",
    "train_on_one": "train on one site, and test on the rest",
    "fixed": "fixed splits",
}
FEDWIN = "fedwin"
REMEDIES = {  # by a word of the fault
    **dict.fromkeys(("diverged", "one class"), "Try more rounds, or a lower train.lr."),
    "site failed": "Each run's summary.json says why a site failed.",
    "copies": "fedwin check lists the copies: remove them from all sites but one.",
}
_MARKERS = "os^DvPX<>"  # with more columns than these, they are drawn alike
_SIGNS = {1: "#00694c", -1: "#b03a00", 0: GREY}
_ROW = 0.34  # inches


def write_study_report(
    folder: StudyFolder, analysis: Analysis, tables: dict[str, Table], example_images: int = 0
) -> None:
    """Write `report.html`, `chart.png` and `figures/`."""
    design, figures = analysis.design, folder.path / "figures"
    for earlier in (
        file for stem in ("chart", "curves", *curves.STEMS) for file in print_files(figures / stem)
    ):
        earlier.unlink(missing_ok=True)
    (folder.path / "chart.png").unlink(missing_ok=True)
    ranked = sorted(
        analysis.ranked(analysis.methods), key=lambda name: design.arms[name].kind != SINGLE_IMAGE
    )
    runs = {
        name: [run for run in analysis.runs if run.job.method == name]
        for name in [*ranked, *analysis.unranked]
    }
    reference = [analysis.reference] if analysis.reference else []
    featured = [name for name in runs if name not in reference][: FEATURED - len(reference)] + reference
    names = printed_names(design.arms)
    chart = _chart(analysis, [folder.path / "chart.png", *print_files(figures / "chart")]) if runs else None
    content = [
        Section(
            picture=chart,
            note="Each method's mean score at unseen sites; the first table has the figures.",
            wide=True,
        ),
        *(table for stem, table in tables.items() if stem not in ("sweep", "data")),
        *_curves(analysis, runs, {name: names[name] for name in featured}, figures),
        *_insides(runs, names, [names[name] for name in featured]),
        sections.examples_section(
            _examples(analysis, next(iter(runs), ""), example_images), design.synthetic
        ),
        tables.get("sweep"),
        tables["data"],
        sections.settings_section(
            {
                "The keys that all methods share": sections.shown_settings(design.shared),
                "Each method's own keys": _own_settings(analysis),
            }
        ),
    ]
    Page(
        f"A held-out study at {len(design.sites)} sites",
        _facts(analysis),
        content,
        notes=[*_failures(analysis), *_notes(folder, analysis)],
        verdict=_comparison(analysis),
        synthetic=design.synthetic,
    ).write(folder.path / "report.html")


def study_verdict(analysis: Analysis) -> list[str]:
    """Return sentences on the methods whose models failed, and then on the answer among the others."""
    return [*_failures(analysis), *_comparison(analysis)]


def _failures(analysis: Analysis) -> list[str]:
    """Return a sentence for each method that is not ranked, and then what may help."""
    found = [f"{name} is not ranked: {fault}." for name, fault in analysis.unranked.items()]
    causes = " ".join(analysis.unranked.values())
    return found + list(dict.fromkeys(remedy for sign, remedy in REMEDIES.items() if sign in causes))


def _comparison(analysis: Analysis) -> list[str]:
    """Return sentences, the answer first. Only federated methods that predict from one image compete."""
    scores = {
        name: score
        for name in analysis.ranked(analysis.methods)
        if analysis.design.arms[name].kind == SINGLE_IMAGE
        and (score := analysis.score(name)).value is not None
    }
    if len(scores) < 2:
        return []
    best, second, *others = sorted(scores, key=lambda name: (-(scores[name].value or 0), name == FEDWIN))
    leads = {rival: analysis.lead(best, rival) for rival in [second, *{FEDWIN} & {*others}]}
    sentences = ["FedWIN is not ahead on these data."] if FEDWIN in leads and best != "fedwin_plus" else []
    sentences.append(
        f"The best method at unseen sites is {best}, with a mean {LABELS[analysis.metric]} of "
        f"{shown(replace(scores[best], sd=None))}."
    )
    sentences += [_advice(best, rival, lead) for rival, lead in leads.items()]
    if any(lead.seeds == 1 for lead in leads.values()):
        sentences.append("That rests on one seed, and another may change the order.")
    if set(analysis.design.jobs()) - {run.job for found in analysis.candidates for run in found.runs}:
        sentences.append("Not every run has finished, so this may change.")
    return sentences


def _advice(best: str, rival: str, lead: Estimate) -> str:
    if lead.value is None:
        return f"It shares no finished seed with {rival}, so the two cannot be compared yet."
    margin = f"Its lead over {rival} is {shown(Difference(**vars(lead)))}"
    if lead.sign > 0:
        return f"{margin}, which is clear: of the two, use {best}."
    if lead.low is None:
        return f"{margin}, with too few patients for an interval, or a site that sent none."
    return f"{margin}, which may be chance: these data do not show that either is better."


@plotting.plot_style()
def _chart(analysis: Analysis, files: list[Path]) -> str:
    """Publish each method's score at unseen sites, and its difference from the reference."""
    rows: dict[str, int] = {}  # the line of each method, best first within its section
    headings: dict[str, int] = {}
    for heading, methods in method_sections(analysis).items():
        if heading:
            headings[heading] = len(rows) + len(headings)
        for method in analysis.ranked(methods) or methods:
            rows[method] = len(rows) + len(headings)
    names, columns, depth = printed_names(rows), analysis.columns(), len(rows) + len(headings)
    figure = Figure(figsize=(7.5, 1.5 + _ROW * depth), dpi=200)
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.1)
    grid = figure.add_gridspec(1, 2, width_ratios=[5, 3]) if analysis.reference else figure.add_gridspec(1, 1)
    scores = figure.add_subplot(grid[0])
    styles: plotting.Styles = {"mean, 95% interval": {"marker": "o", "color": INK, "markersize": 6}}
    for index, (name, places) in enumerate(columns.items()):
        if len(columns) > len(_MARKERS):
            index, name = 0, "each site or fold"
        styles[name] = {
            "marker": _MARKERS[index],
            "color": COLOURS[index % 7],
            "linestyle": "",
            "markersize": 4,
        }
        values = {y: analysis.score(method, places=places).value for method, y in rows.items()}
        points = {y + 0.3: value for y, value in values.items() if value is not None}
        scores.plot([*points.values()], [*points], alpha=0.85, markeredgewidth=0, **styles[name])
    for method, y in rows.items():
        _interval(scores, analysis.score(method), y, INK, ".3f")
    scores.set_yticks(list(rows.values()), [shortened(names[method]) for method in rows])
    data = " (synthetic data)" if analysis.design.synthetic else ""
    scores.set_title(f"Mean {LABELS[analysis.metric]} at unseen sites{data}", loc="left")
    if analysis.reference:
        gains = figure.add_subplot(grid[1], yticks=[])
        gains.axvline(0, color=INK, linewidth=0.8)
        for method, y in rows.items():
            gain = analysis.gain(method)
            _interval(gains, gain, y, _SIGNS[gain.sign], "+.3f")
        gains.set_title(f"Difference from {shortened(names[analysis.reference])}", loc="left")
    for axes in figure.axes:
        axes.set_ylim(depth - 0.35, -0.55)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.grid(axis="x")
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
        for y in headings.values():
            axes.axhspan(y - 0.35, y + 0.35, color="#f4f6f9", zorder=2.5, linewidth=0)
    where = scores.get_yaxis_transform()
    for heading, y in headings.items():
        scores.text(0.01, y, heading, transform=where, va="center", color="#5b6572", size=8, style="italic")
    plotting.legend(figure, styles, "outside lower center", columns=5)
    return plotting.publish(figure, files)


def _interval(axes: Axes, found: Estimate, y: int, colour: str, form: str) -> None:
    if found.value is None:
        return
    if found.low is not None and found.high is not None:
        axes.plot([found.low, found.high], [y, y], color=colour, linewidth=1.5)
    axes.plot([found.value], [y], "o", color=colour, markersize=6)
    axes.text(
        1.02, y, f"{found.value:{form}}", transform=axes.get_yaxis_transform(), va="center", color=colour
    )


def _curves(
    analysis: Analysis, runs: dict[str, list[Run]], featured: dict[str, str], figures: Path
) -> list[Section]:
    """Show the curves of the `featured` methods under their printed names, and every method's confusions."""
    losses, validation = {}, {}
    for method, name in featured.items():
        histories = [sections.read_history(run.folder) for run in runs[method]]
        losses[name] = sections.curve(histories, "train_loss")
        validation[name] = sections.curve(histories, analysis.metric, "unseen")
    panels = [
        Panel("Training", "round", "loss", losses),
        Panel("Validation at the training sites", "round", LABELS[analysis.metric], validation),
    ]
    scored = {one.site for one in analysis.scored if one.counted}
    sites = [site for site in analysis.design.sites if site in scored][: plotting.MOST_PANELS]
    images: dict[str, dict[str, list[Countable]]] = {method: {site: [] for site in sites} for method in runs}
    for one in analysis.scored:
        if one.counted and one.site in sites:
            images[one.run.job.method][one.site].append(one.counted)
    readings = {
        site: {
            printed: [one for run in images[name][site] for one in curves.readings_by_class(run).values()]
            for name, printed in featured.items()
        }
        for site in sites
    }
    selection = "Only the best methods and the reference are drawn." if len(featured) < len(runs) else ""
    matrices = [
        Section(method, matrices=sections.confusions(images[method]), folded=rank > 0)
        for rank, method in enumerate(runs)
    ]
    return [
        Section(
            "Learning curves",
            picture=plotting.line_figure(panels, [*featured.values()], print_files(figures / "curves")),
            note=f"Means over sites, folds and seeds. Methods differ in their losses. {selection}",
        ),
        *(agreement_section(images[name], f" of {featured[name]}") for name in list(featured)[:1]),
        *curves.curve_sections(
            readings,
            analysis.positive_class,
            f"Means over seeds, and over findings or more than two classes. {selection}",
            " at unseen sites",
            figures,
        ),
        Section(
            "Confusion matrices at unseen sites",
            parts=matrices,
            note=f"{sections.CONFUSION_NOTE}, summed over runs.",
        ),
    ]


def _insides(runs: dict[str, list[Run]], names: dict[str, str], order: list[str]) -> list[Section]:
    """Show the distances and weights of the best methods that have DCN layers."""
    conditioned = [name for name in runs if any(site.get("own_weight") for site in _held_out(runs[name][:1]))]
    if not conditioned:
        return []
    entries, episodes = {}, {}
    for method in conditioned[:FEATURED]:
        own = runs[method]  # a sweep may have chosen networks of different depth
        entries[names[method]] = _held_out([run for run in own if run.job.setting == own[0].job.setting])
        episodes[names[method]] = sections.curve(
            [sections.read_history(run.folder) for run in own], "episode_loss"
        )
    first_of_folds = {run.fold: run.folder for run in reversed(runs[conditioned[0]])}
    source = f"They are those of {conditioned[0]}, averaged over one run of each fold."
    return [
        sections.distance_section([*first_of_folds.values()], source),
        sections.conditioning_section(entries, episodes, order),
    ]


def _held_out(runs: list[Run]) -> list[dict[str, Any]]:
    return [run.summary["sites"][site] for run in runs for site in run.held_out]


def _facts(analysis: Analysis) -> dict[str, object]:
    design = analysis.design
    sizes = [site["images"] for site in design.sites.values()]
    images = "" if None in sizes else f"{sum(sizes):,} "
    rounds = ("up to " if design.shared.get("patience") else "") + counted(design.shared["rounds"], "round")
    seeds = "seeds" if len(design.seeds) > 1 else "seed"
    facts: dict[str, object] = {
        "protocol": PROTOCOLS[design.protocol],
        "data": f"{images}images at {', '.join(design.sites)}",
        "model": sections.model_of(design.shared),
        "training": f"{rounds}; {seeds} {', '.join(map(str, design.seeds))}",
    }
    if design.protocol == "fixed":
        facts["held out"] = "; ".join(", ".join(sites) for sites in design.folds.values())
    return facts | {f"swept {key}": ", ".join(map(str, values)) for key, values in design.sweep.items()}


def _notes(folder: StudyFolder, analysis: Analysis) -> list[str]:
    notes, jobs = [], analysis.design.jobs()
    if missing := [job for job in jobs if not folder.run(job).finished]:
        notes.append(
            f"Only {len(jobs) - len(missing)} of {len(jobs)} runs have finished. A method's mean over sites "
            "uses the seeds that it has finished in every fold."
        )
    if any(one.sent for one in analysis.scored):
        notes.append("The sites sent only aggregates, and withheld small counts, so their curves are coarse.")
    if failed := [str(job) for job in missing if folder.error_file(job).is_file()]:
        notes.append(
            f"These runs failed: {'; '.join(failed[:10])}{'; and more' if len(failed) > 10 else ''}."
        )
    notes += [f"The sweep chose no setting for {each}." for each in undecided(analysis.candidates)]
    if not analysis.methods:
        notes.append(
            "A site that trains alone has no model for an unseen one. Add a federated method to methods=."
        )
    elif analysis.prevalence and "sensitivity" not in analysis.metrics:
        notes.append(sections.NO_PREDICTIVE_VALUES)
    for run in analysis.runs:
        for site in run.held_out:
            if run.job.method not in analysis.unranked and run.collapsed([site]):
                notes.append(f"A model of {run.job.method} predicts one class for every image at {site}.")
            if reason := run.summary["sites"][site]["reason"]:
                notes.append(f"{site} has no score{' for deepall' if run.deepall else ''}: {reason}.")
    notes += [BAGS_NOTE for run in analysis.runs[:1] if run.folder.config().data.bags]
    for key in ("data_notes", "notes"):
        notes += [note for run in analysis.runs for note in run.summary.get(key, [])]
    return list(dict.fromkeys(notes))


def _own_settings(analysis: Analysis) -> dict[str, str]:
    """Return each method's keys that differ from the shared ones, apart from those swept."""
    design, own = analysis.design, {}
    for name in [*analysis.methods, *analysis.baselines]:
        label, keys = next(iter(design.arms[name].settings.items()))
        changed = {k: v for k, v in keys.items() if v != design.shared.get(k) and f",{k}=" not in f",{label}"}
        own[name] = " ".join(f"{key}={value}" for key, value in sections.shown_settings(changed).items())
    return own


def _examples(analysis: Analysis, method: str, count: int) -> dict[str, list[Example]]:
    """Return the errors of the method's first run at each held-out site."""
    first = {one.site: one for one in reversed(analysis.scored) if one.run.job.method == method}
    return {
        f"{site} ({one.run.job})": examples
        for site, one in reversed(first.items())
        if one.images
        for examples in sections.run_examples(one.run.folder, {site: one.images}, count).values()
    }
