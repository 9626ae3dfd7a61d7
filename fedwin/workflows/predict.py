"""Predicting a file or a folder. `predictions.csv` is written whole or not at all, and over nothing else."""

import io
import itertools
import logging
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedwin.configs.command_schema import PredictConfig
from fedwin.data import instance_uid
from fedwin.data.cache import progress
from fedwin.data.images.reader import UnreadableImage
from fedwin.data.listing import Passed, passed_over
from fedwin.data.walk import CHANNEL_MARK, walk
from fedwin.errors import UserError
from fedwin.files import csv_line, make_folder, owner_only
from fedwin.reports.mask_files import MaskFolder, PictureFolder
from fedwin.store.bundle.explanation import check_explainable
from fedwin.store.bundle.predictor import Prediction
from fedwin.tasks import Segmentation, Task
from fedwin.workflows.receiving import open_bundle, output_path

OK = "ok"
_START = b"path,prediction,"

logger = logging.getLogger(__name__)

EXPLANATIONS = "_gradcam"  # ends the name of their folder


def header_row(task: Task) -> list[str]:
    checks = "status", "unfamiliar", "distance", "model_hash", "instance_uid"
    return ["path", "prediction", *_answers(task), *checks]


def prediction_row(
    path: str, result: Prediction | UnreadableImage, task: Task, model: str, uid: str | None, mask: str | None
) -> list[object]:
    """Return the cells for a prediction, or for why there is none. `mask` is the file of its mask."""
    if isinstance(result, UnreadableImage):
        status = f"unreadable: {result.cause}"
        return [path, None, *[None] * len(_answers(task)), status, None, None, model, uid]
    flag = None if result.unfamiliar is None else str(result.unfamiliar).lower()
    answers = [mask, *result.areas.values()] if mask else [*result.probabilities.values()]
    return [path, result.prediction, *answers, OK, flag, result.distance, model, uid]


def _answers(task: Task) -> list[str]:
    if isinstance(task, Segmentation):
        return ["mask", *(f"area_{name}" for name in task.structures)]
    return [f"p_{name}" for name in task.classes]


def write_predictions(path: Path, rows: Iterable[Sequence[object]]) -> Path | None:
    """Write `rows` as they come. Earlier predictions at `path` move to a new name, which is returned."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        _holds_predictions(path)  # before the work, as well as after it
        make_folder(path.parent)
        with open(
            partial, "x", encoding="utf-8", errors="surrogateescape", newline="", opener=owner_only
        ) as file:
            file.writelines(map(csv_line, rows))
            file.flush()
            os.fsync(file.fileno())
        earlier = path.replace(_unused_name(path)) if _holds_predictions(path) else None
        partial.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. What was there before is intact.") from error
    finally:
        with suppress(OSError):
            partial.unlink()
    return earlier


def _holds_predictions(path: Path) -> bool:
    """Whether there are predictions to keep. Anything else that could be lost is refused."""
    if not path.exists():
        return False
    if not path.is_file():
        raise UserError(f"out={path} is not a file. Name one, such as predictions.csv.")
    with path.open("rb") as file:
        start = file.read(64).removeprefix(b"\xef\xbb\xbf")
    if start and not start.startswith(_START):
        raise UserError(f"out={path} exists and holds no predictions, so it is left alone. Name a new file.")
    return bool(start)


def _unused_name(path: Path) -> Path:
    names = (path.with_name(f"{path.stem}.old-{number}{path.suffix}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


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
