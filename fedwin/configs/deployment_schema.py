"""The keys of `fedwin.serve` and `fedwin.node`. `docs/deployment.md` describes each."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from fedwin.configs.plan import PLUG_IN_KINDS
from fedwin.configs.resume import compose_run
from fedwin.configs.schema import DataKeys, RunConfig
from fedwin.configs.typed import (
    Count,
    Device,
    NonNegative,
    Number,
    Positive,
    Whole,
)


def _address_problems(key: str, address: str | None) -> Iterator[str]:
    found = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\]):(\d{1,5})", address or "")
    if address is not None and not (found and 0 < int(found[2]) < 65536):
        yield f"{key}={address} must be HOST:PORT"


@dataclass
class ServeConfig(RunConfig):
    min_contributors: Annotated[Whole, Field(ge=2)] = 3
    min_sites: Count | None = None  # type: ignore[assignment]  # unset, more than half of those that train
    deadline: Positive | None = 3600.0
    kit: str | None = None
    listen: str | None = None
    wait: NonNegative = 86400.0
    grace: NonNegative = 120.0
    dry_run: bool = False
    flower_app: bool = False

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.kit is None and not (
            self.dry_run or (self.flower_app and (self.data.chosen_sites or self.resume))
        ):
            yield "kit= is needed: the folder `server` that fedwin.provision made"
        yield from _address_problems("listen", self.listen)
        for kind in PLUG_IN_KINDS:
            if getattr(self, kind)._target_:
                yield (
                    f"{kind}._target_ cannot reach a node, which runs only installed code: declare an entry "
                    f"point in the group fedwin.{kind}s, and give its name as {kind}.name"
                )
        for key in ("pooled", "policies", "group_by", "example_images", "evaluate_on"):
            if getattr(self, key):
                yield f"{key} is for simulation only"


def compose_served(schema: type[ServeConfig], values: dict[str, Any]) -> ServeConfig:
    """As `compose_run`, except that `held_out` may name more sites when a run is resumed."""
    if not values.get("resume"):
        return compose_run(schema, values)
    config = compose_run(schema, {key: value for key, value in values.items() if key != "held_out"})
    config.held_out = sorted({*config.held_out, *values.get("held_out", [])})
    return config


@dataclass
class NodeConfig(DataKeys):
    kit: str | None = None
    device: Device = "auto"
    threads: Count = 1
    address: str | None = None  # unset, the kit's
    proxy: str | None = None
    heartbeat: Annotated[Number, Field(ge=10, le=1800)] = 15.0
    dry_run: bool = False
    settings: str | None = None  # for `dry_run`: the file that `fedwin.serve dry_run=true` printed

    def conflicts(self) -> Iterator[str]:
        if self.kit is None:
            yield "kit= is needed: this site's folder from fedwin.provision"
        yield from _address_problems("address", self.address)
        if self.proxy is not None and not re.fullmatch(r"http://[^/\s]+:\d+/?", self.proxy):
            yield "proxy must be http://HOST:PORT, or http://USER:PASSWORD@HOST:PORT"
        if self.settings and not self.dry_run:
            yield "settings= goes with dry_run=true; to pin them, set approved_config in policy.yaml"
