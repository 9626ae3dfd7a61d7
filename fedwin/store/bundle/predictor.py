"""The model bundle: all that an unseen hospital needs. Loading one runs no code from it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from fedwin.data import Preprocessing
from fedwin.data.images.preprocessing import Placement
from fedwin.data.images.reader import UnreadableImage, read_placed
from fedwin.data.volumes.cached import Volumes
from fedwin.devices.graphs import Replayer
from fedwin.devices.memory import short_of_memory
from fedwin.errors import UserError, raise_problems
from fedwin.federation.tensors import mismatch, under
from fedwin.methods import build_method
from fedwin.models.running import Collect, batches_of, joined, logits_of, pick_device
from fedwin.nn import set_domain
from fedwin.probes.model import WithProbes
from fedwin.probes.readout import resized
from fedwin.store.bundle.explanation import Explainer
from fedwin.store.bundle.familiarity import outputs_of
from fedwin.store.bundle.files import (
    BACKBONE,
    DESCRIPTION,
    PROBES,
    read_tensors,
    read_weights,
    save_bundle,
    write_bundle,
)
from fedwin.store.bundle.metadata import Refit, read_description
from fedwin.store.bundle.network import read_plan, restore_model, restore_probes
from fedwin.store.bundle.site_model import SiteModel, load_site_model
from fedwin.store.bundle.volumes import VolumeOutput, file_outputs
from fedwin.tasks import Decision, Segmentation, build_task
from fedwin.trees import merged

__all__ = ["Bundle", "Outputs", "Prediction", "save_bundle"]

FEWEST_TO_ADAPT = 10


@dataclass(frozen=True)
class Outputs:
    logits: np.ndarray  # [N, classes], or [N, classes, S, S] for masks
    distances: np.ndarray | None  # [N], if the bundle has probes or a bank


@dataclass(frozen=True)
class Prediction:
    """For a mask, `prediction` names the structures found, and `areas` gives their shares of the image."""

    prediction: str
    probabilities: dict[str, float]
    unfamiliar: bool | None = None  # None if the bundle cannot tell
    distance: float | None = None
    areas: dict[str, float] = field(default_factory=dict)
    mask: np.ndarray | None = field(default=None, repr=False, compare=False)  # classes, at the input's size
    affine: np.ndarray | None = field(
        default=None, repr=False, compare=False
    )  # of a volume and its mask, in mm


class Bundle:
    """A trained model in its unseen view or, with `site_state`, in a training hospital's own.

    Args:
        targets: plug-ins by import path, as {"model": "pkg.Net"}.
        args: plug-ins' arguments that are text, as {"model": {"activation": "gelu"}}.
        site_state: the folder of a hospital that trained in this bundle's run.
        site: which of the hospitals in `site_state`, if they were pooled.
    """

    def __init__(
        self,
        folder: str | Path,
        device: str = "auto",
        targets: dict[str, str] | None = None,
        *,
        args: dict[str, dict[str, Any]] | None = None,
        site_state: str | Path | None = None,
        site: str | None = None,
    ) -> None:
        self.folder = Path(folder).expanduser()
        self.description = read_description(self.folder / DESCRIPTION)
        self.plan = read_plan(self.description, self.folder / DESCRIPTION, targets or {}, args or {})
        self.preprocessing = Preprocessing.from_dict(self.description.preprocessing)
        if self.plan.data.volumes.enabled:
            self.preprocessing = Preprocessing.of(self.plan.data)
        self.decision = self.description.decision
        self.strict = True  # whether a volume that seems to be of another modality is refused
        self.device = pick_device(device)
        self.task = build_task(self.plan)
        self.method = build_method(self.plan.method)
        weights, bank = read_tensors(self.folder, self.description)
        self.has_bank, self.probed = bank is not None, None
        if self.description.has_probes:
            self.probed = restore_probes(
                self.plan, under(PROBES, weights), under(BACKBONE, weights), self.folder
            )
            self.probed.to(self.device)
            weights = {
                name: tensor for name, tensor in weights.items() if not name.startswith((PROBES, BACKBONE))
            }
        own = None if site_state is None else load_site_model(Path(site_state).expanduser(), weights, site)
        domains = own.domains if own else 1
        self.model = restore_model(self.plan, self.method, weights, bank, self.folder, domains)
        self.in_site_view = own is not None
        if own:
            self._take_site_model(own, str(site_state))
        self.model_hash = self.description.model_hash(*([own.sha256, str(own.domain)] if own else []))
        self.model.to(self.device)
        self._replayer = Replayer("Prediction", self.device, self.model.modules())

    @property
    def classes(self) -> list[str]:
        return self.plan.classes

    @property
    def adapts(self) -> bool:
        """Whether it fits itself to the images that it is given, so that they must come all at once."""
        return not (self.method.single_image or self.in_site_view)

    def name_positive(self, name: str) -> None:
        """Say which of two classes is the positive one, if the bundle does not. No prediction changes."""
        if self.plan.task == "classification" and len(self.classes) == 2 and self.task.positive is None:
            self.plan.data.positive_class, cuts = name, self.decision.cuts(self.classes)
            self.task = build_task(self.plan)
            self.decision = replace(
                self.decision, threshold=float(cuts[self.task.positive] / cuts.sum()), thresholds={}
            )
            named = {"positive_class": self.task.positive_class}
            architecture = merged(self.description.architecture, {"data": named})
            self.description = self.description.model_copy(
                update=named | {"architecture": architecture}
            ).sealed()

    def require_enough(self, images: int) -> None:
        if self.adapts and images < FEWEST_TO_ADAPT:
            raise UserError(
                f"method={self.plan.method.name} adapts to the images that it is given, and needs at least "
                f"{FEWEST_TO_ADAPT} of one hospital at once, not {images}. Give the whole folder."
            )

    def outputs(
        self, images: np.ndarray | Volumes, batch_size: int = 64, collect: Collect = joined
    ) -> Outputs:
        """For decoded images, uint8 [N, H, W, 3], or `Volumes`. `collect` may reduce logits as they come."""
        self.require_enough(len(images))
        side = self.plan.data.image_size
        with short_of_memory(f"with batch_size={batch_size} and images of {side} pixels. Lower batch_size."):
            outputs = self._outputs(images, batch_size, collect)
        if not np.isfinite(outputs.logits).all():
            raise UserError(f"The model in {self.folder} gives outputs that are not finite. Do not use it.")
        return outputs

    def _outputs(self, images: np.ndarray | Volumes, batch_size: int, collect: Collect) -> Outputs:
        def batches() -> Iterable[Tensor]:
            return batches_of(images, np.arange(len(images)), self.device, batch_size)

        model = self.view(images)
        if self.in_site_view and not self.probed:
            logits, distances = logits_of(model, batches(), collect), None
            if self.has_bank:
                distances = outputs_of(self.method.unseen_view(self.model, batches), batches(), collect)[1]
        else:
            lasting = model is self.model and not self.adapts
            logits, distances = outputs_of(model, batches(), collect, self._replayer if lasting else None)
        return Outputs(logits, distances)

    def view(self, images: np.ndarray | Volumes | None = None) -> nn.Module:
        """The whole model that predicts. A method that adapts does so to the decoded `images`."""
        seen = np.empty(0) if images is None else images

        def batches() -> Iterable[Tensor]:
            """Those that adaptation read in the run, whatever a prediction's `batch_size` is."""
            found = batches_of(seen, np.arange(len(seen)), self.device)
            return (resized(batch, self.plan.data.image_shape) for batch in found) if self.probed else found

        method = self.method
        network = (
            method.site_view(self.model) if self.in_site_view else method.unseen_view(self.model, batches)
        )
        return WithProbes(self.plan, network, self.probed) if self.probed else network

    def probabilities(self, images: np.ndarray, batch_size: int = 64) -> np.ndarray:
        """[N, classes] for decoded images, uint8 [N, H, W, 3]."""
        return self.task.probabilities(self.outputs(images, batch_size).logits, self.decision)

    def unfamiliar(self, outputs: Outputs) -> np.ndarray | None:
        """Which images lie beyond the cut-off, if the bundle can tell."""
        cut_off = self.decision.unfamiliar_above
        if outputs.distances is None or cut_off is None:
            return None
        return outputs.distances.astype(float) > cut_off

    def interpret(
        self, outputs: Outputs, placements: Sequence[Placement | VolumeOutput] = ()
    ) -> Iterator[Prediction]:
        """`placements` take masks back to their images' sizes."""
        task, flags = self.task, self.unfamiliar(outputs)
        for row in range(len(outputs.logits)):
            chances = task.probabilities(outputs.logits[row : row + 1], self.decision)
            flag = None if flags is None else bool(flags[row])
            distance = None if outputs.distances is None else float(outputs.distances[row])
            if isinstance(task, Segmentation):
                mask = (
                    placements[row].restored(chances[0])
                    if placements
                    else task.predicted(chances, self.decision)[0]
                )
                yield Prediction(task.names(mask[None])[0], {}, flag, distance, task.areas(mask), mask)
            else:
                by_class = dict(zip(self.classes, chances[0].tolist(), strict=True))
                yield Prediction(task.predictions(chances, self.decision)[0], by_class, flag, distance)

    def predict_volumes(
        self, paths: Sequence[str], window: Sequence[float] | None = None
    ) -> Iterator[Prediction | UnreadableImage]:
        """For each NIfTI file or folder of DICOM slices in turn. A mask is on the input's own grid."""
        for found in file_outputs(self, paths, window):
            if isinstance(found, UnreadableImage):
                yield found
            else:
                (prediction,) = self.interpret(Outputs(found.logits, found.distances), [found])
                yield replace(prediction, affine=found.volume.stored.affine)

    def predict_many(self, images: Sequence[Any], batch_size: int = 64) -> list[Prediction]:
        """Predict files, PIL images or arrays; or with a model for volumes, their paths."""
        if self.plan.data.volumes.enabled:
            if not all(isinstance(image, str | Path) for image in images):
                raise UserError("A volume needs its affine: give a NIfTI file, or a folder of DICOM slices.")
            found = list(self.predict_volumes([*map(str, images)]))
            raise_problems("Cannot predict", (str(one) for one in found if isinstance(one, UnreadableImage)))
            return [one for one in found if isinstance(one, Prediction)]
        if not len(images):
            return []
        pixels, placements = zip(*(read_placed(image, self.preprocessing) for image in images), strict=True)
        return list(self.interpret(self.outputs(np.stack(pixels), batch_size), placements))

    def predict(self, image: Any) -> Prediction:
        """Predict a file, a PIL image or an array."""
        return self.predict_many([image])[0]

    def explainer(self, images: np.ndarray | None = None) -> Explainer:
        """It draws Grad-CAM pictures. A method that adapts needs the decoded `images` that it predicts."""
        if self.plan.data.volumes.enabled:
            raise UserError("Explanations are drawn for images, not for volumes.")
        return Explainer(self.view(images), self.task, self.decision, self.preprocessing, self.device)

    def explain(self, image: Any) -> Image.Image:
        """The image beside a Grad-CAM map of its prediction, as `predict explain=true` draws it."""
        probabilities = self.predict(image).probabilities
        return self.explainer().picture(image, probabilities)

    def save_refitted(self, folder: Path, decision: Decision, refit: Refit) -> str:
        """Write a copy that decides otherwise, and return its hash."""
        description = self.description.model_copy(update={"decision": decision, "refit": refit})
        write_bundle(folder, description, self.plan, read_weights(self.folder, description), self.has_bank)
        return description.model_hash()

    def _take_site_model(self, own: SiteModel, source: str) -> None:
        local = self.method.roles(self.model).local
        expected = {name: tensor for name, tensor in self.model.state_dict().items() if name in local}
        if problem := mismatch(own.tensors, expected):
            raise UserError(f"site_state={source} does not fit the bundle's model: {problem}.")
        self.model.load_state_dict(own.tensors, strict=False)
        set_domain(self.model, own.domain)
