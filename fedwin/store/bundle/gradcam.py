"""Grad-CAM (Selvaraju et al., 2017) by Captum, on the last feature map of any network.

The map is found by its shape and its gradient, never by a name. In a convolutional network it is the last
one before pooling. In a transformer it is the last normalised set of patches that the output depends on: with
a class token, the one that enters the last attention.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count, product
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedwin.errors import UserError
from fedwin.nn import use_reference
from fedwin.nn.blocks import Layout, token_layout
from fedwin.probes.backbone import LAST
from fedwin.probes.model import Probed, WithProbes
from fedwin.probes.readout import resized

Grid = tuple[int, ...]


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
