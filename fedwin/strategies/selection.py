"""Which sites train in a round, which round is kept, and when training stops."""

import logging
import math
from collections.abc import Collection, Iterable

from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.methods import Method
from fedwin.seeding import derive_seed
from fedwin.store.checkpoint import Measurement, Snapshot
from fedwin.words import counted

logger = logging.getLogger(__name__)

TIE = 1e-12


def sample(config: RunConfig, number: int, clients: Collection[str], connected: Collection[str]) -> list[str]:
    """The first `sites_per_round` of a seeded order. The next in it stands in for one that is absent."""

    def place(client: str) -> tuple[bool, int]:
        return client not in connected, derive_seed(config.seed, "sampling", client, number)

    drawn = sorted(clients, key=place)[: config.sites_per_round]
    return [client for client in clients if client in drawn]


def check_sampling(config: RunConfig, method: Method, sites: int) -> None:
    """Raise if `sites_per_round` does not suit the run. A pooled run has one client, which always trains."""
    if (drawn := config.sites_per_round) is None or config.pooled:
        return
    if drawn > sites:
        raise UserError(f"sites_per_round={drawn} is more than the {counted(sites, 'training site')}.")
    if "bank" in method.reads and drawn < config.min_contributors <= sites:
        raise UserError(
            f"sites_per_round={drawn} is too few for method={config.method.name}: its bank pools a round's "
            f"sites, and needs min_contributors={config.min_contributors}. Draw at least as many."
        )
    if "bank" in method.reads and drawn == 2 < sites:
        logger.warning(
            "With sites_per_round=2, the bank that each of the two receives is the other's own row."
        )


class Selection:
    """It judges rounds by the validation scores in the checkpoint, so a resumed run decides the same."""

    def __init__(self, config: RunConfig, history: Iterable[Measurement], metric: str) -> None:
        self.config = config
        self._scores: dict[int, dict[str, float | None]] = {}  # by round and site, in the unseen view
        for row in history:
            if (row.view, row.metric) == ("unseen", metric):
                self._scores.setdefault(row.round, {})[row.site] = row.value

    def last_round(self, done: int) -> int:
        """The round at which the run ends, unless one after `done` improves. Only scored rounds count."""
        if self.config.patience is None:
            return self.config.rounds
        peak, waited = None, 0
        for number, sites in self._scores.items():
            if len(sites) >= self.config.min_sites and any(score is not None for score in sites.values()):
                improves = peak is None or self._gain(number, peak) > TIE
                peak, waited = (number, 0) if improves else (peak, waited + 1)
        return min(done + self.config.patience - waited, self.config.rounds)

    def replaces(self, latest: Snapshot, best: Snapshot) -> bool:
        """Whether `latest` is kept in the place of `best`. Of equals, the later is kept.

        The end moves only when a round beats all before it, so one kept round is enough to find the best
        of the last quarter of a run that stops early.
        """
        last = self.last_round(latest.round)
        # Early rounds top small validation sets by chance, and do worse.
        first = {"best": 1, "late": last - last // 4, "last": last}[self.config.select]
        if best.round < first or best.score is None:
            return True
        return latest.score is not None and self._gain(latest.round, best.round) >= -TIE

    def _gain(self, number: int, other: int) -> float:
        """One round's lead over another at the sites that scored both, so that no absence decides."""
        own, theirs = (
            {site: score for site, score in self._scores.get(wanted, {}).items() if score is not None}
            for wanted in (number, other)
        )
        return math.fsum(own[site] - theirs[site] for site in own.keys() & theirs.keys())
