"""What the layers have in common, and the settings of WIN and DCN."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor, nn

from fedwin.errors import UserError

BatchNorm = nn.BatchNorm2d  # what networks for images are built with
AnyBatchNorm = nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm  # what methods find
InstanceNorm = nn.InstanceNorm2d | nn.InstanceNorm3d
Model = TypeVar("Model", bound=nn.Module)

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by a tensor's number of dimensions

REGIONS = ("window", "block", "pixel", "mask", "global", "speckle")
MOMENTS = ("both", "mean", "variance")


@dataclass
class JointPass:
    """One forward pass of both views: the site's in the first half of a batch, the unseen in the second.

    A layer that gets only `shared_images` rows is where the views part: it gives those rows to both.
    """

    shared_images: int | None
    errors: list[Tensor] = field(default_factory=list)


class Norm2d(nn.Module):
    """A normalisation of [N, C, H, W] or [N, C, D, H, W], and then what the layer it replaced applied."""

    per_image = True  # takes a variance over each map, so a map needs two pixels

    def __init__(self, channels: int, eps: float) -> None:
        super().__init__()
        self.num_features = channels
        self.eps = eps
        self.after: nn.Sequential | None = None

    def check(self, x: Tensor) -> None:
        """Refuse input of the wrong shape."""
        shape = x.shape
        if len(shape) not in (4, 5) or shape[1] != self.num_features:
            raise UserError(
                f"{type(self).__name__} expects [N, {self.num_features}, H, W] or "
                f"[N, {self.num_features}, D, H, W], not {list(shape)}."
            )
        if self.per_image and math.prod(shape[2:]) < 2:
            raise UserError(
                f"{type(self).__name__}({self.num_features}) got a {sides(shape[2:])} map, which has no "
                "variance. Use larger images: `convert(..., image_size=...)` names a size that works."
            )

    def finish(self, y: Tensor) -> Tensor:
        return y if self.after is None else self.after(y)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"


def sides(size: Iterable[int]) -> str:
    return " x ".join(map(str, size))


def channels_last(model: Model) -> Model:
    """Put the filters of a network for images or volumes in the order that the CPU's kernels read."""
    for layer in model.modules():
        for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
            if tensor.ndim in CHANNELS_LAST:
                tensor.data = tensor.data.to(memory_format=CHANNELS_LAST[tensor.ndim])
    return model


def without_autocast(device: str) -> AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put a model in eval mode, then give each module back the mode it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@dataclass(frozen=True)
class Window:
    """How WIN perturbs an image's moments in training.

    Attributes:
        region: "window", one box (WIN Eq. 6), or "block", cells of a grid of 7 a side (Eq. 7). The
            paper's ablations: random "pixel"s; all but a square, "mask"; the whole map, "global"; and
            "speckle", the whole map's mean and deviation, each times 1 + `noise` N(0, 1).
        ratio: the least share of the map that a window covers, or the share of cells or pixels taken.
        alpha: lambda is drawn from Beta(alpha, alpha) per image and channel (Eq. 8).
        mix: False fixes lambda at 1, which leaves the region's moments alone.
        moments: perturb "both", or only the "mean" or the "variance".
        noise: the strength of "speckle".
    """

    region: str = "window"
    ratio: float = 0.7
    alpha: float = 0.1
    mix: bool = True
    moments: str = "both"
    noise: float = 0.1

    def __post_init__(self) -> None:
        if self.region not in REGIONS:
            raise UserError(f"Window region {self.region!r} is unknown: use one of {', '.join(REGIONS)}.")
        if self.moments not in MOMENTS:
            raise UserError(f"Window moments {self.moments!r} is unknown: use one of {', '.join(MOMENTS)}.")
        if not self.noise >= 0:
            raise UserError(f"Window noise must be 0 or more, not {self.noise}.")
        if not 0 < self.ratio <= 1:
            raise UserError(f"Window ratio must be above 0 and at most 1, not {self.ratio}.")
        if not self.alpha > 0:
            raise UserError(f"Window alpha must be above 0, not {self.alpha}.")


@dataclass(frozen=True)
class Conditioning:
    """How DCN infers a domain's statistics from one image and a bank.

    Attributes:
        standardise: False takes the bank's mean and variance as they are (w = 0).
        rescale: False leaves out the rescaling auto-encoder.
        scale_free: feed the auto-encoders, and measure their errors, in deviations and log-variances
            clamped to +-3. False is the paper's raw form.
        start_weight: w, the weight of an image's own moments, before any training.
        bank_noise: in training, widen the bank that each image sees by this multiple of `draw_shift`.
        hidden: the most hidden units that an auto-encoder has. None leaves them as wide as the paper's.
    """

    standardise: bool = True
    rescale: bool = True
    scale_free: bool = True
    start_weight: float = 0.5
    bank_noise: float = 0.0
    hidden: int | None = None

    def __post_init__(self) -> None:
        if not 0 < self.start_weight < 1:
            raise UserError(f"Conditioning start_weight must lie between 0 and 1, not {self.start_weight}.")
        if not self.bank_noise >= 0:
            raise UserError(f"Conditioning bank_noise must be 0 or more, not {self.bank_noise}.")
        if self.hidden is not None and self.hidden < 1:
            raise UserError(f"Conditioning hidden must be at least 1, not {self.hidden}.")


DEFAULT_WINDOW = Window()
DEFAULT_CONDITIONING = Conditioning()
