"""The configuration of a resumed run: the stored one, on whatever hardware is here now."""

import dataclasses
import re
from pathlib import Path
from typing import Any, TypeVar

from fedwin.configs.added_keys import with_added_keys
from fedwin.configs.compose import compose_values, is_whole
from fedwin.configs.data_schema import place_of
from fedwin.configs.schema import ModelConfig, RunConfig
from fedwin.configs.typed import field_types, flatten
from fedwin.configs.yaml_files import read_yaml
from fedwin.errors import UserError, raise_problems

T = TypeVar("T", bound=RunConfig)

# They change where a run is computed, or how long it waits, and not what it learns from the same replies.
FREE_KEYS = ["resume", "device", "workers", "runtime", "deadline", "min_sites", "data.path", "data.cache"]
FREE_KEYS += ["train.graph", "probe.pretrained"]
FREE_KEYS += ["group_by", "example_images", "evaluate_on", "track"]  # these change only the reports


def is_free(key: str) -> bool:
    return key in FREE_KEYS or key.split(".")[0] in FREE_KEYS or place_of(key) == "path"


def compose_run(schema: type[T], values: dict[str, Any]) -> T:
    """As `compose_values`; with `resume`, keys that are not free must agree with the stored ones."""
    if not values.get("resume"):
        return _new_run(schema, values)
    folder = Path(values["resume"]).expanduser()
    if not (folder / "run.json").is_file():
        raise UserError(f"resume={folder} holds no run: it has no run.json. Start one with out={folder}.")
    if values.get("out") and Path(values["out"]).expanduser().resolve() != folder.resolve():
        raise UserError("A resumed run stays in its folder. Give resume= without out=.")
    file = with_added_keys(read_yaml(folder / "config.yaml"))
    config, stored = compose_values(schema, values | {"out": None}, file), flatten(file)
    given = flatten(
        {key: value for key, value in dataclasses.asdict(config).items() if key in field_types(RunConfig)}
    )
    changed = (
        f"{key} was {stored.get(key, 'not set')}, and cannot become {value}"
        for key, value in given.items()
        if (value != stored[key] if key in stored else key.startswith("data.sites."))
        and not (is_free(key) or (key == "model.pretrained" and config.model.weights_sha256 and value))
    )
    raise_problems(f"Cannot resume {folder} with other settings", changed)
    return config


def _new_run(schema: type[T], values: dict[str, Any]) -> T:
    """With probes, if the images are real and flat, and the user has chosen neither method nor model."""
    config = compose_values(schema, values)
    file = read_yaml(Path(values["config"]).expanduser()) if values.get("config") else {}
    classifies_images = config.task != "segmentation" and not config.data.volumes.enabled
    if config.expects_real_images and classifies_images and not _has_chosen(config, flatten(file | values)):
        # FedWIN's network cannot be trained with differential privacy.
        default = "fedwin_plus" if config.privacy.epsilon is None else "probe"
        own = flatten(values.get("method") or {}, "method.")
        config = compose_values(schema, values | own | {"method": default})
        config.method_is_default = not _asks_for_probes(flatten(file | values))
    elif not config.probe.enabled and (idle := _asks_for_probes(flatten(values))):
        raise UserError(f"{idle} has no effect on method={config.method.name}. Add probe.enabled=true.")
    config.method_keys = _method_keys(config, values, file)
    return config


def _has_chosen(config: RunConfig, given: dict[str, Any]) -> bool:
    """Whether the `given` keys, or the groups that they bring in, settle the method or touch the model."""
    named = given.keys() & {"method", "method.name", "method._target_", "experiment"}
    in_defaults = re.search("method|model|experiment", str(given.get("defaults")))
    changed = config.method.name != "fedwin" or config.model != ModelConfig()
    model_keys = [key for key in given if key.partition(".")[0] == "model"]
    return bool(named or in_defaults or changed or model_keys or given.get("probe.enabled") is False)


def _asks_for_probes(given: dict[str, Any]) -> str | None:
    """The first of the `given` keys that is about probes, unless they switch them off."""
    if given.get("probe.enabled") is False:
        return None
    return next((key for key in given if key.startswith("probe.")), None)


def _method_keys(config: RunConfig, values: dict[str, Any], file: dict[str, Any]) -> set[str]:
    """Of a run that is repeated from its config.yaml, only those that are set anew."""
    typed = {key for key in flatten(values) if key.startswith("method.")}
    stored = flatten(file) if is_whole(file) else {}
    return typed | {key for key, value in config.method.changed_keys().items() if value != stored.get(key)}
