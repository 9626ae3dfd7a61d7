"""A round of local training: the only training loop in the package."""

import numpy as np
import torch

from fedwin.clients.batches import Part, draw_steps, round_batches
from fedwin.clients.learner import Learner
from fedwin.clients.sources import Source
from fedwin.devices.streams import Pace, wait
from fedwin.federation.tensors import Tensors
from fedwin.models.tuning import start_training
from fedwin.nn import DomainBatchNorm2d, seed_layers


def round_steps(learner: Learner, sources: list[Source], seed: int) -> list[list[Part]]:
    rows, rng = [source.train for source in sources], np.random.default_rng(seed)
    return draw_steps(rows, _by_site(learner, sources), learner.plan.train, rng)


def _by_site(learner: Learner, sources: list[Source]) -> bool:
    return len(sources) == 1 or any(isinstance(layer, DomainBatchNorm2d) for layer in learner.model.modules())


def train_round(learner: Learner, sources: list[Source], banks: Tensors, number: int, seed: int) -> float:
    """Train the learner's model in place, and return the mean loss. `seed` decides every draw."""
    model, plan, device = learner.model, learner.plan, learner.device
    torch.manual_seed(seed)
    seed_layers(model, seed)
    by_site, steps = _by_site(learner, sources), round_steps(learner, sources, seed)
    batches = round_batches(plan, learner.task, sources, steps, number, seed, device)
    layer_banks = [learner.split_bank(banks.get(source.name)) for source in sources]
    total, pace = torch.zeros((), device=device), Pace(device)
    current, key = None, None

    learner.step.reset()
    start_training(model, plan.model)
    learner.method.start_round(model)
    for ((domain, _), *_), batch in zip(steps, batches, strict=False):
        if by_site and domain != current:
            learner.turn_to(current := domain, layer_banks[domain])
            learner.method.start_site(model)
            key = domain, learner.fix_banks()
        total += learner.step(batch, key)
        pace.step()
    wait(device)
    return total.item() / max(len(steps), 1)
