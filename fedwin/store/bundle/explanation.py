"""A prediction's picture: the image, and beside it the regions that speak for each answer.

They come from Grad-CAM (Selvaraju et al., 2017), by Captum, on the network's last feature map. That is found
by its shape and its gradient, never by a name. In a convolutional network it is the last one before pooling.
In a transformer it is the last normalised set of patches that the output depends on: with a class token, the
one that enters the last attention.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn
from torch.nn import functional

from fedwin.data import Preprocessing, to_tensor
from fedwin.data.images.preprocessing import Placement
from fedwin.data.images.reader import ImageSource, open_image
from fedwin.errors import UserError, require_extra
from fedwin.nn import use_reference
from fedwin.nn.structure import Layout, token_layout
from fedwin.probes.backbone import LAST
from fedwin.probes.model import Probed, WithProbes, resized
from fedwin.tasks import Classification, Decision, Multilabel, Task

Grid = tuple[int, ...]

SIDE, CAPTION, GAP = 384, 44, 6  # pixels
OPACITY = 0.65  # where the map is highest
MOST_FINDINGS = 5


class FeatureMap(NamedTuple):
    """What `module` gives at its call number `call`, and how that holds a map."""

    module: nn.Module
    call: int
    layout: Layout


class GradCam:
    """Maps of a model in evaluation mode. It computes on the layers' plain path, which has every gradient."""

    def __init__(self, model: nn.Module, example: Tensor) -> None:
        self.model, self.features = model, find_feature_map(model, example)

    def maps(self, image: Tensor, directions: Tensor) -> Tensor:
        """Map what raises `logits @ direction` in one image [3, H, W]: [directions, *grid], none negative."""
        from captum.attr import LayerGradCam

        found, probe = self.features, nn.Identity()

        def probed(features: Tensor) -> Tensor:
            return probe(features.detach().requires_grad_()).clone()  # a later layer may overwrite it

        def scores(images: Tensor) -> Tensor:
            calls = count(1)

            def through_probe(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
                return found.layout.apply(probed, output) if next(calls) == found.call else output

            with found.module.register_forward_hook(through_probe):
                return self.model(images).float() @ directions.T

        method = LayerGradCam(scores, probe)
        with _input_gradients_only(self.model):
            maps = [
                method.attribute(image[None], row, relu_attributions=True) for row in range(len(directions))
            ]
        return torch.cat(maps)[:, 0].detach()


class ProbeCam:
    """Each patch's part in the probes' logits, over all the blocks that they read.

    Grad-CAM would average the gradient over the patches, and so lose the windows and the deviations. Here it
    stays with its patch, and multiplies that patch's offset from the map's mean.
    """

    def __init__(self, probed: Probed) -> None:
        self.probed = probed

    def maps(self, image: Tensor, directions: Tensor) -> Tensor:
        """As `GradCam.maps`, on the finest of the blocks' grids."""
        backbone = self.probed.backbone
        with torch.no_grad():
            maps, last = backbone.maps(resized(image[None], (backbone.size, backbone.size)))
        with torch.enable_grad():
            maps = [each.requires_grad_() for each in maps]
            scores = (
                self.probed.probes.logits(self.probed.readout(backbone.pooled(maps, last)))[0] @ directions.T
            )
            gradients = [torch.autograd.grad(score, maps, retain_graph=True) for score in scores]
        heat = torch.zeros(len(directions), 1, *maps[0].shape[1:3], device=image.device)
        for index, features in enumerate(each.detach() for each in maps):
            offsets = features - features.mean((1, 2), keepdim=True)
            parts = torch.stack([(each[index] * offsets).sum(-1) for each in gradients])
            heat += functional.interpolate(parts, heat.shape[2:]) * parts.numel() / heat.numel()
        return heat[:, 0].relu()


def cams_of(model: nn.Module, example: Tensor) -> dict[str, GradCam | ProbeCam]:
    """Return a source of maps for each part of the model, under the words that caption its maps."""
    if not isinstance(model, WithProbes):
        return {"Grad-CAM": GradCam(model, example)}
    cams: dict[str, GradCam | ProbeCam] = {}
    if model.network is not None:
        cams["The network's Grad-CAM"] = GradCam(model.network, example)
    has_windows = list(model.probed.readout.widths) != [LAST]
    return cams | {
        "The probes' map": ProbeCam(model.probed) if has_windows else GradCam(model.probed, example)
    }


def find_feature_map(model: nn.Module, example: Tensor) -> FeatureMap:
    """Find the last map on which the output depends. `example` is one image, [3, H, W]."""
    seen: list[tuple[FeatureMap, Tensor]] = []
    calls, grids = Counter[nn.Module](), list[Grid]()

    def record(module: nn.Module, inputs: object, output: object) -> None:
        calls[module] += 1
        if not (isinstance(output, Tensor) and output.requires_grad and output.ndim in (3, 4)):
            return
        if isinstance(module, nn.Conv2d):
            grids.append((output.shape[-2], output.shape[-1]))
        if layout := _layout(module, output, grids):
            seen.append((FeatureMap(module, calls[module], layout), output))

    with _input_gradients_only(model), ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(record))
        logits = model(example[None].clone().requires_grad_()).float()
        # Other shapes, such as that of the attention between patches, can pass for a map.
        alike = [(found, output) for found, output in seen if output.shape == seen[-1][1].shape]
        for found, output in reversed(alike):
            (gradient,) = torch.autograd.grad(logits[0, 0], output, retain_graph=True, allow_unused=True)
            if gradient is not None and gradient[:, found.layout.special :].any():
                return found
    raise UserError(
        "explain=true needs a layer whose features lie on a grid over the image, and on which the output "
        "depends. This network has none."
    )


def _layout(module: nn.Module, output: Tensor, grids: list[Grid]) -> Layout | None:
    """Tell how a layer's output holds a map of two cells or more, after convolutions with these `grids`."""
    if len(output) != 1:
        return None
    if output.ndim == 3:
        layouts = [token_layout(output, grids)] if grids and _is_norm(module) else []
    else:
        _, first, second, third = output.shape
        both = Layout(first, (second, third), channel_axis=1), Layout(third, (first, second))
        layouts = [layout for layout in both if layout.grid in _pooled(grids)]
    return next((layout for layout in layouts if layout and math.prod(layout.grid) > 1), None)


def _pooled(grids: list[Grid]) -> Iterator[Grid]:
    """Yield the grids, and what pooling may leave of them."""
    for grid, stride in product(set(grids), (1, 2, 4, 8, 16, 32)):
        for spare in (0, stride - 1, -1):  # rounded down, rounded up, or by a window of three with no padding
            yield tuple((side + spare) // stride for side in grid)


def _is_norm(module: nn.Module) -> bool:
    """Whether it is one of fedwin's layers, or one whose only weights are vectors."""
    if type(module).__module__.startswith("fedwin.nn."):
        return True
    return isinstance(module, nn.LayerNorm) or {weight.ndim for weight in module.parameters()} == {1}


@contextmanager
def _input_gradients_only(model: nn.Module) -> Iterator[None]:
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        for parameter in learning:
            parameter.requires_grad_(False)
        with use_reference(), torch.enable_grad():
            yield
    finally:
        for parameter in learning:
            parameter.requires_grad_(True)


def check_explainable(task: Task) -> None:
    """Refuse a task that has no maps, and say how to install Captum if it is absent."""
    if not isinstance(task, Classification | Multilabel):
        cause = "this model's masks say that already" if task.outcomes else "this model has no classes"
        raise UserError(f"explain=true shows where a class was seen, and {cause}.")
    require_extra("explain", "explain=true", "captum")


def thresholds_of(task: Task, decision: Decision) -> dict[str, float]:
    """Return the probability from which each class is predicted, unless three or more classes compete."""
    cuts = decision.cuts(task.classes)
    if task.positive is not None:
        cuts = np.where(np.arange(2) == task.positive, decision.threshold, 1 - decision.threshold)
    elif not isinstance(task, Multilabel):
        if len(cuts) != 2:
            return {}
        cuts = np.maximum(cuts, 1e-12) / np.maximum(cuts, 1e-12).sum()
    return dict(zip(task.classes, cuts.tolist(), strict=True))


class Explainer:
    """Draws the pictures for `model`, which is in the view that predicts."""

    def __init__(
        self, model: nn.Module, task: Task, decision: Decision, steps: Preprocessing, device: torch.device
    ) -> None:
        import matplotlib  # a prediction that needs no picture starts without it

        check_explainable(task)
        self.task, self.decision, self.steps, self.device = task, decision, steps, device
        noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
        self.cams = cams_of(model, self._input(steps.apply(Image.fromarray(noise))[0]))
        self.font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 14)

    def picture(
        self, source: ImageSource, probabilities: dict[str, float], steps: Preprocessing | None = None
    ) -> Image.Image:
        """Draw an image, read with `steps` or the bundle's, to which the model gave `probabilities`."""
        opened, chances = open_image(source, steps or self.steps), np.array([*probabilities.values()])
        pixels, placement = self.steps.apply(opened.picture, opened.aspect)
        width, height = opened.picture.width, opened.picture.height * opened.aspect
        size = (
            max(round(SIDE * width / max(width, height)), 1),
            max(round(SIDE * height / max(width, height)), 1),
        )
        plain = opened.picture.convert("RGB").resize(size, Image.Resampling.BICUBIC)
        answers, directions, word = self._answers(chances)
        heats = {
            name: cam.maps(self._input(pixels), directions).cpu().numpy() for name, cam in self.cams.items()
        }
        panels = [(plain, "Image", "")]
        for row, answer in enumerate(answers):
            title = f"{word} (p = {chances[answer]:.2f}{self._cut(answer)}): {self.task.classes[answer]}"
            for name, heat in ((name, maps[row]) for name, maps in heats.items()):
                cells = f"{name} on {heat.shape[1]} x {heat.shape[0]} cells"
                detail = cells if heat.any() else f"{name}: no region speaks for it"
                panels.append((overlay(plain, heat, placement, pixels.shape[:2]), title, detail))
        return self._sheet(panels)

    def _cut(self, answer: int) -> str:
        """Word the threshold, without which a class that is predicted at p = 0.3 looks like a mistake."""
        cut = thresholds_of(self.task, self.decision).get(self.task.classes[answer])
        return "" if cut is None else f", threshold {cut:.2f}"

    def _input(self, pixels: np.ndarray) -> Tensor:
        return to_tensor(pixels[None], self.device)[0]

    def _answers(self, chances: np.ndarray) -> tuple[list[int], Tensor, str]:
        """Choose the classes to explain, and for each a weighting of the logits."""
        said, directions = self.task.predicted(chances[None], self.decision)[0], torch.eye(len(chances))
        if isinstance(self.task, Multilabel):
            likeliest = np.argsort(-chances, kind="stable").tolist()
            found = [index for index in likeliest if said[index]][:MOST_FINDINGS]
            answers, word = (found, "Found") if found else (likeliest[:1], "Not found")
        else:  # softmax ignores what raises every logit, so a class is measured against the others
            answers, word, directions = [int(said)], "Predicted", directions - 1 / len(chances)
        return answers, directions[answers].to(self.device), word

    def _sheet(self, panels: list[tuple[Image.Image, str, str]]) -> Image.Image:
        size = len(panels) * (SIDE + GAP) - GAP, CAPTION + panels[0][0].height
        pen = ImageDraw.Draw(sheet := Image.new("RGB", size, "white"))
        for index, (panel, *lines) in enumerate(panels):
            left = index * (SIDE + GAP)
            sheet.paste(panel, (left, CAPTION))
            for top, colour, line in zip((4, 23), ("black", "dimgrey"), lines, strict=True):
                text = " ".join(line.split())[:100]
                while self.font.getlength(text) > SIDE - 4:
                    text = f"{text[:-2]}…"
                pen.text((left + 2, top), text, colour, self.font)
        return sheet


def overlay(plain: Image.Image, heat: np.ndarray, placement: Placement, seen: tuple[int, ...]) -> Image.Image:
    """Draw the map in colour over the image in grey. What the model was not shown is dark.

    `plain` is the whole image at any scale, and `seen` the height and width of the model's input.
    """
    import matplotlib

    across, down = (shown / own for shown, own in zip(plain.size, placement.size, strict=True))
    left, top, right, bottom = (
        round(e * s) for e, s in zip(placement.source, (across, down) * 2, strict=True)
    )
    cells = (heat.shape[1] / seen[1], heat.shape[0] / seen[0]) * 2
    x0, y0, x1, y1 = (
        min(e * c, n) for e, c, n in zip(placement.target, cells, heat.shape[::-1] * 2, strict=True)
    )
    scaled = Image.fromarray((heat / max(heat.max(), 1e-30)).astype(np.float32))
    level = np.asarray(
        scaled.resize(
            (max(right - left, 1), max(bottom - top, 1)), Image.Resampling.BILINEAR, (x0, y0, x1, y1)
        )
    )
    level = level[: plain.height - top, : plain.width - left]
    grey = np.asarray(plain.convert("L").convert("RGB")) / 255
    result, part = grey / 4, np.s_[top : top + level.shape[0], left : left + level.shape[1]]
    weight = OPACITY * level[..., None]
    result[part] = (1 - weight) * grey[part] + weight * matplotlib.colormaps["plasma"](level)[..., :3]
    return Image.fromarray((255 * result).round().astype(np.uint8))
