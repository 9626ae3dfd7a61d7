"""Training sites that were absent when the run started, and are taken in before a later round."""

from dataclasses import replace

from flwr.serverapp import Grid

from fedwin.errors import UserError
from fedwin.store.checkpoint import ServerState
from fedwin.store.run_folder import Roster
from fedwin.strategies.attendance import revoked_sites
from fedwin.strategies.describing import describe_sites
from fedwin.strategies.fedwin import FedWinStrategy
from fedwin.strategies.plausibility import doubtful_counts


def only(roster: Roster, clients: list[str]) -> Roster:
    return replace(roster, clients={name: sites for name, sites in roster.clients.items() if name in clients})


def joined(roster: Roster, state: ServerState) -> Roster:
    """The roster less the absentees. The checkpoint tells them: it holds no description of their data."""
    return only(roster, [name for name, sites in roster.clients.items() if state.sites.keys() >= set(sites)])


def absentees(roster: Roster, strategy: FedWinStrategy) -> list[str]:
    return [name for name in roster.clients if name not in strategy.roster.clients]


def unseen_at_the_end(grid: Grid, roster: Roster, strategy: FedWinStrategy) -> list[str]:
    """A site that was never taken in has had no part in the model, so it is scored as an unseen one."""
    return [*roster.unseen, *sorted(set(absentees(roster, strategy)) - revoked_sites(grid))]


def take_in(grid: Grid, strategy: FedWinStrategy, roster: Roster) -> None:
    """Add each absentee that is now connected. One that does not fit is asked again before each round."""
    for name in absentees(roster, strategy):
        if name not in strategy.exchange.connected(grid):
            continue
        heading, state = "A site was not taken in", strategy.state
        asked = grid, strategy.config, only(roster, [name]), strategy.exchange
        try:
            found = describe_sites(*asked, classes=state.classes, heading=heading)[name].sites
        except UserError as error:
            strategy.note(f"{error}.")
            continue
        synthetic = any(facts.synthetic for facts in found.values())
        if synthetic != any(site["synthetic"] for site in state.sites.values()):
            kind = "synthetic" if synthetic else "real"
            strategy.note(f"{heading}: {name}: its images are {kind}, and the others' are not.")
            continue
        sites = state.sites | {site: facts.model_dump() for site, facts in found.items()}
        strategy.state = replace(strategy.state, sites=dict(sorted(sites.items())))
        strategy.roster = joined(roster, strategy.state)
        strategy.note(
            f"{name} was absent at the start, and takes part from round {strategy.state.latest.round + 1}."
        )
        for doubt in doubtful_counts(strategy.config, sites):
            strategy.note(doubt)
