"""From a study's runs to estimates: by site, over sites, and against another method."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedwin.analysis.evidence import SentGroups, sent_draws
from fedwin.analysis.intervals import (
    Draws,
    Estimate,
    Groups,
    difference,
    estimate,
    mean_corrected_auc,
    mean_of,
    patient_draws,
    resampled_metrics,
)
from fedwin.configs.plan import Plan
from fedwin.configs.schema import GroupBy
from fedwin.store.image_scores import read_evidence, read_image_scores, scores_path
from fedwin.store.study_folder import (
    ALONE,
    DEEPALL,
    MANY_IMAGES,
    POOLED,
    SINGLE_IMAGE,
    Candidate,
    Design,
    Run,
    chosen_runs,
)
from fedwin.store.summary import absences, saw_held_out_images
from fedwin.tasks import build_task
from fedwin.tasks.evidence import Countable, Evidence
from fedwin.tasks.metrics import BY_PATIENT, largest, smallest
from fedwin.tasks.scores import ScoreTable
from fedwin.words import counted

logger = logging.getLogger(__name__)

Place = tuple[str, str]  # a fold, and one of its held-out sites
_KINDS = (SINGLE_IMAGE, MANY_IMAGES, POOLED, DEEPALL)
# Those that a study reports for each class, finding, structure or group. The others have only a mean.
_BY_PART = ("auc", "dice", "hd95", "hd95_mm", "recall", "group", "sensitivity", "specificity")


@dataclass(frozen=True)
class Scored:
    """One run at one held-out site. A simulated site has `images`, and a real one has `sent` evidence."""

    run: Run
    site: str
    images: ScoreTable | None
    sent: Evidence | None = None

    @property
    def counted(self) -> Countable | None:
        """What its curves and its confusion matrix are drawn from."""
        return self.sent.counts if self.sent else self.images


class Analysis:
    """It needs at least one finished run. Sites count equally, whatever their size."""

    def __init__(
        self,
        design: Design,
        candidates: list[Candidate],
        compare_to: str,
        resamples: int,
        group_by: GroupBy,
        prevalence: float | None = None,
    ) -> None:
        self.design, self.candidates, self.resamples = design, candidates, resamples
        self.runs = chosen_runs(candidates)
        self.prevalence = prevalence
        self.baselines = [name for name, arm in design.arms.items() if arm.kind == ALONE]
        self.methods = [name for kind in _KINDS for name, arm in design.arms.items() if arm.kind == kind]
        self.reference = compare_to if compare_to in self.methods and len(self.methods) > 1 else None
        faults = {name: _fault([run for run in self.runs if run.job.method == name]) for name in self.methods}
        self.unranked = {name: fault for name, fault in faults.items() if fault}  # each with the reason
        self.deepall = DEEPALL if DEEPALL in design.arms else None
        # Folds differ in their metric only if some have two classes and others more.
        self.metric = max(run.summary["metric"] for run in self.runs)
        config, self.scored, positives = self.runs[0].folder.config(), list[Scored](), set()
        for run in self.runs:
            task = build_task(Plan.of(config, run.summary["classes"]))
            positives.add(task.positive_class)
            for site in run.held_out:
                if run.summary["sites"][site]["metrics"]:  # it had enough images to be scored
                    path, least = scores_path(run.folder, site), design.shared["min_images"]
                    images = read_image_scores(path, task, least) if path.is_file() else None
                    self.scored.append(Scored(run, site, images, read_evidence(run.folder, site)))
        self.positive_class = " or ".join(sorted(filter(None, positives))) or None
        self.groups = self._groups(group_by) if group_by and self.scored else None
        self._draws: dict[str, dict[tuple[str, Place], Draws]] = defaultdict(lambda: defaultdict(dict))
        self._resample()

    @property
    def metrics(self) -> list[str]:
        """Those that are defined somewhere. A group's is named `group/<name>`."""
        return list(self._draws)

    def columns(self) -> dict[str, list[Place]]:
        """A table's columns: the folds, or the sites of the only fold."""
        folds = self.design.folds
        if len(folds) == 1:
            return {site: [(fold, site)] for fold, sites in folds.items() for site in sites}
        return {fold: [(fold, site) for site in sites] for fold, sites in folds.items()}

    def draws(self, method: str, metric: str, places: list[Place] | None = None) -> Draws:
        """The mean over `places`, or over the columns. A place where no method has a value is left out."""
        return mean_of(
            [mean_of([self._at(method, metric, p) for p in part]) for part in self._parts(metric, places)]
        )

    def score(self, method: str, metric: str | None = None, places: list[Place] | None = None) -> Estimate:
        metric = metric or self.metric
        return estimate(self.draws(method, metric, places), bounded=True, **self._range(metric))

    def gain(self, method: str, metric: str | None = None, places: list[Place] | None = None) -> Estimate:
        """The paired difference from the reference. DeepAll has none: it is scored on other images."""
        if self.reference is None or method in (self.reference, self.deepall):
            return Estimate()
        return self.lead(method, self.reference, metric, places)

    def lead(
        self, method: str, rival: str, metric: str | None = None, places: list[Place] | None = None
    ) -> Estimate:
        """The paired difference of two methods. It is never clear if either is not ranked."""
        metric = metric or self.metric
        own, other = (self.draws(name, metric, places) for name in (method, rival))
        found = estimate(difference(own, other), **self._range(metric))
        return replace(found, ranks=not self.unranked.keys() & {method, rival})

    def ranked(self, methods: Iterable[str]) -> list[str]:
        """The methods by their mean score, best first, less those that are not ranked."""
        sound = (name for name in methods if name not in self.unranked)
        return sorted(sound, key=lambda name: -(self.score(name).value or 0))

    def worst_site(self, method: str) -> tuple[str, Estimate]:
        """The held-out site with the lowest mean over seeds."""
        places = [place for part in self._parts(self.metric, None) for place in part]
        sites = {s: self.score(method, places=[p for p in places if p[1] == s]) for _, s in places}
        if not sites or any(score.value is None for score in sites.values()):
            return "", Estimate()
        return min(sites.items(), key=lambda item: item[1].value or 0)

    def corrected_auc(self, method: str) -> Estimate:
        def over(places: list[Place]) -> Draws:
            own, top = ([self._at(name, "auc", place) for place in places] for name in (method, DEEPALL))
            return mean_corrected_auc(own, top)

        ratio = estimate(mean_of([over(part) for part in self._parts("auc", None)]), most=math.inf)
        return ratio if ratio.low is None else replace(ratio, low=max(ratio.low, 0.0))

    def _range(self, metric: str) -> dict[str, Any]:
        """The bounds of a metric. That by patient or by group is the headline."""
        name = self.metric if metric.partition("/")[0] in (BY_PATIENT, "group") else metric
        return {"least": smallest(name), "most": largest(name)}

    def _groups(self, group_by: GroupBy) -> Groups | SentGroups | None:
        if tables := [one.images for one in self.scored if one.images]:
            return Groups(group_by, tables)
        groups = SentGroups(group_by, [one.sent for one in self.scored if one.sent])
        if not groups.names:
            logger.warning(f"There is no table by {group_by}: no site sent such groups when it was scored.")
        return groups if groups.names else None

    def _at(self, method: str, metric: str, place: Place) -> Draws:
        return self._draws.get(metric, {}).get((method, place), {})

    def _parts(self, metric: str, places: list[Place] | None) -> list[list[Place]]:
        defined = {place for _, place in self._draws.get(metric, {})}
        parts = self.columns().values() if places is None else [places]
        return [found for part in parts if (found := [place for place in part if place in defined])]

    def _resample(self) -> None:
        """Site by site and group by group, because runs on the same images share their resamples."""
        least = self.design.shared["min_images"]
        ordered = sorted(self.scored, key=lambda one: (one.site, one.run.deepall))
        for one in ordered:
            if one.images is not None:
                self._keep(one, resampled_metrics(one.images, one.site, self.resamples))
                self._keep(one, patient_draws(one.images, self.metric, one.site, self.resamples))
            else:
                self._keep(one, sent_draws(one.run.summary["sites"][one.site], one.sent, self.resamples))
            if one.sent and isinstance(self.groups, SentGroups):
                for name, group in self.groups.divide(one.sent).items():
                    self._keep(one, {f"group/{name}": group.score.values(self.resamples)})
        parts = [
            (one, name, rows)
            for one in ordered
            if isinstance(self.groups, Groups) and one.images and not one.run.deepall
            for name, rows in self.groups.rows(one.images).items()
            if len(rows) >= least
        ]
        for one, name, rows in parts:
            assert one.images
            draws = resampled_metrics(one.images, one.site, self.resamples, only=self.metric, rows=rows)
            self._keep(one, {f"group/{name}": draws[self.metric]})

    def _keep(self, one: Scored, metrics: dict[str, np.ndarray]) -> None:
        for name, values in metrics.items():
            metric, _, part = name.partition("/")
            if np.isfinite(values[0]) and (not part or metric in _BY_PART):
                self._draws[name][one.run.job.method, (one.run.fold, one.site)][one.run.job.seed] = values


def _fault(runs: list[Run]) -> str | None:
    """Why a method's scores must not be ranked.

    One class at an unseen site alone is what a shift does to a sound model, so that counts only in most runs.
    """
    counts = {
        "training diverged": sum(run.diverged for run in runs),
        "its model predicts one class for every image": sum(
            run.collapsed(run.summary["sites"]) for run in runs
        ),
        "a training site failed": sum(bool(absences(run.summary).keys() - set(run.held_out)) for run in runs),
        "it trained on copies of held-out images": sum(saw_held_out_images(run.summary) for run in runs),
    }
    if 2 * (blind := sum(run.collapsed(run.held_out) for run in runs)) > len(runs):
        counts["its model predicts one class for every unseen image"] = blind
    faults = (
        f"{fault} in {count} of {counted(len(runs), 'run')}" for fault, count in counts.items() if count
    )
    return next(faults, None)
