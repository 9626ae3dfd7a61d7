"""The keys of a study: those of a run, and those that say which runs to do. See docs/study.md."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from fedwin.configs.schema import RunConfig
from fedwin.configs.typed import Natural, Whole
from fedwin.trees import flatten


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

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        for key in ("methods", "seeds"):
            items = getattr(self, key)
            if not items or len(set(items)) < len(items):
                yield f"{key}={items} must name at least one, and none twice"
        sweep = flatten(self.sweep)
        for key, values in sweep.items():
            if not (isinstance(values, list) and values):
                yield f"sweep.{key}={values} must be a [list] of values"
        if math.prod(len(values) for values in sweep.values() if isinstance(values, list)) > 1000:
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
