"""FedAdam (Reddi et al., 2021, Algorithm 2): the server takes an Adam step along the sites' mean change.

As in the paper there is no bias correction, and the second moment starts at tau squared. Batch norm's
running statistics are no parameters, and are averaged.
"""

from dataclasses import replace
from typing import Annotated

from pydantic import Field, PositiveFloat

from fedwin.configs.schema import MethodConfig
from fedwin.federation.aggregators import Combination
from fedwin.federation.rounds import ServerRound, State
from fedwin.methods.base import Method

Decay = Annotated[float, Field(ge=0, lt=1)]


class FedAdam(Method):
    def __init__(
        self,
        settings: MethodConfig,
        lr: PositiveFloat = 0.01,
        beta1: Decay = 0.9,
        beta2: Decay = 0.99,
        tau: PositiveFloat = 0.001,
    ) -> None:
        super().__init__(settings)
        self.lr, self.beta1, self.beta2, self.tau = lr, beta1, beta2, tau

    def server_step(self, state: State, combined: Combination, server: ServerRound) -> State:
        weights, moments = dict(combined.weights), dict(state.tensors)
        parameters = dict(server.model.named_parameters(remove_duplicate=False))
        for name in parameters.keys() & self.roles(server.model).shared:
            change = weights[name] - state.weights[name]
            m = self.beta1 * moments.get(f"m/{name}", 0) + (1 - self.beta1) * change
            v = self.beta2 * moments.get(f"v/{name}", self.tau**2) + (1 - self.beta2) * change**2
            weights[name] = state.weights[name] + self.lr * m / (v.sqrt() + self.tau)
            moments |= {f"m/{name}": m, f"v/{name}": v}
        return super().server_step(
            replace(state, tensors=moments), replace(combined, weights=weights), server
        )


METHOD = FedAdam
PRINTED_NAME = "FedAdam"
