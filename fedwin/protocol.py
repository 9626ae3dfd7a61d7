"""The typed payloads between the server and a hospital: all that either can say to the other.

A message holds a JSON header and at most two flat arrays, each a safetensors file: `weights`, and
`statistics` (banks going out and summaries coming back, by site name).
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Generic, TypeVar

import safetensors.torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from safetensors import SafetensorError

from fedwin.results.tensors import Tensors
from fedwin.tasks import Decision, Scores, Tuning

DESCRIBE = "query.describe"  # -> Description
CALIBRATE = "query.calibrate"  # -> Update, with summaries only
TRAIN = "train"  # -> Update, with weights and summaries
VALIDATE = "evaluate"  # -> Evaluation of the headline metric
TUNE = "evaluate.tune"  # -> Evaluation of candidate thresholds and temperatures
SCORE = "evaluate.score"  # -> Evaluation of every metric


class Failure(IntEnum):
    """All that the server learns of an error at a site. The details stay in the site's log."""

    FAILED = 100
    REFUSED = 101


class ProtocolError(ValueError):
    """A message is not what its kind requires."""


class Payload(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class Header(Payload):
    nonce: str = Field(max_length=64)  # a reply echoes its request's


class Request(Header):
    run: str = Field(pattern=r"^[0-9a-f]{16}$")
    round: int = Field(ge=0)
    plan: str  # `Plan.to_json()`
    unseen: bool = False  # the site takes no part in training: it scores all its images
    state_round: int | None = None  # the site's last accepted round, from whose state it starts
    keep: list[int] = []  # the rounds whose states the server may still ask for
    decision: Decision | None = None


class SiteFacts(Payload):
    classes: list[str]
    train_images: int = Field(ge=0)
    validation_images: int = Field(ge=0)
    synthetic: bool


class Description(Header):
    version: str = Field(max_length=64)
    sites: dict[str, SiteFacts]


class Update(Header):
    train_loss: float | None = None
    validation_loss: float | None = None  # of the site's own weights, if the method weighs sites by it


class SiteEvaluation(Payload):
    site: Scores | None = None
    unseen: Scores | None = None
    tuning: Tuning | None = None
    unknown_images: int = Field(default=0, ge=0)  # of a class that no training site has: not scored
    own_weight: dict[str, float] = {}  # DCN's w by layer, averaged over images and channels


class Evaluation(Header):
    sites: dict[str, SiteEvaluation]


H = TypeVar("H", bound=Header)


@dataclass(frozen=True)
class Packet(Generic[H]):
    header: H
    weights: Tensors = field(default_factory=dict)
    statistics: Tensors = field(default_factory=dict)


def pack(tensors: Tensors) -> ArrayRecord:
    """Tensors as one flat array, which Flower moves far faster than many small ones."""
    if not tensors:
        return ArrayRecord()
    content = safetensors.torch.save(tensors)
    return ArrayRecord(
        {"flat": Array(dtype="uint8", shape=(len(content),), stype="safetensors", data=content)}
    )


def unpack(record: object) -> Tensors:
    if not isinstance(record, ArrayRecord) or set(record) - {"flat"}:
        raise ProtocolError("its tensors are not one flat array")
    try:
        return safetensors.torch.load(record["flat"].data) if record else {}
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise ProtocolError("its tensors cannot be read") from error


def encode(
    header: Header, weights: ArrayRecord | None = None, statistics: Tensors | None = None
) -> RecordDict:
    """`weights` come packed, so that one round's requests can share them."""
    return RecordDict(
        {
            "header": ConfigRecord({"json": header.model_dump_json()}),
            "weights": ArrayRecord() if weights is None else weights,
            "statistics": pack(statistics or {}),
        }
    )


def decode(content: RecordDict, kind: type[H]) -> Packet[H]:
    if set(content) != {"header", "weights", "statistics"}:
        raise ProtocolError("it does not hold a header, weights and statistics")
    text = content["header"].get("json")
    if not isinstance(text, str):
        raise ProtocolError("it has no header")
    try:
        header = kind.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        raise ProtocolError(
            f"its header's {'.'.join(map(str, first['loc']))!r:.80}: {first['msg']}"
        ) from error
    return Packet(header, unpack(content["weights"]), unpack(content["statistics"]))
