"""Methods whose step a graph would not repeat, each for another reason, and others that it would."""

import random

import torch

from fedwin.methods import Method, in_place


def scaled_by(factor):
    return type(
        "Scaled", (Method,), {"loss": lambda self, model, x, criterion: criterion(model(x)) * factor(self, x)}
    )


def _count(self, x):
    self.steps = getattr(self, "steps", 0) + 1
    return 1.0 if self.steps < 6 else 0.5


def _rebind(self, x):
    self.average = getattr(self, "average", 1.0) * 0.5 + x.std() * 0.5
    return self.average


def _listed(self, x):
    vars(self).setdefault("seen", []).append(None)
    return 1 / len(self.seen)


Reads = scaled_by(lambda self, x: x.std().item())
Masks = scaled_by(lambda self, x: x[x > 0].mean())
Copies = scaled_by(lambda self, x: torch.ones(2).to(x.device).mean())
DrawsOnTheHost = scaled_by(lambda self, x: torch.rand(()).item())
DrawsInPython = scaled_by(lambda self, x: 1.0 + (random.random() > 1))
Counts, Rebinds, Lists = map(scaled_by, (_count, _rebind, _listed))


class Ramps(Method):
    """A graph keeps the strength of the round in which it was captured."""

    strength = 0.0

    def start_round(self, model):
        self.strength += 0.5

    def loss(self, model, images, criterion):
        return criterion(model(images)) * self.strength


class RampsInPlace(Ramps):
    """The same, in a way that a graph follows."""

    strength = None

    @in_place
    def start_round(self, model):
        if self.strength is None:
            self.strength = next(model.parameters()).new_zeros(())
        self.strength += 0.5


def with_dropout(outputs):
    layers = (
        torch.nn.Conv2d(3, 8, 3, 2),
        torch.nn.BatchNorm2d(8),
        torch.nn.AdaptiveAvgPool2d(1),
        torch.nn.Flatten(),
    )
    return torch.nn.Sequential(*layers, torch.nn.Dropout(0.5), torch.nn.Linear(8, outputs))
