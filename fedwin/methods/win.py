"""Window Normalization in place of batch norm; instance norm when predicting."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fedwin.federation.aggregators import Combination
from fedwin.federation.rounds import ServerRound, State
from fedwin.methods.base import Method
from fedwin.nn import WindowNorm2d, gated_layers

OPENING_ROUNDS = 2


class GateRule(Method):
    """The server opens the gates of inserted layers, which start shut, over the first rounds.

    The task loss alone would not: it sees only the training sites, and the head soon fits the shut network.
    """

    def replace_norms(
        self, network: nn.Module, image_size: int, build: Callable[[Any, int], nn.Module]
    ) -> nn.Module:
        model = super().replace_norms(network, image_size, build)
        for layer in gated_layers(model).values():
            layer.speed = self.settings.gate.speed
        return model

    def server_step(self, state: State, combined: Combination, server: ServerRound) -> State:
        state = super().server_step(state, combined, server)
        steps = min(server.number, OPENING_ROUNDS, server.config.rounds - 1)  # training must follow each
        opening = self.settings.gate.open * steps / OPENING_ROUNDS
        opened = {f"{name}.opening": torch.tensor([opening]) for name in gated_layers(server.model)}
        return replace(state, weights=state.weights | opened)


class Win(GateRule):
    reads: tuple[str, ...] = ("keep_last", "stages", "window", "gate", "affine")

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        return self.replace_norms(
            network,
            image_size,
            lambda bn, stage: WindowNorm2d(
                bn.num_features, window=self.window, eps=bn.eps, affine=self.settings.affine
            ),
        )


METHOD = Win
PRINTED_NAME = "WIN"
