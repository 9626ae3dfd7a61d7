"""Tent (Wang et al., 2021): an unseen site lowers its predictions' entropy through BN's scale and shift.

It takes one Adam step a batch, in one pass, and then fixes the statistics as AdaBN does. The paper
predicts during that pass, which would make a prediction depend on the image's place in it.
"""

import copy

import torch
from pydantic import NonNegativeFloat
from torch import nn

from fedwin.configs.schema import MethodConfig
from fedwin.methods.adabn import AdaBn, estimate_statistics, mixed_batches
from fedwin.methods.base import Batches
from fedwin.nn.base import AnyBatchNorm


class Tent(AdaBn):
    def __init__(self, settings: MethodConfig, lr: NonNegativeFloat = 0.001) -> None:
        super().__init__(settings)
        self.lr = lr

    @torch.enable_grad()
    def unseen_view(self, model: nn.Module, batches: Batches) -> nn.Module:
        model, mixed = copy.deepcopy(model).eval().requires_grad_(False), mixed_batches(batches)
        norms = nn.ModuleList(module for module in model.modules() if isinstance(module, AnyBatchNorm))
        optimiser = torch.optim.Adam(norms.train().requires_grad_(True).parameters(), self.lr)
        for images in mixed:
            log_probabilities = model(images).log_softmax(1)
            optimiser.zero_grad()
            (-log_probabilities.exp() * log_probabilities).sum(1).mean().backward()
            optimiser.step()
        return estimate_statistics(model, mixed)


METHOD = Tent
PRINTED_NAME = "Tent"
