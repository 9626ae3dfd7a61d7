"""What the layers have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor, nn

from fedwin.errors import UserError

BatchNorm = nn.BatchNorm2d  # what networks are built with, and what methods find and replace


@dataclass
class JointPass:
    """One forward pass of both views: the site's in the first half of a batch, the unseen in the second.

    A layer that gets only `shared_images` rows is where the views part: it gives those rows to both.
    """

    shared_images: int | None
    errors: list[Tensor] = field(default_factory=list)


class Norm2d(nn.Module):
    """A normalisation of [N, C, H, W] maps, followed by what the layer it replaced applied after its own."""

    per_image = True  # takes a variance over each map, so a map needs two pixels

    def __init__(self, channels: int, eps: float) -> None:
        super().__init__()
        self.num_features = channels
        self.eps = eps
        self.after: nn.Sequential | None = None

    def check(self, x: Tensor) -> None:
        """Refuse input of the wrong shape."""
        shape = x.shape
        if len(shape) != 4 or shape[1] != self.num_features:
            raise UserError(
                f"{type(self).__name__} expects [N, {self.num_features}, H, W], not {list(shape)}."
            )
        if self.per_image and shape[2] * shape[3] < 2:
            raise UserError(
                f"{type(self).__name__}({self.num_features}) got a {shape[2]} x {shape[3]} map, which has no "
                "variance. Use larger images: `convert(..., image_size=...)` names a size that works."
            )

    def finish(self, y: Tensor) -> Tensor:
        return y if self.after is None else self.after(y)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"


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
