"""The configuration of a run or a study, new or resumed. A resumed one starts from what it stored."""

import copy
import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from fedwin.configs.command_schema import StudyConfig
from fedwin.configs.compose import GROUPS, compose_values, file_beside, is_whole, read_config
from fedwin.configs.data_schema import place_of
from fedwin.configs.defaults import default_method
from fedwin.configs.schema import RunConfig
from fedwin.configs.typed import field_types
from fedwin.errors import UserError, os_errors, raise_problems
from fedwin.files import load_json, read_small
from fedwin.migrations import upgrade_settings, without_stored_only
from fedwin.trees import Tree, flatten, read_yaml

T = TypeVar("T", bound=RunConfig)

STUDY_FORMAT = 1
UNSET = "not set"
# They change where a run is computed, or how long it waits, and not what it learns from the same replies.
FREE_KEYS = {"out", "resume", "device", "workers", "runtime", "deadline", "min_sites", "config_dir"}
FREE_KEYS |= {"train.graph", "probe.pretrained", "data.decode_threads"}
FREE_KEYS |= {
    "group_by",
    "prevalence",
    "example_images",
    "evaluate_on",
    "track",
}  # these change only the reports


class Change(NamedTuple):
    """A dotted key that is given with another value than the stored one."""

    key: str
    stored: Any
    given: Any

    def __str__(self) -> str:
        return f"{self.key} was {self.stored}, and cannot become {self.given}"


def binding_keys(values: Tree) -> Tree:
    """Return the dotted keys that decide what a run learns, as JSON holds them."""
    keys = flatten(json.loads(json.dumps(values, default=str)))
    if keys.get("data.sites") == []:  # a stored study has this beside the keys of a mapping
        del keys["data.sites"]
    return {
        key: value
        for key, value in keys.items()
        if value != {} and not (FREE_KEYS & {key, key.split(".")[0]} or place_of(key))
    }


def changes(stored: Tree, given: Tree) -> list[Change]:
    """Compare the binding keys of two whole sets of settings. The stored one may predate some."""
    old, new = binding_keys(stored), binding_keys(given)
    implied = flatten(dataclasses.asdict(RunConfig())) | flatten(upgrade_settings({}))
    old = {key: implied[key] for key in new.keys() & implied.keys()} | old
    found = (Change(key, old.get(key, UNSET), new.get(key, UNSET)) for key in new | old)
    return [change for change in found if change.stored != change.given]


def compose_run(schema: type[T], values: Tree) -> T:
    """As `compose_values`; with `resume`, the binding keys must agree with the stored ones."""
    if not values.get("resume"):
        return _new_run(schema, values)
    folder = _resumed_folder(values, "run")
    if not (folder / "run.json").is_file():
        raise UserError(f"resume={folder} holds no run: it has no run.json. Start one with out={folder}.")
    stored = upgrade_settings(read_yaml(folder / "config.yaml"))
    config = compose_values(schema, values | {"out": None}, stored)
    given = {key: value for key, value in dataclasses.asdict(config).items() if key in field_types(RunConfig)}
    weights_may_move = config.model.weights_sha256 and config.model.pretrained  # their digest is checked
    refused = (
        str(change)
        for change in changes(stored, given)
        if not (change.key == "model.pretrained" and weights_may_move)
        and not (change.key.startswith("policies.") and change.stored == UNSET)
    )
    raise_problems(f"Cannot resume {folder} with other settings", refused)
    return config


def compose_served(schema: type[T], values: Tree) -> T:
    """As `compose_run`, except that `held_out` may name more sites when a run is resumed."""
    if not values.get("resume"):
        return compose_run(schema, values)
    config = compose_run(schema, {key: value for key, value in values.items() if key != "held_out"})
    config.held_out = sorted({*config.held_out, *values.get("held_out", [])})
    return config


def _resumed_folder(values: Tree, kind: str) -> Path:
    folder = Path(values["resume"]).expanduser()
    if values.get("out") and Path(values["out"]).expanduser().resolve() != folder.resolve():
        raise UserError(f"A resumed {kind} stays in its folder. Give resume= without out=.")
    return folder


def _new_run(schema: type[T], values: Tree) -> T:
    """Compose it with the method that it gets by default, and note which of the method's keys were set."""
    config = compose_values(schema, values)
    file = read_yaml(Path(values["config"]).expanduser()) if values.get("config") else {}
    typed, own = flatten(values), flatten(file | values)
    if method := default_method(config, own):
        method_keys = flatten(values.get("method") or {}, "method.")
        config = compose_values(schema, values | method_keys | {"method": method})
        config.method_is_default = not _asks_for_probes(own)
    elif not config.probe.enabled and (idle := _asks_for_probes(typed)):
        raise UserError(f"{idle} has no effect on method={config.method.name}. Add probe.enabled=true.")
    repeated = flatten(file) if is_whole(file) else {}  # what a run's config.yaml holds is not set anew
    changed = {key for key, value in config.method.changed_keys().items() if value != repeated.get(key)}
    config.method_keys = changed | {key for key in typed if key.startswith("method.")}
    return config


def _asks_for_probes(given: Tree) -> str | None:
    """Return the first of the `given` keys that is about probes, unless they switch them off."""
    if given.get("probe.enabled") is False:
        return None
    return next((key for key in given if key.startswith("probe.")), None)


def compose_study(schema: type[StudyConfig], values: Tree) -> StudyConfig:
    """As `compose_values`, over the keys of the file `config` and of the study `resume`."""
    values = dict(values)
    for one, several in (("method", "methods"), ("seed", "seeds")):
        if one in values:
            raise UserError(f"A study takes {several}=[...], not {one}=.")
    if file := values.pop("config", None):
        values = _study_keys(Path(file), values) | values
    if values.get("resume"):
        stored = read_study(_resumed_folder(values, "study"))["given"]
        if values.get("report_only"):  # it reports on all that the folder holds, unless told otherwise
            kept = stored.keys() & {"compare_to", "group_by", "prevalence", "resamples"}
            stored = {key: stored[key] for key in kept}
        values = stored | values | {"out": values["resume"]}
    values.pop("resume", None)
    if "${seed}" in str(values):
        raise UserError("A study's seeds share their settings, so none can hold ${seed}.")
    config = compose_values(schema, copy.deepcopy(values))
    if "experiment" in values:  # `report_only` recalls these two, and not the experiment
        values |= {"compare_to": config.compare_to, "group_by": config.group_by}
    config.given = values
    return config


def read_study(folder: Path) -> Tree:
    """Return the content of a study's `study.json`."""
    path = folder / "study.json"
    with os_errors(f"{folder} holds no study: {path}"):
        values = load_json(read_small(path).decode(errors="surrogateescape"), STUDY_FORMAT, path)
    del values["format"]
    if not isinstance(values.get("given"), dict):
        raise UserError(f"{path} is damaged: keys are missing or unknown.")
    return values | {"given": without_stored_only(values["given"])}


def _study_keys(path: Path, given: Tree) -> Tree:
    """Return a file's keys for a study. Its `method` block applies to every method, unless it names one."""
    file = read_config(StudyConfig, path)
    values: Tree = {}
    for key, value in file_beside(StudyConfig, file, given).items():
        if key == "method" and (not isinstance(value, dict) or value.keys() & {"name", "_target_"}):
            continue
        if key in GROUPS and isinstance(value, dict):  # key by key, so that a group can be chosen beside it
            values |= {f"{key}.{name}": item for name, item in value.items()}
        elif key != "seed":
            values[key] = value
    if "defaults" in values:
        values["config_dir"] = str(path.parent)
    return without_stored_only(values) if is_whole(file) else values
