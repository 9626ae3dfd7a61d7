"""A study's folder: which runs belong in it, which have finished, and the sweep's choice among them.

study.json  results.csv  report.html  chart.png  tables/  figures/
runs/<method>/[<swept setting>/]<fold>/seed_<n>/     an ordinary run folder
"""

import dataclasses
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import FileLock

from fedwin.configs.resume import STUDY_FORMAT, read_study
from fedwin.data import same_data
from fedwin.errors import UserError, os_errors
from fedwin.files import csv_text, safe_name, write_atomically, write_json
from fedwin.store.image_scores import read_evidence
from fedwin.store.run_folder import OutputFolder, RunFolder
from fedwin.store.summary import diverged, predicts_one_class
from fedwin.tasks.metrics import mean

# An arm's kind. Only the first kind competes: the others use more than a federation and one image.
SINGLE_IMAGE, MANY_IMAGES, POOLED, DEEPALL = "single_image", "many_images", "pooled", "deepall"
ALONE = "alone"  # each site trains its own model, which is scored at no other
ALL_SITES = "all"  # the one fold of those two

COLUMNS = ("method", "held_out", "seed", "metric", "score")
MORE_COLUMNS = ("train_mean", "validation_mean", "selected_round", "fold", "setting", "data", "run")


@dataclass(frozen=True)
class Arm:
    """An entry of `methods`. `settings` has the dotted keys of its runs for each point of the sweep."""

    kind: str
    settings: dict[str, dict[str, Any]]
    code: dict[str, str] = field(default_factory=dict)  # the digest of each `_target_`'s source


class RunKey(NamedTuple):
    """Which of a study's runs."""

    method: str
    setting: str  # "" without a sweep
    fold: str
    seed: int

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.method, self.setting, self.fold, f"seed {self.seed}")))


@dataclass(frozen=True)
class Design:
    protocol: str
    synthetic: bool
    sites: dict[
        str, dict[str, Any]
    ]  # each site's images, patients, classes and fingerprint; None is withheld
    folds: dict[str, list[str]]  # each fold's held-out sites
    seeds: list[int]
    arms: dict[str, Arm]
    shared: dict[str, Any]  # the dotted keys that every arm starts from
    sweep: dict[str, list[Any]]
    given: dict[str, Any]  # the user's own keys
    code: dict[str, str] = field(default_factory=dict)  # as an arm's, for the `_target_`s in `shared`

    def job(self, method: str, setting: str, fold: str, seed: int) -> RunKey:
        """The run that scores this fold's held-out sites."""
        return RunKey(
            method, setting, ALL_SITES if self.arms[method].kind in (DEEPALL, ALONE) else fold, seed
        )

    def held_out(self, job: RunKey) -> list[str]:
        """The sites that do not train in this run. A site trains alone if it trains in any fold."""
        kind = self.arms[job.method].kind
        if kind == ALONE:
            return [site for site in self.sites if all(site in sites for sites in self.folds.values())]
        return [] if kind == DEEPALL else self.folds[job.fold]

    def jobs(self) -> list[RunKey]:
        """Seed by seed and fold by fold, so that an interrupted study is balanced."""
        jobs = (
            self.job(method, setting, fold, seed)
            for seed in self.seeds
            for fold in self.folds
            for method, arm in self.arms.items()
            for setting in arm.settings
        )
        return list(dict.fromkeys(jobs))


class StudyFolder(OutputFolder):
    MARK, PREFIX = "study.json", "study_"

    @classmethod
    def at(cls, out: str | None) -> Self:
        """Return the folder for a study, which must hold one or nothing."""
        folder = cls.named(out)
        if folder.path.is_file() or (folder._entries() and not folder.started):
            raise UserError(f"out={out} is not empty and holds no study. Name a new folder.")
        return folder

    @classmethod
    def holding(cls, run: Path) -> Self | None:
        """The study of which the folder `run` is a run, if there is one."""
        studies = (cls(parent.parent) for parent in run.parents[2:4] if parent.name == "runs")
        return next((study for study in studies if study.started), None)

    def reporting(self) -> AbstractContextManager[object]:
        """Take turns at the results and tables: `report_only` may write them while the study runs."""
        with os_errors(f"Cannot write to {self.path}"):
            return FileLock(self.path / ".report.lock").acquire()

    def run(self, job: RunKey) -> RunFolder:
        parts = (job.method, job.setting, job.fold, f"seed_{job.seed}")
        return RunFolder(self.path.joinpath("runs", *(safe_name(part) for part in parts if part)))

    def error_file(self, job: RunKey) -> Path:
        """Return the file that says why the run last failed. It lies beside a folder that may not exist."""
        return self.run(job).path.with_suffix(".error.txt")

    def design(self) -> Design:
        values = read_study(self.path)
        try:
            values["arms"] = {name: Arm(**arm) for name, arm in values["arms"].items()}
            return Design(**values)
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.path / self.MARK} is damaged: keys are missing or unknown.") from error

    def store(self, design: Design) -> None:
        write_json(self.path / self.MARK, {"format": STUDY_FORMAT, **dataclasses.asdict(design)})


@dataclass(frozen=True)
class Run:
    """A finished run, seen from one fold. DeepAll's serves every fold."""

    job: RunKey
    fold: str
    held_out: list[str]
    folder: RunFolder
    summary: dict[str, Any]
    deepall: bool

    @property
    def score(self) -> float | None:
        return mean([self.summary["sites"][site]["score"] for site in self.held_out])

    @property
    def training_sites(self) -> dict[str, dict[str, Any]]:
        return {name: site for name, site in self.summary["sites"].items() if name not in self.held_out}

    @property
    def train_mean(self) -> float | None:
        return mean([site["score"] for site in self.training_sites.values()])

    @property
    def validation_mean(self) -> float | None:
        """What a sweep chooses by. DeepAll's own would include the images that it is scored on."""
        return self.train_mean if self.deepall else self.summary["validation_mean"]

    @property
    def diverged(self) -> bool:
        return diverged(self.summary)

    def collapsed(self, sites: Iterable[str]) -> bool:
        """Whether the model predicts one class for every image at each of these sites."""
        return predicts_one_class(self.folder, self.summary, sites)


@dataclass(frozen=True)
class Candidate:
    """A method's runs of one fold with one setting."""

    method: str
    fold: str
    setting: str
    runs: list[Run]
    validation: float | None
    chosen: bool


def finished_runs(folder: StudyFolder, design: Design) -> list[Candidate]:
    """Every setting that has a finished run, by method and fold."""
    summaries = {job: _summary(folder, design, job) for job in design.jobs() if folder.run(job).finished}
    candidates = []
    for method, arm in design.arms.items():
        for fold, held_out in ({ALL_SITES: []} if arm.kind == ALONE else design.folds).items():
            runs = {
                setting: [
                    Run(job, fold, held_out, folder.run(job), summaries[job], arm.kind == DEEPALL)
                    for seed in design.seeds
                    if (job := design.job(method, setting, fold, seed)) in summaries
                ]
                for setting in arm.settings
            }
            finished = {setting: found for setting, found in runs.items() if found}
            candidates += _choose(method, fold, finished, swept=len(runs) > 1)
    return candidates


def chosen_runs(candidates: list[Candidate]) -> list[Run]:
    return [run for candidate in candidates if candidate.chosen for run in candidate.runs]


def undecided(candidates: list[Candidate]) -> list[str]:
    """The methods and folds whose sweep has finished runs, and no validation score to choose by."""
    decided = {(one.method, one.fold) for one in candidates if one.chosen}
    lacking = dict.fromkeys((one.method, one.fold) for one in candidates)
    return [f"{method} in the fold {fold}" for method, fold in lacking if (method, fold) not in decided]


def write_results(folder: StudyFolder, design: Design, runs: list[Run]) -> None:
    rows = (
        (
            run.job.method,
            "+".join(run.held_out),
            run.job.seed,
            run.summary["metric"],
            run.score,
            run.train_mean,
            run.validation_mean,
            run.summary["selected_round"],
            run.fold,
            run.job.setting,
            "synthetic" if design.synthetic else "real",
            run.folder.path.relative_to(folder.path).as_posix(),
        )
        for run in runs
    )
    write_atomically(folder.path / "results.csv", csv_text([*COLUMNS, *MORE_COLUMNS], rows))


def _choose(method: str, fold: str, runs: dict[str, list[Run]], *, swept: bool) -> list[Candidate]:
    """The best mean validation score wins, over the seeds that scored every setting; of equals, the first.

    A setting without a score is never chosen over another, nor one that failed at the training sites.
    """
    scored = [{run.job.seed for run in found if run.validation_mean is not None} for found in runs.values()]
    common = set.intersection(*filter(None, scored)) if any(scored) else set()
    scores = {
        setting: mean([run.validation_mean for run in found if run.job.seed in common or not common])
        for setting, found in runs.items()
    }
    competing = [setting for setting, score in scores.items() if score is not None or not swept]
    failed = {
        setting: swept and any(run.diverged or run.collapsed(run.training_sites) for run in runs[setting])
        for setting in competing
    }
    best = max(competing, key=lambda setting: (not failed[setting], scores[setting] or 0), default=None)
    return [Candidate(method, fold, key, runs[key], scores[key], key == best) for key in runs]


def _summary(folder: StudyFolder, design: Design, job: RunKey) -> dict[str, Any]:
    run = folder.run(job)
    sent = {site: evidence.pairing for site in design.sites if (evidence := read_evidence(run, site))}
    for site, fingerprint in (run.roster().fingerprints | sent).items():
        if site in design.sites and not same_data(fingerprint, design.sites[site]["fingerprint"]):
            raise UserError(
                f"{run.path} saw other images or labels at {site} than the study started with. "
                "Restore the data and delete that run's folder."
            )
    return run.summary()
