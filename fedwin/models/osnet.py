"""OSNet (Zhou et al., 2019), a light network for re-identification, whose blocks see several scales."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from fedwin.nn.base import BatchNorm

STREAMS, BOTTLENECK, GATE_REDUCTION = 4, 4, 16
FEATURES = 512


def _pointwise(inputs: int, width: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, width, 1, bias=False), BatchNorm(width)]


def _lite(width: int) -> nn.Module:
    """A 3 x 3 convolution in two factors: across channels, then within each."""
    within = nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False)
    return nn.Sequential(nn.Conv2d(width, width, 1, bias=False), within, BatchNorm(width), nn.ReLU())


class OmniScaleBlock(nn.Module):
    """Stream t has t lite convolutions. One gate, shared by all, weighs each stream's channels."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        inner = width // BOTTLENECK
        hidden = max(inner // GATE_REDUCTION, 1)
        self.narrow = nn.Sequential(*_pointwise(inputs, inner), nn.ReLU())
        self.streams = nn.ModuleList(
            nn.Sequential(*(_lite(inner) for _ in range(depth + 1))) for depth in range(STREAMS)
        )
        self.gate = nn.Sequential(nn.Linear(inner, hidden), nn.ReLU(), nn.Linear(hidden, inner), nn.Sigmoid())
        self.widen = nn.Sequential(*_pointwise(inner, width))
        self.shortcut = nn.Identity() if inputs == width else nn.Sequential(*_pointwise(inputs, width))

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.narrow(x)
        scales = (stream(narrow) for stream in self.streams)
        joined = sum(scale * self.gate(scale.mean((2, 3)))[..., None, None] for scale in scales)
        return torch.relu(self.widen(joined) + self.shortcut(x))


class OSNet(nn.Module):
    """The first width is the stem's, which quarters the image. Each other is a stage's, of two blocks."""

    def __init__(self, outputs: int, widths: Sequence[int] = (64, 256, 384, 512)) -> None:
        super().__init__()
        first = nn.Conv2d(3, widths[0], 7, 2, 3, bias=False)
        self.stem = nn.Sequential(first, BatchNorm(widths[0]), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.stages = nn.Sequential()
        for stage, (inputs, width) in enumerate(pairwise(widths), 2):
            blocks = OmniScaleBlock(inputs, width), OmniScaleBlock(width, width)
            pooling = [nn.AvgPool2d(2)] if stage < len(widths) else []
            self.stages.append(nn.Sequential(*blocks, *_pointwise(width, width), nn.ReLU(), *pooling))
        self.features = nn.Sequential(nn.Linear(widths[-1], FEATURES), nn.BatchNorm1d(FEATURES), nn.ReLU())
        self.head = nn.Linear(FEATURES, outputs)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
        for layer in (self.features[0], self.head):
            nn.init.normal_(layer.get_parameter("weight"), std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(self.stages(self.stem(x)).mean((2, 3))))
