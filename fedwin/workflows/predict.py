"""Predicting images: a table, a table by patient and a page. No file is left half written, or lost."""

import io
import itertools
import os
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from fedwin.configs.command_schema import PredictConfig
from fedwin.configs.data_schema import DataConfig
from fedwin.data import instance_uid
from fedwin.data.cache import progress
from fedwin.data.images.reader import UnreadableImage
from fedwin.data.tables.inbox import Item, read_inbox
from fedwin.errors import UserError, os_errors
from fedwin.files import csv_line, csv_text, make_folder, owner_only, write_atomically
from fedwin.reports.mask_files import MaskFolder, PictureFolder
from fedwin.reports.prediction_page import GENERATOR, PatientRow, PredictionPage
from fedwin.store.bundle.bags import NO_MAPS
from fedwin.store.bundle.explanation import check_explainable
from fedwin.store.bundle.predictor import Bundle, Prediction
from fedwin.tasks import Segmentation, Task
from fedwin.tasks.base import SEPARATOR
from fedwin.tasks.scores import patient_numbers
from fedwin.workflows.receiving import open_bundle, output_path

OK = "ok"
EXPLANATIONS = "_gradcam"  # ends the name of their folder

Result = Prediction | UnreadableImage


class Files(NamedTuple):
    """What one prediction writes, besides any folder of pictures."""

    table: Path
    patients: Path
    page: Path

    @classmethod
    def beside(cls, table: Path) -> "Files":
        stem = table.name if table.suffix.lower() == ".html" else table.stem
        return cls(table, table.with_name(f"{table.stem}_patients.csv"), table.with_name(f"{stem}.html"))

    def earlier(self) -> list[Path]:
        """Return those that hold an earlier prediction. Anything else that could be lost is refused."""
        starts = b"path,prediction,", b"patient,prediction,", b"<!doctype html>"
        found = []
        for path, start in zip(self, starts, strict=True):
            name = f"out={path}" if path == self.table else f"{path}, which goes with out={self.table},"
            if path.exists() and not path.is_file():
                raise UserError(f"{name} is not a file. Name one, such as predictions.csv.")
            if path.exists() and path.stat().st_size:
                with path.open("rb") as file:
                    head = file.read(4096).removeprefix(b"\xef\xbb\xbf")
                is_ours = path != self.page or f'content="{GENERATOR}"'.encode() in head
                if not (head.startswith(start) and is_ours):
                    raise UserError(
                        f"{name} exists and holds no predictions, so it is left alone. Name a new file."
                    )
                found.append(path)
        return found

    def set_aside(self) -> Path | None:
        """Move an earlier prediction's files to names with one new number, and return its table's."""
        earlier, table = self.earlier(), self.table
        names = (table.with_name(f"{table.stem}.old-{n}{table.suffix}") for n in itertools.count(1))
        old = next(files for files in map(self.beside, names) if not any(map(os.path.lexists, files)))
        for path, new in zip(self, old, strict=True):
            if path in earlier:
                path.replace(new)
        return old.table if table in earlier else None


@dataclass
class Tally:
    files: Files
    predicted: int = 0
    unreadable: int = 0
    unfamiliar: int = 0
    close_calls: int = 0
    patients: int = 0
    first_problem: str = ""
    found: Sequence[str] = ()  # in sentences
    earlier: Path | None = None  # where the predictions that were at `out` are now
    masks: Path | None = None
    explanations: Path | None = None


def predict_files(config: PredictConfig) -> Tally:
    """Write the predictions and their page, with any patients, masks and Grad-CAM pictures beside them."""
    bundle = open_bundle(config)
    bundle.strict = config.strict
    if config.explain:
        if bundle.plan.data.bags:
            raise UserError(NO_MAPS)
        check_explainable(bundle.task)
        bundle.inputs.require_images("explain=true is for images, not for volumes.")
    out = output_path(config.out, bundle)
    if bundle.plan.data.masks and (out.is_dir() or not out.suffix):
        out /= PredictConfig.out
    keys = DataConfig(**asdict(config.data), volumes=bundle.plan.data.volumes, bags=bundle.plan.data.bags)
    root, items = read_inbox(str(config.images), keys, config.site, EXPLANATIONS)
    masks, pictures = MaskFolder(out, root, len(bundle.classes)), PictureFolder(out, root, EXPLANATIONS)
    tally, page = Tally(Files.beside(out)), PredictionPage(bundle)
    of_patients: list[tuple[str, Prediction | None]] = []

    def rows() -> Iterator[list[object]]:
        yield [
            *header_row(bundle.task),
            *(["explanation"] if config.explain else []),
            "close_call",
            "patient",
            *(["pictures", "counted_most"] if keys.bags else []),
        ]
        report = progress("Predicting", len(items))
        for done, (item, result) in enumerate(zip(items, _results(bundle, items, config), strict=True), 1):
            patient = f"{item.patient} ({item.site})" if item.patient and item.site else item.patient
            page.add(_name_of(item.path, root), patient, result)
            mask = picture = found = None
            if isinstance(result, UnreadableImage):
                tally.unreadable += 1
                tally.first_problem = tally.first_problem or f"{item.path}: {result.cause}"
            else:
                found = replace(result, mask=None, explanation=None, preview=None)
                tally.predicted += 1
                tally.unfamiliar += bool(result.unfamiliar)
                tally.close_calls += bool(result.close_call)
                if result.mask is not None:
                    mask, tally.masks = masks.write(item.path, result.mask, result.affine), masks.path
                if result.explanation is not None:
                    content = io.BytesIO()
                    result.explanation.save(content, "PNG", compress_level=3)
                    picture, tally.explanations = pictures.save(item.path, content.getvalue()), pictures.path
            if patient:
                of_patients.append((patient, found))
            row = prediction_row(
                item.path,
                result,
                bundle.task,
                bundle.model_hash,
                None if keys.bags else instance_uid(item.path),
                mask,
            )
            yield [
                *row,
                *([picture] if config.explain else []),
                _flag(found.close_call if found else None),
                patient,
                *(_of_bag(item, found, root) if keys.bags else []),
            ]
            report(done)

    tally.earlier = write_predictions(tally.files, rows())
    patients = _by_patient(bundle, of_patients)
    if patients:
        write_atomically(tally.files.patients, _patients_text(bundle, patients))
    page.write(tally.files.page, str(config.images), patients)
    return replace(tally, patients=len(patients), found=page.sentences(patients))


def _of_bag(bag: Item, found: Prediction | None, root: Path) -> list[object]:
    """Return the cells `pictures` and `counted_most`."""
    names = (_name_of(bag.pictures[place], root) for place in (found.counted_most if found else ()))
    return [len(bag.pictures), SEPARATOR.join(names)]


def _bag_result(bundle: Bundle, bag: Item, config: PredictConfig) -> Result:
    """A bag gets no prediction if one picture cannot be read, since that one may show the finding."""
    if bag.problem:
        return UnreadableImage(bag.path, bag.problem)
    try:
        return bundle.predict_bag(bag.pictures, config.batch_size, bundle.preprocessing.with_own(config))
    except UnreadableImage as error:
        return UnreadableImage(bag.path, str(error))


def _results(bundle: Bundle, items: list[Item], config: PredictConfig) -> Iterator[Result]:
    if bundle.plan.data.bags:
        yield from (_bag_result(bundle, item, config) for item in items)
        return
    paths, steps = [item.path for item in items if not item.problem], bundle.preprocessing.with_own(config)
    results = bundle.predict_each(paths, config.batch_size, steps, explain=config.explain, previews=True)
    for item in items:
        yield UnreadableImage(item.path, item.problem) if item.problem else next(results)
    yield from results  # there are none left, but it warns of odd files as it ends


def _name_of(path: str, root: Path) -> str:
    """Shorten a path to its part under `root`."""
    inside = Path(path).is_relative_to(root) and Path(path) != root
    return str(Path(path).relative_to(root)) if inside else path


def header_row(task: Task) -> list[str]:
    checks = "status", "unfamiliar", "distance", "model_hash", "instance_uid"
    mask = ["mask"] if isinstance(task, Segmentation) else []
    return ["path", "prediction", *mask, *_answers(task), *checks]


def prediction_row(
    path: str, result: Result, task: Task, model: str, uid: str | None, mask: str | None
) -> list[object]:
    """Return the cells for a prediction, or for why there is none. `mask` is the file of its mask."""
    cells: dict[str, object] = {"path": path, "mask": mask, "model_hash": model, "instance_uid": uid}
    if isinstance(result, UnreadableImage):
        cells["status"] = f"unreadable: {result.cause}"
    else:
        cells |= _said(result) | {"status": OK, "unfamiliar": _flag(result.unfamiliar)}
        cells["distance"] = None if result.distance is None else _number(result.distance)
    return [cells.get(name) for name in header_row(task)]


def _answers(task: Task) -> list[str]:
    if isinstance(task, Segmentation):
        return [f"area_{name}" for name in task.structures]
    return [f"p_{name}" for name in task.outcomes]


def _said(found: Prediction) -> dict[str, object]:
    """Return the cell `prediction`, and those of `_answers`."""
    numbers = {f"p_{name}": chance for name, chance in found.probabilities.items()}
    numbers |= {f"area_{name}": area for name, area in found.areas.items()}
    return {"prediction": found.prediction} | {name: _number(value) for name, value in numbers.items()}


def _number(value: float) -> str:
    """Six decimals, or three figures where those would make a small lesion 0, or tie images in a ranking."""
    return f"{value:.2e}" if 0 < abs(value) < 1e-4 else f"{value:.6f}"


def _flag(value: bool | None) -> str | None:
    return None if value is None else str(value).lower()


def _by_patient(bundle: Bundle, results: list[tuple[str, Prediction | None]]) -> list[PatientRow]:
    """Join each patient's images, as a score by patient does. None stands for an unreadable one."""
    groups: dict[int, tuple[str, list[Prediction | None]]] = {}
    for number, (name, found) in zip(patient_numbers(name for name, _ in results), results, strict=True):
        groups.setdefault(number, (name, []))[1].append(found)
    rows = []
    for name, every in sorted(groups.values(), key=lambda group: group[0]):
        read = [found for found in every if found]
        said, unfamiliar = Counter(found.prediction for found in read), sum(bool(f.unfamiliar) for f in read)
        mean = bundle.mean_of(read) if read else None
        disagree = len(said) > 1 if bundle.task.outcomes else None
        rows.append(PatientRow(name, mean, said, len(every) - len(read), unfamiliar, disagree))
    return rows


def _patients_text(bundle: Bundle, patients: list[PatientRow]) -> str:
    header = ["patient", "prediction", *_answers(bundle.task), "images", "images_disagree"]
    header += ["unreadable_images", "unfamiliar_images", "close_call", "model_hash"]

    def cells(row: PatientRow) -> Iterable[object]:
        found = row.prediction
        named = (_said(found) if found else {}) | {
            "patient": row.name,
            "images": row.images.total(),
            "images_disagree": _flag(row.disagree),
            "unreadable_images": row.unreadable,
            "unfamiliar_images": None if bundle.decision.unfamiliar_above is None else row.unfamiliar,
            "close_call": _flag(found.close_call if found else None),
            "model_hash": bundle.model_hash,
        }
        return map(named.get, header)

    return csv_text(header, map(cells, patients))


def write_predictions(files: Files, rows: Iterable[Sequence[object]]) -> Path | None:
    """Write `rows` as they come. Earlier predictions move to a new name, which is returned."""
    path = files.table
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with os_errors(f"Cannot write {path}", "What was there before is intact."):
            files.earlier()  # before the work, as well as after it
            make_folder(path.parent)
            with open(
                partial, "x", encoding="utf-8", errors="surrogateescape", newline="", opener=owner_only
            ) as file:
                file.writelines(map(csv_line, rows))
                file.flush()
                os.fsync(file.fileno())
            earlier = files.set_aside()
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
    return earlier
