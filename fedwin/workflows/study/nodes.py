"""A study at real nodes: its sites agree to all of it first, and then one link carries run after run."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

from fedwin.configs.command_schema import ServeConfig, StudyConfig
from fedwin.configs.plan import Plan, study_digest
from fedwin.configs.schema import columns_of
from fedwin.data.labels import are_grades, name_key
from fedwin.errors import UserError, raise_problems
from fedwin.federation.classes import check_positive, run_classes, seems_renamed
from fedwin.federation.protocol import MOST_PLANS, PlannedRun, SiteOverview, Study
from fedwin.runtime.grpc.kits import ServerKit
from fedwin.store.checkpoint import load_checkpoint
from fedwin.store.study_folder import Design, RunKey, StudyFolder
from fedwin.strategies.attendance import Attendance
from fedwin.strategies.collector import PlainCollector
from fedwin.strategies.exchange import Exchange, SitesLost
from fedwin.strategies.rounds import unscored
from fedwin.strategies.secure import collector_of
from fedwin.workflows.serve import (
    Link,
    conduct_run,
    open_journal,
    overviews_over,
    prepare_run,
    require_registered,
)
from fedwin.workflows.study.design import Arms, Planner, stored_or_new_arms

logger = logging.getLogger(__name__)

RESUMES = 2  # of a run that a lost connection has cut short
CANNOT_START = "The study cannot start"
OVERLAPPING_SUMS = (
    "The study's folds sum overlapping sets of sites. Together, their secure sums give the server and the "
    "training sites each site's first update and its statistics: see docs/privacy.md."
)


def study_plans(arms: Arms, seeds: list[int]) -> list[Plan]:
    """Return every set of settings that a study sends. Its folds do not differ in theirs."""
    configs = (config for configs in arms.values() for config in configs.values())
    plans = [Plan.of(dataclasses.replace(config, seed=seed)) for config in configs for seed in seeds]
    if len(plans) > MOST_PLANS:
        raise UserError(f"A study at nodes has at most {MOST_PLANS} settings and seeds, not {len(plans)}.")
    return list({plan.digest(): plan for plan in plans}.values())


def plans_to_approve(study: StudyConfig) -> list[Plan]:
    """Return the plans of a new study, or of the one in `out`. It needs neither a kit nor a node."""
    folder = StudyFolder.at(study.out)
    arms, _ = stored_or_new_arms(study, folder.design() if folder.started else None)
    return study_plans(arms, study.seeds)


class NodePlanner(Planner):
    """A study's runs at the sites of a kit. Their facts are blank, or as stored, until they `admit` it."""

    def __init__(self, study: StudyConfig, folder: StudyFolder) -> None:
        self.study, self.folder, self.kit = study, folder, ServerKit.open(str(study.kit))
        self.stored = folder.design() if folder.started else None
        super().__init__(study, self.stored)
        self.plans = study_plans(self.configs, study.seeds)
        self._notes: list[str] = []  # for each run's summary and report

    def _meet_sites(self, study: StudyConfig) -> tuple[dict[str, dict[str, Any]], bool]:
        known, registered = self.stored.sites if self.stored else {}, self.kit.registry().names
        names = sorted(study.data.chosen_sites or known or registered)
        require_registered(names, registered)
        if len(names) < 2:
            raise UserError(f"A study needs two sites or more, and this one has only {', '.join(names)}.")
        return {name: known.get(name, {}) for name in names}, bool(self.stored and self.stored.synthetic)

    def unfinished(self) -> list[RunKey]:
        """Return the runs that have not ended, or whose held-out sites have yet to answer."""
        runs = {job: self.folder.run(job) for job in self.design.jobs()}
        return [job for job, run in runs.items() if not run.finished or unscored(run)]

    def undelivered(self) -> dict[RunKey, set[str]]:
        """Return the finished runs whose model some sites of the kit have yet to get, with those sites."""
        runs, registered = (
            {job: self.folder.run(job) for job in self.design.jobs()},
            self.kit.registry().names,
        )
        return {
            job: sites
            for job, run in runs.items()
            if run.finished and (sites := set(run.undelivered()).intersection(registered))
        }

    def run_config(self, folder: StudyFolder, job: RunKey) -> ServeConfig:
        """Unless `min_sites` says otherwise, a round waits for all its sites, so that runs compare."""
        config, run, study = self.configs[job.method][job.setting], folder.run(job), self.study
        assert isinstance(config, ServeConfig)
        sites, held_out = [*self.design.sites], self.design.held_out(job)
        return dataclasses.replace(
            config,
            data=dataclasses.replace(config.data, sites=sites),
            seed=job.seed,
            held_out=held_out,
            min_sites=config.min_sites or config.sites_per_round or len(sites) - len(held_out),
            group_by=study.group_by,
            kit=study.kit,
            wait=study.wait,
            grace=study.grace,
            dry_run=False,
            out=None if run.started else str(run.path),
            resume=str(run.path) if run.started else None,
        )

    def check(self, jobs: list[RunKey]) -> None:
        """Raise now what the server would raise at the start of each of these runs."""
        sizes = {job: len(self.design.held_out(job)) for job in jobs}
        for job in {(job.method, job.setting, sizes[job]): job for job in jobs}.values():
            try:
                prepare_run(self.run_config(self.folder, job), self.kit.registry().names)
            except UserError as error:
                raise UserError(f"In the runs of {job.method}, {job.fold}: {error}") from error

    def admit(self, link: Link, jobs: list[RunKey]) -> Design:
        """Wait for every site, and return the design with their facts once each accepts all these runs."""
        logger.info(
            f"Listening on {link.address}\nHash of the study, for approved_config: {study_digest(self.plans)}"
        )
        configs = {job: self.run_config(self.folder, job) for job in jobs}
        studies = {site: self._asked_of(site, configs) for site in self.design.sites}
        first = configs[jobs[0]]
        sites, rejected = overviews_over(link, first, [*studies], Attendance(self.study.wait), studies)
        raise_problems(CANNOT_START, (f"{name}: {why.text}" for name, why in rejected.items()))
        if len({site.synthetic for site in sites.values()}) > 1:
            synthetic = ", ".join(name for name, site in sites.items() if site.synthetic)
            raise UserError(
                f"{CANNOT_START}: only {synthetic} would use synthetic images. Set data.path there."
            )
        raise_problems(CANNOT_START, self._class_problems(first, sites, {job.fold for job in jobs}))
        if len(self.design.folds) > 1 and any(run.summed for own in studies.values() for run in own.runs):
            self._notes = [OVERLAPPING_SUMS]
            logger.warning(OVERLAPPING_SUMS)
        self.design = dataclasses.replace(
            self.design,
            sites={name: _facts(site) for name, site in sites.items()},
            synthetic=all(site.synthetic for site in sites.values()),
        )
        return self.design

    def _asked_of(self, site: str, configs: dict[RunKey, ServeConfig]) -> Study:
        """Describe the site's part in each run that is left."""
        places, runs = {plan.digest(): place for place, plan in enumerate(self.plans)}, []
        for job, config in configs.items():
            folder, unseen = self.folder.run(job), site in config.held_out
            if folder.finished and not unseen:
                continue
            training = config.sites_per_round or len(self.design.sites) - len(config.held_out)
            state = load_checkpoint(folder.path) if folder.started else None
            runs.append(
                PlannedRun(
                    plan=places[Plan.of(config).digest()],
                    run=folder.roster().run_id if folder.started else "",
                    unseen=unseen,
                    rounds=config.rounds - (state.latest.round if state else 0),
                    summed=training if collector_of(config) is not PlainCollector else 0,
                )
            )
        columns = columns_of(self.study.group_by)
        return Study(
            plans=[plan.to_json() for plan in self.plans],
            runs=runs,
            folds=len(self.design.folds),
            group_by=columns,
        )

    def _class_problems(
        self, config: ServeConfig, sites: dict[str, SiteOverview], folds: set[str]
    ) -> Iterator[str]:
        """Name the folds whose sites could not agree on their classes."""
        data = config.data
        for fold in (fold for fold in self.design.folds if fold in folds):
            training = {name: site for name, site in sites.items() if name not in self.design.folds[fold]}
            if odd := [name for name, site in training.items() if "unshared_classes" in site.problems]:
                yield (
                    f"the classes of {', '.join(odd)} are not the others'. The node's own console shows its "
                    "names, and the data.label_map that joins them"
                )
                return
            if data.classes or data.findings or data.masks:
                continue
            held = {name: [*site.classes] for name, site in training.items()}
            check_positive(data, classes := run_classes(data, held))
            for name in self.design.folds[fold]:
                if seems_renamed(own := [*sites[name].classes], classes):
                    yield (
                        f"in the fold {fold}, {name} would refuse to score: it has {', '.join(own)}, and the "
                        f"model would have {', '.join(classes)}. Name the classes in data.classes"
                    )
            for name in (name for name, site in training.items() if not site.synthetic):
                if data.label_kind == "grades" and are_grades(held[name]):
                    continue  # which a site tells without proof, and may be alone in having
                others = {name_key(label) for other in held.keys() - {name} for label in held[other]}
                if alone := [label for label in held[name] if name_key(label) not in others]:
                    yield (
                        f"in the fold {fold}, only {name} would train on {', '.join(alone)}. Name the "
                        "classes in data.classes"
                    )

    def conduct(self, link: Link, job: RunKey) -> None:
        """Take a run to its end, and resume it if a lost connection leaves it short."""
        folder = self.folder.run(job)
        for resumes_left in range(RESUMES, -1, -1):
            try:
                with open_journal() as journal:
                    run = prepare_run(self.run_config(self.folder, job), self.kit.registry().names)
                    roster = dataclasses.replace(run.roster, notes=self._notes or run.roster.notes)
                    conduct_run(run._replace(roster=roster), link, journal)
                if names := unscored(folder):
                    raise SitesLost(f"No score came from {', '.join(names)}.")
                return
            except SitesLost as error:
                if not resumes_left:
                    raise
                logger.warning(f"{error}\nThe run will be resumed.")

    def deliver(self, link: Link) -> None:
        """Bring each run's model to the sites that missed it. One that stays away holds nothing up."""
        awaited = self.undelivered()
        attendance = Attendance(grace=min(self.study.grace, self.study.wait))
        exchange = Exchange(link.grid, "", None)  # it only tells who is connected
        present = attendance.gather(exchange, set().union(*awaited.values()), 0, patient=True)
        for job in (job for job, sites in awaited.items() if sites.intersection(present)):
            config = dataclasses.replace(self.run_config(self.folder, job), wait=0, grace=0)
            try:
                with open_journal() as journal:
                    conduct_run(prepare_run(config, self.kit.registry().names), link, journal)
            except UserError as error:
                logger.warning(f"{job}: {error}")
        if left := sorted(set().union(*self.undelivered().values())):
            logger.warning(
                f"Not every model has reached {', '.join(left)}. "
                f"To send the rest: fedwin study resume={self.folder.path}"
            )


def _facts(site: SiteOverview) -> dict[str, Any]:
    """A count that the site withholds is None."""
    return site.model_dump(include={"images", "patients", "classes"}) | {"fingerprint": site.pairing}
