"""The typed payloads between the server and a hospital: all that either can say to the other.

A message holds a JSON header and flat arrays, each a safetensors file: `weights`; `statistics` (banks
going out and summaries coming back, by site name); and `terms`, if the method has any.
"""

import hashlib
import json
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Annotated, Any, Generic, Literal, TypeVar

import safetensors.torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import Field, ValidationError
from safetensors import SafetensorError

from fedwin import __version__
from fedwin.configs.plan import LabelScale
from fedwin.federation.accounting import Spent, Unit
from fedwin.federation.aggregators import Terms
from fedwin.federation.concerns import SENTENCES, Concern
from fedwin.federation.secure.messages import Hex, Key, Masking, Offer, Payload
from fedwin.federation.tensors import Tensors, prefixed, under
from fedwin.probes.episodes import Episode
from fedwin.tasks import Decision, Scores, Tuning
from fedwin.tasks.evidence import Evidence, Name

DESCRIBE = "query.describe"  # -> DataReport. With a `Naming`, a step in comparing class names
CALIBRATE = "query.calibrate"  # -> Update, with summaries only
TRAIN = "train"  # -> Update, with weights and summaries
VALIDATE = "evaluate"  # -> Evaluation of the headline metric
TUNE = "evaluate.tune"  # -> Evaluation of candidate thresholds and temperatures
SCORE = "evaluate.score"  # -> Evaluation of every metric
KINDS = (DESCRIBE, CALIBRATE, TRAIN, VALIDATE, TUNE, SCORE)
BUNDLE = "query.bundle"  # -> Receipt. It ends a node's run. Any weights are tensors of the finished bundle

# With probes, these come after the rounds.
BACKBONE = "query.backbone"  # -> Holding. Any weights are the probes' frozen network, as one file
SUMS = "query.sums"  # -> Update, whose statistics are the probes' sums
EPISODE = "evaluate.episode"  # -> Evaluation of the probes that the other sites' sums give
PROBE_KINDS = (BACKBONE, SUMS, EPISODE)
FILE, TOTAL = "file", "total"  # the one tensor of a BACKBONE request, and the one of an EPISODE request
PROBES = "probes"  # the term in which TUNE and SCORE bring the solved probes

# Under secure aggregation these surround CALIBRATE, TRAIN and SUMS, which then give a MaskedUpdate.
KEYS = "query.keys"  # -> StepReply, with an offer
SHARES = "query.shares"  # -> StepReply, with the term SEALED
CONFIRM = "query.confirm"  # -> StepReply, with a signature
UNMASK = "query.unmask"  # -> StepReply, with the terms SEED_SHARES and KEY_SHARES
STEPS = (KEYS, SHARES, CONFIRM, UNMASK)
SEALED, SEED_SHARES, KEY_SHARES = "sealed_shares", "seed_shares", "key_shares"  # each by site

OVERVIEW = "query.overview"  # -> Overview. It comes outside any run: from a check, or before a study
ALL_KINDS = (*KINDS, BUNDLE, *PROBE_KINDS, *STEPS, OVERVIEW)

LONGEST_HEADER = 2**22  # characters
MOST_CLASSES = 10_000
MOST_TERMS = 16
MOST_PLANS = 500  # of a study
MOST_COLUMNS = 8  # by which a report is broken down
SPARE_BYTES = 8 * 2**20  # by which a reply may outgrow its request: a header and a summary
SPARE_MASKED = 64 * 2**20  # under secure aggregation, where each number of a statistic takes 20 bytes
Count = Annotated[int, Field(ge=0, le=10**9)]
Classes = Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=MOST_CLASSES)]

# Why a site refuses: a key of its policy, or settings or data that no policy allows. The set is closed,
# so that no free text leaves a hospital.
Rule = Literal[
    "settings",
    "changed_data",
    "classes",
    "roles",
    "summaries",
    "per_site_bank",
    "consents",
    "min_train_images",
    "methods",
    "plug_ins",
    "weights",
    "approved_config",
    "expires",
    "max_rounds",
    "max_epsilon",
    "max_delta",
    "privacy_record",
    "already_paid",
    "private_images",
    "overlapping_sums",
    "bad_model",
    "folder",
    "max_epochs",
    "max_batch_size",
    "max_image_size",
    "max_parameters",
    "require_secure_aggregation",
    "min_summed_sites",
    "masking",
    "repeated_round",
    "episodes",
    "update_range",
    "group_by",
]

# What a site may say is wrong with its data. This set is closed too.
Problem = Literal[
    "unshared_classes",
    "few_images",
    "unreadable",
    "one_class",
    "patient_in_two_splits",
    "copies",
    "copies_differ",
    "flat_images",
    "pixels",
    "table",
]


class Failure(IntEnum):
    """All that the server learns of an error at a site. The details stay in the site's log."""

    FAILED = 100
    REFUSED = 101  # the error's reason is a `Rule`
    OVERSIZED = 102  # these three are the server's own findings
    MALFORMED = 103
    LOST = 104
    MEMORY = 105  # from simulated sites only
    DISK_FULL = 106


class ProtocolError(ValueError):
    """A message is not what its kind requires."""


class Header(Payload):
    nonce: str = Field(max_length=64)  # a reply echoes its request's


class NamingKey(Payload):
    """A site's public key for comparing class names in one run. Under secure aggregation it is signed."""

    key: Key
    signature: Hex


class Naming(Payload):
    """Asks a site for the tags of its class names or, with `proofs`, for the names themselves."""

    keys: dict[str, NamingKey]
    certificates: dict[str, str]
    proofs: list[Hex] | None = None
    known: Classes = Field(default=[])  # the names that others have told, for a disagreeing site's console


class Delivery(Payload):
    """What a site is told of a finished run. It holds no other site's name or score."""

    weights_sha256: Key | None  # of the bundle's tensors, if the run has a common model
    has_probes: bool = False
    last_round: Count
    synthetic: bool
    concerns: list[Concern] = Field(default=[], max_length=len(SENTENCES))


class PlannedRun(Payload):
    """A site's part in one run that a study has yet to finish."""

    plan: Count  # its place among the study's
    run: str = Field(max_length=16)  # empty until it has begun
    unseen: bool
    rounds: Count  # those that are left
    summed: Count  # the sites in each of its secure sums, or 0 if it has none


class Study(Payload):
    plans: list[str] = Field(min_length=1, max_length=MOST_PLANS)  # each a `Plan.to_json()`
    runs: list[PlannedRun]
    folds: Count
    group_by: list[Name] = Field(max_length=MOST_COLUMNS)


class Request(Header):
    run: str = Field(pattern=r"^[0-9a-f]{16}$")
    round: Count
    plan: str = Field(max_length=2**20)  # `Plan.to_json()`
    unseen: bool = False  # the site takes no part in training: it scores all its images
    state_round: Count | None = None  # the site's last accepted round, from whose state it starts
    keep: list[Count] = Field(default=[], max_length=16)  # rounds whose states the server may yet ask for
    decision: Decision | None = None
    masking: Masking | None = None
    naming: Naming | None = None
    delivery: Delivery | None = None
    room: int = Field(default=0, ge=0)  # bytes that the reply needs beyond the usual, for the transport
    summed: list[str] = Field(default=[])  # for an episode: the sites whose sums are in the total
    shares: list[float] = Field(default=[])  # for an episode: the probes' weights, once they are known
    evidence: bool = False  # with SCORE: the server cannot read the site's per-image scores
    group_by: list[Name] = Field(default=[], max_length=MOST_COLUMNS)  # for that evidence
    study: Study | None = None  # with OVERVIEW: the site refuses unless it would see all of it through


class SiteFacts(Payload):
    classes: Classes  # empty until they may leave
    train_images: Count
    validation_images: Count
    synthetic: bool
    unit: Unit | None = None  # what a private run protects. `train_images` is a noisy count of those
    label_scale: LabelScale | None = None  # where labels are numbers, and the settings give no range


class DataReport(Header):
    version: str = Field(max_length=64)
    sites: dict[str, SiteFacts]
    key: NamingKey | None = None  # this and then `tags` come in place of the class names
    tags: dict[str, list[Hex]] = Field(default={})


class SiteOverview(Payload):
    """A count that is None is withheld."""

    synthetic: bool
    pairing: str = Field(pattern=r"^[0-9a-f]{32}$")  # it changes with the site's data, and with its secret
    images: Count | None = None
    patients: Count | None = None
    classes: dict[Name, Count | None] = Field(max_length=MOST_CLASSES)
    problems: list[Problem] = Field(max_length=100)


class Overview(Header):
    version: str = Field(max_length=64)
    site: SiteOverview | None = None
    key: NamingKey | None = None  # this and then `tags` come before it, as in a `DataReport`
    tags: dict[str, list[Hex]] = Field(default={})


class Update(Header):
    train_loss: float | None = None
    validation_loss: float | None = None  # of the site's own weights, if the method weighs sites by it


class Holding(Header):
    holds: bool  # whether the site has the probes' frozen weights


Part = Literal["trained", "frozen", "backbone"]  # of a bundle's tensors. The backbone is the probes'


class Receipt(Header):
    lacks: list[Part] = Field(default=[], max_length=3)  # nothing, once the site needs no more


class MaskedUpdate(Update):
    start: Key  # the digest of the weights that the site was given
    counters: dict[str, Annotated[int, Field(ge=0, le=2**62)]]  # batch norm's counts of steps


class StepReply(Header):
    offer: Offer | None = None
    signature: Hex | None = None
    summed: list[str] | None = None  # what it signed, for its own audit log


class SiteEvaluation(Payload):
    site: Scores | None = None
    unseen: Scores | None = None
    tuning: Tuning | None = None
    unknown_images: Count = 0  # of a class that no training site has: not scored
    own_weight: dict[str, float] = Field(default={})  # DCN's w by layer, averaged over images and channels
    spent: Spent | None = None  # of a private run, at a training site
    episode: Episode | None = None
    evidence: Evidence | None = None  # of the site's own view


class Evaluation(Header):
    sites: dict[str, SiteEvaluation]


H = TypeVar("H", bound=Header)


@dataclass(frozen=True)
class Packet(Generic[H]):
    header: H
    weights: Tensors = field(default_factory=dict)
    statistics: Tensors = field(default_factory=dict)
    terms: Terms = field(default_factory=dict)


def pack(tensors: Tensors) -> ArrayRecord:
    """Tensors as one flat array, which Flower moves far faster than many small ones."""
    if not tensors:
        return ArrayRecord()
    content = safetensors.torch.save(tensors)
    return ArrayRecord(
        {"flat": Array(dtype="uint8", shape=(len(content),), stype="safetensors", data=content)}
    )


def pack_terms(terms: Terms) -> ArrayRecord:
    return pack({key: tensor for name in terms for key, tensor in prefixed(name, terms[name]).items()})


def unpack(record: object) -> Tensors:
    if not isinstance(record, ArrayRecord) or set(record) - {"flat"}:
        raise ProtocolError("its tensors are not one flat array")
    try:
        return safetensors.torch.load(record["flat"].data) if record else {}
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise ProtocolError("its tensors cannot be read") from error


def encode(
    header: Header,
    weights: ArrayRecord | None = None,
    statistics: Tensors | None = None,
    terms: ArrayRecord | None = None,
) -> RecordDict:
    """`weights` and `terms` come packed, so that one round's requests can share them."""
    return RecordDict(
        {
            "header": ConfigRecord({"json": header.model_dump_json()}),
            "weights": ArrayRecord() if weights is None else weights,
            "statistics": pack(statistics or {}),
            **({"terms": terms} if terms else {}),
        }
    )


def measure(content: RecordDict) -> dict[str, Any]:
    """The size and SHA-256 of a well-formed message: its header and its arrays, end to end."""
    parts = [str(content["header"]["json"]).encode()]
    for key in ("weights", "statistics", "terms"):
        parts += [array.data for array in content.array_records.get(key, ArrayRecord()).values()]
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return {"bytes": sum(map(len, parts)), "sha256": digest.hexdigest()}


def reply_room(request: RecordDict) -> int:
    """The most bytes that a reply can need, to a request that `encode` made."""
    header = json.loads(str(request.config_records.get("header", ConfigRecord()).get("json", "{}")))
    sent = sum(len(array.data) for record in request.array_records.values() for array in record.values())
    return sent + header.get("room", 0) + (SPARE_MASKED if header.get("masking") else SPARE_BYTES)


def decode(content: RecordDict, kind: type[H]) -> Packet[H]:
    if set(content) - {"terms"} != {"header", "weights", "statistics"}:
        raise ProtocolError("it does not hold a header, weights and statistics")
    text = content["header"].get("json")
    if not isinstance(text, str):
        raise ProtocolError("it has no header")
    if len(text) > LONGEST_HEADER:
        raise ProtocolError("its header is too long")
    try:
        header = kind.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        raise ProtocolError(
            f"its header's {'.'.join(map(str, first['loc']))!r:.80}: {first['msg']}"
        ) from error
    flat = unpack(content.get("terms", ArrayRecord()))
    names = {key.partition("/")[0] for key in flat}
    if len(names) > MOST_TERMS:
        raise ProtocolError("it holds too many terms")
    terms = {name: under(name, flat) for name in sorted(names)}
    return Packet(header, unpack(content["weights"]), unpack(content["statistics"]), terms)


def compatible(version: str) -> bool:
    """A server and its nodes must agree on the first two numbers."""
    return version.split(".")[:2] == __version__.split(".")[:2]
