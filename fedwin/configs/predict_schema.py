"""The keys of the commands that use a bundle: `predict`, `evaluate` and `export`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fedwin.configs.bounds import device_problems, one_of, within
from fedwin.configs.data_schema import DataConfig
from fedwin.configs.plan import PLUG_IN_KINDS


@dataclass
class BundleKeys:
    """`model` and `method` take `_target_` and `args`, for a bundle that was trained with a plug-in."""

    bundle: str | None = None
    model: dict[str, Any] = field(default_factory=dict)
    method: dict[str, Any] = field(default_factory=dict)

    def plug_ins(self, key: str) -> dict[str, Any]:
        return {kind: getattr(self, kind)[key] for kind in PLUG_IN_KINDS if key in getattr(self, kind)}

    def problems(self) -> Iterator[str]:
        if not self.bundle:
            yield "bundle= is needed: the folder `model` of a run"
        for kind in PLUG_IN_KINDS:
            for key, value in getattr(self, kind).items():
                if type(value) is not {"_target_": str, "args": dict}.get(key):
                    yield (
                        f"{kind}.{key}={value} cannot be set: the bundle fixes all but "
                        f"{kind}._target_=package.Name and {kind}.args.NAME=VALUE"
                    )


@dataclass
class RunningKeys(BundleKeys):
    site_state: str | None = None
    site: str | None = None
    batch_size: int = 64
    device: str = "auto"

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from within("batch_size", self.batch_size, 1)
        yield from device_problems(self.device)


@dataclass
class PredictConfig(RunningKeys):
    images: str | None = None
    out: str = "predictions.csv"

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if not self.images:
            yield "images= is needed: an image, or a folder of images"


@dataclass
class EvaluateConfig(RunningKeys):
    out: str = "evaluation"
    measure: str = "auto"
    refit: bool = False
    sensitivity: float | None = None
    group_by: str | None = None
    example_images: int = 0
    min_images: int = 10
    seed: int = 0
    data: DataConfig = field(default_factory=DataConfig)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if not self.data.path:
            yield "data.path= is needed: your <class>/<image> folder, or a manifest"
        yield from self.data.problems()
        yield from one_of("measure", self.measure, ("auto", "scores", "corruption", "retrieval"))
        yield from within("sensitivity", self.sensitivity, 0.01, 1)
        yield from within("min_images", self.min_images, 1)
        yield from within("example_images", self.example_images, 0, 100)
        yield from within("seed", self.seed, 0)
        if self.sensitivity is not None and not self.refit:
            yield "sensitivity= is what a refitted threshold aims for, so it needs refit=true"
        if self.refit and self.site_state:
            yield "refit=true makes a bundle for use without site_state. Leave one of the two out"


@dataclass
class ExportConfig(BundleKeys):
    out: str = "model.onnx"
