"""Which runs a study consists of, and whether they may join those that a folder already holds."""

import copy
import dataclasses
import functools
import itertools
import logging
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fedwin import plugins
from fedwin.analysis.intervals import check_column
from fedwin.configs.command_schema import ServeConfig, StudyConfig
from fedwin.configs.compose import compose_values, group_options, read_arguments
from fedwin.configs.data_schema import TEST_SITE, place_of
from fedwin.configs.resume import UNSET, Change, binding_keys, changes
from fedwin.configs.schema import RunConfig, is_local
from fedwin.configs.typed import field_types, parse
from fedwin.data import (
    Preprocessing,
    Site,
    merge_classes,
    open_federation,
    same_data,
    split_site,
    warn_of_data,
)
from fedwin.data.labels import name_key, site_key
from fedwin.data.synthetic.hospitals import hospital_names
from fedwin.errors import UserError, raise_problems
from fedwin.federation.classes import check_own_sites
from fedwin.methods import build_method
from fedwin.runtime.simulation import check_runtime
from fedwin.store.study_folder import (
    ALONE,
    DEEPALL,
    MANY_IMAGES,
    POOLED,
    SINGLE_IMAGE,
    Arm,
    Design,
    RunKey,
    StudyFolder,
)
from fedwin.trees import Tree, flatten, merged, nested, without
from fedwin.workflows.ignored_keys import warn_of_ignored
from fedwin.workflows.run import check_model, check_probes, check_rounds, check_task

logger = logging.getLogger(__name__)

Arms = dict[str, dict[str, RunConfig]]  # for each method, the configuration at each point of the sweep

REFERENCES: dict[str, Tree] = {
    POOLED: {"method": "fedavg", "pooled": True},
    DEEPALL: {"method": "fedavg", "pooled": True, "select": "last"},
}
# Arms must be scored on the same images and labels, so of the data keys only these may differ.
_OWN_DATA_KEYS = {
    "image_size",
    "fit",
    "trim_border",
    "greyscale",
    "frame",
    "augment",
    "val_fraction",
    "volumes",
}
_STUDY_KEYS = ("seed", "held_out", "task", "num_clients", "out", "resume", "workers", "data", "config")

NO_CHOICE = (
    "The sweep has no validation score to choose a setting by. A training site needs min_images validation "
    "images, of two classes or more: raise data.val_fraction, or lower min_images. It lacks one for"
)


def run_keys(given: Tree) -> Tree:
    """Return those of the user's keys that apply to every run."""
    own = field_types(StudyConfig).keys() - field_types(RunConfig).keys()
    own |= {"held_out", "out", "resume", "workers", "group_by", "prevalence", "example_images"}
    return {key: copy.deepcopy(value) for key, value in given.items() if key.split(".")[0] not in own}


def shared_config(study: StudyConfig) -> RunConfig:
    """Compose the user's keys with the plainest method."""
    keys = {key: value for key, value in run_keys(study.given).items() if key != "method._target_"}
    return _composed(study, keys | {"method": "fedavg"})


def _composed(study: StudyConfig, keys: Tree) -> RunConfig:
    """A run at real nodes gets the defaults and the checks of `fedwin.serve`."""
    if study.at_nodes:
        return compose_values(ServeConfig, keys | {"dry_run": True})
    return compose_values(RunConfig, keys)


def arm_configs(study: StudyConfig) -> Arms:
    """Compose each method at each point of the sweep. A variant's own keys come last."""
    sweep = flatten(study.sweep)
    raise_problems("Invalid sweep", _not_comparable([*sweep], swept=True))
    points = [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]
    configs: Arms = {}
    for name in study.methods:
        own = _own_keys(study, name)
        configs[name] = {}
        for point in points:
            label = ",".join(f"{key}={value}" for key, value in point.items() if key not in own)
            if label not in configs[name]:
                configs[name][label] = _compose(study, name, point | own)
    return configs


def describe_arm(name: str, configs: dict[str, RunConfig], shared: RunConfig) -> Arm:
    if name == DEEPALL:
        kind = DEEPALL
    elif any(config.trains_alone for config in configs.values()):
        kind = ALONE
    elif not all(build_method(config.method).single_image for config in configs.values()):
        kind = MANY_IMAGES
    elif name == POOLED or (any(config.pooled for config in configs.values()) and not shared.pooled):
        kind = POOLED
    else:
        kind = SINGLE_IMAGE
    return Arm(
        kind, {label: settings_of(config) for label, config in configs.items()}, code_of(configs.values())
    )


def code_of(configs: Iterable[RunConfig]) -> dict[str, str]:
    """Return the digest of each `_target_`'s source: a method's, a model's, a transform's or a reader's."""
    keys: dict[str | None, str] = {}
    for config in configs:
        data = config.data
        keys |= {own.get("_target_"): site_key(site, "_target_") for site, own in data.site_keys.items()}
        keys |= {
            config.method._target_: "method._target_",
            config.model._target_: "model._target_",
            data.augment.transform._target_: "data.augment.transform._target_",
            data._target_: "data._target_",
        }
    digests = {target: plugins.source_digest(key, target) for target, key in keys.items() if target}
    return {target: digest for target, digest in digests.items() if digest}


def settings_of(config: RunConfig) -> Tree:
    """Return the dotted keys that decide what a run learns, less its seed and its fold."""
    values = {
        key: value for key, value in dataclasses.asdict(config).items() if key in field_types(RunConfig)
    }
    del values["seed"], values["held_out"]
    return binding_keys(values)


def stored_or_new_arms(study: StudyConfig, stored: Design | None) -> tuple[Arms, RunConfig]:
    """Return the arms and the shared settings of a study that goes on from `stored`, or of a new one."""
    arms, shared = arm_configs(study), shared_config(study)
    if stored:
        return as_stored(study, stored, arms, shared)
    methods = [config.method for configs in arms.values() for config in configs.values()]
    warn_of_ignored((method, method.changed_keys()) for method in methods)
    return arms, shared


def as_stored(study: StudyConfig, stored: Design, arms: Arms, shared: RunConfig) -> tuple[Arms, RunConfig]:
    """Return the arms and the shared settings as the study stored them, whatever the defaults are now.

    A new arm gets the stored shared settings, wherever it has none of its own. If the user's keys have
    changed, all stays as it was composed, and `joined` names what differs.
    """
    if binding_keys(run_keys(portable(study.given))) != binding_keys(run_keys(stored.given)):
        return arms, shared
    shared_drift = changes(stored.shared, settings_of(shared))
    kept = {change.key for change in shared_drift}
    restored: Arms = {name: {} for name in arms}
    for name, configs in arms.items():
        variants = [flatten(given).get(f"variants.{name}") for given in (study.given, stored.given)]
        settings = stored.arms[name].settings if name in stored.arms and variants[0] == variants[1] else {}
        own = flatten(_own_keys(study, name)) | flatten(study.sweep)
        for label, config in configs.items():
            today = settings_of(config)
            if label in settings:
                drift = changes(settings[label], today)
            else:
                inherited = (one for one in shared_drift if today.get(one.key, UNSET) == one.given)
                drift = [one for one in inherited if one.key not in own and not one.key.startswith("method.")]
            restored[name][label] = _undone(config, drift)
            kept |= {change.key for change in drift}
    if kept:
        logger.info(f"The study keeps its stored {', '.join(sorted(kept))}, whose defaults have changed.")
    return restored, _undone(shared, shared_drift)


def _undone(config: RunConfig, drift: list[Change]) -> RunConfig:
    values = without(dataclasses.asdict(config), nested({one.key: one.given for one in drift}))
    stored = nested({one.key: one.stored for one in drift if one.stored != UNSET})
    return parse(type(config), merged(values, stored))


def portable(given: Tree) -> Tree:
    """Return the user's keys as a study stores them, such that `resume` works from any folder."""
    sites = {key: given[key] for key in given if key.startswith("data.sites")}
    passing = (*sites, "out", "report_only", "dry_run", "example_images")
    keys = {key: given[key] for key in given if key not in passing}
    keys |= flatten(sites)
    for key, value in keys.items():
        if not (isinstance(value, str) and value) or value.startswith("${"):
            continue
        names_weights = key in ("probe.model", "probe.pretrained") and is_local(value)
        is_here = names_weights and Path(value).expanduser().exists()
        if is_here or place_of(key) or key in ("config_dir", "evaluate_on", "kit"):
            keys[key] = str(Path(value).expanduser().absolute())
    return keys


def _compose(study: StudyConfig, name: str, own: Tree) -> RunConfig:
    shared = run_keys(study.given)
    try:
        return _composed(study, {key: shared[key] for key in shared if key not in own} | own)
    except UserError as error:
        raise UserError(f"In the runs of {name}: {error}") from error


def _own_keys(study: StudyConfig, name: str) -> Tree:
    """Return the keys that an entry of `methods` stands for."""
    known = [*group_options("method", study.given.get("config_dir")), *REFERENCES]
    if name in study.variants:
        if name in known:
            raise UserError(f"variants.{name} has the name of a method. Call it something else.")
        try:
            keys = read_arguments(RunConfig, shlex.split(study.variants[name]))
        except ValueError as error:
            raise UserError(f"variants.{name} cannot be read: {error}") from error
        raise_problems(f"Invalid variants.{name}", _not_comparable([*keys], swept=False))
        return keys
    if name not in known:
        raise UserError(
            f"methods names {name}, which does not exist. Choose from "
            f'{", ".join([*known, *study.variants])}, or define it: variants.{name}="method=... key=value".'
        )
    return REFERENCES.get(name, {"method": name})


def _not_comparable(keys: list[str], swept: bool) -> Iterator[str]:
    for key in keys:
        first, second, *_ = [*key.split("."), ""]
        if first in _STUDY_KEYS and not (first == "data" and second in _OWN_DATA_KEYS):
            yield f"{key} must be the same for every method of a study. Set it for the whole study."
        elif swept and key == "method":
            yield "to compare methods, list them in methods=[...]."


class Planner:
    """A study's runs. It reads the data and composes each method, so that a mistake shows before any run."""

    def __init__(self, study: StudyConfig, stored: Design | None = None) -> None:
        self.configs, self.shared = stored_or_new_arms(study, stored)
        shared, (sites, synthetic) = self.shared, self._meet_sites(study)
        self.design = Design(
            protocol="fixed" if study.data.partition else study.protocol,
            synthetic=synthetic,
            sites=sites,
            folds=_folds(study, list(sites)),
            seeds=study.seeds,
            arms={name: describe_arm(name, configs, shared) for name, configs in self.configs.items()},
            shared=settings_of(shared),
            sweep=flatten(study.sweep),
            given=portable(study.given),
            code=code_of([shared]),
        )

    def _meet_sites(self, study: StudyConfig) -> tuple[dict[str, dict[str, Any]], bool]:
        """Return each site's facts, and whether their images are synthetic."""
        self.sites = _open_sites(dataclasses.replace(study, data=self.shared.data))
        check_task(study, self.sites.values())
        check_column(study.group_by, (name for site in self.sites.values() for name in site.table.columns))
        return {name: _facts(site) for name, site in self.sites.items()}, study.data.is_synthetic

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
            held_out = self.design.held_out(RunKey(method, "", fold, 0))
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
            held_out=self.design.held_out(job),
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
    raise_problems(f"{folder.path} holds runs of code that has since changed", _edits(folder, old, new))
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


def _edits(folder: StudyFolder, old: Design, new: Design) -> Iterator[str]:
    """Name the code that has changed since it trained. Code that failed before any round may be mended."""

    def edited(stored: dict[str, str], now: dict[str, str]) -> list[str]:
        return [target for target, digest in now.items() if stored.get(target, digest) != digest]

    trained = {job.method for job in old.jobs() if folder.run(job).has_trained}
    ways = "name a new out=, or undo the edit. report_only=true reports on the old runs."
    if trained and (shared := edited(old.code, new.code)):
        yield f"the source of {', '.join(shared)} was edited, and the whole study uses it. To go on, {ways}"
        return
    for name, arm in new.arms.items():
        if name in trained and (own := edited(old.arms[name].code, arm.code)):
            yield (
                f"the source of {', '.join(own)} was edited after {name} ran. To go on, give the variant a "
                f"new name, {ways}"
            )


def _open_sites(study: StudyConfig) -> dict[str, Site]:
    data, count, held_out = study.data, None, []
    if data.partition:
        count, held_out = study.num_clients, study.held_out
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

    if study.data.partition:
        return {TEST_SITE: [TEST_SITE]}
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
