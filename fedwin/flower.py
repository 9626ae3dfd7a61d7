"""The strategy and a site, for a Flower user's own `ServerApp` and `ClientApp`. See docs/flower.md."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result
from torch import nn

from fedwin import plugins
from fedwin.configs.compose import read_arguments, read_config
from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError, raise_problems
from fedwin.federation.tensors import Tensors
from fedwin.methods import Method
from fedwin.runtime.grid import SimulationGrid
from fedwin.runtime.grpc.flower import InMemoryGrid
from fedwin.runtime.grpc.vouching import require_kit
from fedwin.store.run_folder import Roster
from fedwin.strategies.attendance import Attendance, Census
from fedwin.strategies.exchange import Exchange
from fedwin.strategies.server import Server, first_state
from fedwin.trees import flatten
from fedwin.workflows.api import compose_keys
from fedwin.workflows.hospital import Hospital, add_hospital
from fedwin.workflows.ignored_keys import warn_of_ignored
from fedwin.workflows.run import check_model, check_probes, check_rounds, with_vouchers

__all__ = ["FedWin", "Hospital", "add_hospital"]

logger = logging.getLogger(__name__)


class FedWin(Server):
    """It waits for `sites` nodes, and trains on all that are then connected. The keys are `fedwin.run`'s.

    `model` may also be a function from the number of outputs to a network, and `method` a class.
    Unless a key says otherwise, real nodes are summed securely. That needs `kit`, the server's, and each
    hospital's own kit as its folder. Simulated nodes are summed securely if there is a `kit`.
    """

    def __init__(
        self,
        *arguments: str,
        sites: int = 2,
        model: Callable[..., nn.Module] | str | dict[str, Any] | None = None,
        method: type[Method] | str | dict[str, Any] | None = None,
        kit: str | Path | None = None,
        **keys: Any,
    ) -> None:
        for kind, value in (("model", model), ("method", method)):
            if callable(value):
                keys[f"{kind}._target_"] = plugins.target_of(kind, value)
            elif value is not None:
                keys[kind] = value
        self.config, self._sites, self._kit = compose_keys(arguments, keys), sites, kit
        self._has_chosen_mode = "privacy.secure_aggregation" in _given_keys(arguments, keys)
        if self.config.patience or self.config.track:
            raise UserError("patience and track need fedwin's own loop, not Flower's. Use fedwin.serve.")
        if self.config.trains_alone:
            raise UserError("method=local has no common model for Flower's loop to return. Use fedwin.serve.")
        warn_of_ignored([(self.config.method, self.config.method_keys)])

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int | None = None,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Agree on classes and calibrate, then run Flower's loop.

        `initial_arrays` is the `state_dict` of the network before the method converts it. The result and
        `evaluate_fn` get the converted one's, less its private tensors.
        """
        if train_config or evaluate_config:
            raise UserError("Sites take no train_config or evaluate_config. Give the keys to FedWin(...).")
        if num_rounds is not None and num_rounds < 1:
            raise UserError(f"num_rounds={num_rounds} must be at least 1.")
        config = replace(self.config, rounds=num_rounds or self.config.rounds, deadline=timeout)
        simulated = isinstance(grid, SimulationGrid | InMemoryGrid)
        if not self._has_chosen_mode and (self._kit or not simulated):
            config.privacy = replace(config.privacy, secure_aggregation=True)
        if config.privacy.secure_aggregation:
            raise_problems("Invalid configuration", config.aggregation.conflicts_with_masks())
            require_kit(self._kit)
        check_probes(config)
        self._meet_nodes(grid, config, dict(initial_arrays.to_torch_state_dict()) if initial_arrays else None)
        self.begin()
        plain = evaluate_fn and (lambda number, _: evaluate_fn(number, self._weights()))
        result = super().start(grid, self.arrays, self.last_round, timeout, evaluate_fn=plain)
        result.arrays = self._weights()
        return result

    def save_bundle(self, grid: Grid, folder: str | Path) -> dict[str, dict[str, Any]]:
        """After `start`: write the selected round's bundle, and give each site's scores."""
        self.exchange.grid = grid
        return self.release(Path(folder))["sites"]

    def _meet_nodes(self, grid: Grid, config: RunConfig, weights: Tensors | None) -> None:
        """Learn the nodes' names and classes, and become the server of those sites."""
        roster = Roster({}, [], simulated=False)
        exchange = Exchange(grid, roster.run_id, config.deadline)
        exchange.names = {
            node: f"node {node}" for node in _wait_for_nodes(grid, self._sites, config.deadline or 0)
        }
        reports = Census(exchange, config, roster).describe(exchange.names.values())
        # From here on, a node is called what its site calls itself.
        exchange.names = {node: next(iter(reports[name].sites)) for node, name in exchange.names.items()}
        called = sorted(exchange.names.values())
        raise_problems("Two nodes have one name", sorted({name for name in called if called.count(name) > 1}))
        check_rounds(config, len(called))
        roster = with_vouchers(config, replace(roster, clients={name: [name] for name in called}), self._kit)
        state = first_state(config, Census(exchange, config, roster).agree(reports), weights or config.model)
        check_model(config, state.classes)
        super().__init__(config, roster, state, exchange, Attendance())

    def _weights(self) -> ArrayRecord:
        return ArrayRecord(torch_state_dict=dict(self.state.latest.weights))


def _wait_for_nodes(grid: Grid, sites: int, timeout: float) -> list[int]:
    limit, said = time.monotonic() + timeout, None
    while len(nodes := list(grid.get_node_ids())) < sites:
        if time.monotonic() > limit:
            raise UserError(f"After timeout={timeout:g} seconds, {len(nodes)} of {sites} sites are here.")
        if said != len(nodes):
            said = len(nodes)
            logger.warning(f"Waiting up to {timeout:g} s for nodes: {said} of sites={sites} are here.")
        time.sleep(0.25)
    return nodes


def _given_keys(arguments: Sequence[str], keys: dict[str, Any]) -> set[str]:
    """The dotted keys that the user has set, directly or in the file `config`."""
    given = read_arguments(RunConfig, arguments) | keys
    file = read_config(RunConfig, Path(given["config"])) if given.get("config") else {}
    return {*flatten(given), *flatten(file)}
