"""The keys under `privacy.`. They are part of the plan, so a site's `approved_config` fixes them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fedwin.configs.typed import Keys, Number, Positive

# How a message that refuses a secure run ends.
OR_PLAIN = "set privacy.secure_aggregation=false, which shows the server each site's weights"


@dataclass
class PrivacyConfig(Keys):
    secure_aggregation: bool = False
    """Mask each site's weights and summaries, so that the server learns only sums. On for real nodes."""
    epsilon: Annotated[Number, Field(ge=0.05, le=1000)] | None = None
    """Train with differential privacy: the most that the whole run may cost each patient or image."""
    delta: Annotated[Number, Field(ge=1e-12, le=0.01)] = 1e-5
    """The chance that `epsilon` does not hold. Keep it well under one over a site's number of images."""
    clip: Positive = 1.0
    """With `epsilon`, each patient's or image's gradient is scaled down to this norm, and noise to match."""

    def conflicts(self) -> Iterator[str]:
        for key in ("delta", "clip"):
            if self.epsilon is None and getattr(self, key) != getattr(PrivacyConfig, key):
                yield f"privacy.{key} gives no privacy by itself; add privacy.epsilon"
