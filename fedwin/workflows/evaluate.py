"""A bundle's scores on one site's labelled images, with any refit, or on a paper's benchmark."""

import dataclasses
import logging
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedwin.analysis.intervals import Estimate, check_column, estimates_of, patient_estimate
from fedwin.configs.command_schema import AdaptConfig, EvaluateConfig
from fedwin.configs.data_schema import SHARED_KEYS, DataConfig
from fedwin.data import Federation, Site, default_positive, match_classes, open_site
from fedwin.data.bags import BAGS_NOTE
from fedwin.data.checks import copies_by_kind, decoded_notes, decoded_problems
from fedwin.data.layouts.public import GALLERY, QUERY, corrupted_folder, people_folder
from fedwin.data.listing import some
from fedwin.data.walk import absolute
from fedwin.errors import UserError
from fedwin.federation.classes import disagreement, seems_renamed
from fedwin.files import write_atomically, write_json
from fedwin.reports.page import Page
from fedwin.reports.run_page import write_site_report
from fedwin.reports.sections import site_examples
from fedwin.reports.table import Table
from fedwin.store.bundle.metadata import Refit
from fedwin.store.bundle.predictor import Bundle
from fedwin.store.image_scores import image_scores_text, site_columns
from fedwin.tasks import refitting
from fedwin.tasks.classification import ImageScores, Labelling
from fedwin.tasks.metrics import BY_PATIENT, LABELS, label_of
from fedwin.tasks.scores import ScoreTable, score
from fedwin.words import counted
from fedwin.workflows.paper_benchmarks import measure_corruption, measure_retrieval
from fedwin.workflows.receiving import new_folder, open_bundle

logger = logging.getLogger(__name__)

MANY_UNFAMILIAR = 0.1

FORMAT = 1
_MEASURES = {"corruption": measure_corruption, "retrieval": measure_retrieval}
HEADLINES = {
    "mce": "mean corruption error",
    "partial_error": "mean error over some corruptions",
    "mAP": "mean average precision",
}


def evaluate_site(config: EvaluateConfig, bundle: Bundle, folder: Path) -> dict[str, Any]:
    """Write the per-image scores, the report and any refitted bundle into `folder`, and return a summary."""
    if config.data.positive_class:
        bundle.name_positive(config.data.positive_class)
    task, decision = bundle.task, bundle.decision
    site = open_labelled(config, bundle)
    check_column(config.group_by, site.table.columns)
    targets = task.reportable(task.targets(site), config.min_images)
    known = task.known(targets)
    if not known.any():
        raise UserError(_nothing_to_score(config, site, bundle))
    if not (site.has_masks or site.findings) and seems_renamed(site.classes, bundle.classes):
        raise UserError(disagreement(site.data, site.name, site.classes, bundle.classes, alone=True))
    if config.refit:
        refitting.check(task, targets[known], list(site.table["patient"][known]), config.sensitivity)

    collect = partial(task.collect, targets=targets)
    outputs = bundle.outputs(site.images(bundle.preprocessing), config.batch_size, collect)
    columns, flags = site_columns(site, np.arange(len(site))), bundle.unfamiliar(outputs)
    text = image_scores_text(columns, task.file_columns(outputs.logits, decision))
    write_atomically(folder / "scores.csv", text)
    # A site with under min_images images is still scored here, where nothing leaves it.
    least = min(config.min_images, int(known.sum()))
    table = task.table(outputs.logits, targets, decision, columns).reportable(least)
    estimates = estimates_of(table, site.name, seed=config.seed)
    estimates |= patient_estimate(table, task.metric, site.name, seed=config.seed)
    summary = {
        "site": site.name,
        "metric": task.metric,
        "positive_class": task.positive_class,
        **dataclasses.asdict(score(table, task.metric)),
        "intervals": _intervals(estimates),
        "unknown_images": int((~known).sum()),
        "skipped_images": site.skipped,
        "unfamiliar": None if flags is None else float(flags.mean()),
        "refit": None,
    }
    if config.refit:
        summary["refit"] = _refit(config, bundle, site.name, table, outputs.logits[known], folder / "model")
    summary["notes"] = list(_notes(summary, site, table, bundle, config))
    summary["data_notes"] = list(_data_notes(site, bundle))
    count = config.example_images
    write_site_report(
        folder / "report.html",
        table,
        task,
        facts=_facts(summary, bundle),
        notes=[*summary["notes"], *summary["data_notes"]],
        group_by=config.group_by,
        prevalence=config.prevalence,
        site=site.name,
        seed=config.seed,
        examples=site_examples(site, bundle.preprocessing, table, count, bundle) if count else None,
    )
    return summary


def with_interval(part: dict[str, Any], metric: str) -> str:
    """A metric of the summary, or of its `refit`, as text."""
    value = part["patient_score"] if metric == BY_PATIENT else part["metrics"][metric]
    interval = part["intervals"].get(metric)
    if value is None:
        return "undefined"
    return f"{value:.3f}" + (f" ({interval[0]:.3f} to {interval[1]:.3f})" if interval else "")


def open_labelled(config: EvaluateConfig | AdaptConfig, bundle: Bundle) -> Site:
    """The site under the bundle's preprocessing. It may record only some of the findings."""
    own, default = config.data, DataConfig()
    data = bundle.plan.site_data(own)
    for key in SHARED_KEYS:
        if key != "findings" and getattr(own, key) not in (getattr(default, key), getattr(data, key)):
            logger.warning(f"data.{key} is not used: the bundle fixes it.")
    if own.findings:
        places = match_classes(own.findings, data.findings)
        if new := [name for name, place in zip(own.findings, places, strict=True) if place < 0]:
            raise UserError(
                f"data.findings names {some(new)}; the bundle knows {some(data.findings, 30) or 'none'}."
            )
        data.findings = [data.findings[place] for place in places]
    named = own.chosen_sites or [*own.site_keys]
    if not (config.site or own.path or len(named) == 1):
        raise UserError(f"data.sites names {some(named, 30)}. Choose one with site=NAME.")
    return open_site(data, config.site or (named[0] if len(named) == 1 else None))


def _nothing_to_score(config: EvaluateConfig, site: Site, bundle: Bundle) -> str:
    if site.findings:
        return (
            f"No finding is known for min_images={config.min_images} images of {config.data.path}. Lower it."
        )
    return (
        f"{config.data.path} has the classes {some(site.classes, 30)}, and the bundle knows "
        f"{some(bundle.classes, 30)}. Rename them with data.label_map={{yours:theirs}}."
    )


def _refit(
    config: EvaluateConfig, bundle: Bundle, site: str, table: ScoreTable, logits: np.ndarray, folder: Path
) -> dict[str, Any]:
    """Save the bundle refitted on every image, and score refits that did not see the patient they predict."""
    task, aim = bundle.task, config.sensitivity
    assert isinstance(task, Labelling) and isinstance(table, ImageScores)  # by `refitting.check`
    held_out = refitting.cross_validate(task, logits, table, bundle.decision, aim, config.seed)
    # Folds' calibrations differ, so their probabilities cannot be ranked together for an AUC.
    estimates = estimates_of(held_out, site, seed=config.seed)
    estimates = {name: one for name, one in estimates.items() if name.partition("/")[0] != "auc"}
    metrics = {name: one.value for name, one in estimates.items()}
    decision = refitting.refit(task, logits, table.targets, bundle.decision, aim)
    record = Refit(site=site, images=len(table), original=bundle.model_hash, sensitivity=aim, metrics=metrics)
    return {
        "model_hash": bundle.save_refitted(folder, decision, record),
        "folds": refitting.FOLDS,
        "decision": dataclasses.asdict(decision),
        "metrics": metrics,
        "intervals": _intervals(estimates),
    }


def _intervals(estimates: dict[str, Estimate]) -> dict[str, list[float | None] | None]:
    return {name: None if one.low is None else [one.low, one.high] for name, one in estimates.items()}


def _notes(
    summary: dict[str, Any], site: Site, table: ScoreTable, bundle: Bundle, config: EvaluateConfig
) -> Iterator[str]:
    """Whatever makes the score say less than it seems to."""
    training, refit = bundle.description.training, bundle.description.refit
    if site.data.bags:
        yield BAGS_NOTE
    yield from site.listing.notes
    if site.skipped:
        yield f"data.skip_bad left out {counted(site.skipped, 'image')}. The first: {site.problems[0]}"
    if count := summary["unknown_images"]:
        cause = "no finding to score" if site.findings else "a class that the bundle does not know"
        yield f"{counted(count, 'image has', 'images have')} {cause}, and cannot be scored."
    if summary["images"] < config.min_images:
        yield f"Only {counted(summary['images'], 'image is', 'images are')} scored, which says little."
    if gap := table.gap():
        yield gap
    if (summary["unfamiliar"] or 0) > MANY_UNFAMILIAR:
        yield f"{summary['unfamiliar']:.0%} of the images are unlike those that the model was trained on."
    if training and training.synthetic:
        yield "The bundle was trained on synthetic images."
    if training and site.name in training.sites and training.sites[site.name].role == "train":
        yield f"A site called {site.name} trained this model. Its own training images flatter the score."
    if site.name in bundle.description.adapted_to:
        yield f"The bundle was adapted to images of {site.name}. Those same images flatter the score."
    if refit and refit.site == site.name:
        yield f"The bundle was refitted on images of {site.name}. Those same images flatter all but the AUC."


def _data_notes(site: Site, bundle: Bundle) -> Iterator[str]:
    given = bundle.description.architecture["data"]["positive_class"]
    if not given and bundle.task.positive_class not in (None, default_positive(bundle.classes)):
        yield f"The positive class, {bundle.task.positive_class}, was a guess when the model was trained."
    yield from site.listing.doubts
    yield from decoded_notes([site])
    yield from decoded_problems([site])
    for kind, groups in copies_by_kind(Federation({}, {site.name: site})).items():
        yield f"{kind}: {sum(map(len, groups))} files, each of which is scored."


def _facts(summary: dict[str, Any], bundle: Bundle) -> dict[str, object]:
    facts: dict[str, object] = {"model hash": bundle.model_hash, "method": bundle.plan.method.name}
    if positive := bundle.task.positive_class:
        facts |= {"positive class": positive, "threshold": f"{bundle.decision.threshold:.3g}"}
    if summary["unfamiliar"] is not None:
        facts["unfamiliar images"] = f"{summary['unfamiliar']:.1%}"
    if refit := summary["refit"]:
        for name in filter(LABELS.__contains__, refit["metrics"]):
            facts[f"{label_of(name, positive)} after refitting, cross-validated"] = with_interval(refit, name)
    return facts


def measure_of(path: str, asked: str = "auto") -> str:
    """The measure for the data at `path`. `auto` tells CIFAR-C and Market-1501 by their files."""
    root = absolute(path)
    if not os.path.exists(root):  # noqa: PTH110  (Path.exists raises where it may not look)
        raise UserError(f"{path} does not exist, or may not be read.")
    if asked != "auto":
        return asked
    if root.is_dir() and (corrupted_folder(root) / "labels.npy").is_file():
        return "corruption"
    if root.is_dir() and all((people_folder(root) / part).is_dir() for part in (QUERY, GALLERY)):
        return "retrieval"
    return "scores"


def evaluate_bundle(config: EvaluateConfig) -> tuple[dict[str, Any], Table | None]:
    """Write the folder `out`, whole or not at all. Return its summary and a benchmark's table."""
    measure = measure_of(config.data.path, config.measure) if config.data.path else "scores"
    unused = [key for key in ("refit", "group_by", "prevalence", "example_images") if getattr(config, key)]
    if unused and measure != "scores":
        raise UserError(f"{unused[0]} does not apply to measure={measure}.")
    bundle, table = open_bundle(config), None
    with new_folder(config.out, bundle) as folder:
        if measure == "scores":
            found = evaluate_site(config, bundle, folder)
        else:
            found, table = _MEASURES[measure](config, bundle, absolute(str(config.data.path)))
            _write_benchmark_report(folder, found, table, bundle)
        summary = {"format": FORMAT, "model_hash": bundle.model_hash, **found}
        for note in (*summary["notes"], *summary.get("data_notes", [])):
            logger.warning(note)
        write_json(folder / "summary.json", summary)
    return summary, table


def _write_benchmark_report(folder: Path, summary: dict[str, Any], table: Table, bundle: Bundle) -> None:
    facts = {
        "images scored": summary["images"],
        "model hash": bundle.model_hash,
        "method": bundle.plan.method.name,
    }
    headline = {HEADLINES[summary["metric"]]: summary["score"]}
    page = Page(f"The model on {summary['site']}", facts, [table], summary["notes"], headline=headline)
    page.write(folder / "report.html")
