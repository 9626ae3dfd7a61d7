"""The U-Net (Ronneberger et al., 2015) for images and volumes, and a classifier of volumes on its blocks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

THINNEST = 4  # no axis of a volume is halved below this many voxels
BACKGROUND_LOGIT = 3.0  # nearly all of a volume is background, so training starts from there

Kernel = tuple[int, ...]  # two sides for images, three for volumes

_CONVOLUTIONS: dict[int, Any] = {2: nn.Conv2d, 3: nn.Conv3d}
_NORMS: dict[int, Any] = {2: nn.BatchNorm2d, 3: nn.BatchNorm3d}


class Block(nn.Module):
    """Two padded convolutions, each with batch norm and ReLU."""

    def __init__(self, inputs: int, width: int, kernel: Kernel) -> None:
        super().__init__()
        convolution, norm = _CONVOLUTIONS[len(kernel)], _NORMS[len(kernel)]
        padding = tuple(side // 2 for side in kernel)
        self.conv1 = convolution(inputs, width, kernel, padding=padding, bias=False)
        self.bn1 = norm(width)
        self.act1 = nn.ReLU(inplace=True)
        self.conv2 = convolution(width, width, kernel, padding=padding, bias=False)
        self.bn2 = norm(width)
        self.act2 = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.act2(self.bn2(self.conv2(self.act1(self.bn1(self.conv1(x))))))


class Up(nn.Module):
    """Narrows a coarse map, enlarges it to the encoder's map of this level, and joins the two."""

    def __init__(self, inputs: int, width: int, kernel: Kernel) -> None:
        super().__init__()
        self.narrow = _CONVOLUTIONS[len(kernel)](inputs, width, 1)
        self.block = Block(2 * width, width, kernel)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        mode = "bilinear" if x.ndim == 4 else "trilinear"
        x = functional.interpolate(self.narrow(x), skip.shape[2:], mode=mode)
        return self.block(torch.cat([x, skip], 1))


class _UNet(nn.Module):
    """A level for each width and kernel. It gives `outputs` logits for each pixel or voxel."""

    def __init__(self, outputs: int, widths: Sequence[int], channels: int, kernels: list[Kernel]) -> None:
        super().__init__()
        self.kernels = kernels
        down = zip(pairwise([channels, *widths]), kernels, strict=True)
        self.down = nn.ModuleList(Block(*pair, kernel) for pair, kernel in down)
        up = zip(pairwise(reversed(widths)), reversed(kernels[:-1]), strict=True)
        self.up = nn.ModuleList(Up(*pair, kernel) for pair, kernel in up)
        self.head = _CONVOLUTIONS[len(kernels[0])](widths[0], outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for level, block in enumerate(self.down):
            skips.append(block(_halved(skips[-1], self.kernels[level - 1]) if level else x))
        x = skips.pop()
        for up in self.up:
            x = up(x, skips.pop())
        return self.head(x)


class UNet(_UNet):
    """For RGB images. Each level is half the size of the one before."""

    def __init__(self, outputs: int, widths: Sequence[int] = (8, 16, 24, 32, 48)) -> None:
        super().__init__(outputs, widths, 3, [(3, 3)] * len(widths))


class UNet3d(_UNet):
    """For volumes. As in nnU-Net, thick slices are neither mixed nor pooled at the fine levels."""

    def __init__(
        self,
        outputs: int,
        widths: Sequence[int] = (8, 16, 32, 48),
        *,
        channels: int,
        spacing: Sequence[float],
    ) -> None:
        kernels = []
        for _ in widths:  # a level acts along the axes whose voxels are under twice as long as the shortest
            fine = [length < 2 * min(spacing) for length in spacing]
            kernels.append(tuple(3 if acts else 1 for acts in fine))
            spacing = [2 * length if acts else length for length, acts in zip(spacing, fine, strict=True)]
        super().__init__(outputs, widths, channels, kernels)
        self.head.bias.data[0] += BACKGROUND_LOGIT


class SmallNet3d(nn.Module):
    """A stem, then a block for each width, each at half the size of what came before."""

    def __init__(self, outputs: int, widths: Sequence[int] = (8, 16, 32, 48), *, channels: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv3d(channels, widths[0], 3, padding=1, bias=False),
            nn.BatchNorm3d(widths[0]),
            nn.ReLU(inplace=True),
        )
        self.stages = nn.ModuleList(Block(*pair, (3, 3, 3)) for pair in pairwise([widths[0], *widths]))
        self.head = nn.Linear(widths[-1], outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.stages:
            x = block(_halved(x, (3, 3, 3)))
        return self.head(x.mean((2, 3, 4)))


def _halved(x: Tensor, kernel: Kernel) -> Tensor:
    """Max-pool an image, or those axes of a volume along which `kernel` acts and which are thick enough."""
    if x.ndim == 4:
        return functional.max_pool2d(x, 2, ceil_mode=True)
    axes = zip(kernel, x.shape[2:], strict=True)
    strides = [2 if side > 1 and size >= 2 * THINNEST else 1 for side, size in axes]
    return functional.max_pool3d(x, strides, ceil_mode=True)
