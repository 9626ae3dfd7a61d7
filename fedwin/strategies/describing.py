"""Asking the training sites what they hold, and agreeing on the classes."""

from contextlib import suppress
from functools import partial

from flwr.serverapp import Grid

from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.data import merge_classes
from fedwin.data.listing import some
from fedwin.errors import UserError, raise_problems
from fedwin.federation import protocol
from fedwin.federation.classes import (
    MOST_SHOWN,
    Held,
    check_positive,
    check_used,
    how_to_name,
    outside,
    rival_names,
    run_classes,
)
from fedwin.federation.protocol import DataReport, Naming, Packet, SiteFacts
from fedwin.federation.secure.names import proofs_for
from fedwin.store.run_folder import Roster
from fedwin.strategies.exchange import Exchange, send
from fedwin.strategies.replies import description_problem

CANNOT_START = "The run cannot start"


def describe_sites(
    grid: Grid,
    config: RunConfig,
    roster: Roster,
    exchange: Exchange,
    namings: dict[str, Naming | None] | None = None,
    *,
    classes: list[str] | None = None,
    known: bool = True,
    heading: str = CANNOT_START,
) -> dict[str, DataReport]:
    """Ask the training sites, and only those, what they hold. Unless they are `known`, also their names.

    With `namings`, only those clients are asked. A site that has a label outside `classes` refuses.
    """
    plan = Plan.of(config, classes).to_json()
    exchange.open(grid)
    requests = [
        message
        for client, naming in (dict.fromkeys(roster.clients) if namings is None else namings).items()
        for message in exchange.ask(
            client, protocol.DESCRIBE, None, {}, run=roster.run_id, round=0, plan=plan, naming=naming
        )
    ]

    def check(client: str, packet: Packet[DataReport]) -> str | None:
        return description_problem(packet.header, roster.clients[client] if known else None)

    found = exchange.sort(send(grid, requests, config.deadline), DataReport, check)
    raise_problems(heading, (f"{client}: {reason}" for client, reason in found.rejected.items()))
    return {client: packet.header for client, packet in found.accepted.items()}


def agreed_sites(
    grid: Grid,
    config: RunConfig,
    roster: Roster,
    exchange: Exchange,
    reports: dict[str, DataReport],
    *,
    everyone: bool = True,
) -> dict[str, SiteFacts]:
    """Each site's facts with its classes, once these agree. Unless `everyone` is here, more may come."""
    sites = _facts(reports)
    if 0 < len(synthetic := sorted(name for name in sites if sites[name].synthetic)) < len(sites):
        raise UserError(
            f"{CANNOT_START}: {', '.join(synthetic)} would train on synthetic images, and the others "
            "on real ones. Give every node its data.path."
        )
    if roster.simulated:  # its folders were compared before it began, the held-out ones too
        return sites
    if keys := {name: report.key for report in reports.values() for name in report.sites if report.key}:
        naming = Naming(keys=keys, certificates=roster.certificates)
        sites |= _compared(grid, config, roster, exchange, naming)
    held = _held(sites)
    if rivals := rival_names(config.data, held):
        classes = outside(merge_classes(held.values()), rivals)
        odd = [name for name in held if outside(held[name], classes)]
        with suppress(UserError):  # each refuses, and its console says what to do
            describe_sites(grid, config, roster, exchange, dict.fromkeys(odd), classes=classes)
        raise UserError(
            f"{CANNOT_START}: {some(rivals)} at {', '.join(odd)} may be another name for one of "
            f"{some(classes, MOST_SHOWN)}, as no site has them all. {_remedy(config)}"
        )
    if everyone:
        check_used(config.data, held)
    check_positive(config.data, run_classes(config.data, held))
    return sites


def _compared(
    grid: Grid, config: RunConfig, roster: Roster, exchange: Exchange, naming: Naming
) -> dict[str, SiteFacts]:
    """Have the sites compare their names in secret. Only one whose names are all shared then tells them."""
    if len(naming.keys) == 1:
        raise UserError(
            f"{CANNOT_START}: only {', '.join(naming.keys)} trains, and a class name that no other site has "
            "stays at its site, as it may be a patient's. Name the classes in data.classes."
        )
    ask = partial(describe_sites, grid, config, roster, exchange)
    heading = f"{CANNOT_START}, as the sites could not compare their class names (data.classes spares that)"
    tags = {site: one.tags for site, one in ask(dict.fromkeys(naming.keys, naming), heading=heading).items()}
    proofs = {site: proofs_for(site, tags) for site in tags}

    def prove(sites: list[str], known: list[str]) -> dict[str, SiteFacts]:
        more = {site: {"proofs": [*filter(None, proofs[site])], "known": known} for site in sites}
        return _facts(ask({site: naming.model_copy(update=more[site]) for site in sites}))

    sites = prove([site for site in proofs if all(proofs[site])], [])
    if odd := [site for site in proofs if site not in sites]:
        with suppress(UserError):  # each refuses, and its console says what to do
            prove(odd, merge_classes(_held(sites).values()))
        raise UserError(
            f"{CANNOT_START}: the classes of {', '.join(odd)} disagree. A name that no other training site "
            f"has stays at its site, as it may be a patient's. {_remedy(config)}"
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


def _held(sites: dict[str, SiteFacts]) -> Held:
    return {name: facts.classes for name, facts in sites.items()}
