"""The keys of a study: those of a run, and those that say which runs to do. See docs/study.md."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from fedwin.configs.compose import STUDY_KEYS, compose_values, file_beside, read_config
from fedwin.configs.groups import GROUPS
from fedwin.configs.schema import RunConfig
from fedwin.configs.typed import (
    Natural,
    Whole,
    flatten,
)
from fedwin.errors import UserError, os_errors
from fedwin.files import load_json, read_small

FORMAT = 1


@dataclass
class StudyConfig(RunConfig):
    methods: list[str] = field(default_factory=lambda: ["fedavg", "fedwin"])
    """Options of the group `method`, names of variants, `pooled` or `deepall`."""
    seeds: list[Natural] = field(default_factory=lambda: [0, 1, 2])
    """Each method runs on each fold with each of these."""
    protocol: Literal["leave_one_out", "train_on_one", "fixed"] = "leave_one_out"
    """Hold out each site in turn, train on each alone, or use the given splits."""
    sources: list[str] = field(default_factory=list)
    """With `train_on_one`, only these sites train."""
    splits: dict[str, list[str]] = field(default_factory=dict)
    """With `fixed`, the held-out sites under each split's name."""
    variants: dict[str, str] = field(default_factory=dict)
    """Under a name that `methods` can list, its "key=value ..."."""
    sweep: dict[str, Any] = field(default_factory=dict)
    """`sweep.KEY=[values]` to choose from, by the training sites' validation score."""
    compare_to: str = "fedavg"
    """The reference of paired differences."""
    resamples: Annotated[Whole, Field(ge=100, le=100_000)] = 2000
    """Of the bootstrap."""
    report_only: bool = False
    """Rebuild the tables and the report from the finished runs, and train nothing."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.given: dict[str, Any] = {}  # the keys that the user set, from which each run is composed

    @property
    def run_keys(self) -> dict[str, Any]:
        """The user's keys that apply to every run."""
        own = STUDY_KEYS | {"held_out", "out", "resume", "workers", "group_by", "example_images"}
        return {
            key: copy.deepcopy(value) for key, value in self.given.items() if key.split(".")[0] not in own
        }

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        for key in ("methods", "seeds"):
            items = getattr(self, key)
            if not items or len(set(items)) < len(items):
                yield f"{key}={items} must name at least one, and none twice"
        for key, values in flatten(self.sweep).items():
            if not (isinstance(values, list) and values):
                yield f"sweep.{key}={values} must be a [list] of values"
        if (
            math.prod(len(values) for values in flatten(self.sweep).values() if isinstance(values, list))
            > 1000
        ):
            yield "sweep must have at most 1,000 combinations"
        if self.sources and self.protocol != "train_on_one":
            yield "sources needs protocol=train_on_one"
        if self.splits and self.protocol != "fixed":
            yield "splits needs protocol=fixed"
        if self.held_out and self.protocol == "train_on_one":
            yield "protocol=train_on_one holds out all other sites: choose with sources=, not held_out="
        if self.protocol == "fixed" and not all(self.splits.values() if self.splits else [self.held_out]):
            yield "protocol=fixed needs held_out=[a,b], or splits.<name>=[a,b] for each split"
        if self.splits and self.held_out:
            yield "splits and held_out both name held-out sites; give one"


def compose_study(schema: type[StudyConfig], values: dict[str, Any]) -> StudyConfig:
    """As `compose_values`, over the keys of the file `config` and of the study `resume`."""
    values = dict(values)
    for one, several in (("method", "methods"), ("seed", "seeds")):
        if one in values:
            raise UserError(f"A study takes {several}=[...], not {one}=.")
    if file := values.pop("config", None):
        values = _file_keys(Path(file), values) | values
    if folder := values.pop("resume", None):
        if values.get("out") and Path(values["out"]).expanduser().resolve() != Path(folder).resolve():
            raise UserError("A resumed study stays in its folder. Give resume= without out=.")
        stored = read_study(Path(folder).expanduser())["given"]
        if values.get("report_only"):  # it reports on all that the folder holds, unless told otherwise
            stored = {key: stored[key] for key in stored.keys() & {"compare_to", "group_by", "resamples"}}
        values = stored | values | {"out": folder}
    if "${seed}" in str(values):
        raise UserError("A study's seeds share their settings, so none can hold ${seed}.")
    config = compose_values(schema, copy.deepcopy(values))
    if "experiment" in values:  # `report_only` recalls these two, and not the experiment
        values |= {"compare_to": config.compare_to, "group_by": config.group_by}
    config.given = values
    return config


def read_study(folder: Path) -> dict[str, Any]:
    """The content of a study's `study.json`."""
    path = folder / "study.json"
    with os_errors(f"{folder} holds no study: {path}"):
        values = load_json(read_small(path).decode(errors="surrogateescape"), FORMAT, path)
    del values["format"]
    return values


def _file_keys(path: Path, given: dict[str, Any]) -> dict[str, Any]:
    """A `method` block applies to every method, unless it names one, as a run's config.yaml does."""
    values: dict[str, Any] = {}
    for key, value in file_beside(StudyConfig, read_config(StudyConfig, path), given).items():
        if key == "method" and (not isinstance(value, dict) or value.keys() & {"name", "_target_"}):
            continue
        if key in GROUPS and isinstance(
            value, dict
        ):  # key by key, so that a chosen group can stand beside it
            values |= {f"{key}.{name}": item for name, item in value.items()}
        elif key != "seed":
            values[key] = value
    return values | ({"config_dir": str(path.parent)} if "defaults" in values else {})
