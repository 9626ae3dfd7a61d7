"""HarmoFL (Jiang et al., 2022): every image gets the sites' mean amplitude spectrum, and keeps its phase.

Each gradient is taken at w + `alpha` g / |g|, which leads to flat optima. A site measures its spectrum in
the first round, and the average of those then stays fixed. It is among the weights, so the bundle needs
only one image. `band` is the share of each axis's frequencies that is replaced, from the lowest: the
authors' program has 0, which leaves only each channel's mean.
"""

from collections import OrderedDict
from functools import partial
from typing import Annotated, cast

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.func import functional_call

from fedwin.configs.schema import MethodConfig
from fedwin.methods.base import Method
from fedwin.nn.structure import blank_images
from fedwin.tasks import Criterion

SPECTRUM = "mean_spectrum"
FAINTEST = 1e-3  # a weaker wave is below the rounding of 8-bit pixels, and its phase is noise


class AmplitudeNorm(nn.Module):
    """`shape` is an image's: channels, then positions. Frequency 0 is held apart, with its sign."""

    mean: Tensor
    amplitude: Tensor
    replaced: Tensor
    measuring: Tensor
    seen: Tensor

    def __init__(self, shape: torch.Size, band: float) -> None:
        super().__init__()
        frequencies = torch.meshgrid(*map(torch.fft.fftfreq, shape[1:]), indexing="ij")
        highest = torch.stack(frequencies).abs().amax(0)
        self.register_buffer("mean", torch.zeros(shape[0], *[1] * highest.dim()))
        self.register_buffer("amplitude", torch.zeros(shape))
        self.register_buffer("replaced", (highest > 0) & (highest <= band / 2), persistent=False)
        self.register_buffer("measuring", torch.ones(()), persistent=False)
        self.register_buffer("seen", torch.zeros(()), persistent=False)

    def start(self) -> None:
        """Measure in this round, unless the server has a spectrum."""
        self.measuring.copy_(~(self.mean.any() | self.amplitude.any()))
        self.seen.zero_()

    def forward(self, x: Tensor) -> Tensor:
        axes = tuple(range(2, x.dim()))
        mean = x.mean(axes, keepdim=True)
        spectrum = torch.view_as_real(torch.fft.fftn(x - mean, dim=axes, norm="ortho"))
        amplitude = (spectrum[..., 0].square() + spectrum[..., 1].square()).sqrt()
        if self.training:
            share = self.measuring * len(x) / self.seen.add_(len(x))
            self.mean.lerp_(mean.mean(0), share)
            self.amplitude.lerp_(amplitude.mean(0) * self.replaced, share)
        gain = torch.where(self.replaced, self.amplitude / amplitude.clamp(min=FAINTEST), 1)
        spectrum = torch.view_as_complex((spectrum * gain[..., None]).contiguous())
        return torch.view_as_real(torch.fft.ifftn(spectrum, dim=axes, norm="ortho"))[..., 0] + self.mean


class HarmoFl(Method):
    dp_obstacle = "it shares the mean spectrum of the images, without noise", "win"

    def __init__(
        self,
        settings: MethodConfig,
        alpha: NonNegativeFloat = 0.05,
        band: Annotated[float, Field(ge=0, le=1)] = 1.0,
    ) -> None:
        super().__init__(settings)
        self.alpha, self.band = alpha, band

    def disclosures(self) -> set[str]:
        return super().disclosures() | {SPECTRUM}

    def convert(self, network: nn.Module, image_size: int, domains: int) -> nn.Module:
        spectrum = AmplitudeNorm(blank_images(network, image_size).shape[1:], self.band)
        return nn.Sequential(OrderedDict({SPECTRUM: spectrum, "network": network}))

    def start_round(self, model: nn.Module) -> None:
        cast(AmplitudeNorm, model.get_submodule(SPECTRUM)).start()

    def loss(self, model: nn.Module, images: Tensor, criterion: Criterion) -> Tensor:
        learnt = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
        first = super().loss(model, images, criterion)
        gradients = torch.autograd.grad(first, [*learnt.values()], materialize_grads=True)
        step = self.alpha / (nn.utils.get_total_norm(gradients) + 1e-12)
        moved = {name: learnt[name] + step * by for name, by in zip(learnt, gradients, strict=True)}
        return super().loss(cast(nn.Module, partial(functional_call, model, moved)), images, criterion)


METHOD = HarmoFl
PRINTED_NAME = "HarmoFL"
