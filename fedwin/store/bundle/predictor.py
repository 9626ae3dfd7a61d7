"""The model bundle: all that an unseen hospital needs. Loading one runs no code from it."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.special import logit
from torch import Tensor, nn

from fedwin.data import Preprocessing, to_tensor
from fedwin.data.bags import Bags
from fedwin.data.cache import usual_threads
from fedwin.data.images.reader import UnreadableImage
from fedwin.data.inputs import Sample, inputs_of
from fedwin.data.labels import name_key
from fedwin.data.listing import some
from fedwin.data.remarks import MASK_LIKE, ODD_FILES, Flag, Remark
from fedwin.data.volumes.volume import Volumes
from fedwin.devices import short_of_memory
from fedwin.errors import UserError
from fedwin.federation.tensors import mismatch, under
from fedwin.files import write_atomically
from fedwin.models.running import Collect, bag_batches, batches_of, joined, pick_device, predictions_of
from fedwin.nn import set_domain, use_reference
from fedwin.probes.model import WithProbes, resized
from fedwin.recipe import Recipe
from fedwin.store.bundle.archive import unpacked
from fedwin.store.bundle.bags import MOST_SHOWN, NO_MAPS, contact_sheet, judge_bag
from fedwin.store.bundle.explanation import Explainer, thresholds_of
from fedwin.store.bundle.files import (
    BACKBONE,
    DESCRIPTION,
    PROBES,
    WEIGHTS,
    SiteModel,
    load_site_model,
    read_tensors,
    read_weights,
    write_description,
)
from fedwin.store.bundle.metadata import Refit, read_description
from fedwin.store.bundle.model import logits_and_distance, read_plan, restore_model, restore_probes
from fedwin.tasks import Decision, Segmentation, build_task
from fedwin.tasks.attention import Attention
from fedwin.tasks.base import SEPARATOR
from fedwin.trees import merged

logger = logging.getLogger(__name__)

FEWEST_TO_ADAPT = 10
FEW_VALUES = 3 * 256**2  # so few are predicted in plain PyTorch, as the kernels take half a second to load
CLOSE = math.log(1.5)  # in log odds: around a threshold of 0.5, from 0.4 to 0.6

Preview = tuple[Image.Image, list[np.ndarray]]  # a small picture, and where each structure lies on it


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
    affine: np.ndarray | None = field(default=None, repr=False, compare=False)  # of a volume and its mask
    explanation: Image.Image | None = field(default=None, repr=False, compare=False)  # if it was asked for
    margin: float | None = None  # the log odds between it and another answer, if it has probabilities
    preview: Callable[[], Preview] | None = field(default=None, repr=False, compare=False)
    counted_most: Sequence[int] = ()  # of a bag: the places of those pictures, from the most telling

    @property
    def close_call(self) -> bool | None:
        """Whether odds that were wrong by a factor of 1.5 would change the answer."""
        return None if self.margin is None else self.margin < CLOSE


class Bundle:
    """A trained model in its unseen view or, with `site_state`, in a training hospital's own.

    Args:
        folder: the bundle's folder, or a zip file of it.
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
        self.source = Path(folder).expanduser()
        with unpacked(self.source, self) as self.folder:
            self._load(device, targets or {}, args or {}, site_state, site)

    def _load(
        self,
        device: str,
        targets: dict[str, str],
        args: dict[str, dict[str, Any]],
        site_state: str | Path | None,
        site: str | None,
    ) -> None:
        self.description = read_description(self.folder / DESCRIPTION)
        self.plan = read_plan(self.description, self.folder / DESCRIPTION, targets, args)
        self.preprocessing = Preprocessing.from_dict(self.description.preprocessing)
        self.inputs = inputs_of(self.plan.data)
        self.decision = self.description.decision
        self.strict = True  # whether a volume that seems to be of another modality is refused
        self.device = pick_device(device)
        recipe = Recipe.of(self.plan)
        self.task, self.method = recipe.task, recipe.method
        weights, bank = read_tensors(self.folder, self.description)
        self.has_bank, self.probed = bank is not None, None
        if self.description.has_probes:
            probes, backbone = under(PROBES, weights), under(BACKBONE, weights)
            self.probed = restore_probes(self.plan, probes, backbone, self.folder).to(self.device)
            weights = {name: one for name, one in weights.items() if not name.startswith((PROBES, BACKBONE))}
        own = None if site_state is None else load_site_model(Path(site_state).expanduser(), weights, site)
        self.model = restore_model(recipe, weights, bank, self.folder, own.domains if own else 1)
        self.in_site_view = own is not None
        if own:
            self._take_site_model(own, str(site_state))
        self.model_hash = self.description.model_hash(*([own.sha256, str(own.domain)] if own else []))
        self.model.to(self.device)

    @property
    def classes(self) -> list[str]:
        return self.plan.classes

    @property
    def thresholds(self) -> dict[str, float]:
        """The probability from which each class is predicted, unless three or more classes compete."""
        return thresholds_of(self.task, self.decision)

    @property
    def adapts(self) -> bool:
        """Whether it fits itself to the images that it is given, so that they must come all at once."""
        return not (self.method.single_image or self.in_site_view)

    def name_positive(self, name: str) -> None:
        """Say which of two classes is the positive one, if the bundle does not. No prediction changes."""
        if self.plan.task == "classification" and len(self.classes) == 2 and self.task.positive is None:
            if self.plan.data.bags and name_key(name) != name_key(self.classes[1]):
                raise UserError(
                    f"This model seeks {self.classes[1]} in a bag, so that is its positive class."
                )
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

    def view(self, images: np.ndarray | Volumes | Bags | None = None) -> nn.Module:
        """Return the whole model that predicts. A method that adapts does so to the decoded `images`."""
        seen = np.empty(0) if images is None else images
        self.require_enough(len(seen))
        network = self.method.site_view(self.model) if self.in_site_view else self._unseen_view(seen)
        return WithProbes(self.plan, network, self.probed) if self.probed else network

    def each_output(
        self, images: np.ndarray | Volumes | Bags, batch_size: int = 64, rows: Sequence[int] | None = None
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield the logits and any distances of each batch of images, or of each volume or bag.

        A method that adapts does so to all the `images`, even if only some `rows` are predicted.
        """
        chosen = np.arange(len(images)) if rows is None else np.array(rows, int)
        are_few = isinstance(images, np.ndarray) and images.size <= FEW_VALUES and self.device.type == "cpu"
        layers = use_reference if are_few else nullcontext

        @torch.no_grad()
        def run(model: nn.Module) -> Iterator[Sequence[Tensor]]:
            def predict(batch: Tensor) -> list[Tensor]:
                with layers():
                    return [part for part in logits_and_distance(model, batch) if part is not None]

            if not isinstance(images, Bags):
                yield from predictions_of(predict, batches_of(images, chosen, self.device, batch_size))
                return
            attention = Attention.of(self.plan)
            batches = bag_batches(images[chosen], self.device, attention.pooled, batch_size)
            for members in batches.members:
                yield [
                    part for part in judge_bag(model, attention, batches.of(members))[:2] if part is not None
                ]

        side = self.plan.data.image_size
        with short_of_memory(f"with batch_size={batch_size} and images of {side} pixels. Lower batch_size."):
            from_bank = []
            if self.in_site_view and self.has_bank and not self.probed:  # only the unseen view measures them
                from_bank = [distances for _, *distances in run(self._unseen_view(images))]
            for number, (logits, *own) in enumerate(run(self.view(images))):
                self._require_finite(logits)
                distances = from_bank[number] if from_bank else own
                yield logits, distances[0] if distances else None

    def outputs(
        self, images: np.ndarray | Volumes, batch_size: int = 64, collect: Collect = joined
    ) -> Outputs:
        """Run the model on uint8 [N, H, W, 3], or on `Volumes`. `collect` may reduce logits as they come."""
        distances: list[Tensor] = []

        def each_logits() -> Iterator[Tensor]:
            for logits, found in self.each_output(images, batch_size):
                if found is not None:
                    distances.append(found)
                yield logits

        return Outputs(collect(each_logits()), joined(distances) if distances else None)

    def probabilities(self, images: np.ndarray, batch_size: int = 64) -> np.ndarray:
        """Return [N, classes] for decoded images, uint8 [N, H, W, 3]."""
        return self.task.probabilities(self.outputs(images, batch_size).logits, self.decision)

    def unfamiliar(self, outputs: Outputs) -> np.ndarray | None:
        """Return which images lie beyond the cut-off, if the bundle can tell."""
        cut_off = self.decision.unfamiliar_above
        if outputs.distances is None or cut_off is None:
            return None
        return outputs.distances.astype(float) > cut_off

    def interpret(self, outputs: Outputs, samples: Iterator[Sample] | None = None) -> Iterator[Prediction]:
        """Yield each row's prediction. The next of `samples` takes its mask back to its file's own grid."""
        task, flags = self.task, self.unfamiliar(outputs)
        for row in range(len(outputs.logits)):
            chances = task.probabilities(outputs.logits[row : row + 1], self.decision)
            flag = None if flags is None else bool(flags[row])
            distance = None if outputs.distances is None else float(outputs.distances[row])
            sample = next(samples) if samples else None
            if isinstance(task, Segmentation):
                mask = sample.restore(chances[0]) if sample else task.predicted(chances, self.decision)[0]
                found = Prediction(task.names(mask[None])[0], {}, flag, distance, task.areas(mask), mask)
            else:
                found = replace(self._decided(chances[0]), unfamiliar=flag, distance=distance)
            yield replace(found, affine=sample.affine) if sample else found

    def mean_of(self, predictions: Sequence[Prediction]) -> Prediction:
        """Predict for one patient, from the mean of their images' probabilities, numbers or areas."""
        if names := predictions[0].areas:
            areas = {name: float(np.mean([one.areas[name] for one in predictions])) for name in names}
            return Prediction(SEPARATOR.join(name for name in areas if areas[name]), {}, areas=areas)
        rows = [[*one.probabilities.values()] or [float(one.prediction)] for one in predictions]
        return self._decided(np.mean(rows, axis=0))

    def predict_each(
        self,
        sources: Sequence[Any],
        batch_size: int = 64,
        steps: Preprocessing | None = None,
        *,
        explain: bool = False,
        previews: bool = False,
        threads: int = 0,
    ) -> Iterator[Prediction | UnreadableImage]:
        """Yield a prediction for each image or volume in turn, or why it cannot be read.

        Only a batch or two is in memory at a time. `steps` replace the bundle's preprocessing. With
        `previews`, a prediction's `preview` draws it, if that is called before the next is taken.
        """
        steps, remarked = steps or self.preprocessing, dict[Remark, list[str]]()
        size, remaining = None if self.adapts else batch_size, iter(sources)
        explainer, threads = None, threads or _threads_for(sources)
        for samples, images in self.inputs.groups(sources, steps, size, threads, self.strict):
            if explain and len(images):  # a method that adapts has only one group
                explainer = explainer or self.explainer(images)
            predictions = self._predictions(images, samples, batch_size)
            for sample, source in zip(samples, remaining, strict=False):
                if isinstance(sample, UnreadableImage):
                    yield sample
                    continue
                for remark in set(sample.remarks) if isinstance(source, str | Path) else ():
                    remarked.setdefault(remark, []).append(str(source))
                found = next(predictions)
                picture = explainer.picture(source, found.probabilities, steps) if explainer else None
                preview = partial(self._preview, sample, found.mask) if previews else None
                yield replace(found, explanation=picture, preview=preview)
        if len(remarked.get(Flag.LIKE_A_MASK, [])) > self.inputs.most_like_masks * len(sources):
            del remarked[Flag.LIKE_A_MASK]
        for remark, text in (ODD_FILES | {Flag.LIKE_A_MASK: MASK_LIKE}).items():
            if remark in remarked:
                logger.warning(f"There are {text}: {some(remarked[remark])}.")

    def predict_volumes(
        self, paths: Sequence[str], window: tuple[float, float] | None = None
    ) -> Iterator[Prediction | UnreadableImage]:
        """As `predict_each`, with a CT `window` in the place of the bundle's."""
        return self.predict_each(paths, steps=replace(self.preprocessing, window=window))

    def predict_many(self, images: Sequence[Any], batch_size: int = 64) -> list[Prediction]:
        """Predict files, PIL images or arrays; or with a model for volumes, their paths."""
        predictions = []
        for found in self.predict_each(images, batch_size):
            if isinstance(found, UnreadableImage):
                raise found
            predictions.append(found)
        return predictions

    def predict(self, image: Any) -> Prediction:
        """Predict a file, a PIL image or an array."""
        return self.predict_many([image])[0]

    def predict_bag(
        self, pictures: Sequence[Any], batch_size: int = 64, steps: Preprocessing | None = None
    ) -> Prediction:
        """Predict one bag from its files, PIL images or arrays. One that cannot be read raises its error."""
        if not (self.plan.data.bags and len(pictures)):
            raise UserError("predict_bag needs a model that was trained on bags, and a picture or more.")
        own, threads = steps or self.preprocessing, _threads_for(pictures)

        def read(sources: Sequence[Any]) -> Iterator[tuple[list[Sample], Any]]:
            for samples, pixels in self.inputs.groups(sources, own, batch_size, threads, self.strict):
                if errors := [one for one in samples if isinstance(one, UnreadableImage)]:
                    raise errors[0]
                yield [one for one in samples if isinstance(one, Sample)], pixels

        with short_of_memory(f"with batch_size={batch_size}. Lower it."):
            batches = (to_tensor(pixels, self.device) for _, pixels in read(pictures))
            logits, distance, counted = judge_bag(self.view(), Attention.of(self.plan), batches)
        self._require_finite(logits)
        places = counted.argsort(descending=True, stable=True)[:MOST_SHOWN].tolist()

        def preview() -> Preview:
            groups = read([pictures[place] for place in places])
            return contact_sheet([one.preview(None)[0] for samples, _ in groups for one in samples]), []

        (found,) = self.interpret(Outputs(joined([logits]), None if distance is None else joined([distance])))
        return replace(found, preview=preview, counted_most=places)

    def explainer(self, images: np.ndarray | Volumes | None = None) -> Explainer:
        """Return what draws Grad-CAM pictures. A method that adapts needs the `images` that it predicts."""
        if self.plan.data.bags:
            raise UserError(NO_MAPS)
        self.inputs.require_images("Explanations are drawn for images, not for volumes.")
        return Explainer(self.view(images), self.task, self.decision, self.preprocessing, self.device)

    def explain(self, image: Any) -> Image.Image:
        """Draw the image beside a Grad-CAM map of its prediction, as `predict explain=true` does."""
        probabilities = self.predict(image).probabilities
        return self.explainer().picture(image, probabilities)

    def save_refitted(self, folder: Path, decision: Decision, refit: Refit) -> str:
        """Write a copy that decides otherwise, and return its hash."""
        description = self.description.model_copy(update={"decision": decision, "refit": refit})
        write_atomically(folder / WEIGHTS, read_weights(self.folder, description))
        write_description(folder, description, Recipe(self.plan, self.task, self.method))
        return description.model_hash()

    def _require_finite(self, logits: Tensor) -> None:
        if not logits.isfinite().all():
            raise UserError(f"The model in {self.source} gives outputs that are not finite. Do not use it.")

    def _decided(self, chances: np.ndarray) -> Prediction:
        """Predict from one row of probabilities. Without thresholds, the margin is over the runner-up."""
        said = self.task.predictions(chances[None], self.decision)[0]
        if not self.task.outcomes:  # a number has no probabilities
            return Prediction(said, {})
        by_class, cuts = dict(zip(self.classes, chances.tolist(), strict=True)), self.thresholds
        if cuts:
            own, cut = logit(np.clip([[by_class[name] for name in cuts], [*cuts.values()]], 1e-12, 1 - 1e-12))
            margin = np.abs(own - cut).min()
        else:
            logs = np.log(np.maximum([chances, self.decision.cuts(self.classes)], 1e-12))
            margin = np.ptp(np.sort(logs[0] - logs[1])[-2:])
        return Prediction(said, by_class, margin=float(margin))

    def _preview(self, sample: Sample, mask: np.ndarray | None) -> Preview:
        picture, shown = sample.preview(mask)
        structures = self.task.structures.values() if isinstance(self.task, Segmentation) else []
        return picture, [np.isin(shown, classes) for classes in structures]

    def _unseen_view(self, images: Any) -> nn.Module:
        def batches() -> Iterable[Tensor]:
            """Those that adaptation read in the run, whatever a prediction's `batch_size` is."""
            found = batches_of(images, np.arange(len(images)), self.device)
            return (resized(batch, self.plan.data.image_shape) for batch in found) if self.probed else found

        return self.method.unseen_view(self.model, batches)

    def _predictions(
        self, images: np.ndarray | Volumes, samples: list[Sample | UnreadableImage], batch_size: int
    ) -> Iterator[Prediction]:
        readable = (sample for sample in samples if isinstance(sample, Sample))
        for logits, distances in self.each_output(images, batch_size):
            outputs = Outputs(joined([logits]), None if distances is None else joined([distances]))
            yield from self.interpret(outputs, readable)

    def _take_site_model(self, own: SiteModel, source: str) -> None:
        local = self.method.roles(self.model).local
        expected = {name: tensor for name, tensor in self.model.state_dict().items() if name in local}
        if problem := mismatch(own.tensors, expected):
            raise UserError(f"site_state={source} does not fit the bundle's model: {problem}.")
        self.model.load_state_dict(own.tensors, strict=False)
        set_domain(self.model, own.domain)


def _threads_for(sources: Sequence[Any]) -> int:
    """Threads cannot share a PIL image, which may be given twice."""
    return 1 if any(isinstance(one, Image.Image) for one in sources) else usual_threads()
