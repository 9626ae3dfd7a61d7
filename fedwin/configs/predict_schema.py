"""The keys of `fedwin.predict`."""

from collections.abc import Iterator
from dataclasses import dataclass

from fedwin.configs.schema import device_problems, within


@dataclass
class PredictConfig:
    bundle: str | None = None
    images: str | None = None
    out: str = "predictions.csv"
    batch_size: int = 64
    device: str = "auto"

    def problems(self) -> Iterator[str]:
        if self.bundle is None:
            yield "bundle= is needed: the folder `model` of a run"
        if self.images is None:
            yield "images= is needed: an image, or a folder of images"
        yield from within("batch_size", self.batch_size, 1)
        yield from device_problems(self.device)
