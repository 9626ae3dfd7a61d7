"""A study: methods x folds x seeds, each an ordinary run, and then the tables and the report."""

import logging
from contextlib import closing
from dataclasses import dataclass

from fedwin.configs.study_schema import StudyConfig
from fedwin.errors import UserError
from fedwin.files import write_atomically
from fedwin.results.study.folder import Design, Job, StudyFolder
from fedwin.results.study.runs import chosen_runs, finished_runs, write_results
from fedwin.runtime.placement import place
from fedwin.workflows.study.design import Planner, joined, narrowed
from fedwin.workflows.study.estimate import Estimate, spoken
from fedwin.workflows.study.pool import Progress, run_jobs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    folder: StudyFolder
    failures: list[str]  # a line for each run that failed


def run_study(config: StudyConfig) -> Outcome:
    """Do the runs that have not finished, and report. `config` comes from `compose_study`."""
    if config.report_only:
        if config.out is None:
            raise UserError("report_only=true needs the study's folder: resume=STUDY.")
        folder = StudyFolder.at(config.out)
        return _report(folder, narrowed(folder.design(), config), config, [])
    folder = StudyFolder.at(config.out)
    planner = Planner(config)
    design = planner.design
    if folder.started:
        joined(folder, folder.design(), design)
    jobs = [job for job in design.jobs() if not folder.run(job).finished]
    planner.check(jobs)
    devices = place(config.device, config.workers, config.threads, len(jobs))
    with folder.lock():
        folder.store(joined(folder, folder.design(), design) if folder.started else design)
        return _report(folder, design, config, _run(folder, planner, jobs, devices))


def _report(folder: StudyFolder, design: Design, config: StudyConfig, failures: list[str]) -> Outcome:
    write_results(folder, design, chosen_runs(finished_runs(folder, design)))
    return Outcome(folder, failures)


def _run(folder: StudyFolder, planner: Planner, jobs: list[Job], devices: list[str]) -> list[str]:
    design, failures = planner.design, []
    total, estimate, announced = len(design.jobs()), Estimate(jobs, len(devices)), False
    logger.info(
        f"Study folder: {folder.path}\n{total} runs{' on synthetic data' * design.synthetic}: "
        f"{total - len(jobs)} finished, {len(jobs)} to do, {len(devices)} at a time."
    )
    configs = {job: planner.run_config(folder, job) for job in jobs}
    with closing(run_jobs(configs, devices)) as events:
        for job, event in events:
            if isinstance(event, Progress):
                estimate.advance(job, event.round / (event.rounds + 1))  # scoring costs about a round
                if not announced and event.round >= min(3, event.rounds) and (left := estimate.remaining()):
                    logger.info(f"First estimate: about {spoken(left)}.")
                    announced = True
                continue
            estimate.end(job, finished=event.error is None)
            if event.error is None:
                folder.error_file(job).unlink(missing_ok=True)
                write_results(folder, design, chosen_runs(finished_runs(folder, design)))
            else:
                write_atomically(folder.error_file(job), event.details or f"{event.error}\n")
                more = f" The traceback is in {folder.error_file(job)}." if event.details else ""
                failures.append(f"{job}: {event.error}{more}")
                logger.warning(f"Failed: {failures[-1]}")
            left = estimate.remaining() if estimate.left else None
            logger.info(
                f"[{total - len(estimate.left)}/{total}] {job}: {'failed' if event.error else 'done'}."
                + (f" About {spoken(left)} left." if left else "")
            )
    return failures
