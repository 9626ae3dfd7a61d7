"""FedSR (Nguyen et al., 2022): a Gaussian representation z, kept small and close to its class's reference.

The loss adds `l2r` |z| and `cmi` KL(p(z | x) || r(z | y)). Each site learns its own r, and keeps it. A
prediction reads the mean of z, where the authors average over 20 draws, so that it can be repeated.
"""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn.functional import softplus

from fedwin.configs.schema import MethodConfig, RunConfig
from fedwin.methods.base import Method
from fedwin.models.parts import find_classifier, require_one_class
from fedwin.tasks import Criterion

EPS = 1e-6
PRIVATE = ("centres", "spreads", "scale")


class GaussianHead(nn.Module):
    """It takes the classifier's place. z is as wide as the features."""

    def __init__(self, classifier: nn.Linear) -> None:
        super().__init__()
        width, classes = classifier.in_features, classifier.out_features
        self.encoder = nn.Linear(width, 2 * width)
        self.classifier = classifier
        self.centres = nn.Parameter(torch.zeros(classes, width))
        self.spreads = nn.Parameter(torch.ones(classes, width))  # before a softplus
        self.scale = nn.Parameter(torch.ones(1))  # of z, when it is compared with r

    def forward(self, features: Tensor) -> Tensor:
        mean, spread = self.encoder(features).chunk(2, -1)
        return self.classifier(mean + softplus(spread) * torch.randn_like(mean) if self.training else mean)

    def divergence(self, encoded: Tensor, targets: Tensor) -> Tensor:
        """The batch's mean KL(p(z | x) || r(z | y)), from the encoder's output."""
        mean, spread = encoded.float().chunk(2, -1)
        reference = softplus(self.spreads[targets])
        ratio = (self.scale.abs() * softplus(spread) + EPS) / reference
        offset = (self.scale * mean - self.centres[targets]) / reference
        return ((ratio.square() + offset.square() - 1) / 2 - ratio.log()).sum(1).mean()


class FedSr(Method):
    dp_obstacle = "it keeps tensors at the site, which the accountant does not cover", "group_norm"

    def __init__(
        self, settings: MethodConfig, l2r: NonNegativeFloat = 0.01, cmi: NonNegativeFloat = 0.001
    ) -> None:
        super().__init__(settings)
        self.l2r, self.cmi = l2r, cmi

    def check(self, config: RunConfig, sites: int) -> None:
        super().check(config, sites)
        require_one_class(config, "draws an image's features towards those of its one class", "fedprox")

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        path, classifier = find_classifier(network, "fedsr")
        network.set_submodule(path, GaussianHead(classifier))
        return network

    def private(self, model: nn.Module) -> set[str]:
        return {f"{_head(model)[0]}.{name}" for name in PRIVATE}

    def loss(self, model: nn.Module, images: Tensor, criterion: Criterion) -> Tensor:
        head = _head(model)[1]
        seen: list[Tensor] = []
        with (
            head.encoder.register_forward_hook(lambda _, __, encoded: seen.append(encoded)),
            head.classifier.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])),
        ):
            loss = super().loss(model, images, criterion)
        encoded, z = seen
        divergence = head.divergence(encoded, criterion.targets)
        return loss + self.l2r * z.float().norm(dim=1).mean() + self.cmi * divergence


def _head(model: nn.Module) -> tuple[str, GaussianHead]:
    return next((path, module) for path, module in model.named_modules() if isinstance(module, GaussianHead))


METHOD = FedSr
PRINTED_NAME = "FedSR"
