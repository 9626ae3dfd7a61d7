"""The server's part in the probes: hand the frozen network over, add the sums, and hold the episodes."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from flwr.serverapp import Grid
from torch import Tensor

from fedwin.configs.plan import Plan
from fedwin.configs.schema import OR_PLAIN
from fedwin.errors import UserError
from fedwin.federation import protocol, tensors
from fedwin.federation.accounting import probe_noise
from fedwin.federation.protocol import Evaluation, Holding, Packet, Update, pack
from fedwin.federation.secure.layout import Layout, as_tensor
from fedwin.federation.secure.messages import Breach
from fedwin.federation.secure.ring import LONG_BYTES
from fedwin.federation.tensors import DamagedFile, mismatch
from fedwin.files import read_tensor_file, write_atomically
from fedwin.probes.backbone import fetch_weights
from fedwin.probes.episodes import Episode, best_scale, cut_off, mean_over, network_share, shares_of
from fedwin.probes.model import Readout, layout_of
from fedwin.probes.solving import Probes, solve
from fedwin.probes.sums import SumsLayout
from fedwin.store.bundle.metadata import EpisodeRecord, ProbeRecord, ProbesRecord
from fedwin.strategies.attempt import Repeated
from fedwin.strategies.exchange import Replies, send
from fedwin.strategies.fedwin import FedWinStrategy
from fedwin.strategies.replies import LARGEST_STATISTIC
from fedwin.strategies.secure import SecureSum
from fedwin.words import counted

logger = logging.getLogger(__name__)

WHEN = "Summing for the probes"
KEPT_TOTAL, FORMAT = "probe_sums.safetensors", 1  # in the folder of a run that has yet to finish


@dataclass(frozen=True)
class Fitted:
    probes: Probes
    unfamiliar_above: float | None
    record: ProbesRecord


def hand_over(grid: Grid, strategy: FedWinStrategy, clients: list[str]) -> None:
    """Send the frozen weights to the clients that lack them. A failure shows when one is next asked."""
    ask, deadline = partial(strategy.brief_requests, grid, protocol.BACKBONE), strategy.config.deadline
    found = strategy.exchange.sort(send(grid, ask(clients=clients), deadline), Holding, lambda *_: None)
    if lacking := [client for client, reply in found.accepted.items() if not reply.header.holds]:
        content = fetch_weights(strategy.config.probe)
        logger.info(f"Sending the frozen weights ({len(content) / 1e6:.0f} MB) to {', '.join(lacking)}")
        requests = ask(clients=lacking, arrays=pack({protocol.FILE: as_tensor(content)}))
        strategy.exchange.sort(send(grid, requests, deadline), Holding, lambda *_: None)


def fit_probes(grid: Grid, strategy: FedWinStrategy, kept_total: Path | None) -> Fitted | None:
    """From the training sites alone. None, with a note, if a run that has a network gets no sums.

    `kept_total` is the file that keeps a secure total for a resume.
    """
    plan, layout = strategy.plan, layout_of(strategy.plan)
    hand_over(grid, strategy, [*strategy.roster.clients])
    logger.info(f"Each site now runs {plan.probe.model} over any image that it has not run it on before.")
    collect = partial(_summed_once, file=kept_total) if plan.privacy.secure_aggregation else _plain_total
    total, summed = collect(grid, strategy, layout)
    candidates = solve(layout.read(total), layout, probe_noise(plan)) if summed else None
    if candidates is None or candidates.known.sum().item() < (1 if layout.findings else 2):
        cause = (
            "the sites' sums do not hold two classes. A site sends none under min_images training images or "
            "with summaries: false in its policy"
        )
        if plan.privacy.secure_aggregation and not summed:
            cause = (
                "too few sites offer sums to hide each other's. A secure sum needs two, or a policy's "
                "min_summed_sites, that have min_images training images and summaries: true. Ask for those, "
                f"or {OR_PLAIN}"
            )
        if not plan.has_network:
            raise UserError(f"There can be no probes: {cause}.")
        strategy.note(f"The model has no probes: {cause}.")
        return None
    if silent := sorted(strategy.state.sites.keys() - set(summed)):
        strategy.note(f"The probes are solved without {', '.join(silent)}, whose sums were not sent.")
    if unknown := [name for name, known in zip(plan.classes, candidates.known, strict=True) if not known]:
        strategy.note(
            f"The probes cannot tell {', '.join(unknown)}: the sums hold no images to learn it from."
        )

    names, play = list(Readout.of(plan).widths), partial(_episodes, grid, strategy, total, summed)
    scores = mean_over([*play([], len(names)).values()], "scores")
    shares = shares_of(scores, len(names))
    played = play(shares.tolist(), 1)
    episodes = [*played.values()]
    record = ProbesRecord(
        network_share=network_share(strategy.state.best.score, episodes) if plan.has_network else None,
        probes={
            name: ProbeRecord(weight=shares[row].item(), score=None if scores is None else float(scores[row]))
            for row, name in enumerate(names)
        },
        episodes={
            site: EpisodeRecord(
                images=each.images, left_out=each.left_out, score=next(iter(each.scores), None)
            )
            for site, each in played.items()
        },
    )
    logger.info(f"Weighed {counted(len(names), 'probe')} by {counted(len(played), 'episode')}.")
    return Fitted(candidates.weighed(shares * best_scale(episodes)), cut_off(episodes), record)


def _is_possible(sums: Tensor, sites: int, images: int, plan: Plan) -> bool:
    """Whether so many sites, with so many training images in all, can have these sums."""
    counts = sums[1 : 2 + layout_of(plan).groups]
    counted_right = plan.privacy.epsilon is not None or 0 <= counts.min() <= counts.max() <= images
    return bool(sums[0] == sites and counted_right and sums.abs().max() < LARGEST_STATISTIC)


def _plain_total(grid: Grid, strategy: FedWinStrategy, layout: SumsLayout) -> tuple[Tensor, list[str]]:
    """The total, added in the order of the sites' names, and the sites that are in it."""
    total = torch.zeros(layout.size, dtype=torch.float64)

    def check(client: str, packet: Packet[Update]) -> str | None:
        own = {site: total for site in strategy.sites_of(client) if site in packet.statistics}
        if problem := mismatch(packet.statistics, own):
            return f"in its sums, {problem}"
        for site, sums in packet.statistics.items():
            if not _is_possible(sums, 1, strategy.state.sites[site]["train_images"], strategy.plan):
                return "its sums hold an impossible number"
        return None

    clients = [*strategy.roster.clients]
    requests = strategy.brief_requests(grid, protocol.SUMS, clients=clients, room=total.nbytes)
    found = strategy.exchange.sort(send(grid, requests, strategy.config.deadline), Update, check)
    strategy.require_quorum(WHEN, found, "\nresume= goes on from here, and no image is computed twice.")
    strategy.note_rejected(WHEN, found)
    sent = {site: sums for packet in found.accepted.values() for site, sums in packet.statistics.items()}
    for site in sorted(sent):
        total += sent[site]
    return total, sorted(sent)


def _summed_once(
    grid: Grid, strategy: FedWinStrategy, layout: SumsLayout, file: Path | None
) -> tuple[Tensor, list[str]]:
    """Sites refuse a second total over other sites, so without the `file` a resume would need the same."""
    if file and file.exists():
        with suppress(DamagedFile):
            header, kept = tensors.load(read_tensor_file(file), FORMAT, file)
            for note in header["notes"]:
                strategy.note(note)
            return kept[protocol.TOTAL], header["summed"]
    noted = len(strategy.state.notes)
    total, summed = _secure_total(grid, strategy, layout)
    if file and summed:
        header = {"format": FORMAT, "summed": summed, "notes": strategy.state.notes[noted:]}
        write_atomically(file, tensors.dump(header, {protocol.TOTAL: total}))
    return total, summed


def _secure_total(grid: Grid, strategy: FedWinStrategy, layout: SumsLayout) -> tuple[Tensor, list[str]]:
    ask = partial(strategy.brief_requests, grid, protocol.SUMS, room=layout.size * LONG_BYTES)
    server, numbers = strategy.server_round(strategy.state.best.round), Layout.of_sums(layout.size)
    secure = SecureSum(
        grid, strategy.exchange, strategy.roster, strategy.plan, server, ask, numbers, "probes"
    )
    requests, cohort = secure.begin([*strategy.roster.clients]), secure.attempt.cohort
    if not cohort.summarising(cohort.offers):  # so no site need compute or pay for sums that cannot leave
        strategy.note_rejected(WHEN, Replies({}, secure.attempt.rejected, set()))
        return torch.zeros(layout.size, dtype=torch.float64), []
    found = secure.gather(send(grid, requests, strategy.config.deadline))
    strategy.require_quorum(WHEN, found, "\nresume= goes on from here, and no image is computed twice.")
    strategy.note_rejected(WHEN, found)
    try:
        total = secure.unmasked(found.accepted)
        images = sum(server.images[site] for site in total.summarising)
        if not _is_possible(total.moments[0], len(total.summarising), images, strategy.plan):
            raise Breach("their total is impossible, and secure aggregation hides which site is at fault")
    except Repeated as error:
        raise UserError(
            "The probes' sums were added before, over other sites, and a second total would expose the "
            "difference. Resume with the same sites connected as then."
        ) from error
    except Breach as error:
        raise UserError(f"The probes' sums cannot be added: {error}. resume= tries again.") from error
    return total.moments[0], total.summarising


def _episodes(
    grid: Grid, strategy: FedWinStrategy, total: Tensor, summed: list[str], shares: list[float], scores: int
) -> dict[str, Episode]:
    """Each training site's episode, with so many `scores`."""

    def check(client: str, packet: Packet[Evaluation]) -> str | None:
        episodes = {name: site.episode for name, site in packet.header.sites.items() if site.episode}
        if sorted(episodes) != sorted(strategy.sites_of(client)):
            return "it sent no episode for its own site"
        return next(filter(None, (episode.problem(scores) for episode in episodes.values())), None)

    ask = partial(strategy.brief_requests, grid, protocol.EPISODE, clients=[*strategy.roster.clients])
    requests = ask(statistics={protocol.TOTAL: total}, summed=summed, shares=shares)
    found = strategy.exchange.sort(send(grid, requests, strategy.config.deadline), Evaluation, check)
    strategy.require_quorum("Weighing the probes", found, "\nresume= goes on from here.")
    strategy.note_rejected("Weighing the probes", found)
    sites = (item for packet in found.accepted.values() for item in packet.header.sites.items())
    return {name: site.episode for name, site in sites if site.episode}
