"""What a client is told on its own machine. None of it comes from the server."""

import dataclasses
import functools
import json
from dataclasses import dataclass, field

from flwr.app import Context

from fedwin.configs.data_schema import DataConfig
from fedwin.configs.typed import parse
from fedwin.errors import UserError
from fedwin.trees import nested

_STOCK_KEYS = ("name", "folder", "data", "device", "threads")  # any others are for the node's other apps


@dataclass
class Simulated:
    """How to find a simulated client's sites among all the sites of `data`."""

    sites: list[str] = field(default_factory=list)
    num_clients: int | None = None
    held_out: list[str] = field(default_factory=list)


@dataclass
class Setup:
    name: str = ""
    folder: str | None = None  # for the client's private files; unset, they travel in `Context.state`
    data: DataConfig = field(default_factory=DataConfig)
    simulated: Simulated | None = None
    device: str = "auto"
    threads: int = 1
    targets: dict[str, str] = field(default_factory=dict)  # plug-ins by import path
    dry_run: bool = False  # there is no server to hand over the probes' frozen weights

    def node_config(self) -> dict[str, bool | int | float | str]:
        return {"setup": json.dumps(dataclasses.asdict(self))}

    @staticmethod
    def of(context: Context) -> "Setup":
        """From `node_config`, which on a stock SuperNode holds dotted keys: name, folder, data.path, ..."""
        if "setup" in context.node_config:
            return _parse(str(context.node_config["setup"]))
        tree = {key: value for key, value in nested(context.node_config).items() if key in _STOCK_KEYS}
        if not {"name", "folder"} <= tree.keys():
            raise UserError("--node-config needs the site's name and its folder, which holds policy.yaml.")
        return _parse(json.dumps(tree))


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> Setup:
    return parse(Setup, json.loads(text))
