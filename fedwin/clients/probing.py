"""A site's part in the probes: its sums, its episodes, and the probes' share of its predictions."""

import json
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedwin.clients.backbone import open_backbone
from fedwin.clients.instruction import Instruction
from fedwin.clients.private.randomness import normal
from fedwin.clients.private.release import account_of, released_sums
from fedwin.clients.promises import Promises
from fedwin.clients.sources import Source
from fedwin.data import to_tensor
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.accounting import probe_noise
from fedwin.federation.protocol import Evaluation, Packet, ProtocolError, SiteEvaluation, Update
from fedwin.federation.secure.layout import start_digest
from fedwin.federation.tensors import mismatch
from fedwin.probes.episodes import Episode, balanced_losses, log_spread
from fedwin.probes.features import Features
from fedwin.probes.model import averaged, read_probes
from fedwin.probes.noise import WeighedChunks, noisy_sums
from fedwin.probes.readout import Readout, input_steps, layout_of, resized
from fedwin.probes.solving import Candidates, solve
from fedwin.probes.sums import groups_of, outside_small_groups, sums_of
from fedwin.tasks.multilabel import UNKNOWN

BATCH = 64  # as `batches_of`, so that a method that adapts sees the batches that its bundle would


def sums(ins: Instruction) -> Packet[Update]:
    """Each site's sums over its training images. In a private run they carry noise."""
    found = {source.name: _sums(ins, source) for source in ins.sources}
    return Packet(Update(nonce=ins.request.nonce), statistics=found)


def episode(ins: Instruction) -> Packet[Evaluation]:
    """Each site takes its own sums out of the total, and scores the probes that the rest give."""
    layout, shares = layout_of(ins.plan), ins.request.shares
    expected = {protocol.TOTAL: torch.zeros(layout.size, dtype=torch.float64)}
    if mismatch(ins.sent_banks, expected) or len(shares) not in (0, len(layout.widths)):
        raise ProtocolError("the server's total of sums does not fit the probes that its settings describe")
    if ins.plan.privacy.secure_aggregation:
        asked = json.dumps([ins.request.plan, ins.request.summed, shares])
        question = start_digest(asked, {}, {}, ins.sent_banks, {})
        Promises.load(ins.store, ins.request.run).record_episode(question)
    sites = {source.name: SiteEvaluation(episode=_episode(ins, source)) for source in ins.sources}
    return Packet(Evaluation(nonce=ins.request.nonce, sites=sites))


def network_batches(ins: Instruction, source: Source, rows: np.ndarray) -> Iterator[Tensor]:
    """The images as a bundle with probes shows them to its network: read large, and then shrunk."""
    steps = input_steps(ins.plan)
    for part in np.array_split(rows, -(-len(rows) // BATCH)):
        pixels = np.stack([source.site.read(row, steps) for row in part])
        yield resized(to_tensor(pixels, ins.learner.device), ins.plan.data.image_shape)


def with_probes(ins: Instruction, source: Source, rows: np.ndarray, network: np.ndarray | None) -> np.ndarray:
    """The logits of the probes that the request brings, averaged with any of the `network`."""
    probes = read_probes(ins.terms[protocol.PROBES], Readout.of(ins.plan), ins.plan)
    logits = torch.cat([probes.logits(features) for _, features in _features(ins, source, rows)])
    if network is not None:
        logits = averaged(torch.from_numpy(network), logits, probes, ins.plan.task == "multilabel")
    return logits.numpy()


def _features(ins: Instruction, source: Source, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Some rows at a time, with what the probes read of each. A dry run has no weights, and invents that."""
    readout = Readout.of(ins.plan)
    if ins.setup.dry_run:
        for part in np.array_split(rows, len(rows) // BATCH + 1):
            yield part, readout(torch.randn(len(part), sum(readout.offered.values())))
        return
    for part, features in Features(source.site, ins.plan, partial(open_backbone, ins)).chunks(rows):
        if not (readout.private or features.isfinite().all()):  # a failure would tell of an image, unpaid
            raise UserError("The probes' frozen network gives features that are not finite.")
        yield part, readout(features).nan_to_num(0, 0, 0)


def _sums(ins: Instruction, source: Source) -> Tensor:
    layout, rows, targets = layout_of(ins.plan), source.train, source.targets(ins.learner.task)
    if (noise := probe_noise(ins.plan)) is not None:
        return _noisy_sums(ins, source, noise)
    # Even a secure total shows a class that one site alone has, and each of two sites sees the other's sums.
    groups = groups_of(targets[rows], layout.classes)
    rows = rows[outside_small_groups(groups, layout.findings, ins.policy.min_class_images).numpy()]
    found = _features(ins, source, rows)
    return layout.flat(sums_of(((x, groups_of(targets[part], layout.classes)) for part, x in found), layout))


def _noisy_sums(ins: Instruction, source: Source, noise: float) -> Tensor:
    """A patient's images are weighed so that together they count as one."""
    layout, targets = layout_of(ins.plan), source.targets(ins.learner.task)
    weights = torch.zeros(len(targets), dtype=torch.float64)
    for rows in source.train_units(account_of(ins).units[source.name]):
        weights[rows] = 1 / len(rows)

    def chunks() -> WeighedChunks:
        for part, features in _features(ins, source, source.train):
            yield features, groups_of(targets[part], layout.classes), weights[part]

    return layout.flat(noisy_sums(chunks, layout, noise, normal))


def _episode(ins: Instruction, source: Source) -> Episode:
    """A private run has not paid for scores of training images, so only validation images are scored."""
    layout, noise, total = layout_of(ins.plan), probe_noise(ins.plan), ins.sent_banks[protocol.TOTAL]
    others = total
    if source.name in ins.request.summed:
        others = total - (_sums(ins, source) if noise is None else released_sums(ins)[source.name])
    candidates = solve(layout.read(others), layout, noise) if layout.read(others).sites else None
    left_out = candidates is not None and candidates.known.sum().item() >= (1 if layout.findings else 2)
    if candidates is None or not left_out:
        candidates = solve(layout.read(total), layout, noise)
    rows = np.union1d(source.train, source.validation) if left_out and noise is None else source.validation
    if len(rows) < ins.setup.min_images:
        return Episode(len(rows), left_out)
    return _scored(ins, source, rows, candidates, left_out)


def _scored(
    ins: Instruction, source: Source, rows: np.ndarray, candidates: Candidates, left_out: bool
) -> Episode:
    """Without the probes' shares, each one's score. With them, the score and the losses of them all."""
    task, least, shares = ins.learner.task, ins.setup.min_images, torch.tensor(ins.request.shares).double()
    weighed = candidates.weighed(shares) if len(shares) else None
    logits, distances = [], []
    for _, features in _features(ins, source, rows):
        if weighed is None:
            logits.append(candidates.logits(features.double()))
        else:
            logits.append(weighed.logits(features.double())[:, None])
            distances += [found for found in [weighed.distances(features.double())] if found is not None]
    spread = log_spread(torch.cat(distances)) if distances else []
    targets, known = source.targets(task)[rows], candidates.known.numpy()
    findings = targets.ndim == 2
    targets = np.where(known if findings else known[targets] & (targets >= 0), targets, UNKNOWN)
    outputs, targets = task.scorable(torch.cat(logits).numpy(), targets, least)
    scores = (
        [task.score(each, targets).score for each in outputs.swapaxes(0, 1)] if len(targets) >= least else []
    )
    if not scores or None in scores:
        return Episode(len(rows), left_out, log_distance=spread)
    groups = groups_of(targets, len(task.classes))
    losses = [] if weighed is None else balanced_losses(torch.from_numpy(outputs[:, 0]), groups, findings)
    return Episode(len(rows), left_out, [score or 0.0 for score in scores], losses, spread)
