"""The server of a run in which each site trains alone. It keeps time, and has no model to release."""

from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from flwr.app import Message, MetricRecord

from fedwin.configs.schema import RunConfig
from fedwin.store.checkpoint import ServerState, Snapshot
from fedwin.store.run_folder import Roster, RunFolder
from fedwin.store.summary import site_entry, summary_of
from fedwin.strategies.attendance import Attendance
from fedwin.strategies.exchange import Exchange
from fedwin.strategies.probing import hand_over
from fedwin.strategies.selection import Selection
from fedwin.strategies.server import Release, Server
from fedwin.tasks import Decision

NO_MODEL = "no model was trained for it"


def server_for(
    config: RunConfig, roster: Roster, state: ServerState, exchange: Exchange, attendance: Attendance
) -> Server:
    """Return the server of a run. A site that is alone trains in every round."""
    if config.trains_alone:
        return AloneServer(replace(config, sites_per_round=None), roster, state, exchange, attendance)
    return Server(config, roster, state, exchange, attendance)


class AloneServer(Server):
    """Each site's round is chosen by its own scores. `state.best.accepted` holds those rounds."""

    @property
    def last_round(self) -> int:
        """With `patience`, the run goes on for as long as any site improves."""
        return max(self._selection_at(site).last_round(self.state.latest.round) for site in self.clients)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        kept = dict(self.state.best.accepted)
        metrics = super().aggregate_evaluate(server_round, replies)
        for site, trained in self.state.latest.accepted.items():
            own, best = (self._snapshot_at(site, number) for number in (trained, kept.get(site, 0)))
            if self._selection_at(site).replaces(own, best):
                kept[site] = trained
        self.state = replace(self.state, best=replace(self.state.latest, accepted=kept))
        return metrics

    def release(self, bundle: Path, folder: RunFolder | None = None) -> dict[str, Any]:
        """Have each site finish and score its own model, and give the summary. `bundle` is not written."""
        self.wait_for_sites(patient=True)
        sites = self.score(
            self.fix_model(), [*self.clients, *self.roster.unseen, *self.absent], quorum=True, folder=folder
        )
        summary = summary_of(self.plan, self.state, Decision(), sites)
        summary |= dict.fromkeys(key.name for key in fields(Decision))  # each site has its own
        summary["selected_round"] = max(self.state.best.accepted.values())
        return summary | {"validation_mean": summary["train_mean"], "alone": True}

    def fix_model(self, folder: RunFolder | None = None) -> Release:
        """Hand over any frozen network for probes. The sites do the rest when they are asked to score."""
        if self.plan.probe.enabled:
            hand_over(self.exchange, self.state.best.round, self.plan.probe, self.clients, unseen=False)
        return Release(Decision())

    def score(
        self, release: Release, clients: list[str], *, quorum: bool, folder: RunFolder | None = None
    ) -> dict[str, dict[str, Any]]:
        """Ask only the sites that have trained. The others are sent nothing, and have no score."""
        trained = [name for name in clients if name in self.clients]
        sites = {name: site_entry("unseen", None) | {"reason": NO_MODEL} for name in clients}
        for name, entry in super().score(release, trained, quorum=quorum, folder=folder).items():
            sites[name] = entry | {"selected_round": self.state.best.accepted.get(name)}
        return sites

    def _selection_at(self, site: str) -> Selection:
        own = (row for row in self.state.history if row.site == site)
        return Selection(replace(self.config, min_sites=1), own, self.metric)

    def _snapshot_at(self, site: str, number: int) -> Snapshot:
        key = number, site, "unseen", self.metric
        score = next((row.value for row in reversed(self.state.history) if row[:4] == key), None)
        return Snapshot(weights={}, round=number, score=score)
