"""Which runs a study consists of, and whether they may join those that a folder already holds."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from fedwin.analysis.groups import check_column
from fedwin.configs.resume import changes
from fedwin.configs.schema import RunConfig
from fedwin.configs.study_schema import StudyConfig
from fedwin.data import (
    Preprocessing,
    Site,
    merge_classes,
    open_federation,
    same_data,
    split_site,
    warn_of_data,
)
from fedwin.data.labels import name_key
from fedwin.data.synthetic.hospitals import hospital_names
from fedwin.errors import UserError, raise_problems
from fedwin.federation.classes import check_own_sites
from fedwin.runtime.simulation import check_runtime
from fedwin.store.study_folder import DEEPALL, Design, RunKey, StudyFolder
from fedwin.trees import flatten
from fedwin.workflows.ignored_keys import warn_of_ignored
from fedwin.workflows.run import check_model, check_probes, check_rounds, check_task
from fedwin.workflows.study.arms import (
    arm_configs,
    as_stored,
    describe_arm,
    portable,
    settings_of,
    shared_config,
)

NO_CHOICE = (
    "The sweep has no validation score to choose a setting by. A training site needs min_images validation "
    "images, of two classes or more: raise data.val_fraction, or lower min_images. It lacks one for"
)


class Planner:
    """A study's runs. It reads the data and composes each method, so that a mistake shows before any run."""

    def __init__(self, study: StudyConfig, stored: Design | None = None) -> None:
        self.configs, shared = arm_configs(study), shared_config(study)
        if stored:
            self.configs, shared = as_stored(study, stored, self.configs, shared)
        else:
            methods = [config.method for configs in self.configs.values() for config in configs.values()]
            warn_of_ignored((method, method.changed_keys()) for method in methods)
        self.sites = _open_sites(dataclasses.replace(study, data=shared.data))
        check_task(study, self.sites.values())
        check_column(study.group_by, (name for site in self.sites.values() for name in site.table.columns))
        self.design = Design(
            protocol=study.protocol,
            synthetic=study.data.is_synthetic,
            sites={name: _facts(site) for name, site in self.sites.items()},
            folds=_folds(study, list(self.sites)),
            seeds=study.seeds,
            arms={name: describe_arm(name, configs, shared) for name, configs in self.configs.items()},
            shared=settings_of(shared),
            sweep=flatten(study.sweep),
            given=portable(study.given),
        )

    def check(self, jobs: list[RunKey]) -> None:
        """Raise now what each of these runs would raise at its start."""
        self._check_classes(jobs)
        classes = merge_classes([site.classes for site in self.sites.values()])
        fewest = len(self.sites) - max(map(len, self.design.folds.values()))
        for method, setting in dict.fromkeys((job.method, job.setting) for job in jobs):
            config = self.configs[method][setting]
            clients = fewest if self.design.synthetic else config.num_clients or fewest
            try:
                check_rounds(config, clients)
                check_runtime(config)
                check_model(config, classes)
                check_probes(config)
            except UserError as error:
                raise UserError(f"In the runs of {method}: {error}") from error
            for site in self.sites.values():
                site.images(Preprocessing.of(config.data))
        raise_problems(NO_CHOICE, self._unscorable(jobs))

    def _check_classes(self, jobs: list[RunKey]) -> None:
        for method, fold in dict.fromkeys((job.method, job.fold) for job in jobs):
            config = next(iter(self.configs[method].values()))
            held_out = [] if self.design.arms[method].kind == DEEPALL else self.design.folds[fold]
            train = [site for name, site in self.sites.items() if name not in held_out]
            check_own_sites(config.data, train, [self.sites[name] for name in held_out], pooled=config.pooled)

    def _unscorable(self, jobs: list[RunKey]) -> Iterator[str]:
        """Name the swept folds in which no training site keeps enough validation images to state a score."""

        @functools.cache
        def kept(site: str, fraction: float, seed: int) -> int:
            return len(split_site(self.sites[site], val_fraction=fraction, seed=seed)[1])

        for method, fold in dict.fromkeys((job.method, job.fold) for job in jobs):
            configs = self.configs[method].values()
            training = self.sites.keys() - set(self.design.folds.get(fold, ()))
            if len(configs) > 1 and not any(
                config.policies or kept(site, config.data.val_fraction, seed) >= config.min_images
                for config, seed, site in itertools.product(configs, self.design.seeds, training)
            ):
                yield f"{method} in the fold {fold}"

    def run_config(self, folder: StudyFolder, job: RunKey) -> RunConfig:
        config, run = self.configs[job.method][job.setting], folder.run(job)
        deepall = self.design.arms[job.method].kind == DEEPALL
        if self.design.synthetic:
            config = dataclasses.replace(config, data=dataclasses.replace(config.data, sites=[*self.sites]))
        return dataclasses.replace(
            config,
            seed=job.seed,
            held_out=[] if deepall else self.design.folds[job.fold],
            num_clients=None if deepall or self.design.synthetic else config.num_clients,
            workers=1,
            out=None if run.started else str(run.path),
            resume=str(run.path) if run.started else None,
        )


def joined(folder: StudyFolder, old: Design, new: Design) -> Design:
    """Return both designs as one. Only methods, seeds and folds can be added."""
    raise_problems(
        f"{folder.path} holds a study with other settings or data (name a new out= for this one)",
        _differences(old, new),
    )
    return dataclasses.replace(
        new,
        folds=old.folds | new.folds,
        seeds=list(dict.fromkeys([*old.seeds, *new.seeds])),
        arms=old.arms | new.arms,
    )


def narrowed(design: Design, study: StudyConfig) -> Design:
    """Return the part of a stored design that the user names: by default, all of it."""
    methods = study.methods if "methods" in study.given else list(design.arms)
    seeds = study.seeds if "seeds" in study.given else design.seeds
    if unknown := [name for name in methods if name not in design.arms]:
        raise UserError(f"The study has no method {', '.join(unknown)}. It has {', '.join(design.arms)}.")
    return dataclasses.replace(design, arms={name: design.arms[name] for name in methods}, seeds=seeds)


def _differences(old: Design, new: Design) -> Iterator[str]:
    for key in ("protocol", "sweep"):
        if getattr(old, key) != getattr(new, key):
            yield f"{key} was {getattr(old, key)}, and cannot become {getattr(new, key)}"
    for name in sorted(old.sites.keys() | new.sites.keys()):
        if name not in old.sites or name not in new.sites:
            yield f"the site {name} is {'new' if name in new.sites else 'gone'}"
        elif not same_data(old.sites[name]["fingerprint"], new.sites[name]["fingerprint"]):
            yield f"the images or labels of {name} have changed"
    for name, held_out in new.folds.items():
        if old.folds.get(name, held_out) != held_out:
            yield f"the fold {name} held out {old.folds[name]}, and cannot hold out {held_out}"
    shared = {change.key: change for change in changes(old.shared, new.shared)}
    yield from map(str, shared.values())
    for name in (name for name in new.arms if name in old.arms):
        for label, settings in new.arms[name].settings.items():
            own = changes(old.arms[name].settings.get(label, settings), settings)
            yield from (f"in {name}, {change}" for change in own if change.key not in shared)


def _open_sites(study: StudyConfig) -> dict[str, Site]:
    data, count, held_out = study.data, None, []
    if data.is_synthetic and not data.chosen_sites:  # `num_clients` hospitals train, as in a run
        count, held_out = study.num_clients, study.held_out if study.protocol == "fixed" else []
        if count and study.protocol == "leave_one_out":
            data, count = dataclasses.replace(data, sites=hospital_names(count + 1)), None
    federation = open_federation(data, seed=0, num_clients=count, held_out=held_out)
    sites = federation.train | federation.unseen
    if len(sites) < 2:
        raise UserError(f"A study needs two sites or more, and the data hold only {', '.join(sites)}.")
    warn_of_data(federation)
    return sites


def _folds(study: StudyConfig, names: list[str]) -> dict[str, list[str]]:
    def matched(key: str, asked: list[str]) -> list[str]:
        if unknown := [name for name in asked if name_key(name) not in map(name_key, names)]:
            raise UserError(f"{key} names {', '.join(unknown)}, but the sites are {', '.join(names)}.")
        return [name for name in names if name_key(name) in map(name_key, asked)]

    if study.protocol == "leave_one_out":
        return {name: [name] for name in matched("held_out", study.held_out) or names}
    if study.protocol == "train_on_one":
        sources = matched("sources", study.sources) or names
        return {f"from {source}": [name for name in names if name != source] for source in sources}
    folds = {name: matched(f"splits.{name}", sites) for name, sites in study.splits.items()}
    if not folds:
        held_out = matched("held_out", study.held_out)
        folds = {"+".join(held_out): held_out}
    for name, held_out in folds.items():
        if len(held_out) == len(names):
            raise UserError(f"The split {name} holds out every site. Leave at least one to train on.")
    return folds


def _facts(site: Site) -> dict[str, Any]:
    return {
        "images": len(site),
        "patients": len({patient.casefold() for patient in site.table["patient"]} - {""}),
        "classes": site.counts(),
        "fingerprint": site.fingerprint(),
    }
