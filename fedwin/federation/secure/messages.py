"""What the server and the sites tell each other to make one sum."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

FEWEST_SITES = 2  # the server learns neither term, though each site can take its own from the sum
SAFE_SITES = 3  # from so many on, no site learns another's term either
MOST_SITES = 1000

Key = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Hex = Annotated[str, Field(pattern=r"^([0-9a-f]{2})*$", max_length=512)]
Sites = Annotated[int, Field(ge=FEWEST_SITES, le=MOST_SITES)]


class Payload(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class Rules(Payload):
    """Of one attempt. Shares follow from signed counts and from these, which must be the plan's."""

    attempt: Key
    threshold: Sites
    equal_shares: bool
    max_share: Annotated[float, Field(gt=0, le=1)] | None
    subject: Literal["round", "probes"] = "round"  # what is summed: the round's terms, or the probes' sums


class Offer(Payload):
    """A site's entry into one attempt."""

    name: str = Field(max_length=1000)
    images: int = Field(ge=1, le=10**9)
    summary: bool  # whether it has one to add
    least: Sites  # its policy's `min_summed_sites`
    mask_key: Key
    seal_key: Key
    signature: Hex = ""


class Masking(Payload):
    """The part of a request that belongs to secure aggregation. Each step fills the fields that it needs."""

    rules: Rules
    offers: list[Offer] = Field(default=[], max_length=MOST_SITES)
    certificates: dict[str, str] = {}
    sealed: dict[str, Hex] = {}  # the shares for this site, by sender
    states: dict[str, int] = {}  # every site's `state_round`
    summed: list[str] = Field(default=[], max_length=MOST_SITES)
    signatures: dict[str, Hex] = {}


class Breach(ValueError):
    """A request that a site must not answer: it is out of turn, or its signatures or lists do not hold."""


class TooFew(Breach):
    """A sum would have fewer terms than the sites demand."""
