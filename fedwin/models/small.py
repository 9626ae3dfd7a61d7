"""A residual network small enough to train on a CPU."""

from collections.abc import Sequence

from torch import Tensor, nn

from fedwin.nn.base import BatchNorm


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.bn1 = BatchNorm(width)
        self.act1 = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2 = BatchNorm(width)
        self.act2 = nn.ReLU(inplace=True)
        self.shortcut: nn.Module = nn.Identity()
        if stride != 1 or inputs != width:
            self.shortcut = nn.Sequential(nn.Conv2d(inputs, width, 1, stride, bias=False), BatchNorm(width))

    def forward(self, x: Tensor) -> Tensor:
        y = self.act1(self.bn1(self.conv1(x)))
        return self.act2(self.bn2(self.conv2(y)) + self.shortcut(x))


class SmallNet(nn.Module):
    """A stem that halves the image, then one residual block a stage; each later stage halves it again."""

    def __init__(self, outputs: int, widths: Sequence[int] = (16, 24, 48, 64)) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, widths[0], 3, 2, 1, bias=False), BatchNorm(widths[0]), nn.ReLU(inplace=True)
        )
        inputs = [widths[0], *widths]
        self.stages = nn.Sequential(
            *(Block(inputs[i], width, 2 if i else 1) for i, width in enumerate(widths))
        )
        self.head = nn.Linear(widths[-1], outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.stages(self.stem(x)).mean((2, 3)))
