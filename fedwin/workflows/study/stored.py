"""A study that goes on keeps its stored settings where only a default has changed since."""

import dataclasses
import logging
from typing import Any

from fedwin.configs.added_keys import with_added_keys
from fedwin.configs.compose import compose_values
from fedwin.configs.schema import RunConfig
from fedwin.configs.study_schema import StudyConfig
from fedwin.configs.typed import flatten, merged, nested, parse
from fedwin.store.study_folder import Design
from fedwin.workflows.study.arms import arm_configs, own_keys, settings_of, shared_config

logger = logging.getLogger(__name__)

Arms = dict[str, dict[str, RunConfig]]
_ABSENT: Any = object()


def completed(stored: dict[str, Any]) -> dict[str, Any]:
    """Stored settings, with the keys that came after them."""
    added = flatten(with_added_keys({}))
    return {key: added.get(key, value) for key, value in settings_of(RunConfig()).items()} | stored


def with_stored_settings(
    study: StudyConfig, stored: Design, arms: Arms, shared: RunConfig
) -> tuple[Arms, RunConfig]:
    """The arms and the shared settings, with today's defaults undone. A new arm gets the stored recipe."""
    earlier = _as_first_given(study, stored)
    earlier_arms, typed, today = arm_configs(earlier), flatten(study.run_keys), settings_of(shared)
    recipe = _drift(stored.shared, shared_config(earlier), shared, typed)
    restored: Arms = {name: {} for name in arms}
    kept = set(recipe)
    for name, configs in arms.items():
        own = typed | flatten(own_keys(study, name)) | flatten(study.sweep)
        for label, config in configs.items():
            if label in earlier_arms.get(name, ()) and label in stored.arms[name].settings:
                drift = _drift(stored.arms[name].settings[label], earlier_arms[name][label], config, own)
            else:
                now = settings_of(config)
                inherited = (key for key in recipe if key not in own and now.get(key) == today.get(key))
                drift = {key: recipe[key] for key in inherited if not key.startswith("method.")}
            restored[name][label] = _with(config, drift)
            kept |= drift.keys()
    if kept:
        logger.info(f"The study keeps its stored {', '.join(sorted(kept))}, whose defaults have changed.")
    return restored, _with(shared, recipe)


def _as_first_given(study: StudyConfig, stored: Design) -> StudyConfig:
    """The stored command, with today's defaults and for those of today's methods that it has run."""
    variants = {key: value for key, value in study.given.items() if key.startswith("variants")}
    given = variants | stored.given | {"methods": study.methods}
    if "config_dir" in study.given:
        given["config_dir"] = study.given["config_dir"]
    earlier = compose_values(StudyConfig, given)
    earlier.given, earlier.methods = given, [name for name in study.methods if name in stored.arms]
    return earlier


def _drift(
    stored: dict[str, Any], earlier: RunConfig, now: RunConfig, typed: dict[str, Any]
) -> dict[str, Any]:
    """The stored values of the keys that have changed although the user's command has not."""
    old, same, new = completed(stored), settings_of(earlier), settings_of(now)
    return {
        key: old.get(key, _ABSENT)
        for key in old | new
        if key not in typed and old.get(key) != new.get(key) == same.get(key)
    }


def _with(config: RunConfig, settings: dict[str, Any]) -> RunConfig:
    def present(tree: dict[str, Any]) -> dict[str, Any]:
        return {k: present(v) if isinstance(v, dict) else v for k, v in tree.items() if v is not _ABSENT}

    return parse(RunConfig, present(merged(dataclasses.asdict(config), nested(settings))))
