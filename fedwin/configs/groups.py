"""Hydra's part: the groups of settings, a user's own folder of them, and defaults lists."""

import copy
import dataclasses
import functools
import threading
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedwin.configs.typed import field_types
from fedwin.configs.yaml_files import read_yaml
from fedwin.errors import UserError

BUILT_IN = Path(__file__).parent
GROUPS = {"data": "default", "model": "small", "method": "fedwin", "runtime": "local", "experiment": None}
_ONE_HYDRA = threading.Lock()


def group_options(group: str, folder: str | None = None) -> list[str]:
    return sorted(
        {path.stem for root in (BUILT_IN, folder) if root for path in Path(root, group).glob("*.yaml")}
    )


def groups_of(schema: type) -> list[str]:
    """Return the groups that a command takes."""
    groups = [group for group in GROUPS if dataclasses.is_dataclass(field_types(schema).get(group))]
    return [*groups, "experiment"] if "model" in groups else groups


def compose_groups(
    defaults: dict[str, str | None], chosen: dict[str, str], primary: dict[str, Any], folder: str | None
) -> dict[str, Any]:
    """Lay the file `primary` over its groups, unresolved. It may change the `defaults`, not the `chosen`."""
    if primary or folder:
        return _compose(defaults, chosen, primary, folder)
    return copy.deepcopy(_built_in(tuple(defaults.items()), tuple(chosen.items())))


@functools.cache
def _built_in(
    defaults: tuple[tuple[str, str | None], ...], chosen: tuple[tuple[str, str], ...]
) -> dict[str, Any]:
    """Compose built-in groups once: Hydra takes a fifth of a second, and a study asks again and again."""
    return _compose(dict(defaults), dict(chosen), {}, None)


def _compose(
    defaults: dict[str, str | None], chosen: dict[str, str], primary: dict[str, Any], folder: str | None
) -> dict[str, Any]:
    root = Path(folder or BUILT_IN).expanduser().resolve()
    if not root.is_dir():
        raise UserError(f"config_dir={folder} is not a folder.")
    for group, option in chosen.items():
        if (own := root / group / f"{option}.yaml").is_file():
            read_yaml(own)  # Hydra would read a file of any size and depth
        elif option not in (options := group_options(group, folder)):
            raise UserError(f"{group}={option} does not exist. Choose from {', '.join(options)}.")
    # Hydra searches its main folder first, so that is the user's.
    node = primary | {
        "defaults": _defaults_list(defaults, primary.get("defaults", [])),
        "hydra": {"searchpath": ["pkg://fedwin.configs"] if folder else []},
    }
    options = [f'{group}="{option}"' for group, option in chosen.items()]
    with _ONE_HYDRA:
        outer = GlobalHydra.instance().hydra  # the caller may be a Hydra application itself
        GlobalHydra.instance().clear()
        try:
            ConfigStore.instance().store(name="fedwin_command", node=node)
            with hydra.initialize_config_dir(str(root), version_base="1.3"):
                composed = hydra.compose("fedwin_command", options)
            return cast(dict[str, Any], OmegaConf.to_container(composed))
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, RecursionError) as error:
            cause = " ".join(str(error).partition("\n\n")[0].split())
            raise UserError(f"Cannot compose the configuration: {cause:.600}") from error
        finally:
            GlobalHydra.instance().hydra = outer


def _defaults_list(defaults: dict[str, str | None], own: Any) -> list[Any]:
    """A file's own defaults list, with the groups that it leaves out. `_self_` is last unless it says."""
    if not isinstance(own, list):
        raise UserError("`defaults` must be a list, such as [{model: resnet18}, _self_].")
    groups, rest = dict(defaults), []
    for entry in own:
        name, option = next(iter(entry.items())) if isinstance(entry, dict) and entry else ("", None)
        if (group := str(name).removeprefix("override ").lstrip("/")) not in groups:
            rest.append(entry)
        elif "_self_" in rest:
            del groups[group]
            rest.append({group: option})
        else:
            groups[group] = option
    if "_self_" not in rest:
        rest.append("_self_")
    return [{group: option} for group, option in groups.items()] + rest
