"""Grad-CAM (Selvaraju et al., 2017) by Captum, on the last feature map of any network.

The map is found by its shape and its gradient, never by a name. In a convolutional network it is the last
one before pooling. In a transformer it is the last normalised set of patches that the output depends on: with
a class token, the one that enters the last attention.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedwin.errors import UserError, require_extra
from fedwin.nn import use_reference
from fedwin.probes.backbone import LAST
from fedwin.probes.model import Probed, WithProbes
from fedwin.probes.readout import resized

MOST_EXTRA_TOKENS = 8  # class, distillation and register tokens, which come before the patches

Grid = tuple[int, int]


@dataclass(frozen=True)
class FeatureMap:
    """What `module` gives at its call number `call`: [N, C, H, W], [N, H, W, C] or [N, tokens, C]."""

    module: nn.Module
    call: int
    grid: Grid
    channels_first: bool

    def as_image(self, output: Tensor) -> Tensor:
        """[N, C, H, W], without any extra token."""
        if self.channels_first:
            return output
        patches = output.flatten(1, -2)[:, -self.grid[0] * self.grid[1] :]
        return patches.transpose(1, 2).unflatten(2, self.grid)

    def put_back(self, image: Tensor, output: Tensor) -> Tensor:
        """Undo `as_image`, into a new tensor that a later layer may overwrite."""
        if self.channels_first:
            return image.clone()
        patches, tokens = image.flatten(2).transpose(1, 2), output.flatten(1, -2)
        return torch.cat([tokens[:, : -patches.shape[1]], patches], 1).view(output.shape)


class GradCam:
    """For a model in evaluation mode. It computes on the layers' plain path, which has every gradient."""

    def __init__(self, model: nn.Module, example: Tensor) -> None:
        require_extra("explain", "explain=true", "captum")
        self.model, self.features = model, find_feature_map(model, example)

    def maps(self, image: Tensor, directions: Tensor) -> Tensor:
        """For one image [3, H, W], what raises `logits @ direction`: [directions, *grid], none negative."""
        from captum.attr import LayerGradCam

        found, probe, calls = self.features, nn.Identity(), Counter[None]()

        def through_probe(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
            calls[None] += 1
            if calls[None] != found.call:
                return output
            return found.put_back(probe(found.as_image(output).detach().requires_grad_()), output)

        def scores(images: Tensor) -> Tensor:
            calls.clear()
            return self.model(images).float() @ directions.T

        method = LayerGradCam(scores, probe)
        with _input_gradients_only(self.model), found.module.register_forward_hook(through_probe):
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
    """A source of maps for each part of the model, under the words that caption its maps."""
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
    """`example` is one image, [3, H, W]."""
    seen: list[tuple[FeatureMap, Tensor]] = []
    calls, grids = Counter[nn.Module](), list[Grid]()

    def record(module: nn.Module, inputs: object, output: object) -> None:
        calls[module] += 1
        if not (isinstance(output, Tensor) and output.requires_grad and output.ndim in (3, 4)):
            return
        if isinstance(module, nn.Conv2d):
            grids.append((output.shape[-2], output.shape[-1]))
        layout = _layout(output.shape, grids) if output.ndim == 4 or _is_norm(module) else None
        if layout:
            seen.append((FeatureMap(module, calls[module], *layout), output))

    with _input_gradients_only(model), ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(record))
        logits = model(example[None].clone().requires_grad_()).float()
        # Other shapes, such as that of the attention between patches, can pass for a map.
        alike = [(found, output) for found, output in seen if output.shape == seen[-1][1].shape]
        for found, output in reversed(alike):
            (gradient,) = torch.autograd.grad(logits[0, 0], output, retain_graph=True, allow_unused=True)
            if gradient is not None and found.as_image(gradient).any():
                return found
    raise UserError(
        "explain=true needs a layer whose features lie on a grid over the image, and on which the output "
        "depends. This network has none."
    )


def _layout(shape: Sequence[int], grids: list[Grid]) -> tuple[Grid, bool] | None:
    """The grid and whether channels come first. A grid is a convolution's, or that after pooling."""
    known = {
        (round_to(height, 2**step), round_to(width, 2**step))
        for height, width in grids
        for step in range(6)
        for round_to in _ROUNDINGS
    }
    known = {grid for grid in known if grid[0] * grid[1] > 1}
    if shape[0] != 1:
        return None
    if len(shape) == 4:
        first, last = (shape[2], shape[3]), (shape[1], shape[2])
        return (first, True) if first in known else (last, False) if last in known else None
    fitting = [grid for grid in known if 0 <= shape[1] - grid[0] * grid[1] <= MOST_EXTRA_TOKENS]
    return (max(fitting), False) if fitting else None


_ROUNDINGS: tuple[Callable[[int, int], int], ...] = (
    lambda size, stride: size // stride,
    lambda size, stride: -(-size // stride),
    lambda size, stride: max((size - 1) // stride, 0),  # a window of three, with no padding
)


def _is_norm(module: nn.Module) -> bool:
    """One of ours, or a layer whose only weights are vectors."""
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
