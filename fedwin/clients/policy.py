"""A site's `policy.yaml`: what it agrees to. The gate reads it again for every message."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date
from typing import Annotated, Any, Literal

from pydantic import Field

from fedwin.configs.hub import Published
from fedwin.configs.schema import ModelConfig
from fedwin.configs.typed import Count, Keys, Positive, Whole, parse
from fedwin.errors import UserError
from fedwin.federation.secure.messages import FEWEST_SITES, MOST_SITES, SAFE_SITES
from fedwin.files import check_format
from fedwin.trees import load_yaml

FORMAT = 1
POLICY = "policy.yaml"
Role = Literal["train", "evaluate", "predict"]

_EXPLANATIONS = {
    "roles": "train: learn from this site's images. evaluate: as an unseen site, score the final model\n"
    "on all its images. predict: keep the final model.",
    "summaries": "Whether statistics of this site's features may go to the server: each channel's\n"
    "summary, the probes' sums, and the spread of their distances.",
    "per_site_bank": "Consent to bank=per_site, which shows this site's statistics, scale and shift to\n"
    "every other hospital, and puts them in the model.",
    "consents": "What a method may send besides weights and summaries. scaffold needs [control_variates],\n"
    "and harmofl [mean_spectrum]. expose_private_images lets a run read, without noise, images that\n"
    "have trained with differential privacy. overlapping_sums allows a study with several folds, whose\n"
    "secure sums can be solved for this site's own first update and statistics.",
    "require_secure_aggregation": "Train only in runs whose server gets weights and summaries as sums.\n"
    "With false, a server may choose to read this site's own.",
    "min_summed_sites": "Under secure aggregation, the fewest sites in a sum that holds this site's terms.\n"
    "Of two, each can work out the other's terms, though the server cannot.",
    "min_images": "No summary, score or loss is sent that rests on fewer images.",
    "min_train_images": "The site does not train on fewer images.",
    "min_class_images": "The images of a smaller class are left out of this site's sums for the probes.",
    "report_counts": "Whether the counts of classes and patients, the kinds of problem in the data, and the\n"
    "aggregates behind a report's intervals, curves and tables may go to the server.",
    "group_by": "The columns of the manifest, such as [sex], by which a report may break scores down.\n"
    "A value that min_images patients have leaves with its score.",
    "methods": "The methods allowed, such as [fedwin_plus]. null allows any built-in one.",
    "plug_ins": "The installed plug-in models, methods and transforms that a server may name.",
    "weights": "The pretrained weights that this site loads for model.tune=lora or head: folders, files,\n"
    "or names such as hf-hub:facebook/dinov2-small. A run gets the one that has its SHA-256.",
    "download_weights": "Whether a name in weights may be fetched from huggingface.co, if it is not cached.",
    "approved_config": "The SHA-256 of the only run or study allowed, as dry_run=true prints it.",
    "expires": "The last day (UTC) on which the site answers, as YYYY-MM-DD.",
    "max_rounds": "The most updates of the weights that may ever leave, over all runs.",
    "max_epsilon": "With a number, the site trains only with differential privacy, and all its runs\n"
    "together may cost this epsilon. privacy.json holds what each has spent.",
    "max_delta": "With max_epsilon, the delta of all runs together, and the most that one may have.",
    "max_epochs": "Limits on the work that a server may ask for. null lifts one.",
}


@dataclass(frozen=True)
class Policy(Keys):
    roles: list[Role] = field(default_factory=lambda: ["train", "evaluate", "predict"])
    summaries: bool = True
    per_site_bank: bool = False
    consents: list[str] = field(default_factory=list)
    require_secure_aggregation: bool = False  # where a file does not say. A new kit's says true
    min_summed_sites: Annotated[Whole, Field(ge=FEWEST_SITES, le=MOST_SITES)] = FEWEST_SITES
    min_images: Count = 10
    min_train_images: Count = 10
    min_class_images: Count = 3
    report_counts: bool = True
    group_by: list[str] = field(default_factory=list)
    methods: list[str] | None = None
    plug_ins: list[str] = field(default_factory=list)
    approved_config: str | None = None
    expires: str | None = None
    max_rounds: Count | None = 10_000
    max_epsilon: Positive | None = None
    max_delta: Positive = 1e-5
    max_epochs: Count | None = 20
    max_batch_size: Count | None = 512
    max_image_size: Count | None = 512
    max_parameters: Count | None = 100_000_000
    weights: list[str] = field(default_factory=list)
    download_weights: bool = False

    def conflicts(self) -> Iterator[str]:
        if self.approved_config is not None and not re.fullmatch("[0-9a-f]{64}", self.approved_config):
            yield "approved_config must be the 64 hexadecimal digits that dry_run=true prints"
        if {"path", "patient", "mask"} & set(self.group_by):
            yield "group_by cannot list path, patient or mask, which would identify patients"
        try:
            date.fromisoformat(self.expires or "2000-01-01")
        except ValueError:
            yield f"expires={self.expires} must be a date, as YYYY-MM-DD"

    def changed(self, keys: dict[str, Any], heading: str) -> "Policy":
        return parse(Policy, dataclasses.asdict(self) | keys, heading)

    def find_weights(self, settings: ModelConfig) -> str | None:
        """Return the entry of `weights` that has the digest which a run names, or None if it needs none."""
        if not settings.holds_weights:
            return None
        found = {}
        for download in dict.fromkeys([False, self.download_weights]):
            for source in self.weights:
                try:
                    found[source] = Published(source, download=download).sha256()
                except UserError as error:
                    found[source] = str(error)
                if found[source] == settings.weights_sha256:
                    return source
        raise UserError(
            f"model.tune={settings.tune} needs this site's own copy of the weights of "
            f"{settings.name!r:.80}, with the SHA-256 {settings.weights_sha256}. List their folder or file "
            "under weights in the policy, or list their name and set download_weights."
            + "".join(f" [{source}: {outcome}]" for source, outcome in found.items())
        )

    def to_yaml(self) -> str:
        lines = ["# What this site agrees to. A change applies from the next message.", f"format: {FORMAT}"]
        for key, value in vars(self).items():
            if key in _EXPLANATIONS:
                lines += ["", *(f"# {line}" for line in _EXPLANATIONS[key].splitlines())]
            lines.append(f"{key}: {json.dumps(value, ensure_ascii=False)}")
        return "\n".join(lines) + "\n"


@functools.lru_cache(maxsize=64)
def read_policy(content: bytes | None) -> Policy:
    """Read the policy in a file's bytes. A site without a readable one answers nothing."""
    if content is None:
        raise UserError(f"The site's folder has no {POLICY}. Restore it from the kit.")
    values = load_yaml(content, POLICY)
    check_format(values.pop("format", None), FORMAT, POLICY)
    if isinstance(values.get("expires"), date):
        values["expires"] = values["expires"].isoformat()
    if values.get("require_secure_aggregation"):  # a demand that names no floor is not met by two sites
        values.setdefault("min_summed_sites", SAFE_SITES)
    for key in ("max_epsilon", "max_delta"):
        if isinstance(values.get(key), str):  # as 1e-5 is to YAML
            with contextlib.suppress(ValueError):
                values[key] = float(values[key])
    return parse(Policy, values, f"Invalid {POLICY}")
