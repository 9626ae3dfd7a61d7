"""A hospital inside a user's own `ClientApp`, with their own `Dataset`. It passes through the same gate."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from torch import nn
from torch.utils.data import Dataset

from fedwin import plugins
from fedwin.clients.app import add_routes
from fedwin.clients.folder import SiteFolder, open_folder
from fedwin.clients.gate import decline, respond
from fedwin.clients.policy import POLICY, Policy, read_policy
from fedwin.clients.setup import Setup
from fedwin.clients.sources import Loader, Source
from fedwin.configs.plan import Plan
from fedwin.data.datasets import DatasetSite
from fedwin.federation.secure.cohort import SITE_KEY
from fedwin.methods import Method
from fedwin.probes.model import input_steps


@dataclass
class Hospital:
    """`model` and `method` are the code that this site agrees to run, if the server's are not built in."""

    name: str
    dataset: Dataset[Any]
    _: KW_ONLY
    classes: Sequence[str] | None = None  # the names of numbered labels; by default `dataset.classes`
    model: Callable[..., nn.Module] | None = None
    method: type[Method] | None = None
    folder: str | Path | None = None  # for its state and audit log; a private run needs it
    policy: dict[str, Any] | None = None  # keys of policy.yaml; unset, a policy.yaml in `folder` holds
    device: str = "auto"
    threads: int = 1

    def __post_init__(self) -> None:
        self._loaded: dict[tuple[str, str], Source] = {}

    def answer(self, message: Message, context: Context) -> Message:
        code = {"model": self.model, "method": self.method}
        targets = {kind: plugins.target_of(kind, value) for kind, value in code.items() if value}
        folder = None if self.folder is None else str(self.folder)
        setup = Setup(self.name, folder, device=self.device, threads=self.threads, targets=targets)
        context = replace(context, node_config=setup.node_config())
        policy = Policy(plug_ins=[*targets.values()]).changed(self.policy or {}, "Invalid policy")
        try:
            store = open_folder(context)
            if self.policy is not None or store.read(POLICY) is None:
                if "require_secure_aggregation" not in (self.policy or {}):
                    policy = replace(policy, require_secure_aggregation=_is_a_demanding_kit(store))
                store.write(POLICY, policy.to_yaml().encode())
        except Exception as error:  # its text would go to the server
            return decline(message, context, error)
        return respond(message, context, self._sources)

    def _sources(self, setup: Setup, plan: Plan, run: str, load: Loader) -> list[Source]:
        key, data = (run, plan.digest()), plan.site_data(setup.data)
        if key not in self._loaded:
            classes = getattr(self.dataset, "classes", None) if self.classes is None else self.classes
            further = [input_steps(plan)] if plan.probe.enabled else []
            site = DatasetSite(self.name, self.dataset, classes, data, further)
            self._loaded = {key: load(site, data, plan.seed)}
        return [self._loaded[key]]


def _is_a_demanding_kit(store: SiteFolder) -> bool:
    """Tell whether the folder is a kit whose hospital has not allowed plain runs."""
    if store.read(SITE_KEY) is None:
        return False
    return (stored := store.read(POLICY)) is None or read_policy(stored).require_secure_aggregation


def add_hospital(app: ClientApp, hospital: Callable[[Context], Hospital]) -> None:
    """Make `app` answer fedwin's messages. `hospital` is called once for each node in a process."""
    opened: dict[tuple[int, int], Hospital] = {}

    def answer(message: Message, context: Context) -> Message:
        if (node := (context.run_id, context.node_id)) not in opened:
            try:
                opened[node] = hospital(context)
            except Exception as error:  # its text would go to the server
                return decline(message, context, error)
        return opened[node].answer(message, context)

    add_routes(app, answer)
