"""A round of DP-SGD. Nothing in it is drawn from the run's seed, which the server knows."""

import secrets

import numpy as np
import torch

from fedwin.clients.batches import Part, rate_factors, round_batches
from fedwin.clients.folder import Account
from fedwin.clients.learner import Learner
from fedwin.clients.private.gradients import training_mode
from fedwin.clients.private.randomness import poisson_sample
from fedwin.clients.private.step import PrivateStep
from fedwin.clients.sources import Source
from fedwin.devices.streams import wait


def train_privately(learner: Learner, sources: list[Source], account: Account, number: int) -> None:
    """Train the learner's model in place."""
    plan, step, device, mechanism = learner.plan, learner.step, learner.device, account.mechanism
    assert isinstance(step, PrivateStep)
    # Augmentation, windows and dropout go by an image's place in its batch, which the others decide.
    torch.manual_seed(secrets.randbits(63))
    units = [source.train_units(account.units[source.name]) for source in sources]
    steps = [_sample(units, mechanism.sample_rate) for _ in range(mechanism.steps)]
    filled = [parts for parts, _ in steps if parts]
    batches = round_batches(plan, learner.task, sources, filled, number, secrets.randbits(63), device)

    step.reset()
    training_mode(learner.model, plan.model)
    learner.method.start_round(learner.model)
    learner.method.start_site(learner.model)
    rates = torch.tensor(rate_factors(plan, number, len(steps)), dtype=torch.float32, device=device)
    for (parts, sizes), rate in zip(steps, rates, strict=True):
        step.learn(next(batches) if parts else None, mechanism.noise_multiplier, rate, sizes)
    wait(device)


def _sample(units: list[list[np.ndarray]], rate: float) -> tuple[list[Part], list[int]]:
    """A step's rows, unit after unit, and how many each of those units has. `units` is by site."""
    drawn = [[own[place] for place in poisson_sample(np.arange(len(own)), rate)] for own in units]
    parts = [(domain, np.concatenate(rows)) for domain, rows in enumerate(drawn) if rows]
    return parts, [len(rows) for site in drawn for rows in site]
