"""Generalization Adjustment (Zhang et al., 2023): sites that the average serves worst weigh more in it.

A site's gap is its validation loss with the averaged weights, less that with its own. This is the
variant in the authors' code: gaps are not centred, and the step is divided by three.
"""

from dataclasses import replace
from typing import Annotated

from pydantic import Field
from torch import nn

from fedwin.configs.schema import MethodConfig
from fedwin.federation.aggregators import Combination
from fedwin.federation.rounds import Extras, RuleState, ServerRound, SiteRound, State
from fedwin.methods.base import Method


class GeneralizationAdjustment(Method):
    """It measures the gaps, and weighs the sites by what `shares` makes of them."""

    dp_obstacle = "it sends each site's loss with its weights, without noise", "group_norm"

    def __init__(self, settings: MethodConfig, step: Annotated[float, Field(ge=0, le=1)] = 0.2) -> None:
        super().__init__(settings)
        self.step = step

    def contribute(self, model: nn.Module, site: SiteRound) -> Extras:
        return replace(super().contribute(model, site), validation_loss=site.validation_loss())

    def weigh(self, state: RuleState, server: ServerRound) -> dict[str, float]:
        last = dict.fromkeys(server.images, 1 / len(server.images)) | state.values.get("shares", {})
        return self.shares(last, state.values.get("gaps", {}), (server.number - 1) / server.config.rounds)

    def server_step(self, state: State, combined: Combination, server: ServerRound) -> State:
        state = super().server_step(state, combined, server)
        return replace(state, values=state.values | {"shares": combined.shares})

    def observe(self, state: State, own: dict[str, float], new: dict[str, float]) -> State:
        gaps = {site: loss - own[site] for site, loss in new.items() if site in own}
        return replace(state, values=state.values | {"gaps": gaps})

    def shares(self, last: dict[str, float], gaps: dict[str, float], progress: float) -> dict[str, float]:
        largest = max(map(abs, gaps.values()), default=0.0)
        if not largest:
            return last
        step = self.step * (1 - progress) / 3
        moved = {
            site: min(max(share + step * gaps.get(site, 0.0) / largest, 0), 1) for site, share in last.items()
        }
        total = sum(moved.values())
        return {site: share / total for site, share in moved.items()} if total else last


METHOD = GeneralizationAdjustment
PRINTED_NAME = "GA"
