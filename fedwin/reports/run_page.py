"""A run's page, and the page of a model at one site. They show no image or path unless asked to."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedwin.analysis.evidence import SentGroups, sent_draws
from fedwin.analysis.intervals import RESAMPLES, Estimate, Groups, estimate, estimates_of, patient_estimate
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.reports import sections
from fedwin.reports.page import Example, Page, Section
from fedwin.reports.plotting import MOST_PANELS, Panel, line_figure, roc_figure
from fedwin.reports.table import Table
from fedwin.store.bundle.metadata import EPISODES_NOTE, ProbesRecord
from fedwin.store.image_scores import read_evidence, read_image_scores, scores_path, withheld_scores
from fedwin.store.run_folder import RunFolder
from fedwin.tasks import Multilabel, Segmentation, Task, build_task
from fedwin.tasks.evidence import Countable, Evidence
from fedwin.tasks.metrics import BY_PATIENT, IN_MM, LABELS, headings_of, largest
from fedwin.tasks.scores import ScoreTable
from fedwin.trees import flatten
from fedwin.words import counted

ROLES = {"unseen": "unseen sites", "train": "training sites"}
SCORED_ON = {
    "unseen": "Unseen sites, on all their images",
    "train": "Training sites, on their validation images",
}
INTERVALS = "In brackets: 95% bootstrap intervals, resampling patients where they are known and else images."
AGGREGATES_ONLY = (
    "This report is made from the sites' aggregates. A site withholds any count under its min_images, and "
    "others from which that would follow, so its curves are coarse. It sends no intervals, curves or "
    "matrices under differential privacy, or with report_counts: false. At a site, fedwin.evaluate "
    "reports everything."
)

Metrics = dict[str, Estimate]


def write_run_report(folder: RunFolder, *, group_by: str | None = None, example_images: int = 0) -> None:
    """Write a finished run's `report.html` and `learning_curve.png`.

    A simulated site's per-image scores are at hand, and a real one has sent evidence in their place.
    """
    config, summary, history = folder.config(), folder.summary(), sections.read_history(folder)
    task, keys = build_task(Plan.of(config, summary["classes"])), flatten(dataclasses.asdict(config))
    sites = {name: site for role in ROLES for name, site in summary["sites"].items() if site["role"] == role}
    scores = {
        name: read_image_scores(path, task, config.min_images)
        for name, site in sites.items()
        if site["metrics"] and folder.roster().simulated and (path := scores_path(folder, name)).is_file()
    }
    sent = {name: evidence for name in sites if (evidence := read_evidence(folder, name))}
    metrics = {name: _estimates(name, sites[name], scores.get(name), task) for name in sites}
    for name, evidence in sent.items():
        metrics[name] |= _intervals(sent_draws(sites[name], evidence))
    tallies = {name: evidence.counts for name, evidence in sent.items()}
    tallies = {name: tallies[name] for name in tallies if sites[name]["role"] == "unseen"} or tallies
    unseen = {name: scores[name] for name in scores if sites[name]["role"] == "unseen"}
    detailed = unseen or scores  # the sites that get curves, matrices and examples
    pictured = withheld_scores(folder, task) | detailed if example_images else detailed
    examples = sections.run_examples(folder, pictured, example_images)
    rows = [(SCORED_ON[site["role"]], name, site["images"], metrics[name]) for name, site in sites.items()]
    counts = [
        [name, site["role"], site.get("train_images", 0), site["images"]] for name, site in sites.items()
    ]
    by_role = {
        label: [site for site in sites.values() if site["role"] == role] for role, label in ROLES.items()
    }
    content = [
        _metrics_table("Scores by site", "site", rows, task),
        _parts_table({name: metrics[name] for name in unseen or tallies or sites}, task),
        _groups_table(group_by, scores, task) or _sent_groups_table(group_by, sent, task),
        *_probe_tables(summary.get("probes"), LABELS[task.metric]),
        Section(text="" if scores else AGGREGATES_ONLY),
        _learning_curves(history, summary, folder.path / "learning_curve.png")
        if config.has_network
        else None,
        *_errors(detailed or tallies, task),
        sections.distance_section([folder]),
        sections.conditioning_section(by_role, {"episodes": sections.curve([history], "episode_loss")}),
        sections.examples_section(examples, summary["synthetic"]),
        Table.of("Images", ["site", "role", "trained on", "scored"], counts),
        sections.settings_section({"Every key": sections.shown_settings(keys)}),
    ]
    unscored = [f"{name} has no score: {site['reason']}." for name, site in sites.items() if site["reason"]]
    means = {
        f"mean {LABELS[task.metric]} at {label}": summary[f"{role}_mean"] for role, label in ROLES.items()
    }
    Page(
        f"A run of {summary['method']}",
        _facts(config, keys, summary, task),
        content,
        notes=[*summary.get("data_notes", []), *summary["notes"], *unscored],
        concerns=summary.get("concerns", []),
        headline={label: mean for label, mean in means.items() if mean is not None},
        synthetic=summary["synthetic"],
    ).write(folder.path / "report.html")


def write_site_report(
    out: Path,
    found: ScoreTable,
    task: Task,
    *,
    site: str,
    facts: Mapping[str, object] | None = None,
    notes: Sequence[str] = (),
    group_by: str | None = None,
    seed: int = 0,
    examples: list[Example] | None = None,
) -> None:
    """Write the HTML file `out` from the table of per-image scores `found`.

    `facts` are listed at the top and `notes` shown as warnings. `seed` draws the bootstrap's resamples.
    """
    metrics = estimates_of(found, site, seed=seed) | patient_estimate(found, task.metric, site, seed=seed)
    patients = {"patients": len(set(found.patients()))} if any(found.columns.get("patient", [])) else {}
    content = [
        _metrics_table("Metrics", "site", [("", site, len(found), metrics)], task),
        _parts_table({site: metrics}, task),
        _groups_table(group_by, {site: found}, task, seed),
        *_errors({site: found}, task),
        sections.examples_section({} if examples is None else {site: examples}, synthetic=False),
    ]
    facts = {"images scored": len(found), **patients, **(facts or {})}
    headline = {LABELS[task.metric]: metrics[task.metric]}
    Page(f"The model at {site}", facts, content, notes, headline=headline).write(out)


def _estimates(site: str, entry: dict[str, Any], scores: ScoreTable | None, task: Task) -> Metrics:
    """Return the summary's own figures, with intervals where there are per-image scores."""
    found, stated = estimates_of(scores, site) if scores else {}, dict(entry["metrics"])
    if entry.get("patient_score") is not None:
        stated[BY_PATIENT] = entry["patient_score"]
        found |= patient_estimate(scores, task.metric, site) if scores else {}
    own = {name: found.get(name, Estimate()) for name in stated}  # with what the site withheld
    return own | {
        name: dataclasses.replace(own[name], value=stated[name]) for name in own if stated[name] is not None
    }


def _intervals(draws: Mapping[str, np.ndarray]) -> Metrics:
    return {name: estimate({0: values}, bounded=True, most=largest(name)) for name, values in draws.items()}


def _sent_groups_table(column: str | None, sites: Mapping[str, Evidence], task: Task) -> Table | None:
    if not column:
        return None
    groups = SentGroups(column, list(sites.values()))
    rows = [
        (site, name, group.images, _intervals({task.metric: group.score.values(RESAMPLES)}))
        for site, evidence in sites.items()
        for name, group in groups.divide(evidence).items()
    ]
    return _metrics_table(f"By {column}", column, rows, task) if rows else None


def _facts(config: RunConfig, keys: dict[str, Any], summary: dict[str, Any], task: Task) -> dict[str, object]:
    facts: dict[str, object] = {}
    if config.has_network:
        last = summary.get("last_round", config.rounds)
        early = f" of {config.rounds} (stopped early)" if last < config.rounds else ""
        pooled = "pooled, " if config.pooled else ""
        facts["model"] = sections.model_of(keys)
        facts["training"] = f"{pooled}{counted(last, 'round')}{early}, seed {config.seed}"
        facts["round kept"] = summary["selected_round"]
    if summary.get("probes"):
        facts["probes on"] = f"{config.probe.model}, frozen, {config.probe.image_size} px"
        if (share := summary["probes"]["network_share"]) is not None:
            facts["shares of a prediction"] = f"network {share:.2f}, probes {1 - share:.2f}"
    if isinstance(task, Segmentation):
        facts["structures"] = ", ".join(task.structures)
    else:
        facts["classes"] = ", ".join(task.classes)
    if task.positive_class is not None:
        facts["threshold"] = (
            f"{task.positive_class} from a probability of {summary['threshold']:.3f}, "
            "chosen on the training sites"
        )
    return facts


def _metrics_table(
    title: str, heading: str, rows: Sequence[tuple[str, str, int, Metrics]], task: Task
) -> Table:
    """Tabulate `rows`, which hold a section, a name, a number of images and their metrics."""
    names = headings_of({name for *_, metrics in rows for name in metrics}, task.metric, task.positive_class)
    cells = [[name, images, *map(metrics.get, names)] for _, name, images, metrics in rows]
    note = INTERVALS if any(one.low is not None for *_, metrics in rows for one in metrics.values()) else ""
    return Table.of(title, [heading, "images", *names.values()], cells, note, [row[0] for row in rows])


def _parts_table(sites: Mapping[str, Metrics], task: Task) -> Table | None:
    """Tabulate the metrics by finding or by structure, if the task has any."""
    if isinstance(task, Multilabel):
        kind, parts, note = "finding", task.classes, ""
        names = ["auc", "sensitivity", "specificity", "calibration_error"]
    elif isinstance(task, Segmentation):
        kind, parts, names = "structure", [*task.structures], [*task.measures]
        if "hd95" in names:
            size = " x ".join(map(str, task.preprocessing.shape))
            note = f"Means over images. Distances are in pixels of the {size} image that the model sees"
            in_mm = any(IN_MM in metrics for metrics in sites.values())
            names, note = (names, f"{note}, or in mm.") if in_mm else (names[:-1], f"{note}.")
        else:
            note = "Means over volumes, each on its own grid."
    else:
        return None
    rows = [
        [part, *(own.get(f"{name}/{part}") for name in names)] for own in sites.values() for part in parts
    ]
    headings = [kind, *(LABELS[name] for name in names)]
    return Table.of(f"By {kind}", headings, rows, note, [site for site in sites for _ in parts])


def _groups_table(
    column: str | None, sites: Mapping[str, ScoreTable], task: Task, seed: int = 0
) -> Table | None:
    if not (column and sites):
        return None
    groups = Groups(column, list(sites.values()))
    rows = [
        (site, name, len(part), estimates_of(part, site, seed=seed))
        for site, scores in sites.items()
        for name, part in groups.divide(scores).items()
    ]
    return _metrics_table(f"By {column}", column, rows, task)


def _probe_tables(entry: dict[str, Any] | None, metric: str) -> list[Table]:
    """Tabulate the episodes of a summary's `probes`, and the weights that they gave."""
    if not entry:
        return []
    record = ProbesRecord(**entry)
    sites = [[name, each.how, each.images, each.score] for name, each in record.episodes.items()]
    probes = [[name, each.weight, each.score] for name, each in record.probes.items()]
    by_site = ["site", "probes solved", "images", metric]
    return [
        Table.of("The probes at each training site, left out", by_site, sites, EPISODES_NOTE),
        Table.of("The probes' weights", ["layer and window", "weight", f"mean {metric} alone"], probes),
    ]


def _learning_curves(history: pd.DataFrame, summary: dict[str, Any], file: Path) -> Section:
    """Draw the training loss and the validation score by round, which also go to `file`."""
    metric, views = summary["metric"], {"unseen view (chooses the round)": "unseen", "site view": "site"}
    losses = {"training loss": sections.curve([history], "train_loss")}
    scores = {name: sections.curve([history], metric, view) for name, view in views.items()}
    kept = "round kept", summary["selected_round"]
    panels = [
        Panel("Training", "round", "loss", losses, by_site=True),
        Panel("Validation at the training sites", "round", LABELS[metric], scores, by_site=True, mark=kept),
    ]
    picture = line_figure(panels, [*views], [file], "png", "Synthetic data" if summary["synthetic"] else "")
    note = "A thin line is one training site, and a thick one their mean."
    return Section("Learning curves", picture=picture, note=note)


def _errors(scores: Mapping[str, Countable], task: Task) -> list[Section]:
    """Show ROC curves and confusion matrices. With a positive class the sites share one panel of curves."""
    sites = {name: [scores[name]] for name in list(scores)[:MOST_PANELS]}
    if task.positive_class is not None:
        panels, note = {"": sections.mean_rocs(sites)}, ""
    else:
        panels = {name: sections.roc_by_class(scores[name]) for name in sites}
        note = "Each class or finding is set against the rest."
    return [
        Section("ROC curves", picture=roc_figure(panels, task.positive_class), note=note),
        Section(
            "Confusion matrices", matrices=sections.confusions(sites), note=f"{sections.CONFUSION_NOTE}."
        ),
    ]
