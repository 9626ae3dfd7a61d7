"""The probes' frozen network at a site. A node fetches nothing: the server hands it the weights."""

import hashlib
import threading
from collections.abc import Callable
from functools import partial

import safetensors.torch

from fedwin.clients.admission import Refusal
from fedwin.clients.instruction import Instruction
from fedwin.configs.published import Published
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.protocol import Holding, Packet
from fedwin.federation.tensors import Tensors
from fedwin.models.running import pick_device
from fedwin.probes.backbone import Backbone, identity

FOLDER = "backbones"  # in the site's folder. It holds the latest alone, under its digest
_latest = threading.local()


def receive(ins: Instruction) -> Packet[Holding]:
    """Keep any weights that the request brings, and say whether the site has those of the run."""
    if (sent := ins.sent_weights.get(protocol.FILE)) is not None:
        content = sent.numpy().tobytes()
        if not _has_digest(ins, content):
            raise Refusal("weights", "the frozen weights that the server sent lack the settings' digest.")
        for earlier in ins.store.names(FOLDER):
            ins.store.delete(earlier)
        ins.store.write(_name(ins), content)
    return Packet(Holding(nonce=ins.request.nonce, holds=ins.setup.dry_run or _find(ins) is not None))


def backbone_weights(ins: Instruction) -> Tensors:
    """Under their published names."""
    if (read := _find(ins)) is None:
        raise UserError("The site lacks the probes' frozen weights. The server sends them when it resumes.")
    return safetensors.torch.load(read())


def open_backbone(ins: Instruction) -> Backbone:
    """On the site's device. It stays loaded for the next request, and for the other sites of a worker."""
    wanted = identity(ins.plan.probe), ins.setup.device
    if getattr(_latest, "key", None) != wanted:
        _latest.backbone = Backbone(ins.plan.probe, backbone_weights(ins)).to(pick_device(ins.setup.device))
        _latest.key = wanted
    return _latest.backbone


def _find(ins: Instruction) -> Callable[[], bytes] | None:
    """What reads the weights: from the site's folder, or from among those that its policy lists."""
    if (content := ins.store.read(_name(ins))) is not None and _has_digest(ins, content):
        return partial(bytes, content)
    for source in ins.policy.weights:
        try:
            published = Published(source, download=ins.policy.download_weights)
            if published.safetensors_sha256() == ins.plan.probe.weights_sha256:
                return published.safetensors
        except UserError:
            continue
    return None


def _has_digest(ins: Instruction, content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest() == ins.plan.probe.weights_sha256


def _name(ins: Instruction) -> str:
    return f"{FOLDER}/{ins.plan.probe.weights_sha256}.safetensors"
