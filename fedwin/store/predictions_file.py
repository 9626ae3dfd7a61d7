"""`predictions.csv`: written row by row, whole or not at all, and never over something else."""

import itertools
import os
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from fedwin.data.images.reader import UnreadableImage
from fedwin.errors import UserError
from fedwin.files import csv_line, make_folder, owner_only
from fedwin.store.bundle.predictor import Prediction
from fedwin.tasks import Segmentation, Task

OK = "ok"
_START = b"path,prediction,"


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
