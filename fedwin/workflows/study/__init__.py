"""A study: methods x folds x seeds, each an ordinary run, and then the tables and the report."""

import logging
from contextlib import closing
from dataclasses import dataclass

from fedwin.analysis.study import Analysis
from fedwin.configs.study_schema import StudyConfig
from fedwin.errors import UserError, raise_problems
from fedwin.files import write_atomically
from fedwin.reports.study_page import write_study_report
from fedwin.reports.study_tables import study_tables, write_tables
from fedwin.reports.table import Table
from fedwin.reports.tracking import track_afterwards
from fedwin.runtime.local.placement import LANES, place
from fedwin.runtime.simulation import on_lanes
from fedwin.store.study_folder import DEEPALL, Design, RunKey, StudyFolder
from fedwin.store.study_runs import Candidate, chosen_runs, finished_runs, undecided, write_results
from fedwin.words import counted, duration_text
from fedwin.workflows.study.design import NO_CHOICE, Planner, joined, narrowed
from fedwin.workflows.study.estimate import TimeLeft
from fedwin.workflows.study.lanes import run_on_lanes
from fedwin.workflows.study.pool import Progress, run_jobs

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
    planner = Planner(config, folder.design() if folder.started else None)
    design = planner.design
    _check_reference(config, design)
    if folder.started:
        joined(folder, folder.design(), design)
    jobs = [job for job in design.jobs() if not folder.run(job).finished]
    planner.check(jobs)
    devices = place(
        config.device, config.workers, config.threads, len(jobs), LANES if on_lanes(config) else 1
    )
    with folder.lock():
        for job in design.jobs():
            if config.track and folder.run(job).finished:
                track_afterwards(folder.run(job), config.track)
        folder.store(joined(folder, folder.design(), design) if folder.started else design)
        return _report(folder, design, config, _run(folder, planner, jobs, devices))


def _check_reference(config: StudyConfig, design: Design) -> None:
    """The default reference may be absent, and the report then has no differences."""
    paired = [name for name in design.arms if name != DEEPALL]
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
    analysis = Analysis(design, candidates, config.compare_to, config.resamples, config.group_by)
    tables = study_tables(analysis)
    with folder.reporting():
        write_tables(folder.path / "tables", analysis, tables)
        write_study_report(folder, analysis, tables, config.example_images)
    return Outcome(folder, tables, failures, analysis)


def _run(folder: StudyFolder, planner: Planner, jobs: list[RunKey], devices: list[str]) -> list[str]:
    design, failures = planner.design, []
    total, estimate, announced = len(design.jobs()), TimeLeft(jobs, len(devices)), False
    logger.info(
        f"Study folder: {folder.path}\n{counted(total, 'run')}{' on synthetic data' * design.synthetic}: "
        f"{total - len(jobs)} finished, {len(jobs)} to do, {len(devices)} at a time."
    )
    configs = {job: planner.run_config(folder, job) for job in jobs}
    shared = all(map(on_lanes, configs.values()))
    with closing(
        run_on_lanes(configs, devices, folder.path) if shared else run_jobs(configs, devices)
    ) as events:
        for job, event in events:
            if isinstance(event, Progress):
                estimate.advance(job, event.round / (event.rounds + 1))  # scoring costs about a round
                if not announced and event.round >= min(3, event.rounds) and (left := estimate.remaining()):
                    logger.info(f"First estimate: about {duration_text(left)}.")
                    announced = True
                continue
            estimate.end(job, finished=event.error is None)
            if event.error is None:
                folder.error_file(job).unlink(missing_ok=True)
                _gather(folder, design)
            else:
                write_atomically(folder.error_file(job), event.details or f"{event.error}\n")
                more = f" The traceback is in {folder.error_file(job)}." if event.details else ""
                failures.append(f"{job}: {event.error}{more}")
                logger.warning(f"Failed: {failures[-1]}")
            left = estimate.remaining() if estimate.left else None
            logger.info(
                f"[{total - len(estimate.left)}/{total}] {job}: {'failed' if event.error else 'done'}."
                + (f" About {duration_text(left)} left." if left else "")
            )
    return failures
