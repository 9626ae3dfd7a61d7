"""From `methods`, `variants` and `sweep` to the configurations of a study's runs."""

import copy
import dataclasses
import itertools
import logging
import shlex
from collections.abc import Iterator
from pathlib import Path

from fedwin.configs.arguments import read_arguments
from fedwin.configs.compose import compose_values
from fedwin.configs.data_schema import place_of
from fedwin.configs.groups import group_options
from fedwin.configs.resume import UNSET, Change, binding_keys, changes
from fedwin.configs.schema import RunConfig, is_local
from fedwin.configs.study_schema import StudyConfig
from fedwin.configs.typed import field_types, parse
from fedwin.errors import UserError, raise_problems
from fedwin.methods import build_method
from fedwin.store.study_folder import DEEPALL, MANY_IMAGES, POOLED, SINGLE_IMAGE, Arm, Design
from fedwin.trees import Tree, flatten, merged, nested, without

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


def run_keys(given: Tree) -> Tree:
    """Return those of the user's keys that apply to every run."""
    own = field_types(StudyConfig).keys() - field_types(RunConfig).keys()
    own |= {"held_out", "out", "resume", "workers", "group_by", "example_images"}
    return {key: copy.deepcopy(value) for key, value in given.items() if key.split(".")[0] not in own}


def shared_config(study: StudyConfig) -> RunConfig:
    """Compose the user's keys with the plainest method."""
    keys = {key: value for key, value in run_keys(study.given).items() if key != "method._target_"}
    return compose_values(RunConfig, keys | {"method": "fedavg"})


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
                configs[name][label] = _compose(name, run_keys(study.given), point | own)
    return configs


def describe_arm(name: str, configs: dict[str, RunConfig], shared: RunConfig) -> Arm:
    if name == DEEPALL:
        kind = DEEPALL
    elif not all(build_method(config.method).single_image for config in configs.values()):
        kind = MANY_IMAGES
    elif name == POOLED or (any(config.pooled for config in configs.values()) and not shared.pooled):
        kind = POOLED
    else:
        kind = SINGLE_IMAGE
    return Arm(kind, {label: settings_of(config) for label, config in configs.items()})


def settings_of(config: RunConfig) -> Tree:
    """Return the dotted keys that decide what a run learns, less its seed and its fold."""
    values = dataclasses.asdict(config)
    del values["seed"], values["held_out"]
    return binding_keys(values)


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
    return parse(RunConfig, merged(values, stored))


def portable(given: Tree) -> Tree:
    """Return the user's keys as a study stores them, such that `resume` works from any folder."""
    sites = {key: given[key] for key in given if key.startswith("data.sites")}
    keys = {key: given[key] for key in given if key not in (*sites, "out", "report_only", "example_images")}
    keys |= flatten(sites)
    for key, value in keys.items():
        if not (isinstance(value, str) and value) or value.startswith("${"):
            continue
        names_weights = key in ("probe.model", "probe.pretrained") and is_local(value)
        is_here = names_weights and Path(value).expanduser().exists()
        if is_here or place_of(key) or key in ("config_dir", "evaluate_on"):
            keys[key] = str(Path(value).expanduser().absolute())
    return keys


def _compose(name: str, shared: Tree, own: Tree) -> RunConfig:
    try:
        return compose_values(RunConfig, {key: shared[key] for key in shared if key not in own} | own)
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
