"""Predicting a file or a folder with a bundle, a batch at a time."""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from fedwin.configs.data_schema import OWN_STEPS
from fedwin.configs.predict_schema import PredictConfig
from fedwin.data import Preprocessing, instance_uid
from fedwin.data.checks.decoded import MASK_LIKE, is_odd
from fedwin.data.images.pixels import looks_like_mask
from fedwin.data.images.preprocessing import Placement
from fedwin.data.images.reader import UnreadableImage, open_image
from fedwin.data.listing import Passed, passed_over, some
from fedwin.data.volumes.names import CHANNEL_MARK
from fedwin.data.walk import walk
from fedwin.errors import UserError
from fedwin.reports.explanation_files import ExplanationFolder, is_explanation
from fedwin.reports.mask_files import MaskFolder
from fedwin.store import predictions_file
from fedwin.store.bundle.explanation import check_explainable
from fedwin.store.bundle.predictor import Bundle, Prediction
from fedwin.workflows.receiving import open_bundle, output_path

logger = logging.getLogger(__name__)

MOST_THREADS = 8

Decoded = tuple[np.ndarray, Placement] | str  # the pixels and their place in the image, or why there are none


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
    bundle = open_bundle(config)
    bundle.strict = config.strict
    if config.explain:
        check_explainable(bundle.task)
        if bundle.plan.data.volumes.enabled:
            raise UserError("explain=true is for images, not for volumes.")
    out = output_path(config.out, bundle)
    if bundle.plan.data.masks and (out.is_dir() or not out.suffix):
        out /= PredictConfig.out
    root = Path(os.path.expanduser(str(config.images)))  # noqa: PTH111  (Path.expanduser raises on "~name")
    paths = _paths(str(config.images), root, bundle.plan.data.volume_channels)
    masks = MaskFolder(out, root, len(bundle.classes))
    tally = Tally(masks=masks.path if bundle.plan.data.masks else None)

    pictures = ExplanationFolder(bundle, out, root) if config.explain else None
    tally.explanations = pictures.path if pictures else None

    def rows() -> Iterator[list[object]]:
        yield [*predictions_file.header(bundle.task), *["explanation"] * config.explain]
        predict = partial(_all_at_once, pictures=pictures) if bundle.adapts else _batch_by_batch
        own = {key: getattr(config, key) for key in OWN_STEPS if getattr(config, key)}
        steps = replace(bundle.preprocessing, **own)
        if bundle.plan.data.volumes.enabled:
            results = _volume_by_volume(bundle, paths, config.window)
        else:
            results = predict(bundle, _decoded(paths, steps, config.batch_size), config.batch_size)
        for path, result in zip(paths, results, strict=True):
            mask = None
            if isinstance(result, str):
                tally.unreadable += 1
                tally.first_problem = tally.first_problem or f"{path}: {result}"
            else:
                tally.predicted += 1
                tally.unfamiliar += bool(result.unfamiliar)
                mask = None if result.mask is None else masks.write(path, result.mask, result.affine)
            row = predictions_file.row(path, result, bundle.task, bundle.model_hash, instance_uid(path), mask)
            yield [*row, pictures.write(path, result, steps)] if pictures else row

    tally.earlier = predictions_file.write_predictions(out, rows())
    return tally


def _paths(images: str, root: Path, channels: int = 0) -> list[str]:
    """In the order of a site's table, on which an adapting method's result depends."""
    if not (root.exists() or (channels and CHANNEL_MARK in images)):
        raise UserError(f"images={images} does not exist.")
    passed = Passed()
    paths = (
        sorted(walk(root, passed, channels=channels), key=lambda path: path.replace("\\", "/"))
        if root.is_dir()
        else [str(root)]
    )
    paths = [path for path in paths if not is_explanation(path, root)]
    if not paths:
        raise UserError(" ".join([f"images={images} holds no image.", *passed_over(passed)]))
    for note in passed_over(passed):
        logger.warning(f"{images}: {note}")
    return paths


def _decoded(paths: list[str], preprocessing: Preprocessing, size: int) -> Iterator[list[Decoded]]:
    """Batches in order. The next is decoded while the caller works on this one."""

    like_masks: list[str] = []

    def attempt(path: str) -> Decoded:
        try:
            image = open_image(path, preprocessing)
        except UnreadableImage as error:
            return error.cause
        like_masks.extend([path] * looks_like_mask(image.picture))
        return preprocessing.apply(image.picture, image.aspect)

    interval, shown = 0.2 if sys.stderr.isatty() else 30.0, time.monotonic()
    with ThreadPoolExecutor(min(MOST_THREADS, os.cpu_count() or 1)) as pool:
        coming = pool.map(attempt, paths[:size])
        for done in range(0, len(paths), size):
            batch, coming = list(coming), pool.map(attempt, paths[done + size : done + 2 * size])
            if not done or time.monotonic() - shown > interval:
                logger.info(f"Predicting: {done:,} of {len(paths):,}", extra={"progress": (done, len(paths))})
                shown = time.monotonic()
            yield batch
    if is_odd(len(like_masks), len(paths)):
        logger.warning(f"There are {MASK_LIKE}: {some(sorted(like_masks))}.")


def _volume_by_volume(
    bundle: Bundle, paths: list[str], window: list[float] | None
) -> Iterator[Prediction | str]:
    for done, result in enumerate(bundle.predict_volumes(paths, window), 1):
        logger.info(f"Predicting: {done:,} of {len(paths):,}", extra={"progress": (done, len(paths))})
        yield result.cause if isinstance(result, UnreadableImage) else result


def _batch_by_batch(
    bundle: Bundle, batches: Iterator[list[Decoded]], size: int
) -> Iterator[Prediction | str]:
    for batch in batches:
        found: Iterator[Prediction] = iter(())
        if good := [one for one in batch if not isinstance(one, str)]:
            images, placements = zip(*good, strict=True)
            found = bundle.interpret(bundle.outputs(np.stack(images), size), placements)
        yield from (one if isinstance(one, str) else next(found) for one in batch)


def _all_at_once(
    bundle: Bundle, batches: Iterator[list[Decoded]], size: int, pictures: ExplanationFolder | None
) -> Iterator[Prediction | str]:
    """For a method that adapts. The pixels wait in a nameless file, as they may not fit in memory."""
    causes: list[str | None] = []
    placements: list[Placement] = []
    with tempfile.TemporaryFile() as file:
        for batch in batches:
            causes += [one if isinstance(one, str) else None for one in batch]
            for pixels, placement in (one for one in batch if not isinstance(one, str)):
                file.write(pixels.tobytes())
                placements.append(placement)
        file.flush()
        shape = (causes.count(None), *bundle.preprocessing.shape, 3)
        images = np.memmap(file, np.uint8, "r", shape=shape) if shape[0] else np.empty(shape, np.uint8)
        found = bundle.interpret(bundle.outputs(images, size), placements)
        if pictures:
            pictures.adapt(images)
    yield from (next(found) if cause is None else cause for cause in causes)
