"""The WIN paper's other measures: the error on CIFAR-C (Table IV), and retrieval (Table VII)."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedwin.configs.command_schema import EvaluateConfig
from fedwin.data import Preprocessing, match_classes, read_image, to_tensor
from fedwin.data.cleaning import label_map_of
from fedwin.data.layouts.public import (
    CORRUPTIONS,
    GALLERY,
    QUERY,
    SEVERITIES,
    Sighting,
    people_folder,
    read_corrupted,
    sightings,
)
from fedwin.data.listing import some
from fedwin.errors import UserError
from fedwin.nn import record_features
from fedwin.reports.table import Table
from fedwin.store.bundle.predictor import Bundle
from fedwin.tasks import Classification
from fedwin.words import counted

logger = logging.getLogger(__name__)

RANKS = (1, 5, 10, 20)
_QUERIES_AT_ONCE = 256

_BATCHES_A_REPORT = 20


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


class Described(NamedTuple):
    """Images as feature vectors, [N, D], with the person and the camera of each."""

    features: np.ndarray
    people: np.ndarray
    cameras: np.ndarray


def match_ranks(queries: Described, gallery: Described) -> list[np.ndarray]:
    """For each query, the places (from 1) of its person in the gallery, by Euclidean distance.

    That person's images from the query's own camera are left out first. Of equals, the earlier is first.
    """
    from scipy.spatial.distance import cdist

    places = []
    for start in range(0, len(queries.people), _QUERIES_AT_ONCE):
        features, people, cameras = (part[start : start + _QUERIES_AT_ONCE] for part in queries)
        for distances, person, camera in zip(cdist(features, gallery.features), people, cameras, strict=True):
            order = np.argsort(distances, kind="stable")
            same = gallery.people[order] == person
            places.append(np.flatnonzero(same[~(same & (gallery.cameras[order] == camera))]) + 1)
    return places


def retrieval_metrics(places: list[np.ndarray]) -> dict[str, float]:
    """mAP and rank-k, as means over `match_ranks`' results. None of those may be empty."""
    precisions = [(np.arange(1, len(own) + 1) / own).mean() for own in places]
    first = np.array([own[0] for own in places])
    return {"mAP": float(np.mean(precisions))} | {f"rank-{k}": float((first <= k).mean()) for k in RANKS}


def measure_retrieval(config: EvaluateConfig, bundle: Bundle, root: Path) -> tuple[dict[str, Any], Table]:
    """The mean average precision and the ranks of the queries in the gallery, as a summary and a table."""
    if not bundle.plan.has_network:
        raise UserError(
            f"Retrieval measures a trained network's features, and method={bundle.plan.method.name} trains "
            "none. Evaluate a bundle of another method."
        )
    folder, steps = people_folder(root), Preprocessing.of(bundle.plan.data)
    queries, gallery = sightings(folder / QUERY), sightings(folder / GALLERY)

    def batches(seen: list[Sighting]) -> Iterator[Tensor]:
        for number, start in enumerate(range(0, len(seen), config.batch_size)):
            if not number % _BATCHES_A_REPORT:
                logger.info(f"Describing: {start:,} of {len(seen):,}", extra={"progress": (start, len(seen))})
            part = seen[start : start + config.batch_size]
            yield to_tensor(np.stack([read_image(one.path, steps) for one in part]), bundle.device)

    if bundle.in_site_view:
        model = bundle.method.site_view(bundle.model)
    else:
        model = bundle.method.unseen_view(bundle.model, lambda: batches(gallery))
    ranks = match_ranks(*(_described(model, seen, batches(seen)) for seen in (queries, gallery)))
    if not (matched := [own for own in ranks if len(own)]):
        raise UserError(f"No person of {folder / QUERY} is in {GALLERY} from another camera.")
    metrics, notes = retrieval_metrics(matched), []
    if bundle.probed:
        notes.append("Retrieval measures the trained network's features. The bundle's probes take no part.")
    if lone := len(ranks) - len(matched):
        notes.append(
            f"{counted(lone, 'query has', 'queries have')} no match from another camera: not scored."
        )
    summary = {
        "site": folder.name,
        "metric": "mAP",
        "score": metrics["mAP"],
        "images": len(matched),
        "gallery_images": len(gallery),
        "metrics": metrics,
        "notes": notes,
    }
    return summary, Table.of(f"Retrieval among {len(gallery):,} images", [*metrics], [[*metrics.values()]])


@torch.no_grad()
def _described(model: nn.Module, seen: list[Sighting], batches: Iterator[Tensor]) -> Described:
    with record_features(model) as features:
        for batch in batches:
            model(batch)
    people, cameras = np.array([(one.person, one.camera) for one in seen]).T
    return Described(torch.cat(features).cpu().numpy(), people, cameras)
