"""The settings that leave the server: in every request, and in the bundle."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from fedwin.configs.data_schema import LARGEST_LABEL, OWN_STEPS, SHARED_KEYS, DataConfig, TransformConfig
from fedwin.configs.schema import RunConfig, TrainingKeys
from fedwin.configs.typed import Number, Share, field_types, parse
from fedwin.errors import UserError, raise_problems
from fedwin.migrations import canonical_plan, upgrade_settings
from fedwin.trees import flatten

PLUG_IN_KINDS = ("model", "method")
# A site checks its data by its own `strict`. The one that is sent decides the model's preprocessing.
SENT_KEYS = (*SHARED_KEYS, *OWN_STEPS, "strict")
VALUE = "value"  # stands for the classes, where a label is a number


@dataclass
class Shares:
    """How sites weigh in a secure sum. Sums under several such rules could be solved for their terms."""

    equal: bool = False
    most: Share | None = None


@dataclass
class LabelScale:
    """Where labels that are numbers lie. The model learns a label less `mean`, over `deviation`."""

    mean: Annotated[Number, Field(ge=-LARGEST_LABEL, le=LARGEST_LABEL)] = 0.0
    deviation: Annotated[Number, Field(ge=1e-30, le=2 * LARGEST_LABEL)] = 1.0


@dataclass
class Plan(TrainingKeys):
    """The training keys and the agreed classes. As JSON it has no path or `_target_`."""

    classes: list[str] = field(default_factory=list)
    shares: Shares = field(default_factory=Shares)
    label_scale: LabelScale | None = None  # as the classes, it comes from the training sites

    @classmethod
    def of(cls, config: TrainingKeys, classes: list[str] | None = None) -> "Plan":
        keys = {key.name: getattr(config, key.name) for key in dataclasses.fields(TrainingKeys)}
        if isinstance(config, Plan):
            keys |= {"shares": config.shares, "label_scale": config.label_scale}
        elif isinstance(config, RunConfig) and config.privacy.secure_aggregation:
            keys["shares"] = Shares(config.weighting == "equal", config.aggregation.max_share)
        classes = [VALUE] if config.task == "regression" else classes
        return cls(**keys, classes=config.data.findings or config.data.classes or classes or [])

    @property
    def transform(self) -> TransformConfig:
        return self.data.augment.transform

    def to_dict(self) -> dict[str, Any]:
        """Return the keys that leave this machine. A plug-in goes by its name, and weights by their hash."""
        values = dataclasses.asdict(self)
        values["data"] = {key: values["data"][key] for key in SENT_KEYS}
        del values["model"]["pretrained"]
        values["probe"]["pretrained"] = None
        for kind in PLUG_IN_KINDS:
            values[kind]["name"] = values[kind].pop("_target_") or values[kind]["name"]
        values["data"]["augment"]["transform"] |= {"name": self.transform.label, "_target_": None}
        return canonical_plan(values)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), sort_keys=True)

    def digest(self) -> str:
        """What a site approves: the SHA-256 of every setting, less the classes or scale that sites bring."""
        settings = dataclasses.replace(self, classes=[], label_scale=None)
        return hashlib.sha256(settings.to_json().encode()).hexdigest()

    @classmethod
    def from_dict(cls, values: Any, source: str, targets: dict[str, str] | None = None) -> "Plan":
        """Check settings that came from `source`. Only `targets`, given on this machine, can name code."""
        if not isinstance(values, dict):
            raise UserError(f"The settings from {source} are not a mapping of keys.")
        raise_problems(f"Refused settings from {source}", _forbidden(values))
        known = {*values, *field_types(Plan)}  # some added keys are the server's alone
        whole = {key: value for key, value in upgrade_settings(values).items() if key in known}
        plan = parse(cls, whole, f"Refused settings from {source}")
        if plan.probe.enabled and not (plan.probe.image_size and plan.probe.weights_sha256):
            raise UserError(f"The settings from {source} lack probe.image_size or probe.weights_sha256.")
        for kind, target in (targets or {}).items():
            getattr(plan, kind)._target_ = target
        return plan

    def site_data(self, own: DataConfig) -> DataConfig:
        """A site's own data keys, with those that the federation fixes."""
        taken = [*SHARED_KEYS, *(key for key in OWN_STEPS if getattr(own, key) is None)]
        return dataclasses.replace(own, **{key: getattr(self.data, key) for key in taken})


def digest_of(digests: Iterable[str]) -> str:
    """Return what a site approves of a study: the SHA-256 of its plans' digests, sorted, one a line."""
    return hashlib.sha256("".join(f"{digest}\n" for digest in sorted(set(digests))).encode()).hexdigest()


def study_digest(plans: Iterable[Plan]) -> str:
    return digest_of(plan.digest() for plan in plans)


def targets_of(config: TrainingKeys) -> dict[str, str]:
    """Return the import paths of the user's own model and method."""
    return {kind: target for kind in PLUG_IN_KINDS if (target := getattr(config, kind)._target_)}


def training_targets(config: TrainingKeys) -> dict[str, str]:
    """Return `targets_of` with the transform's import path, which no bundle needs."""
    transform = config.data.augment.transform._target_
    return targets_of(config) | ({"transform": transform} if transform else {})


def _forbidden(values: dict[str, Any]) -> Iterator[str]:
    if '"_target_"' in json.dumps(values):
        yield "they hold a _target_, which would name code to run"
    for key, value in flatten(values).items():
        names_weights = key == "model.pretrained" or (key == "probe.pretrained" and value is not None)
        if names_weights or (key.startswith("data.") and key.split(".")[1] not in SENT_KEYS):
            yield f"{key} may only be set on this machine"
