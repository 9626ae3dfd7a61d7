"""A bundle's error on CIFAR-10-C or CIFAR-100-C: the WIN paper's Table IV."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from fedwin.configs.command_schema import EvaluateConfig
from fedwin.data import match_classes, read_image
from fedwin.data.cleaning import label_map_of
from fedwin.data.layouts.public import CORRUPTIONS, SEVERITIES, read_corrupted
from fedwin.data.listing import some
from fedwin.errors import UserError
from fedwin.reports.table import Table
from fedwin.store.bundle.predictor import Bundle
from fedwin.tasks import Classification

logger = logging.getLogger(__name__)


def measure_corruption(config: EvaluateConfig, bundle: Bundle, root: Path) -> tuple[dict[str, Any], Table]:
    """The mean corruption error is the plain mean over all corruptions and severities, with no baseline."""
    if not isinstance(bundle.task, Classification):
        raise UserError(
            f"The corruption error needs one class an image, and this is task={bundle.plan.task}."
        )
    found = read_corrupted(root)
    targets = _targets(found.labels, config, bundle).reshape(SEVERITIES, -1)
    errors: dict[str, list[float]] = {}
    for done, (name, images) in enumerate(found.images.items()):
        logger.info(f"Scoring {name}", extra={"progress": (done, len(found.images))})
        parts = zip(np.split(images, SEVERITIES), targets, strict=True)
        errors[name] = [
            float((_predicted(bundle, part, config.batch_size) != truth).mean()) for part, truth in parts
        ]
    score, missing = float(np.mean([*errors.values()])), [name for name in CORRUPTIONS if name not in errors]
    metric = "partial_error" if missing else "mce"
    notes = [f"The mean lacks {some(missing, 15)}, so it is not the published measure."] if missing else []
    summary = {
        "site": found.folder.name,
        "metric": metric,
        "score": score,
        "images": len(found.labels) * len(errors),
        "metrics": {metric: score},
        "errors": errors,
        "notes": notes,
    }
    rows = [*errors.items(), ("mean", np.mean([*errors.values()], axis=0).tolist())]
    return summary, Table.of(
        "Error by corruption and severity",
        ["corruption", *map(str, range(1, SEVERITIES + 1)), "mean"],
        [[name, *values, float(np.mean(values))] for name, values in rows],
    )


def _targets(labels: np.ndarray, config: EvaluateConfig, bundle: Bundle) -> np.ndarray:
    numbers, places = np.unique(labels, return_inverse=True)
    mapping = label_map_of(config.data, "")
    names = [mapping.get(str(number)) or str(number) for number in numbers]
    indices = match_classes(names, bundle.classes)
    if unknown := [name for name, index in zip(names, indices, strict=True) if index < 0]:
        raise UserError(
            f"labels.npy holds the classes {some(unknown)}, and the bundle knows {some(bundle.classes)}. "
            "Name them with data.label_map={0:airplane,...}."
        )
    return indices[places]


def _predicted(bundle: Bundle, images: np.ndarray, batch_size: int) -> np.ndarray:
    """A method that adapts gets all the images of one corruption and severity."""
    size, found = len(images) if bundle.adapts else batch_size, []
    for start in range(0, len(images), size):
        pixels = np.stack(
            [read_image(image, bundle.preprocessing) for image in np.array(images[start : start + size])]
        )
        found.append(bundle.task.predicted(bundle.probabilities(pixels, batch_size), bundle.decision))
    return np.concatenate(found)
