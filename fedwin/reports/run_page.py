"""A run's page, and the page of a model at one site. They show no image or path unless asked to."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedwin.analysis.evidence import SentGroups, sent_draws
from fedwin.analysis.intervals import (
    RESAMPLES,
    Estimate,
    Groups,
    estimates_from,
    patient_estimate,
    resampled_metrics,
)
from fedwin.configs.plan import Plan
from fedwin.configs.schema import GroupBy, RunConfig
from fedwin.data.bags import BAGS_NOTE
from fedwin.reports import curves, sections
from fedwin.reports.agreement import agreement_section
from fedwin.reports.page import Example, Page, Section
from fedwin.reports.plotting import MOST_PANELS, Panel, line_figure
from fedwin.reports.table import INTERVALS, Table
from fedwin.store.bundle.metadata import EPISODES_NOTE, ProbesRecord
from fedwin.store.image_scores import read_evidence, read_image_scores, scores_path, withheld_scores
from fedwin.store.run_folder import RunFolder
from fedwin.tasks import Multilabel, Segmentation, Task, build_task
from fedwin.tasks.evidence import Countable, Evidence
from fedwin.tasks.metrics import BY_PATIENT, IN_MM, LABELS, headings_of, span
from fedwin.tasks.scores import ScoreTable
from fedwin.trees import flatten
from fedwin.words import counted

ROLES = {"unseen": "unseen sites", "train": "training sites"}
SCORED_ON = {
    "unseen": "Unseen sites, on all their {}s",
    "train": "Training sites, on their validation {}s",
}
AGGREGATES_ONLY = (
    "This report is made from the sites' aggregates. A site withholds any count under its min_images, and "
    "others from which that would follow, so its curves are coarse. It sends no intervals, curves or "
    "matrices under differential privacy, or with report_counts: false. At a site, fedwin.evaluate "
    "reports everything."
)

Metrics = dict[str, Estimate]


def write_run_report(
    folder: RunFolder, *, group_by: GroupBy = None, prevalence: float | None = None, example_images: int = 0
) -> None:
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
    draws = {
        name: resampled_metrics(scores[name], name) if scores.get(name) else sent_draws(site, sent.get(name))
        for name, site in sites.items()
    }
    metrics = {name: _estimates(name, sites[name], draws[name], scores.get(name), task) for name in sites}
    tallies = {name: evidence.counts for name, evidence in sent.items()}
    tallies = {name: tallies[name] for name in tallies if sites[name]["role"] == "unseen"} or tallies
    unseen = {name: scores[name] for name in scores if sites[name]["role"] == "unseen"}
    detailed = unseen or scores  # the sites that get curves, matrices and examples
    pictured = withheld_scores(folder, task) | detailed if example_images else detailed
    examples = sections.run_examples(folder, pictured, example_images)
    rows = [
        (SCORED_ON[site["role"]].format(task.unit), name, site["images"], metrics[name])
        for name, site in sites.items()
    ]
    counts = [
        [name, site["role"], site.get("train_images", 0), site["images"]] for name, site in sites.items()
    ]
    by_role = {
        label: [site for site in sites.values() if site["role"] == role] for role, label in ROLES.items()
    }
    content = [
        _metrics_table("Scores by site", "site", rows, task),
        _parts_table({name: metrics[name] for name in unseen or tallies or sites}, task),
        _predictive_values(prevalence, draws),
        *(_group_tables(group_by, scores, task) or _sent_group_tables(group_by, sent, task)),
        *_probe_tables(summary.get("probes"), LABELS[task.metric]),
        Section(text="" if scores else AGGREGATES_ONLY),
        _learning_curves(history, summary, folder.path / "learning_curve.png")
        if config.has_network
        else None,
        *_errors(detailed or tallies, task),
        sections.distance_section([folder]),
        sections.conditioning_section(by_role, {"episodes": sections.curve([history], "episode_loss")}),
        sections.examples_section(examples, summary["synthetic"]),
        Table.of(f"{task.unit.title()}s", ["site", "role", "trained on", "scored"], counts),
        sections.settings_section({"Every key": sections.shown_settings(keys)}),
    ]
    unscored = [f"{name} has no score: {site['reason']}." for name, site in sites.items() if site["reason"]]
    unscored += [
        f"{name} has not received the model. Resume the run when its node is connected."
        for name in folder.undelivered()
    ]
    means = {
        f"mean {LABELS[task.metric]} at {label}": summary[f"{role}_mean"] for role, label in ROLES.items()
    }
    Page(
        f"A run of {summary['method']}",
        _facts(config, keys, summary, task),
        content,
        notes=[*[BAGS_NOTE] * config.data.bags, *summary.get("data_notes", []), *summary["notes"], *unscored],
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
    group_by: GroupBy = None,
    prevalence: float | None = None,
    seed: int = 0,
    examples: list[Example] | None = None,
) -> None:
    """Write the HTML file `out` from the table of per-image scores `found`.

    `facts` are listed at the top and `notes` shown as warnings. `seed` draws the bootstrap's resamples.
    """
    draws = resampled_metrics(found, site, seed=seed)
    metrics = estimates_from(draws) | patient_estimate(found, task.metric, site, seed=seed)
    patients = {"patients": len(set(found.patients()))} if any(found.columns.get("patient", [])) else {}
    content = [
        _metrics_table("Metrics", "site", [("", site, len(found), metrics)], task),
        _parts_table({site: metrics}, task),
        _predictive_values(prevalence, {site: draws}),
        *_group_tables(group_by, {site: found}, task, seed),
        *_errors({site: found}, task),
        sections.examples_section({} if examples is None else {site: examples}, synthetic=False),
    ]
    facts = {f"{task.unit}s scored": len(found), **patients, **(facts or {})}
    headline = {LABELS[task.metric]: metrics[task.metric]}
    Page(f"The model at {site}", facts, content, notes, headline=headline).write(out)


def _estimates(
    site: str, entry: dict[str, Any], draws: Mapping[str, np.ndarray], scores: ScoreTable | None, task: Task
) -> Metrics:
    """Return the summary's own figures, with intervals where there are per-image scores."""
    found, stated = estimates_from(draws), dict(entry["metrics"])
    if entry.get("patient_score") is not None:
        stated[BY_PATIENT] = entry["patient_score"]
        found |= patient_estimate(scores, task.metric, site) if scores else {}
    own = {name: found.get(name, Estimate()) for name in stated}  # with what the site withheld
    return own | {
        name: dataclasses.replace(own[name], value=stated[name]) for name in own if stated[name] is not None
    }


def _sent_group_tables(group_by: GroupBy, sites: Mapping[str, Evidence], task: Task) -> list[Table]:
    """As `_group_tables`, for real sites, which send the headline metric alone."""
    groups, rows, gaps = SentGroups(group_by, list(sites.values())), [], []
    for site, evidence in sites.items():
        scored = {}
        for name, group in groups.divide(evidence).items():
            scored[name] = {0: group.score.values(RESAMPLES)}
            rows.append((site, name, group.images, estimates_from({task.metric: scored[name][0]})))
        gaps += [(site, *item) for item in groups.gaps([scored], span(task.metric)).items()]
    if not rows:
        return []
    table = _metrics_table(f"By {groups.column}", groups.column, rows, task)
    return [table, sections.gaps_table(task.metric, "site", gaps)]


def _facts(config: RunConfig, keys: dict[str, Any], summary: dict[str, Any], task: Task) -> dict[str, object]:
    facts: dict[str, object] = {}
    if config.has_network:
        last = summary.get("last_round", config.rounds)
        early = f" of {config.rounds} (stopped early)" if last < config.rounds else ""
        pooled = "pooled, " if config.pooled else ""
        facts["model"] = sections.model_of(keys)
        facts["training"] = f"{pooled}{counted(last, 'round')}{early}, seed {config.seed}"
        own = [
            f"{s['selected_round']} at {name}"
            for name, s in summary["sites"].items()
            if "selected_round" in s
        ]
        facts["round kept"] = ", ".join(own) or summary["selected_round"]
    if summary.get("probes"):
        facts["probes on"] = f"{config.probe.model}, frozen, {config.probe.image_size} px"
        if (share := summary["probes"]["network_share"]) is not None:
            facts["shares of a prediction"] = f"network {share:.2f}, probes {1 - share:.2f}"
    if isinstance(task, Segmentation):
        facts["structures"] = ", ".join(task.structures)
    elif task.outcomes:
        facts["classes"] = ", ".join(task.classes)
    if config.trains_alone:
        facts["models"] = (
            "each site keeps its own, with its own threshold and any probes; there is no common one"
        )
    elif task.positive_class is not None:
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
    return Table.of(title, [heading, f"{task.unit}s", *names.values()], cells, note, [row[0] for row in rows])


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


def _group_tables(
    group_by: GroupBy, sites: Mapping[str, ScoreTable], task: Task, seed: int = 0
) -> list[Table]:
    """Tabulate every metric by group, and then each column's widest gap."""
    if not (group_by and sites):
        return []
    groups, rows, gaps = Groups(group_by, list(sites.values())), [], []
    for site, scores in sites.items():
        scored = {}
        for name, own in groups.rows(scores).items():
            metrics = resampled_metrics(scores, site, seed=seed, rows=own)
            rows.append((site, name, len(own), estimates_from(metrics)))
            scored[name] = {0: metrics[task.metric]}
        gaps += [(site, *item) for item in groups.gaps([scored], span(task.metric)).items()]
    return [
        _metrics_table(f"By {groups.column}", groups.column, rows, task),
        sections.gaps_table(task.metric, "site", gaps),
    ]


def _predictive_values(
    prevalence: float | None, sites: Mapping[str, Mapping[str, np.ndarray]]
) -> Table | Section | None:
    """`sites` has each one's metrics, as `resampled_metrics` gives them."""
    rows = {site: {name: [{0: values}] for name, values in own.items()} for site, own in sites.items()}
    return sections.predictive_table(prevalence, "site", rows) if prevalence else None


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
    kept = None if summary.get("alone") else ("round kept", summary["selected_round"])
    panels = [
        Panel("Training", "round", "loss", losses, by_site=True),
        Panel("Validation at the training sites", "round", LABELS[metric], scores, by_site=True, mark=kept),
    ]
    picture = line_figure(panels, [*views], [file], "png", "Synthetic data" if summary["synthetic"] else "")
    note = "A thin line is one training site, and a thick one their mean."
    return Section("Learning curves", picture=picture, note=note)


def _errors(scores: Mapping[str, Countable], task: Task) -> list[Section]:
    """Show the curves and the confusion matrices."""
    sites = {name: [scores[name]] for name in list(scores)[:MOST_PANELS]}
    return [
        agreement_section(sites),
        *curves.site_sections(scores, task.positive_class),
        Section(
            "Confusion matrices", matrices=sections.confusions(sites), note=f"{sections.CONFUSION_NOTE}."
        ),
    ]
