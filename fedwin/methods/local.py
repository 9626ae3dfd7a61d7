"""Each site alone: FedAvg's network and recipe, with nothing averaged. It shows what federation gains.

The server hands every site the same first weights, once. `clients/alone.py` and `strategies/alone.py` have
the rest.
"""

from dataclasses import replace

from torch import nn

from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.federation.rounds import Roles
from fedwin.methods.base import Method


class Local(Method):
    dp_obstacle = "no weights leave a site that trains alone, so noise would only weaken it", "group_norm"

    def check(self, config: RunConfig, sites: int) -> None:
        if config.pooled:
            raise UserError("method=local trains each site alone, so it cannot be pooled=true.")
        if config.evaluate_on:
            raise UserError(
                "method=local gives each site its own model, and evaluate_on needs a common one. "
                "Give fedwin evaluate the bundle in a site's folder."
            )

    def roles(self, model: nn.Module) -> Roles:
        """To the server every tensor is frozen. A site goes on from its own values of those that learn."""
        usual = super().roles(model)
        return replace(usual, shared=set(), frozen=usual.public, local=usual.shared)


METHOD = Local
PRINTED_NAME = "Local only"
