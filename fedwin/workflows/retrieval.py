"""Finding people again by a bundle's features: the WIN paper's Table VII."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedwin.configs.command_schema import EvaluateConfig
from fedwin.data import Preprocessing, read_image, to_tensor
from fedwin.data.layouts.public import GALLERY, QUERY, Sighting, people_folder, sightings
from fedwin.errors import UserError
from fedwin.nn import record_features
from fedwin.reports.table import Table
from fedwin.store.bundle.predictor import Bundle
from fedwin.tasks.retrieval import Described, match_ranks, retrieval_metrics
from fedwin.words import counted

logger = logging.getLogger(__name__)

_BATCHES_A_REPORT = 20


def measure_retrieval(config: EvaluateConfig, bundle: Bundle, root: Path) -> tuple[dict[str, Any], Table]:
    """The mean average precision and the ranks of the queries in the gallery, as a summary and a table."""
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
