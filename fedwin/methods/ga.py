"""Generalization Adjustment (Zhang et al., 2023): sites that the average serves worst weigh more in it.

A site's gap is its validation loss with the averaged weights, less that with its own. This is the
variant in the authors' code: gaps are not centred, and the step is divided by three.
"""

from fedwin.configs.schema import MethodConfig
from fedwin.methods.base import Method, number


class GeneralizationAdjustment(Method):
    weighs_by_gap = True

    def __init__(self, settings: MethodConfig, step: float = 0.2) -> None:
        super().__init__(settings)
        self.step = number("step", step, 0, 1)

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
