"""Predicting a file or a folder with a bundle, a batch at a time."""

import io
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fedwin.configs.predict_schema import PredictConfig
from fedwin.data import instance_uid
from fedwin.data.cache import progress
from fedwin.data.images.reader import UnreadableImage
from fedwin.data.listing import Passed, passed_over
from fedwin.data.volumes.names import CHANNEL_MARK
from fedwin.data.walk import walk
from fedwin.errors import UserError
from fedwin.reports.mask_files import MaskFolder, PictureFolder
from fedwin.store.bundle.explanation import check_explainable
from fedwin.store.predictions_file import header_row, prediction_row, write_predictions
from fedwin.workflows.receiving import open_bundle, output_path

logger = logging.getLogger(__name__)

EXPLANATIONS = "_gradcam"  # ends the name of their folder


@dataclass
class Tally:
    predicted: int = 0
    unreadable: int = 0
    unfamiliar: int = 0
    first_problem: str = ""
    earlier: Path | None = None  # where the predictions that were at `out` are now
    masks: Path | None = None
    explanations: Path | None = None


def predict_files(config: PredictConfig) -> Tally:
    """Write the predictions, with any masks and Grad-CAM pictures beside them."""
    bundle = open_bundle(config)
    bundle.strict = config.strict
    if config.explain:
        check_explainable(bundle.task)
        bundle.inputs.require_images("explain=true is for images, not for volumes.")
    out = output_path(config.out, bundle)
    if bundle.plan.data.masks and (out.is_dir() or not out.suffix):
        out /= PredictConfig.out
    root = Path(os.path.expanduser(str(config.images)))  # noqa: PTH111  (Path.expanduser raises on "~name")
    paths = _paths(str(config.images), root, bundle.plan.data.volume_channels)
    masks, pictures = MaskFolder(out, root, len(bundle.classes)), PictureFolder(out, root, EXPLANATIONS)
    tally = Tally(
        masks=masks.path if bundle.plan.data.masks else None,
        explanations=pictures.path if config.explain else None,
    )

    def rows() -> Iterator[list[object]]:
        yield [*header_row(bundle.task), *(["explanation"] if config.explain else [])]
        steps, report = bundle.preprocessing.with_own(config), progress("Predicting", len(paths))
        results = bundle.predict_each(paths, config.batch_size, steps, explain=config.explain)
        for path, result in zip(paths, results, strict=True):
            mask = picture = None
            if isinstance(result, UnreadableImage):
                tally.unreadable += 1
                tally.first_problem = tally.first_problem or f"{path}: {result.cause}"
            else:
                tally.predicted += 1
                tally.unfamiliar += bool(result.unfamiliar)
                if result.mask is not None:
                    mask = masks.write(path, result.mask, result.affine)
                if result.explanation is not None:
                    content = io.BytesIO()
                    result.explanation.save(content, "PNG", compress_level=3)
                    picture = pictures.save(path, content.getvalue())
            row = prediction_row(path, result, bundle.task, bundle.model_hash, instance_uid(path), mask)
            yield [*row, picture] if config.explain else row
            report(tally.predicted + tally.unreadable)

    tally.earlier = write_predictions(out, rows())
    return tally


def _paths(images: str, root: Path, channels: int) -> list[str]:
    """List the inputs in the order of a site's table, on which an adapting method's result depends."""
    if not (root.exists() or (channels and CHANNEL_MARK in images)):
        raise UserError(f"images={images} does not exist.")
    passed = Passed()
    found = walk(root, passed, channels=channels) if root.is_dir() else [str(root)]
    paths = [path for path in found if not _is_explanation(path, root)]
    if not paths:
        raise UserError(" ".join([f"images={images} holds no image.", *passed_over(passed)]))
    for note in passed_over(passed):
        logger.warning(f"{images}: {note}")
    return sorted(paths, key=lambda path: path.replace("\\", "/"))


def _is_explanation(path: str, root: Path) -> bool:
    """Whether an earlier prediction left this picture among the images under `root`."""
    return any(folder.endswith(EXPLANATIONS) for folder in Path(path).relative_to(root).parts[:-1])
