"""A study's report."""

from typing import Any

from fedwin.analysis.study import Analysis
from fedwin.files import write_atomically
from fedwin.reports.curves import mean_by_round, read_history
from fedwin.reports.for_print import printed_names
from fedwin.reports.html import figures, inside
from fedwin.reports.html.examples import Example, run_examples
from fedwin.reports.html.page import write_page
from fedwin.reports.plotting import FOR_PRINT
from fedwin.reports.study_chart import main_chart
from fedwin.reports.study_verdict import comparison, failures
from fedwin.reports.table import Table
from fedwin.store.image_scores import AnyScores
from fedwin.store.study_folder import SINGLE_IMAGE, StudyFolder
from fedwin.store.study_runs import Run, undecided
from fedwin.tasks.metrics import LABELS
from fedwin.words import counted

FEATURED = 6  # methods in a plot of curves; more could not be told apart
PROTOCOLS = {
    "leave_one_out": "leave one site out",
    "train_on_one": "train on one site, and test on the rest",
    "fixed": "fixed splits",
}


def write_study_report(
    folder: StudyFolder, analysis: Analysis, tables: dict[str, Table], example_images: int = 0
) -> None:
    """Write `report.html`, `chart.png` and `figures/`."""
    design, chart = analysis.design, main_chart(analysis)
    write_atomically(folder.path / "chart.png", chart["png"])
    kept = folder.path / "figures"
    for earlier in (kept / f"{stem}.{kind}" for stem in ("curves", "roc") for kind in FOR_PRINT):
        earlier.unlink(missing_ok=True)
    figures.keep_for_print(kept / "chart", chart)
    ranked = sorted(
        analysis.ranked(analysis.methods), key=lambda name: design.arms[name].kind != SINGLE_IMAGE
    )
    ranked += analysis.unranked
    featured = [name for name in ranked if name != analysis.reference][: FEATURED - bool(analysis.reference)]
    featured += [analysis.reference] if analysis.reference else []
    runs = {name: [run for run in analysis.runs if run.job.method == name] for name in ranked}
    conditioned = [name for name in ranked if inside.weight_by_depth(_held_out(runs[name][:1]))][:FEATURED]
    history = {
        name: [row for run in runs[name] for row in read_history(run.folder)]
        for name in {*featured, *conditioned}
    }
    images: dict[tuple[str, str], list[AnyScores]] = {}
    for one in analysis.scored:
        if one.images:
            images.setdefault((one.run.job.method, one.site), []).append(one.images)
    sites = [site for site in design.sites if any(site == other for _, other in images)][
        : figures.MOST_PANELS
    ]
    shown = printed_names(design.arms)
    losses = {shown[name]: mean_by_round(history[name], "train_loss") for name in featured}
    validation = {shown[name]: mean_by_round(history[name], analysis.metric, "unseen") for name in featured}
    first_of_folds = {run.fold: run.folder for name in conditioned[:1] for run in reversed(runs[name])}
    write_page(
        folder.path / "report.html",
        "study.html",
        title=f"A held-out study at {len(design.sites)} sites",
        synthetic=design.synthetic,
        headline={},
        facts=_facts(analysis),
        notes=[*failures(analysis), *_notes(folder, analysis)],
        verdict=comparison(analysis),
        chart=figures.data_uri(chart["svg"], "svg+xml"),
        tables=tables,
        selection=""
        if len(featured) == len(ranked)
        else "Only the best methods and the reference are drawn.",
        curves=figures.line_figure(
            [
                figures.Panel("Training", "round", "loss", losses),
                figures.Panel(
                    "Validation at the training sites", "round", LABELS[analysis.metric], validation
                ),
            ],
            [shown[name] for name in featured],
            kept / "curves",
        ),
        roc=figures.roc_figure(
            {
                site: {shown[name]: figures.mean_roc(images.get((name, site), [])) for name in featured}
                for site in sites
            },
            analysis.positive_class,
            kept / "roc",
        ),
        confusions={
            name: [figures.confusion(site, images.get((name, site), [])) for site in sites] for name in ranked
        },
        distances=inside.distance_tables(list(first_of_folds.values())),
        distances_of=conditioned[0] if conditioned else "",
        conditioning=inside.conditioning_figure(
            {
                shown[name]: inside.weight_by_depth(_held_out(_same_setting(runs[name])))
                for name in conditioned
            },
            {shown[name]: mean_by_round(history[name], "episode_loss") for name in conditioned},
            [shown[name] for name in featured],
        ),
        shared=inside.shown_settings(design.shared),
        own=_own_settings(analysis),
        examples=_examples(analysis, ranked[0], example_images),
    )


def _held_out(runs: list[Run]) -> list[dict[str, Any]]:
    return [run.summary["sites"][site] for run in runs for site in run.held_out]


def _same_setting(runs: list[Run]) -> list[Run]:
    """A sweep may have chosen networks of different depth."""
    return [run for run in runs if run.job.setting == runs[0].job.setting]


def _facts(analysis: Analysis) -> dict[str, object]:
    design = analysis.design
    images = sum(site["images"] for site in design.sites.values())
    rounds = "up to " * bool(design.shared.get("patience")) + counted(design.shared["rounds"], "round")
    facts: dict[str, object] = {
        "protocol": PROTOCOLS[design.protocol],
        "data": f"{images:,} images at {', '.join(design.sites)}",
        "model": inside.model_of(design.shared),
        "training": f"{rounds}; seed{'s' * (len(design.seeds) > 1)} {', '.join(map(str, design.seeds))}",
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
    if failed := [str(job) for job in missing if folder.error_file(job).is_file()]:
        notes.append(f"These runs failed: {'; '.join(failed[:10])}{'; and more' * (len(failed) > 10)}.")
    notes += [f"The sweep chose no setting for {each}." for each in undecided(analysis.candidates)]
    for run in analysis.runs:
        for site in run.held_out:
            if run.job.method not in analysis.unranked and run.collapsed([site]):
                notes.append(f"A model of {run.job.method} predicts one class for every image at {site}.")
            if reason := run.summary["sites"][site]["reason"]:
                notes.append(f"{site} has no score{' for deepall' * run.deepall}: {reason}.")
    for key in ("data_notes", "notes"):
        notes += [note for run in analysis.runs for note in run.summary.get(key, [])]
    return list(dict.fromkeys(notes))


def _own_settings(analysis: Analysis) -> dict[str, str]:
    """Each method's keys that differ from the shared ones, apart from those swept."""
    design, own = analysis.design, {}
    for name in analysis.methods:
        label, keys = next(iter(design.arms[name].settings.items()))
        changed = {k: v for k, v in keys.items() if v != design.shared.get(k) and f",{k}=" not in f",{label}"}
        own[name] = " ".join(f"{key}={value}" for key, value in inside.shown_settings(changed).items())
    return own


def _examples(analysis: Analysis, method: str, count: int) -> dict[str, list[Example]]:
    """The errors of the method's first run at each held-out site."""
    first = {one.site: one for one in reversed(analysis.scored) if one.run.job.method == method}
    return {
        f"{site} ({one.run.job})": examples
        for site, one in reversed(first.items())
        if one.images
        for examples in run_examples(one.run.folder, {site: one.images}, count).values()
    }
