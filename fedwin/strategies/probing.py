"""The server's part in the probes: hand the frozen network over, add the sums, and hold the episodes."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedwin.configs.plan import Plan
from fedwin.configs.schema import OR_PLAIN, ProbeConfig
from fedwin.errors import UserError
from fedwin.federation import protocol, tensors
from fedwin.federation.accounting import probe_noise
from fedwin.federation.bank import contributors, total_of
from fedwin.federation.concerns import THE_PROBES
from fedwin.federation.protocol import Evaluation, Holding, Packet, pack
from fedwin.federation.rounds import ServerRound
from fedwin.federation.secure.layout import as_tensor
from fedwin.federation.secure.messages import Breach, TooFew
from fedwin.federation.tensors import DamagedFile, mismatch
from fedwin.files import read_tensor_file, write_atomically
from fedwin.probes.backbone import fetch_weights
from fedwin.probes.episodes import Episode, best_scale, mean_over, shares_of
from fedwin.probes.model import Readout, layout_of
from fedwin.probes.solving import Probes, solve
from fedwin.store.bundle.metadata import EpisodeRecord, ProbeRecord, ProbesRecord
from fedwin.store.run_folder import RunFolder
from fedwin.strategies.checks import LARGEST_STATISTIC
from fedwin.strategies.collector import Collector, Work
from fedwin.strategies.exchange import Exchange
from fedwin.strategies.secure import Repeated
from fedwin.tasks import build_task
from fedwin.words import counted

logger = logging.getLogger(__name__)

KEPT_TOTAL, FORMAT = "probe_sums.safetensors", 1  # in the folder of a run that has yet to finish


class NoProbes(UserError):
    """The sites' sums do not give probes. The text is the cause."""


@dataclass(frozen=True)
class Fitted:
    probes: Probes
    episodes: list[Episode]  # of the weighed probes
    record: ProbesRecord


def hand_over(
    exchange: Exchange, number: int, probe: ProbeConfig, clients: list[str], *, unseen: bool
) -> None:
    """Send the frozen weights to the clients that lack them. A failure shows when one is next asked."""
    found = exchange.ask(
        protocol.BACKBONE, number, {client: {"unseen": unseen} for client in clients}, Holding
    )
    if lacking := [client for client, reply in found.accepted.items() if not reply.header.holds]:
        content = fetch_weights(probe)
        logger.info(f"Sending the frozen weights ({len(content) / 1e6:.0f} MB) to {', '.join(lacking)}")
        contents = {"unseen": unseen, "weights": pack({protocol.FILE: as_tensor(content)})}
        exchange.ask(protocol.BACKBONE, number, dict.fromkeys(lacking, contents), Holding)


class Probing:
    """It fits the probes from the training `sites` alone, which are as in `ServerState`."""

    def __init__(
        self, collector: Collector, plan: Plan, server: ServerRound, sites: dict[str, dict[str, Any]]
    ) -> None:
        self.collector, self.exchange, self.plan, self.server = collector, collector.exchange, plan, server
        self.images = {site: facts["train_images"] for site, facts in sites.items()}
        self.clients, self.layout, self.noise = [*server.images], layout_of(plan), probe_noise(plan)

    def fit(self, folder: RunFolder | None) -> Fitted:
        """Solve and weigh the probes, or raise `NoProbes`. `folder` is the run's, if it can be resumed."""
        plan, layout, note = self.plan, self.layout, self.server.note
        hand_over(self.exchange, self.server.number, plan.probe, self.clients, unseen=False)
        logger.info(f"Each site now runs {plan.probe.model} over any image that it has not run it on before.")
        if folder and self.collector.sums_once:
            total, summed = self._kept_total(folder.path / KEPT_TOTAL)
        else:
            total, summed = self._total(self.server)
        candidates = solve(layout.read(total), layout, self.noise) if summed else None
        if candidates is None or candidates.known.sum().item() < layout.fewest_known:
            raise NoProbes(
                f"the sites' sums do not hold {'an image' if layout.labels == 'numbers' else 'two classes'}. "
                "A site sends none under min_images training images or with summaries: false in its policy"
            )
        if silent := sorted(self.images.keys() - set(summed)):
            note(f"{THE_PROBES} are solved without {', '.join(silent)}, whose sums were not sent.")
        if unknown := [name for name, known in zip(plan.classes, candidates.known, strict=True) if not known]:
            note(f"{THE_PROBES} cannot tell {', '.join(unknown)}: the sums hold no images to learn it from.")

        names = list(Readout.of(plan).widths)
        scores = mean_over([*self._episodes(total, summed, [], len(names)).values()], "scores")
        shares = shares_of(scores, len(names))
        played = self._episodes(total, summed, shares.tolist(), 1)
        record = ProbesRecord(
            network_share=None,
            probes={
                name: ProbeRecord(
                    weight=shares[row].item(), score=None if scores is None else float(scores[row])
                )
                for row, name in enumerate(names)
            },
            episodes={
                site: EpisodeRecord(
                    images=one.images, left_out=one.left_out, score=next(iter(one.scores), None)
                )
                for site, one in played.items()
            },
        )
        logger.info(f"Weighed {counted(len(names), 'probe')} by {counted(len(played), 'episode')}.")
        episodes = [*played.values()]
        return Fitted(candidates.weighed(shares * best_scale(episodes)), episodes, record)

    def _kept_total(self, file: Path) -> tuple[Tensor, list[str]]:
        """`_total`, kept in a file with its notes. Without that, a resume would need the very same sites."""
        if file.exists():
            with suppress(DamagedFile):
                header, kept = tensors.load(read_tensor_file(file), FORMAT, file)
                for text in header["notes"]:
                    self.server.note(text)
                return kept[protocol.TOTAL], header["summed"]
        notes = []

        def note(text: str) -> None:
            notes.append(text)
            self.server.note(text)

        total, summed = self._total(replace(self.server, note=note))
        if summed:
            header = {"format": FORMAT, "summed": summed, "notes": notes}
            write_atomically(file, tensors.dump(header, {protocol.TOTAL: total}))
        return total, summed

    def _total(self, server: ServerRound) -> tuple[Tensor, list[str]]:
        """The total of the sites' sums, and the sites that are in it."""
        collector, size = self.collector, self.layout.size
        work = Work(
            kind=protocol.SUMS,
            server=server,
            asked={client: {"room": size * collector.statistic_bytes} for client in self.clients},
            statistic_problem=self._sums_problem,
            total_problem=lambda total, sites: (
                None if self._is_possible(total[0], sites) else "their total is impossible"
            ),
            total_shape=(1, size),
        )
        try:
            found = collector.gather(self.exchange.send(collector.requests(work)))
            advice = "\nresume= goes on from here, and no image is computed twice."
            found.require_quorum("Summing for the probes", server, advice)
            sums = collector.combine(found.accepted, {}).summaries
        except TooFew as error:
            raise NoProbes(
                f"{error}. A secure sum needs two, or a policy's min_summed_sites, that have min_images "
                f"training images and summaries: true. Ask for those, or {OR_PLAIN}"
            ) from error
        except Repeated as error:
            raise UserError(
                "The probes' sums were added before, over other sites, and a second total would expose the "
                "difference. Resume with the same sites connected as then."
            ) from error
        except Breach as error:
            raise UserError(f"The probes' sums cannot be added: {error}. resume= tries again.") from error
        return total_of(sums).flatten(), contributors(sums)

    def _sums_problem(self, site: str, sums: Tensor) -> str | None:
        if problem := mismatch({site: sums}, {site: torch.empty(self.layout.size, dtype=torch.float64)}):
            return f"in its sums, {problem}"
        return None if self._is_possible(sums, [site]) else "its sums hold an impossible number"

    def _is_possible(self, sums: Tensor, sites: list[str]) -> bool:
        """Whether these sites can have these sums. Counts that carry noise can be anything."""
        counts = torch.cat([sums[1:2], self.layout.members(sums[2 : 2 + self.layout.groups])])
        images = sum(self.images[site] for site in sites)
        counted_right = self.noise is not None or 0 <= counts.min() <= counts.max() <= images
        return bool(sums[0] == len(sites) and counted_right and sums.abs().max() < LARGEST_STATISTIC)

    def _episodes(
        self, total: Tensor, summed: list[str], shares: list[float], scores: int
    ) -> dict[str, Episode]:
        """Each training site's episode, with so many `scores`."""
        metric = build_task(self.plan).metric

        def check(client: str, reply: Packet[Evaluation]) -> str | None:
            episodes = {name: site.episode for name, site in reply.header.sites.items() if site.episode}
            if sorted(episodes) != sorted(self.collector.roster.clients[client]):
                return "it sent no episode for its own site"
            return next(filter(None, (each.problem(scores, metric) for each in episodes.values())), None)

        contents = {"statistics": {protocol.TOTAL: total}, "summed": summed, "shares": shares}
        asked = dict.fromkeys(self.clients, contents)
        found = self.exchange.ask(protocol.EPISODE, self.server.number, asked, Evaluation, check)
        found.require_quorum("Weighing the probes", self.server)
        sites = (item for reply in found.accepted.values() for item in reply.header.sites.items())
        return {name: site.episode for name, site in sites if site.episode}
