"""Who takes part: waiting for sites, asking what they hold, and agreeing on the classes."""

import logging
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from flwr.serverapp import Grid

from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.data import merge_classes
from fedwin.data.listing import some
from fedwin.errors import UserError, raise_problems
from fedwin.federation import protocol
from fedwin.federation.classes import (
    MOST_SHOWN,
    check_positive,
    check_used,
    how_to_name,
    outside,
    rival_names,
    run_classes,
)
from fedwin.federation.protocol import DataReport, Naming, Packet, SiteFacts
from fedwin.federation.secure.names import proofs_for
from fedwin.store.checkpoint import ServerState
from fedwin.store.run_folder import Roster
from fedwin.strategies.checks import description_problem
from fedwin.strategies.exchange import Exchange

logger = logging.getLogger(__name__)

CANNOT_START = "The run cannot start"


@runtime_checkable
class Supervised(Protocol):
    """A grid whose coordinator may step in while the run goes on."""

    revoked: set[str]  # the sites that can never connect
    stopping: bool


@dataclass(frozen=True)
class Attendance:
    """How long a run waits for its sites. Simulated sites always are connected."""

    wait: float = 0  # seconds, for sites that the run cannot do without
    grace: float = 0  # seconds more, for those that it can
    start_with: int = 0  # the training sites that a new run needs; 0 is all

    def gather_first(self, exchange: Exchange, sites: Collection[str], least: int) -> list[str]:
        """The sites with which a new run starts, whose rounds need `least`."""
        return self.gather(
            exchange, sites, self.start_with or least, patient=True, everyone=not self.start_with
        )

    def gather(
        self,
        exchange: Exchange,
        sites: Collection[str],
        least: int,
        *,
        patient: bool = False,
        everyone: bool = False,
    ) -> list[str]:
        """The connected sites, once they are `least`, or all; if `patient`, the others get their grace.

        Nobody waits for a revoked site. No request is open here, so this is also where a run stops cleanly.
        """
        limit, short, shown = time.monotonic() + self.wait, True, None
        while True:
            expected = _expected(exchange.grid, sites, least)
            present = expected & exchange.connected().keys()
            if short and not everyone and len(present) >= least:
                limit, short = time.monotonic() + (self.grace if patient else 0), False
            absent, late = sorted(expected - present), time.monotonic() >= limit
            if not absent or (late and not short):
                return sorted(present)
            if late:
                other = f", or start without them: start_with={len(present)}" if len(present) >= least else ""
                raise UserError(
                    f"After wait={self.wait:g} seconds, these sites are not connected: {', '.join(absent)}. "
                    f"Start their nodes{other}."
                )
            if absent != shown:
                logger.info(f"Waiting for {', '.join(absent)}")
                shown = absent
            time.sleep(0.25)


def revoked_sites(grid: Grid) -> set[str]:
    return grid.revoked if isinstance(grid, Supervised) else set()


def _expected(grid: Grid, sites: Collection[str], least: int) -> set[str]:
    """The sites that can still come. It raises if they are too few, or if the run is to stop."""
    if isinstance(grid, Supervised) and grid.stopping:
        raise KeyboardInterrupt
    revoked = revoked_sites(grid).intersection(sites)
    left = len(sites) - len(revoked)
    if revoked and left < least:
        raise UserError(
            f"The run needs {least} of its sites, and {left} can come, as these were revoked: "
            f"{', '.join(sorted(revoked))}. Give them new keys with fedwin provision add=, or lower "
            "min_sites=, and resume."
        )
    return set(sites) - revoked


@dataclass(frozen=True)
class Census:
    """It asks the training sites, and only those, what they hold."""

    exchange: Exchange
    config: RunConfig
    roster: Roster

    def describe(
        self,
        clients: Iterable[str],
        classes: list[str] | None = None,
        namings: dict[str, Naming] | None = None,
        heading: str = CANNOT_START,
    ) -> dict[str, DataReport]:
        """Each client's report, or a `UserError`. A site that has a label outside `classes` refuses.

        A client that the roster lacks may describe any one site.
        """

        def check(client: str, reply: Packet[DataReport]) -> str | None:
            return description_problem(reply.header, self.roster.clients.get(client))

        plan = Plan.of(self.config, classes).to_json()
        asked = {client: {"plan": plan, "naming": (namings or {}).get(client)} for client in clients}
        found = self.exchange.ask(protocol.DESCRIBE, 0, asked, DataReport, check)
        raise_problems(heading, found.reasons())
        return {client: reply.header for client, reply in found.accepted.items()}

    def agree(self, reports: dict[str, DataReport]) -> dict[str, SiteFacts]:
        """The facts and classes of each site that has reported, once the classes agree."""
        sites, data = _facts(reports), self.config.data
        synthetic = sorted(name for name in sites if sites[name].synthetic)
        if 0 < len(synthetic) < len(sites):
            raise UserError(
                f"{CANNOT_START}: {', '.join(synthetic)} would train on synthetic images, and the others "
                "on real ones. Give every node its data.path."
            )
        if self.roster.simulated:  # its folders were compared before it began, the held-out ones too
            return sites
        if keys := {name: report.key for report in reports.values() for name in report.sites if report.key}:
            sites |= self._compare_names(Naming(keys=keys, certificates=self.roster.certificates))
        held = {name: facts.classes for name, facts in sites.items()}
        if rivals := rival_names(data, held):
            classes = outside(merge_classes(held.values()), rivals)
            odd = [name for name in held if outside(held[name], classes)]
            with suppress(UserError):  # each refuses, and its console says what to do
                self.describe(odd, classes)
            raise UserError(
                f"{CANNOT_START}: {some(rivals)} at {', '.join(odd)} may be another name for one of "
                f"{some(classes, MOST_SHOWN)}, as no site has them all. {_remedy(self.config)}"
            )
        if len(reports) == len(self.roster.clients):  # or else a late site may bring a named class
            check_used(data, held)
        check_positive(data, run_classes(data, held))
        return sites

    def late_site(self, client: str, state: ServerState) -> dict[str, dict[str, Any]]:
        """The facts of a client that was absent at the start, or a `UserError` if it does not fit the run."""
        heading = "A site was not taken in"
        found = self.describe([client], state.classes, heading=heading)[client].sites
        synthetic = any(facts.synthetic for facts in found.values())
        if synthetic != any(site["synthetic"] for site in state.sites.values()):
            kind = "synthetic" if synthetic else "real"
            raise UserError(f"{heading}: {client}: its images are {kind}, and the others' are not")
        return {site: facts.model_dump() for site, facts in found.items()}

    def _compare_names(self, naming: Naming) -> dict[str, SiteFacts]:
        """Have the sites compare their names in secret. Only one whose names are all shared tells them."""
        if len(naming.keys) == 1 and self.config.data.label_kind == "grades":  # the others told their grades
            raise UserError(
                f"{CANNOT_START}: {', '.join(naming.keys)} has labels that are not grades, which are a few "
                "small numbers. Restart its node with a key that translates them or leaves them out, as in "
                "data.label_map={ungradable:null}, and resume. If they are grades, list all the grades from "
                "the lowest in data.classes, in a new run."
            )
        if len(naming.keys) == 1:
            raise UserError(
                f"{CANNOT_START}: only {', '.join(naming.keys)} trains, and a class name that no other site "
                "has stays at its site, as it may be a patient's. Name the classes in data.classes."
            )
        heading = (
            f"{CANNOT_START}, as the sites could not compare their class names (data.classes spares that)"
        )
        tagged = self.describe(naming.keys, namings=dict.fromkeys(naming.keys, naming), heading=heading)
        tags = {site: report.tags for site, report in tagged.items()}
        proofs = {site: proofs_for(site, tags) for site in tags}

        def prove(sites: list[str], known: list[str]) -> dict[str, SiteFacts]:
            more = {site: {"proofs": [*filter(None, proofs[site])], "known": known} for site in sites}
            namings = {site: naming.model_copy(update=more[site]) for site in sites}
            return _facts(self.describe(sites, namings=namings))

        sites = prove([site for site in proofs if all(proofs[site])], [])
        if odd := [site for site in proofs if site not in sites]:
            with suppress(UserError):  # each refuses, and its console says what to do
                prove(odd, merge_classes([facts.classes for facts in sites.values()]))
            raise UserError(
                f"{CANNOT_START}: the classes of {', '.join(odd)} disagree. A name that no other training "
                f"site has stays at its site, as it may be a patient's. {_remedy(self.config)}"
            )
        return sites


def _remedy(config: RunConfig) -> str:
    key = "data.mask_values" if config.data.masks else "data.label_map"
    return (
        f"The node's own console shows its names and the {key} that would join them: restart it with that, "
        f"and resume. {how_to_name(config.data)}, in a new run."
    )


def _facts(reports: dict[str, DataReport]) -> dict[str, SiteFacts]:
    return {name: facts for report in reports.values() for name, facts in report.sites.items()}
