"""The keys under `aggregation.`: how the server combines the sites' updates."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from fedwin.configs.privacy_schema import OR_PLAIN
from fedwin.configs.typed import Keys, Number, Positive


@dataclass
class AggregationConfig(Keys):
    rule: Literal["mean", "median", "trimmed_mean"] = "mean"
    """How each number is combined over sites. `median` and `trimmed_mean` give every site one vote."""
    trim: Annotated[Number, Field(gt=0, le=0.49)] = 0.2
    """For `trimmed_mean`: the share of the sites left out at each end, rounded down, and at least one."""
    max_norm: Positive | None = None
    """An update whose Euclidean norm over all parameters is larger is scaled down to this."""
    max_share: Annotated[Number, Field(gt=0, le=1)] | None = None
    """The most that one site may weigh in the mean. The rest goes to the others, in proportion."""

    def conflicts(self) -> Iterator[str]:
        if self.max_share is not None and self.rule != "mean":
            yield f"aggregation.max_share is for rule=mean: under rule={self.rule} all sites weigh the same"

    def conflicts_with_masks(self) -> Iterator[str]:
        hidden = "reads each site's update, which secure aggregation hides"
        if self.rule != "mean":
            yield f"aggregation.rule={self.rule} {hidden}; use aggregation.rule=mean, or {OR_PLAIN}"
        if self.max_norm is not None:
            yield f"aggregation.max_norm {hidden}; leave it unset, or {OR_PLAIN}"
