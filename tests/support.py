"""Helpers that several folders of tests share."""

import dataclasses
import time

import numpy as np
import pytest
import torch
from flwr.app import Message, Metadata
from flwr.app.message import make_message
from flwr.common.constant import SUPERLINK_NODE_ID
from PIL import Image
from safetensors.torch import load_file

from fedwin.federation import protocol
from fedwin.runtime.pool import Pool

# The costlier loops over every method leave these to shorter tests of their own.
COMPARISONS = ["bin", "cnsn", "fact", "fedsr", "harmofl", "lcn", "rbn", "rsc", "sn", "snr"]
REPLY_KINDS = {
    protocol.DESCRIBE: protocol.DataReport,
    protocol.CALIBRATE: protocol.Update,
    protocol.TRAIN: protocol.Update,
    protocol.BACKBONE: protocol.Holding,
    protocol.SUMS: protocol.Update,
    protocol.BUNDLE: protocol.Receipt,
}


def slow_but(names, *quick):
    """Parameters of which `make test` runs only `quick`."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def local_message(content, kind):
    """A request that travels nowhere, and so needs no `TaskIdentity`."""
    return make_message(Metadata(0, "local", SUPERLINK_NODE_ID, 0, "", "", time.time(), 86400, kind), content)


def weights_of(folder):
    return load_file(folder.bundle / "weights.safetensors")


def identical(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def write_sites(root, sites, seed=0):
    """`sites` is {site: {class: count}}. A class's images are noise of their own brightness."""
    rng = np.random.default_rng(seed)
    for site, classes in sites.items():
        for label, count in classes.items():
            (root / site / label).mkdir(parents=True)
            for index in range(count):
                pixels = rng.integers(0, 120, (32, 32, 3)) + sum(label.encode()) % 7 * 20
                Image.fromarray(pixels.astype(np.uint8)).save(root / site / label / f"scan{index}.png")
    return root


@dataclasses.dataclass
class Exchanged:
    client: str
    kind: str
    request: protocol.Packet
    reply: protocol.Packet


def tap(monkeypatch, change=None):
    """Record every request and reply of in-process runs. `change(exchanged)` may return another reply."""
    from fedwin.clients.setup import Setup
    from fedwin.runtime import grid

    seen, app = [], grid.client_app

    def tapped(message, context):
        reply, kind = app(message, context), message.metadata.message_type
        if reply.has_error():
            return reply
        request = protocol.decode(message.content, protocol.Request)
        masked = protocol.StepReply if kind in protocol.STEPS else protocol.MaskedUpdate
        plain = REPLY_KINDS.get(kind, protocol.Evaluation)
        packet = protocol.decode(reply.content, masked if request.header.masking else plain)
        seen.append(Exchanged(Setup.of(context).name, kind, request, packet))
        if change and (other := change(seen[-1])):
            content = protocol.encode(
                other.header, protocol.pack(other.weights), other.statistics, protocol.pack_terms(other.terms)
            )
            return Message(content, reply_to=message)
        return reply

    monkeypatch.setattr(grid, "client_app", tapped)
    return seen


def shuffle_arrivals(monkeypatch, seed):
    """Make in-process clients work, and reply, in a random order."""
    rng, submit = np.random.default_rng(seed), Pool.submit
    monkeypatch.setattr(
        Pool, "submit", lambda pool, job: submit(pool, dataclasses.replace(job, size=rng.integers(1000)))
    )
