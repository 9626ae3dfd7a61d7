"""A study's folder, and `study.json`: which runs belong in it.

study.json  results.csv  report.html  chart.png  tables/  figures/
runs/<method>/[<swept setting>/]<fold>/seed_<n>/     an ordinary run folder
"""

import dataclasses
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import FileLock

from fedwin.configs.resume import STUDY_FORMAT, read_study
from fedwin.errors import UserError, os_errors
from fedwin.files import safe_name, write_json
from fedwin.store.run_folder import OutputFolder, RunFolder

# An arm's kind. Only the first kind competes: the others use more than a federation and one image.
SINGLE_IMAGE, MANY_IMAGES, POOLED, DEEPALL = "single_image", "many_images", "pooled", "deepall"
ALL_SITES = "all"  # the one fold of DeepAll


@dataclass(frozen=True)
class Arm:
    """An entry of `methods`. `settings` has the dotted keys of its runs for each point of the sweep."""

    kind: str
    settings: dict[str, dict[str, Any]]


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
    sites: dict[str, dict[str, Any]]  # each site's images, patients, classes and fingerprint
    folds: dict[str, list[str]]  # each fold's held-out sites
    seeds: list[int]
    arms: dict[str, Arm]
    shared: dict[str, Any]  # the dotted keys that every arm starts from
    sweep: dict[str, list[Any]]
    given: dict[str, Any]  # the user's own keys

    def job(self, method: str, setting: str, fold: str, seed: int) -> RunKey:
        """The run that scores this fold's held-out sites."""
        return RunKey(method, setting, ALL_SITES if self.arms[method].kind == DEEPALL else fold, seed)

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
