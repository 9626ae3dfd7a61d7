"""The keys of `fedwin.serve` and `fedwin.node`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Annotated

from pydantic import Field

from fedwin.configs.privacy_schema import PrivacyConfig
from fedwin.configs.schema import DataKeys, RunConfig
from fedwin.configs.typed import Count, Device, NonNegative, Number, Positive, Threads, Whole


def _address_problems(key: str, address: str | None) -> Iterator[str]:
    found = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\]):(\d{1,5})", address or "")
    if address is not None and not (found and 0 < int(found[2]) < 65536):
        yield f"{key}={address} must be HOST:PORT"


@dataclass
class ServeConfig(RunConfig):
    privacy: PrivacyConfig = field(default_factory=lambda: PrivacyConfig(secure_aggregation=True))
    min_contributors: Annotated[Whole, Field(ge=2)] = 3
    """The summaries that a new bank needs."""
    min_sites: Count | None = None  # type: ignore[assignment]
    """The usable replies that a round needs. Unset, a majority. A secure sum raises it to two thirds."""
    deadline: Positive | None = 3600.0
    """Seconds for the replies to one request, with their way to the site and back."""
    kit: str | None = None
    """The server's kit: `KITS/server`."""
    listen: str | None = None
    """`HOST:PORT` to bind. Unset, the kit's port on every interface, or on loopback if the kit's host is."""
    start_with: Count | None = None
    """Start once so many training sites are connected, and take the others in later. Unset, it needs all."""
    wait: NonNegative = 86400.0
    """Seconds to wait for the sites that the run needs: those of `start_with` at first, then `min_sites`."""
    grace: NonNegative = 120.0
    """Seconds more for the others: at the start, on resuming and before the final scores."""
    dry_run: bool = False
    """Print the settings that nodes would be sent, and their hash."""
    flower_app: bool = False
    """Only prepare the run, for `flwr run` on a stock federation."""

    @property
    def expects_real_images(self) -> bool:
        """Only the nodes know. If theirs prove synthetic, the run drops probes that nobody asked for."""
        return True

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.kit is None and not (
            self.dry_run or (self.flower_app and (self.data.chosen_sites or self.resume))
        ):
            yield "kit= is needed: the folder `server` that fedwin.provision made"
        yield from _address_problems("listen", self.listen)
        for key in ("model", "method", "data.augment.transform"):
            if attrgetter(key)(self)._target_:
                yield (
                    f"{key}._target_ cannot reach a node, which runs only installed code: declare an entry "
                    f"point in the group fedwin.{key.split('.')[-1]}s, and give its name as {key}.name"
                )
        for key in ("pooled", "policies", "group_by", "example_images", "evaluate_on"):
            if getattr(self, key):
                yield f"{key} is for simulation only"


@dataclass
class NodeConfig(DataKeys):
    kit: str | None = None
    """This site's kit. The node keeps its state and logs there."""
    device: Device = "auto"
    """`auto`, `cpu`, `cuda`, `cuda:N` or `mps`."""
    threads: Threads = 1
    """PyTorch's threads."""
    address: str | None = None
    """`HOST:PORT` in place of the kit's, for a forwarded port. The host must be the certificate's."""
    proxy: str | None = None
    """An HTTP CONNECT proxy: `http://USER:PASSWORD@HOST:PORT`. `https_proxy` is not read."""
    heartbeat: Annotated[Number, Field(ge=10, le=1800)] = 15.0
    """The node counts as lost after twice this many seconds of silence. At least 10."""
    preflight: bool = False
    """Try the kit, the data and the way to the running server, print each result, and end."""
    dry_run: bool = False
    """List what would leave, and send nothing."""
    settings: str | None = None
    """For `dry_run`: the file that `fedwin serve dry_run=true` printed. Unset, the default settings."""

    def conflicts(self) -> Iterator[str]:
        if self.kit is None:
            yield "kit= is needed: this site's folder from fedwin.provision"
        yield from _address_problems("address", self.address)
        if self.proxy is not None and not re.fullmatch(r"http://[^/\s]+:\d+/?", self.proxy):
            yield "proxy must be http://HOST:PORT, or http://USER:PASSWORD@HOST:PORT"
        if self.preflight and self.dry_run:
            yield "give preflight=true or dry_run=true, one at a time"
        if self.settings and not self.dry_run:
            yield "settings= goes with dry_run=true; to pin them, set approved_config in policy.yaml"
