"""Keys that release 0.1.0 did not have, each with the value that gives that release's behaviour.

A stored run, study or bundle that lacks such a key gets this value, whatever the default is now. At this
value the key stays out of a plan's JSON, so the digest that a site has approved stays the same.
"""

import copy
from typing import Any

from fedwin.configs.typed import merged, nested, without

AS_RELEASED: dict[str, Any] = {
    "aggregation.rule": "mean",
    "aggregation.trim": 0.2,  # idle under that rule
    **dict.fromkeys(("aggregation.max_norm", "aggregation.max_share"), None),
    **{
        f"data.augment.{key}": 0.0 for key in ("auto_augment", "aug_mix", "random_erasing", "mixup", "cutmix")
    },
    "data.augment.transform": {"name": None, "_target_": None, "args": {}},
    "data.augment.twice": False,
    "data.augment.second_gamma": 0.3,  # idle without `twice`
    "data.classes": [],
    "data.volumes.enabled": False,  # and so the next five are idle
    "data.volumes.channels": ["mr"],
    "data.volumes.spacing": [1.0, 1.0, 3.0],
    "data.volumes.patch": [96, 96, 16],
    "data.volumes.shrink_patch": True,
    "data.volumes.foreground": 0.5,
    "method.affine": True,
    "method.episodes.shift": "fixed",
    "method.gate.open": 0.5,  # this and the next are idle with batch norm
    "method.gate.speed": 30.0,
    "privacy.epsilon": None,
    "privacy.delta": 1e-5,  # idle without `epsilon`, as is `clip`
    "privacy.clip": 1.0,
    "privacy.secure_aggregation": False,
    "probe.enabled": False,  # and so the rest of `probe` is idle
    "probe.model": "facebook/dinov2-small",
    "probe.features": "all",
    "probe.args": {},
    **{f"probe.{key}": None for key in ("image_size", "pretrained", "architecture", "mean", "std")},
    "probe.weights_sha256": None,
    "model.convert_synced": False,
    "model.tune": "full",
    **{"model.lora_rank": 8, "model.lora_layers": [], "model.lora_train_a": False},  # idle with `full`
    **dict.fromkeys(("model.decoder", "model.mean", "model.std", "model.architecture"), None),
    **dict.fromkeys(("model.weights_sha256", "train.backbone_lr"), None),
    "train.graph": "auto",
    **dict.fromkeys(("sites_per_round", "patience"), None),
    "track": [],
    **dict.fromkeys(("data.guess_columns", "data.join_copies", "data.strict"), False),
    **dict.fromkeys(("data.window", "data.bit_depth", "data.pattern"), None),
    **dict.fromkeys(("data.mask_folder", "data.mask_orientation"), None),
}


def with_added_keys(stored: dict[str, Any]) -> dict[str, Any]:
    return merged(nested(copy.deepcopy(AS_RELEASED)), stored)


def without_added_keys(values: dict[str, Any]) -> dict[str, Any]:
    return without(values, nested(AS_RELEASED))
