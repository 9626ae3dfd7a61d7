"""Asking real sites, before any run, for an overview of their data, and whether they accept a study."""

from fedwin.configs.plan import Plan
from fedwin.configs.schema import DataKeys, PrivacyConfig
from fedwin.federation import protocol
from fedwin.federation.protocol import Naming, Overview, SiteOverview, Study
from fedwin.federation.secure.names import proofs_for
from fedwin.store.run_folder import Roster
from fedwin.strategies.checks import version_problem
from fedwin.strategies.exchange import Exchange, Rejection


def ask_overviews(
    exchange: Exchange, keys: DataKeys, roster: Roster, studies: dict[str, Study] | None = None
) -> tuple[dict[str, SiteOverview], dict[str, Rejection]]:
    """Return the overview of each of the roster's clients, or else why it gave none.

    Class names are compared in secret, as at the start of a run, and always under signed keys.
    """
    signed = PrivacyConfig(secure_aggregation=True)
    plan = Plan.of(Plan(task=keys.task, data=keys.data, privacy=signed)).to_json()
    sites, rejected = dict[str, SiteOverview](), dict[str, Rejection]()

    def ask(namings: dict[str, Naming | None]) -> dict[str, Overview]:
        """Keep the overviews that come, and return the replies that are only a step towards one."""
        asked = {
            site: {"plan": plan, "naming": naming, "study": (studies or {}).get(site)}
            for site, naming in namings.items()
        }
        found = exchange.ask(
            protocol.OVERVIEW, 0, asked, Overview, lambda _, reply: version_problem(reply.header.version)
        )
        rejected.update(found.rejected)
        replies = {name: reply.header for name, reply in found.accepted.items()}
        sites.update({name: reply.site for name, reply in replies.items() if reply.site})
        return {name: reply for name, reply in replies.items() if not reply.site}

    offered = {name: reply.key for name, reply in ask(dict.fromkeys(roster.clients)).items() if reply.key}
    naming = Naming(keys=offered, certificates=roster.certificates)
    tags = {name: reply.tags for name, reply in ask(dict.fromkeys(offered, naming)).items()}
    proofs = {name: [*filter(None, proofs_for(name, tags))] for name in tags}
    ask({name: naming.model_copy(update={"proofs": proofs[name]}) for name in tags})
    silent = dict.fromkeys(roster.clients.keys() - sites.keys(), Rejection("it sent no overview"))
    return dict(sorted(sites.items())), dict(sorted((silent | rejected).items()))
