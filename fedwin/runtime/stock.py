"""The app as a stock Flower federation starts it, with `flwr run`. Flower wants each app assigned here."""

from pathlib import Path

import tomli_w

from fedwin import __version__
from fedwin.clients import app as clients
from fedwin.files import write_atomically
from fedwin.strategies import rounds as strategies

server_app = strategies.app
client_app = clients.app


def write_flower_app(folder: Path, run_config: dict[str, bool | int | float | str]) -> Path:
    """An app with no code of its own: it names the apps of the fedwin that each machine has installed."""
    components = {"serverapp": f"{__name__}:server_app", "clientapp": f"{__name__}:client_app"}
    project = {
        "project": {"name": "fedwin-run", "version": __version__},
        "tool": {"flwr": {"app": {"publisher": "fedwin", "components": components, "config": run_config}}},
    }
    write_atomically(folder / "pyproject.toml", tomli_w.dumps(project))
    return folder
