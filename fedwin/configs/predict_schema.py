"""The keys of the commands that use a bundle: `predict`, `evaluate` and `export`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from fedwin.configs.data_schema import BitDepth, DataConfig, Frame, Window
from fedwin.configs.plan import PLUG_IN_KINDS
from fedwin.configs.typed import Count, Device, Keys, Natural, Number, Whole
from fedwin.configs.volume_schema import Patch


@dataclass
class BundleKeys(Keys):
    """`model` and `method` take `_target_` and `args`, for a bundle that was trained with a plug-in."""

    bundle: str | None = None
    """The bundle's folder, `RUN/model`. It is never written to."""
    model: dict[str, Any] = field(default_factory=dict)
    """`model._target_` and `model.args`, for a bundle of your own network."""
    method: dict[str, Any] = field(default_factory=dict)
    """`method._target_` and `method.args`, for a bundle of your own method."""

    def plug_ins(self, key: str) -> dict[str, Any]:
        return {kind: getattr(self, kind)[key] for kind in PLUG_IN_KINDS if key in getattr(self, kind)}

    def conflicts(self) -> Iterator[str]:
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
    """A training hospital's own folder, to predict with its own DSBN."""
    site: str | None = None
    """The hospital's name, where a manifest or a pooled `site_state` has several."""
    batch_size: Count = 64
    """Images at a time."""
    device: Device = "auto"
    """As in training."""


@dataclass
class PredictConfig(RunningKeys):
    images: str | None = None
    """An image, or a folder of images."""
    out: str = "predictions.csv"
    """The table to write."""
    explain: bool = False
    """Also write a Grad-CAM picture of each prediction, to a folder beside `out`."""
    window: Window | None = None
    """This site's own `data.window`. Unset, the bundle's."""
    bit_depth: BitDepth | None = None
    """This site's own `data.bit_depth`. Unset, the bundle's."""
    frame: Frame | None = None
    """This site's own `data.frame`. Unset, the bundle's."""
    strict: bool = True
    """Refuse a volume that looks like CT to a model of MRI, and the reverse."""

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if not self.images:
            yield "images= is needed: an image, or a folder of images"


@dataclass
class EvaluateConfig(RunningKeys):
    out: str = "evaluation"
    """A new or empty folder."""
    measure: Literal["auto", "scores", "corruption", "retrieval"] = "auto"
    """What to measure; `auto` tells corruption and retrieval sets by their files."""
    refit: bool = False
    """Also write the refitted bundle `out/model`."""
    sensitivity: Annotated[Number, Field(ge=0.01, le=1)] | None = None
    """With `refit`, the sensitivity that the threshold must reach. Unset, best balanced accuracy."""
    group_by: str | None = None
    """Break the report down by this column of the manifest."""
    example_images: Annotated[Whole, Field(ge=0, le=100)] = 0
    """Show this many of the worst errors in the report."""
    min_images: Count = 10
    """A finding with fewer readings is not scored."""
    seed: Natural = 0
    """Of the bootstrap and the folds."""
    data: DataConfig = field(default_factory=DataConfig)

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if not (self.data.path or self.data.site_keys):
            yield "data.path= is needed: your <class>/<image> folder, or a manifest"
        if self.sensitivity is not None and not self.refit:
            yield "sensitivity= is what a refitted threshold aims for, so it needs refit=true"
        if self.refit and self.site_state:
            yield "refit=true makes a bundle for use without site_state. Leave one of the two out"


@dataclass
class ExportConfig(BundleKeys):
    out: str = "model.onnx"
    """The ONNX file to write."""
    patch: Patch | None = None
    """For volumes, the graph's input as `[x,y,z]`. Unset, the bundle's `data.volumes.patch`."""
