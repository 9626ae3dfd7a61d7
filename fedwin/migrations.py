"""Reading what earlier releases stored, and keeping the digests that sites have approved."""

import copy
from typing import Any

from fedwin.trees import Tree, merged, without

# The keys that release 0.1.0 did not have, each with the value that gives that release's behaviour.
# Never change or remove a value: `canonical_plan` depends on each.
AS_RELEASED: Tree = {
    "aggregation": {"rule": "mean", "trim": 0.2, "max_norm": None, "max_share": None},
    "data": {
        "augment": {
            **dict.fromkeys(("auto_augment", "aug_mix", "random_erasing", "mixup", "cutmix"), 0.0),
            "transform": {"name": None, "_target_": None, "args": {}},
            "twice": False,
            "second_gamma": 0.3,  # idle without `twice`
        },
        "bags": False,
        "classes": [],
        "label_kind": "classes",
        "label_range": None,
        "volumes": {
            "enabled": False,  # and so the rest is idle
            "channels": ["mr"],
            "spacing": [1.0, 1.0, 3.0],
            "patch": [96, 96, 16],
            "shrink_patch": True,
            "foreground": 0.5,
        },
        **dict.fromkeys(("guess_columns", "join_copies", "strict"), False),
        **dict.fromkeys(("window", "bit_depth", "pattern", "mask_folder", "mask_orientation")),
    },
    "method": {"affine": True, "episodes": {"shift": "fixed"}, "gate": {"open": 0.5, "speed": 30.0}},
    "privacy": {"epsilon": None, "delta": 1e-5, "clip": 1.0, "secure_aggregation": False},
    "probe": {
        "enabled": False,  # and so the rest is idle
        "model": "facebook/dinov2-small",
        "features": "all",
        "args": {},
        **dict.fromkeys(("image_size", "pretrained", "architecture", "mean", "std", "weights_sha256")),
    },
    "model": {
        "convert_synced": False,
        "tune": "full",  # and so the adapters' keys are idle
        "lora_rank": 8,
        "lora_layers": [],
        "lora_train_a": False,
        **dict.fromkeys(("decoder", "mean", "std", "architecture", "weights_sha256")),
    },
    "train": {"backbone_lr": None, "graph": "auto"},
    "sites_per_round": None,
    "patience": None,
    "track": [],
}

# Only stored settings hold these keys: an old run keeps its split by them, and an old bundle its tensors.
# Users cannot set them, and neither `--help` nor the manual lists them.
STORED_ONLY = ("data.guess_columns", "data.join_copies", "model.convert_synced")


def upgrade_settings(stored: Tree) -> Tree:
    """Return the settings of a stored run, study or bundle, with the keys that came after them."""
    return merged(copy.deepcopy(AS_RELEASED), stored)


def without_stored_only(keys: Tree) -> Tree:
    """Return the dotted `keys` of a stored command or file, less those that a user can no longer give."""
    return {key: value for key, value in keys.items() if key not in STORED_ONLY}


def canonical_plan(values: Tree) -> Tree:
    """Return a plan as it is sent, stored and hashed for `approved_config`. This rule is frozen.

    A feature that is off adds no key, so settings that an earlier release could express keep their digest.
    """
    plan = {key: value for key, value in values.items() if key not in ("shares", "probe", "label_scale")}
    plan = without(plan, AS_RELEASED)
    if values["shares"] != {"equal": False, "most": None}:
        plan["shares"] = values["shares"]
    if values.get("label_scale"):
        plan["label_scale"] = values["label_scale"]
    if values["probe"]["enabled"]:
        plan["probe"] = values["probe"]
    return plan


def upgrade_checkpoint(header: dict[str, Any]) -> None:
    """Bring the header of a checkpoint from format 1, in which only GA had a state, to format 2."""
    if "shares" in header:
        header["latest"]["values"] = {name: header.pop(name) for name in ("shares", "gaps")}
