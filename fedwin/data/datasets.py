"""A site whose images come from a `torch.utils.data.Dataset`."""

import hashlib
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from fedwin.configs.data_schema import DataConfig
from fedwin.data.cache import Decoded, digest
from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.images.reader import read_image
from fedwin.data.inputs import inputs_of
from fedwin.data.listing import Listing, text_table
from fedwin.data.site import Site
from fedwin.errors import UserError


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
        inputs_of(data).require_images("A Dataset serves images. Give volumes in a manifest or in folders.")
        if data.masks or data.findings:
            raise UserError("A Dataset serves task=classification. Give masks or findings in a manifest.")
        count = None if isinstance(dataset, IterableDataset) else len(dataset)  # type: ignore[arg-type]
        items: Any = dataset if count is None else map(dataset.__getitem__, range(count))
        images: dict[Preprocessing, list[np.ndarray]] = {
            each: [] for each in (Preprocessing.of(data), *further)
        }
        labels, patients = [], []
        for index, item in enumerate(items):
            try:
                if not isinstance(item, tuple | list) or len(item) not in (2, 3):
                    raise UserError("It must be (image, label), or (image, label, patient).")
                for steps, pixels in images.items():
                    pixels.append(read_image(_picture(item[0]), steps))
                labels.append(_label(item[1], classes))
                patients.append(
                    str(np.asarray(item[2]).item()) if len(item) == 3 and item[2] is not None else ""
                )
            except UserError as error:
                raise UserError(f"Item {index} of the dataset of {name}: {error}") from error
        if not labels:
            raise UserError(f"The dataset of {name} is empty.")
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


def _label(label: Any, classes: Sequence[str] | None) -> str:
    if isinstance(label, str):
        return label
    try:
        number = operator.index(label.item() if isinstance(label, np.ndarray) else label)
    except (TypeError, ValueError) as error:
        raise UserError("Its label must be a class's name, or its number as an integer.") from error
    if classes is not None and not 0 <= number < len(classes):
        raise UserError(f"Its label is {number}, and there are {len(classes)} classes.")
    return str(number) if classes is None else classes[number]
