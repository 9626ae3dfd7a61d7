"""A run's report."""

import dataclasses
from typing import Any

from fedwin.analysis.intervals import Estimate, estimates_of, patient_estimate
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.configs.typed import flatten
from fedwin.reports.curves import mean_by_round, read_history, write_curves
from fedwin.reports.html import figures, inside
from fedwin.reports.html.examples import run_examples
from fedwin.reports.html.page import write_page
from fedwin.reports.html.site import groups_table, metrics_table, part_tables
from fedwin.reports.table import Column, Row, Table
from fedwin.store.bundle.metadata import EPISODES_NOTE, ProbesRecord
from fedwin.store.image_scores import AnyScores, ImageScores, read_image_scores, scores_path, withheld_scores
from fedwin.store.run_folder import RunFolder
from fedwin.tasks import Segmentation, Task, build_task
from fedwin.tasks.metrics import BY_PATIENT, LABELS
from fedwin.words import counted

ROLES = {"unseen": "Unseen sites, on all their images", "train": "Training sites, on their validation images"}


def write_run_report(folder: RunFolder, *, group_by: str | None = None, example_images: int = 0) -> None:
    """Write a finished run's `report.html` and `learning_curve.png`.

    Intervals, ROC curves, confusion matrices, `group_by` and `example_images` need per-image scores,
    which only a simulation has. A deployed run's report is made from the aggregates in its summary.
    """
    config, summary = folder.config(), folder.summary()
    task, synthetic = build_task(Plan.of(config, summary["classes"])), summary["synthetic"]
    sites = {name: site for role in ROLES for name, site in summary["sites"].items() if site["role"] == role}
    scores = {
        name: read_image_scores(path, task, config.min_images)
        for name, site in sites.items()
        if site["metrics"] and folder.roster().simulated and (path := scores_path(folder, name)).is_file()
    }
    metrics = {name: _estimates(name, site, scores.get(name), task) for name, site in sites.items()}
    unseen = {name: scores[name] for name in scores if sites[name]["role"] == "unseen"}
    detailed = unseen or scores  # the sites that get curves and matrices
    rows = [(ROLES[site["role"]], name, site["images"], metrics[name]) for name, site in sites.items()]
    tables = [metrics_table("Scores by site", "site", rows, synthetic, task)]
    tables += part_tables({name: metrics[name] for name in unseen or sites}, task, synthetic)
    if group_by and scores:
        tables.append(groups_table(group_by, scores, synthetic, task=task))
    if summary.get("probes"):
        tables += _probe_tables(ProbesRecord(**summary["probes"]), LABELS[task.metric], synthetic)
    keys, shown = flatten(dataclasses.asdict(config)), list(detailed)[: figures.MOST_PANELS]
    weights = {
        label: inside.weight_by_depth([site for site in sites.values() if site["role"] == role])
        for role, label in (("unseen", "unseen sites"), ("train", "training sites"))
    }
    write_page(
        folder.path / "report.html",
        "run.html",
        title=f"A run of {summary['method']}",
        synthetic=synthetic,
        concerns=summary.get("concerns", []),
        headline={
            f"mean {LABELS[task.metric]} at {label} sites": (f"{value:.3f}", "")
            for role, label in (("unseen", "unseen"), ("train", "training"))
            if (value := summary[f"{role}_mean"]) is not None
        },
        facts=_facts(config, keys, summary, task),
        notes=[
            *summary.get("data_notes", []),
            *summary["notes"],
            *(f"{name} has no score: {site['reason']}." for name, site in sites.items() if site["reason"]),
        ],
        tables=tables,
        aggregates_only=not scores,
        curves=figures.data_uri(write_curves(folder), "png") if config.has_network else None,
        roc=_roc({name: detailed[name] for name in shown}, task.positive_class),
        confusions=[figures.confusion(name, [detailed[name]]) for name in shown],
        distances=inside.distance_tables([folder]),
        conditioning=inside.conditioning_figure(
            weights, {"episodes": mean_by_round(read_history(folder), "episode_loss")}
        ),
        data=_data_table(sites, synthetic),
        settings=inside.shown_settings(keys),
        examples=run_examples(
            folder, withheld_scores(folder, task) | detailed if example_images else detailed, example_images
        ),
    )


def _estimates(site: str, entry: dict[str, Any], scores: AnyScores | None, task: Task) -> dict[str, Estimate]:
    """The summary's own figures, with intervals where there are per-image scores."""
    found, stated = estimates_of(scores, site) if scores else {}, dict(entry["metrics"])
    if entry.get("patient_score") is not None:
        stated[BY_PATIENT] = entry["patient_score"]
        found |= patient_estimate(scores, task.metric, site) if scores else {}
    own = {name: found.get(name, Estimate()) for name in stated}  # with what the site withheld
    return own | {
        name: dataclasses.replace(own[name], value=stated[name]) for name in own if stated[name] is not None
    }


def _roc(scores: dict[str, AnyScores], positive: str | None) -> str | None:
    """With two classes the sites share a panel. Otherwise each has its own, with a curve a class."""
    if all(isinstance(site, ImageScores) and site.positive is not None for site in scores.values()):
        return figures.roc_figure(
            {"": {name: figures.mean_roc([site]) for name, site in scores.items()}}, positive
        )
    return figures.roc_figure({name: figures.roc_by_class(site) for name, site in scores.items()})


def _facts(config: RunConfig, keys: dict[str, Any], summary: dict[str, Any], task: Task) -> dict[str, object]:
    rounds = counted(last := summary.get("last_round", config.rounds), "round")
    rounds += f" of {config.rounds} (stopped early)" * (last < config.rounds)
    facts: dict[str, object] = {}
    if config.has_network:
        facts["model"] = inside.model_of(keys)
        facts["training"] = f"{'pooled, ' * config.pooled}{rounds}, seed {config.seed}"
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


def _probe_tables(record: ProbesRecord, metric: str, synthetic: bool) -> list[Table]:
    """The episodes, and the weights that they gave."""
    by_site = [Column("site"), Column("probes solved"), Column("images", "count"), Column(metric, "sd")]
    sites = [
        Row([name, each.how, each.images, Estimate(each.score)]) for name, each in record.episodes.items()
    ]
    by_probe = [Column("layer and window"), Column("weight", "sd"), Column(f"mean {metric} alone", "sd")]
    probes = [
        Row([name, Estimate(each.weight), Estimate(each.score)]) for name, each in record.probes.items()
    ]
    return [
        Table("The probes at each training site, left out", by_site, sites, EPISODES_NOTE, synthetic),
        Table("The probes' weights", by_probe, probes, synthetic=synthetic),
    ]


def _data_table(sites: dict[str, dict[str, Any]], synthetic: bool) -> Table:
    columns = [Column("site"), Column("role"), Column("trained on", "count"), Column("scored", "count")]
    rows = [Row([name, s["role"], s.get("train_images", 0), s["images"]]) for name, s in sites.items()]
    return Table("Images", columns, rows, synthetic=synthetic)
