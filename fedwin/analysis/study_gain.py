"""What each hospital gains: a federated model against the site's own, on the same validation patients."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedwin.analysis.evidence import sent_draws
from fedwin.analysis.intervals import (
    UNDEFINED,
    Draws,
    Estimate,
    compared,
    estimate,
    mean_of,
    resampled_metrics,
)
from fedwin.analysis.study import Analysis
from fedwin.configs.plan import Plan
from fedwin.store.image_scores import read_evidence, read_image_scores, scores_path
from fedwin.store.study_folder import MANY_IMAGES, SINGLE_IMAGE, Run
from fedwin.store.summary import absences
from fedwin.tasks import Task, build_task
from fedwin.tasks.metrics import smallest


@dataclass(frozen=True)
class Gain:
    """`site` is None for the mean over sites, and `method` where nothing stands beside the `baseline`."""

    baseline: str
    site: str | None
    alone: Estimate
    method: str | None = None
    federated: Estimate = UNDEFINED
    gain: Estimate = UNDEFINED


def gains(analysis: Analysis) -> list[Gain]:
    """Return every comparison, by baseline and site. A score is the mean over the folds that train there."""
    found: list[Gain] = []
    federated = {name: _by_site(analysis, name) for name in federated_methods(analysis)}
    for baseline in analysis.baselines:
        alone = _by_site(analysis, baseline)
        paired = {name: own for name, own in federated.items() if same_images(analysis, baseline, name)}
        for site in [*alone, None] if len(alone) > 1 else alone:
            found += _compared(analysis, baseline, site, alone, paired)
    return found


def federated_methods(analysis: Analysis) -> list[str]:
    return [
        name for name in analysis.methods if analysis.design.arms[name].kind in (SINGLE_IMAGE, MANY_IMAGES)
    ]


def same_images(analysis: Analysis, *arms: str) -> bool:
    """Whether these arms keep the same images for validation. A private run splits a site differently."""
    configs = (run.folder.config() for run in analysis.runs if run.job.method in arms)
    return len({(one.data.val_fraction, one.privacy.epsilon is None) for one in configs}) < 2


def went_wrong(analysis: Analysis, baseline: str, site: str) -> bool:
    """Whether the site missed a step of training alone, or its own model gives one answer for every image."""
    runs = (run for run in analysis.runs if run.job.method == baseline)
    return any(site in absences(run.summary) or run.diverged or run.collapsed([site]) for run in runs)


def _compared(
    analysis: Analysis,
    baseline: str,
    site: str | None,
    alone: dict[str, Draws],
    methods: dict[str, dict[str, Draws]],
) -> Iterator[Gain]:
    least, wanted = smallest(analysis.metric), [*alone] if site is None else [site]
    shared = {name: sites for name, own in methods.items() if (sites := [s for s in wanted if s in own])}
    if not shared:
        yield Gain(baseline, site, estimate(mean_of([alone[s] for s in wanted]), bounded=True, least=least))
    for name, sites in shared.items():
        one, other = (mean_of([draws[s] for s in sites]) for draws in (methods[name], alone))
        federated, own, lead = compared(one, other, least)
        yield Gain(baseline, site, own, name, federated, replace(lead, ranks=name not in analysis.unranked))


def _by_site(analysis: Analysis, method: str) -> dict[str, Draws]:
    folds: dict[str, dict[str, Draws]] = defaultdict(lambda: defaultdict(dict))
    for run in (run for run in analysis.runs if run.job.method == method):
        task = build_task(Plan.of(run.folder.config(), run.summary["classes"]))
        for site, entry in run.training_sites.items():
            if entry["score"] is not None and run.summary["metric"] == analysis.metric:
                folds[site][run.fold][run.job.seed] = _validation_draws(analysis, run, task, site)
    return {site: mean_of([*own.values()]) for site, own in folds.items()}


def _validation_draws(analysis: Analysis, run: Run, task: Task, site: str) -> np.ndarray:
    """Return the headline metric at a training site, as `resampled_metrics` gives it."""
    if not (path := scores_path(run.folder, site)).is_file():
        entry = run.summary["sites"][site]
        return sent_draws(entry, read_evidence(run.folder, site), analysis.resamples)[analysis.metric]
    table = read_image_scores(path, task, analysis.design.shared["min_images"])
    return resampled_metrics(table, site, analysis.resamples, only=analysis.metric)[analysis.metric]
