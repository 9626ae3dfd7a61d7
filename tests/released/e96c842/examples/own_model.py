"""A model from outside the package. From the repository's root:

python -m fedwin.simulate model._target_=examples.own_model.plain_net model.args.width=24
"""

from torch import nn


def plain_net(outputs: int, width: int = 16) -> nn.Module:
    """Any network with `BatchNorm2d` will do. The first argument is the number of outputs."""
    layers: list[nn.Module] = []
    for inputs, channels in ((3, width), (width, 2 * width), (2 * width, 4 * width)):
        layers += [nn.Conv2d(inputs, channels, 3, 2, 1, bias=False), nn.BatchNorm2d(channels), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, outputs))
