"""Waiting for sites to connect. Simulated sites always are connected."""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from flwr.serverapp import Grid

from fedwin.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Attendance:
    wait: float = 0  # seconds, for sites that the run cannot do without
    grace: float = 0  # seconds more, for those that it can
    names: dict[int, str] = field(default_factory=dict)  # of nodes that the grid does not name

    def gather(self, grid: Grid, sites: Collection[str], least: int, *, patient: bool = False) -> None:
        """Return once `least` of the sites are connected; if `patient`, give the others their grace."""
        limit, short, shown = time.monotonic() + self.wait, True, None
        while absent := sorted(
            set(sites) - {self.names.get(node.node_id, node.name) for node in grid.get_nodes()}
        ):
            if short and len(sites) - len(absent) >= least:
                limit, short = time.monotonic() + self.grace * patient, False
            if time.monotonic() >= limit:
                if not short:
                    return
                raise UserError(
                    f"After wait={self.wait:g} seconds, these sites are not connected: {', '.join(absent)}. "
                    "Start their nodes."
                )
            if absent != shown:
                logger.info(f"Waiting for {', '.join(shown := absent)}")
            time.sleep(0.25)
