"""A study: methods x folds x seeds, each an ordinary run, and then the tables and the report."""

import contextlib
import functools
import logging
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fedwin.analysis.study import Analysis
from fedwin.configs.command_schema import StudyConfig
from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError, raise_problems
from fedwin.files import write_atomically
from fedwin.reports.study_page import write_study_report
from fedwin.reports.study_tables import study_tables, write_tables
from fedwin.reports.table import Table
from fedwin.reports.tracking import track_afterwards
from fedwin.runtime.pool import Job, WorkerLost, log_here
from fedwin.runtime.simulation import local_pool, place
from fedwin.store.study_folder import (
    ALONE,
    DEEPALL,
    Candidate,
    Design,
    RunKey,
    StudyFolder,
    chosen_runs,
    finished_runs,
    undecided,
    write_results,
)
from fedwin.words import counted, duration_text
from fedwin.workflows.run import awaits_evaluation, run_simulation
from fedwin.workflows.study.design import NO_CHOICE, Planner, joined, narrowed

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    folder: StudyFolder
    tables: dict[str, Table]
    failures: list[str]  # a line for each run that failed
    analysis: Analysis

    def require_whole(self) -> None:
        """Raise what the report had to leave out."""
        raise_problems("Not every run finished; the same command tries these again", self.failures)
        raise_problems(NO_CHOICE, undecided(self.analysis.candidates))


def run_study(config: StudyConfig) -> Outcome:
    """Do the runs that have not finished, and report. `config` comes from `compose_study`."""
    if config.report_only:
        if config.out is None:
            raise UserError("report_only=true needs the study's folder: resume=STUDY.")
        folder = StudyFolder.at(config.out)
        design = narrowed(folder.design(), config)
        _check_reference(config, design)
        return _report(folder, design, config, [])
    folder = StudyFolder.at(config.out)
    if config.dry_run:
        raise UserError("dry_run=true only prints what sites approve. Give it to the command fedwin study.")
    if config.kit:
        return _study_at_nodes(config, folder)
    planner = Planner(config, folder.design() if folder.started else None)
    design = planner.design
    _check_reference(config, design)
    if folder.started:
        joined(folder, folder.design(), design)
    jobs = [
        job
        for job in design.jobs()
        if not folder.run(job).finished or awaits_evaluation(planner.run_config(folder, job), folder.run(job))
    ]
    planner.check(jobs)
    devices = place(config.device, config.workers, config.threads, len(jobs))
    with folder.lock():
        for job in design.jobs():
            if config.track and folder.run(job).finished:
                track_afterwards(folder.run(job), config.track)
            if design.arms[job.method].code:  # which may have been mended since it failed
                folder.run(job).forget_start()
        folder.store(joined(folder, folder.design(), design) if folder.started else design)
        return _report(folder, design, config, _run(folder, planner, jobs, devices))


def _study_at_nodes(config: StudyConfig, folder: StudyFolder) -> Outcome:
    """Nothing is stored, and nothing trains, until every site has accepted every run that is left."""
    from fedwin.workflows.serve import open_link  # a simulation need not load gRPC's server
    from fedwin.workflows.study.nodes import NodePlanner

    planner = NodePlanner(config, folder)
    _check_reference(config, planner.design)
    jobs, failures = planner.unfinished(), list[str]()
    if planner.stored and all(planner.design.sites.values()):
        joined(folder, planner.stored, planner.design)
    planner.check(jobs)
    with folder.lock():
        needs_nodes = jobs or planner.undelivered()
        with open_link(planner.kit, config.listen) if needs_nodes else contextlib.nullcontext() as link:
            design = planner.admit(link, jobs) if link and jobs else planner.design
            folder.store(joined(folder, folder.design(), design) if folder.started else design)
            if link and jobs:
                failures = _run_at_nodes(folder, design, jobs, functools.partial(planner.conduct, link))
            if link and not failures:
                planner.deliver(link)
        return _report(folder, design, config, failures)


def _run_at_nodes(
    folder: StudyFolder, design: Design, jobs: list[RunKey], conduct: Callable[[RunKey], None]
) -> list[str]:
    """Do the jobs one after another, and return a line for the first that fails.

    The rest then wait for a resume: the cause is most often at a site, and each try spends of its limits.
    """
    total, estimate = len(design.jobs()), TimeLeft(jobs, 1)
    logger.info(f"Study folder: {folder.path}")
    logger.info(f"{counted(total, 'run')} at {', '.join(design.sites)}: {len(jobs)} to do.")
    for job in jobs:
        estimate.advance(job, 0)
        try:
            conduct(job)
        except UserError as error:
            write_atomically(folder.error_file(job), f"{error}\n")
            return [f"{job}: {error}"]
        except KeyboardInterrupt:
            logger.info(f"To go on with the whole study: fedwin study resume={folder.path}")
            raise
        folder.error_file(job).unlink(missing_ok=True)
        _gather(folder, design)
        _log_end(estimate, total, job, finished=True)
    return []


def _log_end(estimate: "TimeLeft", total: int, job: RunKey, *, finished: bool) -> None:
    estimate.end(job, finished)
    left = estimate.remaining() if estimate.left else None
    logger.info(
        f"[{total - len(estimate.left)}/{total}] {job}: {'done' if finished else 'failed'}."
        + (f" About {duration_text(left)} left." if left else "")
    )


def _check_reference(config: StudyConfig, design: Design) -> None:
    """The default reference may be absent, and the report then has no differences."""
    paired = [name for name in design.arms if design.arms[name].kind not in (DEEPALL, ALONE)]
    if config.compare_to not in (*paired, StudyConfig.compare_to):
        raise UserError(f"compare_to={config.compare_to} must be one of {', '.join(paired)}.")


def _gather(folder: StudyFolder, design: Design) -> list[Candidate]:
    """The finished runs, with `results.csv` brought up to date."""
    with folder.reporting():
        candidates = finished_runs(folder, design)
        write_results(folder, design, chosen_runs(candidates))
    return candidates


def _report(folder: StudyFolder, design: Design, config: StudyConfig, failures: list[str]) -> Outcome:
    candidates = _gather(folder, design)
    if not candidates:
        raise_problems("No run finished", failures)
        raise UserError(f"No run of {folder.path} has finished yet, so there is nothing to report.")
    if not chosen_runs(candidates):
        raise_problems(NO_CHOICE, undecided(candidates))
    analysis = Analysis(
        design, candidates, config.compare_to, config.resamples, config.group_by, config.prevalence
    )
    tables = study_tables(analysis)
    with folder.reporting():
        write_tables(folder.path / "tables", analysis, tables)
        write_study_report(folder, analysis, tables, config.example_images)
    return Outcome(folder, tables, failures, analysis)


def _run(folder: StudyFolder, planner: Planner, jobs: list[RunKey], devices: list[str]) -> list[str]:
    """Do the jobs in order, a whole run on each worker, and return a line for each that failed."""
    design, total, failures = planner.design, len(planner.design.jobs()), []
    configs = {key: planner.run_config(folder, key) for key in jobs}
    logger.info(f"Study folder: {folder.path}")
    with local_pool(devices, list(configs.values())) as pool:
        kind = " on synthetic data" if design.synthetic else ""
        logger.info(
            f"{counted(total, 'run')}{kind}: {total - len(jobs)} finished, {len(jobs)} to do, "
            f"{len(pool.workers)} at a time."
        )
        estimate = TimeLeft(jobs, len(pool.workers))
        for key, config in configs.items():
            pool.submit(Job(key, _attempt, (config,), log=functools.partial(_follow, estimate, key)))
        while estimate.left:
            for job in pool.step():
                if failure := _record_outcome(folder, job):
                    failures.append(failure)
                    logger.warning(f"Failed: {failure}")
                else:
                    _gather(folder, design)
                _log_end(estimate, total, job.key, finished=not failure)
    return failures


def _attempt(device: str, config: RunConfig) -> str | None:
    """Do a run, and return the user's mistake if there is one. Any other error costs its worker a restart."""
    try:
        run_simulation(replace(config, device=device), plots=False)
    except UserError as error:
        return str(error)
    except (Exception, SystemExit) as error:  # not every error survives the way to the driver
        raise RuntimeError(f"{type(error).__name__}: {error}") from error
    return None


def _record_outcome(folder: StudyFolder, job: Job) -> str | None:
    """Write or remove the run's error file, and return a line about its failure, if it failed."""
    path, problem = folder.error_file(job.key), job.result
    if isinstance(job.error, WorkerLost):
        problem = f"its worker {job.error}. If memory ran out, lower workers=."
    elif job.error:
        write_atomically(path, "".join(traceback.format_exception(job.error)))
        return f"{job.key}: {job.error} The traceback is in {path}."
    if problem is None:
        path.unlink(missing_ok=True)
        return None
    write_atomically(path, f"{problem}\n")
    return f"{job.key}: {problem}"


def _follow(estimate: "TimeLeft", key: RunKey, record: logging.LogRecord) -> None:
    """Time a run by its rounds, and show only what concerns the GPU. A run's notes stand in its summary."""
    if record.name.startswith("fedwin.devices"):
        log_here(record)
    elif record.name == "fedwin.strategies.progress" and (progress := getattr(record, "progress", None)):
        done, rounds = progress
        estimate.advance(key, done / (rounds + 1))  # scoring costs about a round
        if not estimate.announced and done >= min(3, rounds) and (left := estimate.remaining()):
            logger.info(f"First estimate: about {duration_text(left)}.")
            estimate.announced = True


class TimeLeft:
    """Estimates the rest of a study. A method's finished runs time its others; until then, its rounds do."""

    def __init__(self, jobs: list[RunKey], workers: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.left, self.workers, self.clock = set(jobs), workers, clock
        self.announced = False
        self.starts: dict[RunKey, tuple[float, float]] = {}  # when a run was first seen, and how far it was
        self.done: dict[RunKey, float] = {}
        self.seconds: dict[RunKey, float] = {}  # of a whole run, measured or extrapolated

    def advance(self, job: RunKey, fraction: float) -> None:
        since, start = self.starts.setdefault(job, (self.clock(), fraction))
        self.done[job] = fraction
        if fraction > start:
            self.seconds[job] = (self.clock() - since) / (fraction - start)

    def end(self, job: RunKey, finished: bool) -> None:
        if finished:
            self.advance(job, 1)
        else:
            self.seconds.pop(job, None)
        self.left.discard(job)

    def remaining(self) -> float | None:
        """Return the seconds left, or None while nothing has been timed."""
        if not self.seconds:
            return None
        timed: dict[str, list[float]] = {}
        for job, seconds in self.seconds.items():
            timed.setdefault(job.method, []).append(seconds)
        typical = {method: float(np.median(values)) for method, values in timed.items()}
        other = float(np.mean(list(typical.values())))
        work = [typical.get(job.method, other) * (1 - self.done.get(job, 0)) for job in self.left]
        return max([sum(work) / self.workers, *work])
