"""Data that come as Python objects: a node's `Dataset`, and a simulation's Datasets or DataFrame.

A node holds its images in memory. A simulation's become a manifest in the cache, and are then read as any
files are, by its workers, its report and its resume.
"""

import hashlib
import operator
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from fedwin.configs.data_schema import DataConfig
from fedwin.data.cache import Decoded, cache_folder, digest
from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.images.reader import open_image, read_image
from fedwin.data.inputs import inputs_of
from fedwin.data.labels import is_number, name_key
from fedwin.data.listing import Listing, text_table
from fedwin.data.site import Site
from fedwin.data.walk import absolute
from fedwin.errors import UserError, os_errors
from fedwin.files import make_folder, write_atomically

T = TypeVar("T")

_GIVEN = "given-1"  # the cache's folder for such data, with the number of its format


class DatasetSite(Site):
    """Items are (image, label) or (image, label, patient). They are read once, and held in memory.

    They are held at the size of `data`, and under any `further` preprocessing.
    """

    def __init__(
        self,
        name: str,
        dataset: Dataset[Any],
        classes: Sequence[str] | None,
        data: DataConfig,
        further: Sequence[Preprocessing] = (),
    ) -> None:
        every = list(dict.fromkeys((Preprocessing.of(data), *further)))
        items = _items(name, dataset, classes, data, lambda image: [read_image(image, s) for s in every])
        pictures, labels, patients = zip(*items, strict=True)
        images = dict(zip(every, zip(*pictures, strict=True), strict=True))
        columns = {"path": [*map(str, range(len(labels)))], "label": labels, "patient": patients}
        super().__init__(name, Listing(text_table(columns)), replace(data, skip_bad=False))
        self._hashes = [
            hashlib.sha256(image.tobytes()).hexdigest() for image in images[Preprocessing.of(data)]
        ]
        self._decoded = {
            steps: Decoded(np.stack(pixels), {}, {}, digest([name, steps]), digest([steps, *self._hashes]))
            for steps, pixels in images.items()
        }

    def _contents(self) -> list[str]:
        return self._hashes

    def read(self, row: int, preprocessing: Preprocessing) -> np.ndarray:
        return self.images(preprocessing)[row]


def is_dataset(value: Any) -> bool:
    """Whether it is a `Dataset`, or a list of items that serves as one. No key's value is either."""
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], tuple)
    is_indexed = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    is_plain = isinstance(value, Sequence | Mapping | np.ndarray | np.generic | pd.DataFrame | pd.Series)
    return isinstance(value, Dataset) or (is_indexed and not is_plain)


def stored_frame(frame: pd.DataFrame, data: DataConfig) -> Path:
    """Write a manifest's rows into the cache, and return that file. A named index counts as columns."""
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    text = frame.to_csv(index=False, lineterminator="\n")
    path = cache_folder(data.cache) / _GIVEN / digest([text])[:32] / "DataFrame.csv"
    write_atomically(path, text)
    return path


def stored_datasets(given: Any, data: DataConfig) -> Path:
    """Write a Dataset, or one under each site's name, into the cache, and return their manifest.

    The folder is named after its content, so the same data are kept once.
    """
    sites = _by_site(given) if isinstance(given, Mapping) else {"": given}
    root, hashed = cache_folder(data.cache) / _GIVEN, hashlib.sha256()
    with os_errors(f"Cannot write the cache in {root}", "Choose another folder with data.cache."):
        make_folder(root)
        with tempfile.TemporaryDirectory(dir=root) as draft:
            rows: list[tuple[str, str, str, str]] = []
            for number, name in enumerate(sorted(sites)):
                rows += _written(name, sites[name], data, Path(draft, f"site-{number}"), hashed.update)
            table = pd.DataFrame(rows, columns=["site", "path", "label", "patient"])
            blank = [column for column in ("site", "patient") if not table[column].any()]
            text = table.drop(columns=blank).to_csv(index=False, lineterminator="\n")
            write_atomically(Path(draft, "manifest.csv"), text)
            folder = root / digest([text, hashed.hexdigest()])[:32]
            _publish(Path(draft), folder)
    return folder / "manifest.csv"


def _by_site(given: Mapping[Any, Any]) -> dict[str, Any]:
    if others := [str(name) for name, value in given.items() if not is_dataset(value)]:
        raise UserError(
            f"data= holds Datasets, and {others[0]!r} is none. Give keys beside it as text, such as "
            '"data.image_size=64".'
        )
    if len({name_key(str(name)) for name in given} - {""}) < len(given):
        raise UserError(f"data= needs a name of its own for each site, whatever the case: {[*given]}.")
    return {str(name): dataset for name, dataset in given.items()}


def _written(
    name: str, dataset: Any, data: DataConfig, folder: Path, note: Callable[[bytes], None]
) -> Iterator[tuple[str, str, str, str]]:
    """Save each image, whole and without loss, under its item's number, and yield its manifest's row."""
    steps = Preprocessing.of(data)

    def read(image: Any) -> Any:
        return (
            absolute(os.fspath(image)) if isinstance(image, str | os.PathLike) else open_image(image, steps)
        )

    folder.mkdir()
    for index, (image, label, patient) in enumerate(_items(name, dataset, _classes(dataset), data, read)):
        if isinstance(image, Path):  # a file stays where it is
            yield name, str(image), label, patient
            continue
        note(repr((image.picture.mode, image.picture.size)).encode() + image.picture.tobytes())
        image.picture.info.clear()  # its pixels are all that counts
        image.picture.save(folder / f"{index:07d}.png", compress_level=1)
        yield name, f"{folder.name}/{index:07d}.png", label, patient


def _publish(draft: Path, folder: Path) -> None:
    """Move in the files that `folder` lacks, and the manifest last. Another run may be reading the rest."""
    for path in [*draft.glob("*/*.png"), draft / "manifest.csv"]:
        if not (place := folder / path.relative_to(draft)).exists():
            make_folder(place.parent)
            path.replace(place)


def _classes(dataset: Any) -> Sequence[str] | None:
    """Return the names of its numbered labels, also through `random_split` and `+`."""
    if isinstance(dataset, ConcatDataset) and not hasattr(dataset, "classes"):
        first, *others = map(_classes, dataset.datasets)
        if any([*(other or ())] != [*(first or ())] for other in others):
            raise UserError("The parts of a ConcatDataset have different classes, so its labels are unclear.")
        return first
    if (classes := getattr(dataset, "classes", None)) is not None:
        return [*map(str, classes)]
    return _classes(dataset.dataset) if isinstance(dataset, Subset) else None


def _items(
    name: str, dataset: Any, classes: Sequence[str] | None, data: DataConfig, read: Callable[[Any], T]
) -> Iterator[tuple[T, str, str]]:
    """Yield what `read` makes of each item's image, with its label and its patient as text."""
    inputs_of(data).require_images("A Dataset serves images. Give volumes in a manifest or in folders.")
    if data.masks or data.findings:
        raise UserError("A Dataset serves one label an image. Give masks or findings in a manifest.")
    items = dataset if isinstance(dataset, IterableDataset) else map(dataset.__getitem__, range(len(dataset)))
    index, whose = -1, f" of {name}" if name else ""
    for index, item in enumerate(items):
        try:
            if not isinstance(item, tuple | list) or len(item) not in (2, 3):
                raise UserError("It must be (image, label), or (image, label, patient).")
            patient = str(np.asarray(item[2]).item()) if len(item) == 3 and item[2] is not None else ""
            label = _number(item[1]) if data.label_kind == "numbers" else _label(item[1], classes)
            yield read(_picture(item[0])), label, patient
        except UserError as error:
            raise UserError(f"Item {index} of the dataset{whose}: {error}") from error
    if index < 0:
        raise UserError(f"The dataset{whose} is empty.")


def _picture(image: Any) -> Any:
    """A tensor is [C, H, W], as torchvision has it. Anything else is what `read_image` takes."""
    if not isinstance(image, torch.Tensor):
        return image
    if image.dim() not in (2, 3) or (image.dim() == 3 and len(image) not in (1, 3)):
        raise UserError(f"Its image has the shape {list(image.shape)}, not [1 or 3, height, width].")
    if image.is_floating_point():
        image = (image.detach().float() * 255).round()
        if not 0 <= image.min() <= image.max() <= 255:
            raise UserError("Its image is not within 0 to 1. Leave Normalize out: fedwin normalises.")
        image = image.byte()
    return (image.movedim(0, -1).squeeze(-1) if image.dim() == 3 else image).cpu().numpy()


def _number(label: Any) -> str:
    with suppress(TypeError, ValueError, RuntimeError):
        if is_number(text := str(float(label))):
            return text
    raise UserError("With task=regression, its label must be one finite number.")


def _label(label: Any, classes: Sequence[str] | None) -> str:
    """A number is a place among the `classes`. Without those, a label stays as it comes."""
    if isinstance(label, torch.Tensor):
        label = (label.float() if label.dtype == torch.bfloat16 else label).numpy(force=True)
    if isinstance(label, np.ndarray) and label.size == 1:
        label = label.flat[0]
    if isinstance(label, str):
        return str(label)
    if classes is None and isinstance(label, float | np.floating):
        if not np.isfinite(label):
            raise UserError(f"Its label is {label}.")
        return np.format_float_positional(label, trim="-")
    try:
        number = operator.index(int(label) if isinstance(label, np.bool_) else label)
    except TypeError as error:
        wanted = (
            "one name or one number" if classes is None else "a class's name, or its number as an integer"
        )
        raise UserError(f"Its label must be {wanted}.") from error
    if classes is not None and not 0 <= number < len(classes):
        raise UserError(f"Its label is {number}, and there are {len(classes)} classes.")
    return str(number) if classes is None else classes[number]
