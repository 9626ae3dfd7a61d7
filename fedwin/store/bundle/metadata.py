"""`bundle.json`: what it holds, and checking one that came from elsewhere."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from fedwin.errors import UserError, raise_problems
from fedwin.files import check_format, read_small
from fedwin.tasks import Decision

FORMAT = 2  # 1 has no probes, and is still written for a bundle without them
REMEDY = "Copy the bundle again"
EPISODES_NOTE = (
    "Each training hospital scored the probes that the others' sums gave, as an unseen hospital would. The "
    "spread of these scores shows what to expect at a new one. They also set the probes' weights, which "
    "flatters them a little, and they leave out any trained network."
)

_SEALED = {"classes", "positive_class", "architecture", "preprocessing", "weights_sha256"}


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)


class SiteRecord(_Stored):
    role: Literal["train", "unseen"]
    train_images: int = 0
    images: int  # those that were scored
    score: float | None  # of the bundle, so in the unseen view
    site_view_score: float | None = None
    epsilon: float | None = None  # what a private run cost each `unit` of its training data
    unit: Literal["image", "patient"] = "image"
    rounds_trained: int | None = None  # up to the round that was kept


class Training(_Stored):
    """How the bundle was made and how it scored, for its card."""

    round: int
    synthetic: bool
    sites: dict[str, SiteRecord]
    last_round: int | None = None
    concerns: list[str] = []
    grouped_by: str | None = None  # the column by which the run's report breaks the scores down


class ProbeRecord(_Stored):
    weight: float
    score: float | None  # its mean over the episodes


class EpisodeRecord(_Stored):
    """The weighed probes' score at one training site. See `probes.episodes.Episode`."""

    images: int
    left_out: bool
    score: float | None

    @property
    def how(self) -> str:
        return "without it" if self.left_out else "with it, and scored on its validation images"


class ProbesRecord(_Stored):
    """What the episodes found: by probe, and by training site."""

    probes: dict[str, ProbeRecord]
    episodes: dict[str, EpisodeRecord]
    network_share: float | None  # the trained network's weight beside the probes, if there is one


class Refit(_Stored):
    """Where the thresholds and the calibration were fitted again, and their cross-validated metrics."""

    site: str
    images: int
    original: str  # the hash of the model that was refitted
    sensitivity: float | None  # that the thresholds aim for; None for the best balanced accuracy
    metrics: dict[str, float | None]


class Measured(_Stored):
    """A score with its 95% interval. None is undefined."""

    value: float | None
    low: float | None
    high: float | None


class Adaptation(_Stored):
    """What `fedwin.adapt` found on one hospital's labelled images, and what it changed."""

    site: str
    images: int
    patients: int | None  # if they were named
    original: str  # the hash of the model that was adapted
    changes: dict[str, float]  # how far the "probes" and the "network" moved. Empty if the old model was kept
    lacking: list[str]  # the classes or findings of which there were too few images
    before: dict[str, Measured]  # by metric
    after: dict[str, Measured]  # cross-validated


class BundleMetadata(_Stored):
    format: int
    classes: list[str] = Field(min_length=1)
    positive_class: str | None
    architecture: dict[str, Any]
    preprocessing: dict[str, Any]
    decision: Decision
    weights_sha256: str
    settings_sha256: str
    versions: dict[str, str]
    training: Training | None = None
    refit: Refit | None = None
    probes: ProbesRecord | None = None
    adaptations: list[Adaptation] = []  # the earliest first

    @property
    def adapted_to(self) -> list[str]:
        """The hospitals whose labelled images have moved the weights since the run."""
        return [each.site for each in self.adaptations if each.changes]

    @property
    def learnt_from(self) -> set[str]:
        sites = self.training.sites if self.training else {}
        return {*self.adapted_to, *(name for name, site in sites.items() if site.role == "train")}

    @property
    def has_probes(self) -> bool:
        return self.format > 1

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: list[str]) -> list[str]:
        if len(set(classes)) < len(classes):
            raise ValueError("a class is listed twice")
        return classes

    def checksum(self) -> str:
        """Of all that gives the weights their meaning. It shows damage; it is not a signature."""
        return _hash(self.model_dump(mode="json", include=_SEALED))

    def sealed(self) -> "BundleMetadata":
        return self.model_copy(update={"settings_sha256": self.checksum()})

    def model_hash(self, *more: str) -> str:
        """It changes with anything that changes a prediction: weights, preprocessing or decision."""
        return _hash([self.checksum(), self.model_dump(mode="json")["decision"], *more])[:16]


def read_description(path: Path) -> BundleMetadata:
    try:
        text = read_small(path).decode("utf-8-sig")
        values = json.loads(text)
    except OSError as error:
        inner = path.parent / "model"
        hint = f"Use bundle={inner}" if (inner / path.name).is_file() else "Give the folder `model` of a run"
        raise UserError(f"{path.parent} is not a bundle: {path}: {error.strerror}. {hint}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: it is not JSON. {REMEDY}.") from error
    check_format(values.get("format") if isinstance(values, dict) else None, FORMAT, path)
    try:
        description = BundleMetadata.model_validate_json(text)
    except ValidationError as error:
        problems = [f"{'.'.join(map(str, each['loc'])):.80}: {each['msg']}" for each in error.errors()]
    else:
        problems = _decision_problems(values["decision"], description.classes)
    raise_problems(f"{path} is damaged ({REMEDY.lower()})", problems)
    return description


def _decision_problems(stored: dict[str, Any], classes: list[str]) -> list[str]:
    """A missing value must not quietly become the default."""
    problems = [f"decision.{key}: Field required" for key in vars(Decision()) if key not in stored]
    for key in ("thresholds", "offsets"):
        problems += [
            f"decision.{key}: {name!r:.80} is not a class"
            for name in stored.get(key, {})
            if name not in classes
        ]
    return problems


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
