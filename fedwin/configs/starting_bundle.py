"""A bundle as `model.pretrained`: the network that it describes, and the defaults that come with it."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from fedwin import plugins
from fedwin.configs.plan import Plan
from fedwin.configs.schema import ModelConfig
from fedwin.errors import UserError, os_errors
from fedwin.files import read_small
from fedwin.trees import Tree

DESCRIPTION, WEIGHTS = "bundle.json", "weights.safetensors"


@dataclass(frozen=True)
class StartingBundle:
    """What a new run needs to know of a bundle. One with probes alone offers their frozen network."""

    folder: Path
    plan: Plan
    weights_sha256: str
    learnt_from: set[str]  # the sites that trained it, or to which it was adapted

    @classmethod
    def of(cls, model: ModelConfig) -> "StartingBundle | None":
        """Read the bundle that `model.pretrained` names. Return None if it names anything else."""
        if not isinstance(model.pretrained, str):
            return None
        folder = Path(os.path.expanduser(model.pretrained)).absolute()  # noqa: PTH111  (it raises on "~name")
        if not os.path.isfile(path := folder / DESCRIPTION):  # noqa: PTH113  (it raises where it may not look)
            return None
        with os_errors(f"Cannot read {path}"):
            content = read_small(path)
        try:
            values = json.loads(content)
            plan = Plan.from_dict(values["architecture"] | {"classes": values["classes"]}, str(path))
            sites = (values.get("training") or {}).get("sites", {})
            trained = {name for name, site in sites.items() if site["role"] == "train"}
            adapted = {each["site"] for each in values.get("adaptations", []) if each["changes"]}
            return cls(folder, plan, values["weights_sha256"], trained | adapted)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(f"{path} is damaged. Copy the bundle again.") from error

    def network(self, own: ModelConfig, typed: set[str]) -> ModelConfig:
        """Return the run's `own` keys with the bundle's architecture. The user names any plug-in."""
        stored = self.plan.model if self.plan.has_network else self.plan.probe.backbone
        own = replace(own, pretrained=str(self.folder), mean=stored.mean, std=stored.std)
        is_named = bool(typed & {"model", "model.name"})
        if own._target_ or (is_named and own.name in plugins.installed("model")):
            return replace(own, convert_synced=stored.convert_synced)
        if stored.name in plugins.installed("model"):
            raise UserError(
                f"{self.folder} is of a plug-in. Add model.name={stored.name} and its model.args."
            )
        if is_named and own.name != stored.name:
            raise UserError(
                f"model.pretrained={self.folder} is a bundle of {stored.name:.80}, not of {own.name}. "
                "It brings its own network, so leave the model's name out."
            )
        kept = {key: getattr(stored, key) for key in ("name", "decoder", "architecture", "convert_synced")}
        return replace(own, args=stored.args | own.args, **kept)

    def sizes(self) -> Tree:
        """Return the dotted keys that say how large the network's inputs were."""
        data = self.plan.data
        if data.volumes.enabled:
            return {"data.volumes.spacing": data.volumes.spacing, "data.volumes.patch": data.volumes.patch}
        return {"data.image_size": data.image_size if self.plan.has_network else self.plan.probe.image_size}
