"""Sites' private files for workers that share no disk with the driver."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from flwr.app import Context, Message

from fedwin.clients.audit import AUDIT
from fedwin.clients.folder import BUDGET, LEDGER, ContextFolder, SiteFolder
from fedwin.clients.setup import Setup
from fedwin.runtime.pool import Pool, Worker

_TURNS = {
    BUDGET: 1,
    LEDGER: 2,
    AUDIT: 3,
}  # a reply is on disk before its payment, and that before its witnesses


def without_folders(setups: list[Setup], device: str) -> list[Setup]:
    """Setups whose clients keep their files in `Context.state`."""
    return [dataclasses.replace(setup, folder=None, device=device) for setup in setups]


class CarryingPool(Pool):
    """A client's files travel in its `Context.state`, and its folder on the driver mirrors them."""

    def __init__(self, workers: list[Worker], sizes: Mapping[str, int], folders: Mapping[str, Path]) -> None:
        super().__init__(workers, sizes)
        self._folders = {client: SiteFolder(path) for client, path in folders.items()}
        self._on_disk: dict[str, dict[str, bytes]] = {}

    def submit(self, message: Message, context: Context) -> None:
        client = Setup.of(context).name
        if client not in self._on_disk:
            self._on_disk[client] = _files(self._folders[client])
            for name, content in self._on_disk[client].items():
                ContextFolder(context).write(name, content)
        super().submit(message, context)

    def keep(self, context: Context) -> None:
        """Deleting comes last, so that a crash in between loses no state that a checkpoint names."""
        client, now = Setup.of(context).name, _files(ContextFolder(context))
        folder, before = self._folders[client], self._on_disk[client]
        for name in sorted(now, key=lambda name: _TURNS.get(name, 0)):
            if before.get(name) != now[name]:
                folder.write(name, now[name])
        for name in before.keys() - now.keys():
            folder.delete(name)
        self._on_disk[client] = now


def _files(store: SiteFolder) -> dict[str, bytes]:
    return {name: store.read(name) or b"" for name in store.names("")}
