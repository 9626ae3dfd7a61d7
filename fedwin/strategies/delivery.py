"""Bringing a finished run's model to its nodes, each of which then writes its own report."""

import logging
from typing import Any

from fedwin.federation import protocol
from fedwin.federation.protocol import Delivery, Part, Receipt, pack
from fedwin.federation.tensors import Tensors
from fedwin.store.bundle.files import BACKBONE, BANK, DESCRIPTION, read_tensors
from fedwin.store.bundle.metadata import read_description
from fedwin.store.run_folder import RunFolder
from fedwin.store.summary import concerns_by_site
from fedwin.strategies.attendance import revoked_sites
from fedwin.strategies.server import Server

logger = logging.getLogger(__name__)

STEPS = 3  # one to ask, one to send, and one more for a site whose frozen weights prove to be out of date


def recipients(folder: RunFolder, summary: dict[str, Any]) -> list[str]:
    """The sites to which a run's end is brought. Simulated ones share the bundle in the run's folder."""
    if folder.roster().simulated:
        return []
    return [
        name for name, site in summary["sites"].items() if site["role"] == "train" or folder.bundle.exists()
    ]


def deliver(server: Server, folder: RunFolder) -> None:
    """Send each `undelivered` node the tensors that it lacks. One that is away stays on that list."""
    awaited = sorted(set(folder.undelivered()) - revoked_sites(server.exchange.grid))
    if not awaited:
        folder.store_undelivered([])
        return
    summary, description, parts = folder.summary(), None, dict[Part, Tensors]()
    if folder.bundle.exists():
        description = read_description(folder.bundle / DESCRIPTION)
        weights, bank = read_tensors(folder.bundle, description)
        parts = _parts(server, weights | ({} if bank is None else {BANK: bank}))
    delivery = Delivery(
        weights_sha256=description.weights_sha256 if description else None,
        has_probes=bool(description and description.has_probes),
        last_round=server.state.latest.round,
        synthetic=summary["synthetic"],
    )
    decision = description.decision if description else None
    told = {
        name: {"delivery": delivery.model_copy(update={"concerns": concerns}), "decision": decision}
        for name, concerns in concerns_by_site(summary, folder).items()
    }

    lacking, causes = dict.fromkeys(awaited, frozenset[Part]()), dict[str, str]()
    for _ in range(STEPS):
        packed = {
            lacks: pack({name: tensor for part in lacks for name, tensor in parts.get(part, {}).items()})
            for lacks in set(lacking.values())
        }
        asked = {
            name: told[name] | {"unseen": name not in server.clients, "weights": packed[lacks]}
            for name, lacks in lacking.items()
        }
        found = server.exchange.ask(protocol.BUNDLE, server.state.best.round, asked, Receipt)
        causes |= {name: rejection.text for name, rejection in found.rejected.items()}
        receipts = {name: frozenset(reply.header.lacks) for name, reply in found.accepted.items()}
        lacking = {name: lacking[name] | lacks for name, lacks in receipts.items() if lacks}
    causes |= dict.fromkeys(lacking, "it cannot put the model together")

    folder.store_undelivered([*causes])
    if served := [name for name in awaited if name not in causes]:
        logger.info(f"The run has ended at {', '.join(served)}.")
    for name, cause in sorted(causes.items()):
        logger.warning(f"{name} has not received the model: {cause}. resume={folder.path} sends it.")


def _parts(server: Server, tensors: Tensors) -> dict[Part, Tensors]:
    """Sort a bundle's tensors by how a site may have come to hold them. The `held` ones never travel."""
    parts: dict[Part, Tensors] = {"trained": {}, "frozen": {}, "backbone": {}}
    for name, tensor in tensors.items():
        if name.startswith(BACKBONE):
            parts["backbone"][name] = tensor
        elif name not in server.roles.held:
            parts["frozen" if name in server.roles.frozen else "trained"][name] = tensor
    return parts
