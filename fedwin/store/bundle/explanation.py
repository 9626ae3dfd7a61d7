"""A prediction's picture: the image, and beside it the regions that speak for each answer."""

from pathlib import Path

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn

from fedwin.data import Preprocessing, to_tensor
from fedwin.data.images.preprocessing import Placement
from fedwin.data.images.reader import ImageSource, open_image
from fedwin.errors import UserError, require_extra
from fedwin.store.bundle.gradcam import cams_of
from fedwin.tasks import Classification, Decision, Multilabel, Task

SIDE, CAPTION, GAP = 384, 44, 6  # pixels
OPACITY = 0.65  # where the map is highest
MOST_FINDINGS = 5


def check_explainable(task: Task) -> None:
    """Refuse a task that has no maps, and say how to install Captum if it is absent."""
    if not isinstance(task, Classification | Multilabel):
        raise UserError("explain=true shows where a class was seen, and this model's masks say that already.")
    require_extra("explain", "explain=true", "captum")


class Explainer:
    """Draws the pictures for `model`, which is in the view that predicts."""

    def __init__(
        self, model: nn.Module, task: Task, decision: Decision, steps: Preprocessing, device: torch.device
    ) -> None:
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
        cut = self.decision.cuts(self.task.classes)[answer]
        if self.task.positive is not None:
            cut = self.decision.threshold if answer == self.task.positive else 1 - self.decision.threshold
        elif not isinstance(self.task, Multilabel):
            return ""
        return f", threshold {cut:.2f}"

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
