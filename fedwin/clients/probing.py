"""A site's part in the probes: their frozen network, its sums and episodes, and their predictions.

A node fetches nothing: the server hands it the frozen network's weights.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fedwin.clients.client import Client, Refusal
from fedwin.clients.sources import Source, latest
from fedwin.configs.hub import Published
from fedwin.data import to_tensor
from fedwin.data.bags import BagBatches, Bags
from fedwin.devices import is_gpu
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.protocol import Evaluation, Holding, Packet, ProtocolError, SiteEvaluation, Update
from fedwin.federation.tensors import Tensors, mismatch
from fedwin.models.running import pick_device
from fedwin.probes.backbone import Backbone, identity
from fedwin.probes.episodes import Episode, balanced_losses, log_spread, squared_losses
from fedwin.probes.features import Features
from fedwin.probes.model import Readout, averaged, input_steps, layout_of, read_probes, resized
from fedwin.probes.solving import Candidates, solve
from fedwin.probes.sums import groups_of, outside_small_groups, sums_of
from fedwin.tasks.attention import Attention

BATCH = 64  # as `batches_of`, so that a method that adapts sees the batches that its bundle would
BACKBONES = "backbones"  # in the site's folder. It holds the latest alone, under its digest

Summer = Callable[[Client, Source], Tensor]  # gives a site's sums


def receive_backbone(client: Client) -> Packet[Holding]:
    """Keep any weights that the request brings, and say whether the site has those of the run."""
    digest = client.plan.probe.weights_sha256
    if (sent := client.sent_weights.get(protocol.FILE)) is not None:
        content = sent.numpy().tobytes()
        if hashlib.sha256(content).hexdigest() != digest:
            raise Refusal("weights", "the frozen weights that the server sent lack the settings' digest.")
        for earlier in client.store.names(BACKBONES):
            client.store.delete(earlier)
        client.store.write(f"{BACKBONES}/{digest}.safetensors", content)
    holds = client.setup.dry_run or holds_backbone(client)
    return Packet(Holding(nonce=client.request.nonce, holds=holds))


def holds_backbone(client: Client) -> bool:
    return _find_backbone(client) is not None


def backbone_weights(client: Client) -> Tensors:
    """Return the frozen network's weights, under their published names."""
    if (read := _find_backbone(client)) is None:
        raise UserError("The site lacks the probes' frozen weights. The server sends them when it resumes.")
    return safetensors.torch.load(read())


def _find_backbone(client: Client) -> Callable[[], bytes] | None:
    """Return what reads the weights: from the site's folder, or from among those that its policy lists."""
    digest = client.plan.probe.weights_sha256
    content = client.store.read(f"{BACKBONES}/{digest}.safetensors")
    if content is not None and hashlib.sha256(content).hexdigest() == digest:
        return partial(bytes, content)
    for source in client.policy.weights:
        try:
            published = Published(source, download=client.policy.download_weights)
            if published.safetensors_sha256() == digest:
                return published.safetensors
        except UserError:
            continue
    return None


def _open_backbone(client: Client) -> Backbone:
    """Return the frozen network on the site's device. It stays loaded for a worker's next request."""
    keys, device = client.plan.probe, client.setup.device

    def load() -> Backbone:
        return Backbone(keys, backbone_weights(client)).to(pick_device(device))

    return latest("backbone", (identity(keys), device), load)


def features_of(client: Client, source: Source, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Yield some rows at a time, with what the probes read of each. A dry run invents that."""
    readout = Readout.of(client.plan)
    if client.setup.dry_run:
        for part in np.array_split(rows, len(rows) // BATCH + 1):
            yield part, readout(torch.randn(len(part), sum(readout.offered.values())))
        return
    on_gpu = is_gpu(client.learner.device)
    cached = Features(source.site.pictures, client.plan, partial(_open_backbone, client), on_gpu)
    if not isinstance(bags := source.images, Bags):
        yield from _read_out(cached, readout, rows)
        return
    for start in range(0, len(rows), BATCH):
        part = rows[start : start + BATCH]
        next(cached.chunks(np.concatenate(bags[part].members)))  # workers share the computing of all these
        each = ((x for _, x in _read_out(cached, readout, own)) for own in bags[part].members)
        yield part, torch.cat([*map(readout.pooled, each)])


def _read_out(cached: Features, readout: Readout, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
    for part, features in cached.chunks(rows):
        if not (readout.private or features.isfinite().all()):  # a failure would tell of an image, unpaid
            raise UserError("The probes' frozen network gives features that are not finite.")
        yield part, readout(features).nan_to_num(0, 0, 0)


def _sums(client: Client, source: Source) -> Tensor:
    """Return a site's exact sums, less its smallest classes."""
    layout, rows, task = layout_of(client.plan), source.train, client.learner.task
    targets = task.coded(source.targets(task))
    # Even a secure total shows a class that one site alone has, and each of two sites sees the other's sums.
    groups = layout.members(groups_of(targets[rows], layout.classes))
    rows = rows[outside_small_groups(groups, layout.findings, client.policy.min_class_images).numpy()]
    found = features_of(client, source, rows)
    return layout.flat(sums_of(((x, groups_of(targets[part], layout.classes)) for part, x in found), layout))


def sums(client: Client, of: Summer = _sums) -> Packet[Update]:
    """Reply with each site's sums over its training images."""
    found = {source.name: of(client, source) for source in client.sources}
    return Packet(Update(nonce=client.request.nonce), statistics=found)


def episode(client: Client, added: Summer = _sums, noise: float | None = None) -> Packet[Evaluation]:
    """Take what each site `added` out of the total, and score the probes that the rest give.

    If the sums carry `noise`, nothing has paid for scores of training images, so only the others are scored.
    """
    layout, shares = layout_of(client.plan), client.request.shares
    expected = {protocol.TOTAL: torch.zeros(layout.size, dtype=torch.float64)}
    if mismatch(client.sent_banks, expected) or len(shares) not in (0, len(layout.widths)):
        raise ProtocolError("the server's total of sums does not fit the probes that its settings describe")
    total, sites = client.sent_banks[protocol.TOTAL], {}
    for source in client.sources:
        others = layout.read(total - added(client, source) if source.name in client.request.summed else total)
        candidates = solve(others, layout, noise) if others.sites else None
        left_out = candidates is not None and candidates.known.sum().item() >= layout.fewest_known
        if candidates is None or not left_out:
            candidates = solve(layout.read(total), layout, noise)
        scores_all = left_out and noise is None
        rows = np.union1d(source.train, source.validation) if scores_all else source.validation
        sites[source.name] = SiteEvaluation(episode=_scored(client, source, rows, candidates, left_out))
    return Packet(Evaluation(nonce=client.request.nonce, sites=sites))


def _scored(
    client: Client, source: Source, rows: np.ndarray, candidates: Candidates, left_out: bool
) -> Episode:
    """Score each probe or, once the request has their shares, all together and with their losses."""
    least = client.policy.min_images
    if len(rows) < least:
        return Episode(len(rows), left_out)
    task, shares = client.learner.task, torch.tensor(client.request.shares).double()
    weighed = candidates.weighed(shares) if len(shares) else None
    logits, distances = [], []
    for _, features in features_of(client, source, rows):
        if weighed is None:
            logits.append(candidates.logits(features.double()))
        else:
            logits.append(weighed.logits(features.double())[:, None])
            if (found := weighed.distances(features.double())) is not None:
                distances.append(found)
    spread = log_spread(torch.cat(distances)) if distances else []
    targets = task.among(source.targets(task)[rows], candidates.known.numpy())
    outputs, targets = task.scorable(torch.cat(logits).numpy(), targets, least)
    scores = (
        [task.score(each, targets).score for each in outputs.swapaxes(0, 1)] if len(targets) >= least else []
    )
    if not scores or None in scores:
        return Episode(len(rows), left_out, log_distance=spread)
    losses = [] if weighed is None else _losses(client, torch.from_numpy(outputs[:, 0]), targets, candidates)
    return Episode(len(rows), left_out, [score or 0.0 for score in scores], losses, spread)


def _losses(client: Client, logits: Tensor, targets: np.ndarray, candidates: Candidates) -> list[float]:
    """The loss of the weighed probes at each factor that might calibrate them."""
    layout, coded = layout_of(client.plan), client.learner.task.coded(targets)
    if layout.labels == "numbers":
        return squared_losses(logits[:, 0], torch.from_numpy(coded), candidates.common.bias)
    return balanced_losses(logits, groups_of(coded, layout.classes), layout.findings)


def network_batches(client: Client, source: Source, rows: np.ndarray) -> Iterable[Tensor]:
    """Give the images as a bundle with probes shows them to its network: read large, and then shrunk."""
    steps = input_steps(client.plan)

    def read(*parts: np.ndarray) -> Iterator[Tensor]:
        for pixels in source.site.pictures.read_batches(parts, steps):
            yield resized(to_tensor(pixels, client.learner.device), client.plan.data.image_shape)

    if isinstance(bags := source.images, Bags):
        pooled = Attention.of(client.plan).pooled
        return BagBatches(bags[rows].members, lambda part: next(read(part)), pooled, BATCH)
    return read(*np.array_split(rows, -(-len(rows) // BATCH)))


def with_probes(client: Client, source: Source, rows: np.ndarray, network: np.ndarray | None) -> np.ndarray:
    """Return the logits of the probes that the request brings, averaged with any of the `network`."""
    probes = read_probes(client.terms[protocol.PROBES], Readout.of(client.plan), client.plan)
    logits = torch.cat([probes.logits(features) for _, features in features_of(client, source, rows)])
    if network is not None:
        logits = averaged(torch.from_numpy(network), logits, probes, client.learner.task)
    return logits.numpy()
