"""A U-Net (Ronneberger et al., 2015), with padded convolutions and batch norm."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedwin.nn.base import BatchNorm


class Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
        self.bn1 = BatchNorm(width)
        self.act1 = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = BatchNorm(width)
        self.act2 = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.act2(self.bn2(self.conv2(self.act1(self.bn1(self.conv1(x))))))


class Up(nn.Module):
    """Narrows a coarse map, enlarges it to the encoder's map of this level, and joins the two."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.narrow = nn.Conv2d(inputs, width, 1)
        self.block = Block(2 * width, width)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = functional.interpolate(self.narrow(x), skip.shape[2:], mode="bilinear")
        return self.block(torch.cat([x, skip], 1))


class UNet(nn.Module):
    """A level for each width, at half the size of the one before. It gives logits [N, outputs, H, W]."""

    def __init__(self, outputs: int, widths: Sequence[int] = (8, 16, 24, 32, 48)) -> None:
        super().__init__()
        self.down = nn.ModuleList(Block(*pair) for pair in pairwise([3, *widths]))
        self.up = nn.ModuleList(Up(*pair) for pair in pairwise(reversed(widths)))
        self.head = nn.Conv2d(widths[0], outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(functional.max_pool2d(skips[-1], 2, ceil_mode=True) if skips else x))
        x = skips.pop()
        for up in self.up:
            x = up(x, skips.pop())
        return self.head(x)
