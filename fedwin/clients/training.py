"""A round of local training. A sampler draws its steps, and one loop takes them by their gradient rule."""

import secrets
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from fedwin.clients.bags import rows_trained, telling_pictures
from fedwin.clients.batches import draw_steps, rate_factors, round_batches
from fedwin.clients.dp_sgd import poisson_sample, training_mode
from fedwin.clients.folder import Account
from fedwin.clients.learner import Learner
from fedwin.clients.sources import Source
from fedwin.clients.step import GradientRule
from fedwin.data.inputs import Part
from fedwin.devices import to_device
from fedwin.federation.tensors import Tensors
from fedwin.models.tuning import start_training
from fedwin.nn import DomainBatchNorm2d, seed_layers


class Draw(NamedTuple):
    """What a sampler draws for one step."""

    parts: list[Part]  # the batch's rows, site by site
    domain: int | None  # the site whose DSBN and bank it uses, or None where sites are mixed
    rule: GradientRule


def train_round(learner: Learner, sources: list[Source], banks: Tensors, number: int, seed: int) -> float:
    """Train the model in place on shuffled batches, and return the mean loss. `seed` decides every draw."""
    sources = [telling_pictures(learner, domain, one, banks, seed) for domain, one in enumerate(sources)]
    torch.manual_seed(seed)
    seed_layers(learner.model, seed)
    start_training(learner.model, learner.plan.model)
    by_site, rule = _by_site(learner, sources), learner.step.backpropagate
    steps = round_steps(learner, sources, seed)
    draws = [Draw(parts, parts[0][0] if by_site else None, rule) for parts in steps]
    return _loop(learner, sources, draws, banks, number, seed, apart=False)


def train_privately(learner: Learner, sources: list[Source], account: Account, number: int) -> None:
    """Train the model in place by DP-SGD. Nothing is drawn from the run's seed, which the server knows."""
    rule, mechanism, draws = learner.dp_sgd, account.mechanism, []
    # Augmentation, windows and dropout go by an image's place in its batch, which the others decide.
    torch.manual_seed(secrets.randbits(63))
    training_mode(learner.model, learner.plan.model)
    units = [source.train_units(account.units[source.name]) for source in sources]
    for _ in range(mechanism.steps):
        parts, sizes = _poisson_step(units, mechanism.sample_rate)
        draws.append(Draw(parts, 0, partial(rule, sizes=sizes, noise_multiplier=mechanism.noise_multiplier)))
    _loop(learner, sources, draws, {}, number, secrets.randbits(63), apart=True)


def _loop(
    learner: Learner,
    sources: list[Source],
    draws: list[Draw],
    banks: Tensors,
    number: int,
    seed: int,
    *,
    apart: bool,
) -> float:
    """Take a step for each draw of round `number`, and return the mean loss.

    `seed` is the augmentation's. With `apart`, no image decides how another is mirrored or cut.
    """
    model, plan, device = learner.model, learner.plan, learner.device
    filled = [draw.parts for draw in draws if draw.parts]
    batches = round_batches(plan, learner.task, sources, filled, seed, device, apart=apart)
    rates = to_device(torch.tensor(rate_factors(plan, number, len(draws)), dtype=torch.float32), device)
    layer_banks = [learner.split_bank(banks.get(source.name)) for source in sources]
    total, domain = torch.zeros((), device=device), None
    key: Hashable = None

    learner.step.optimisers.reset()
    learner.method.start_round(model)
    for draw, rate in zip(draws, rates, strict=True):
        batch = next(batches) if draw.parts else None
        if draw.domain is not None and draw.domain != domain:
            domain = draw.domain
            learner.turn_to(domain, layer_banks[domain])
            learner.method.start_site(model)
            key = domain, learner.fix_banks()
        total += learner.step(draw.rule, batch, rate, key)
    return total.item() / max(len(draws), 1)


def round_steps(learner: Learner, sources: list[Source], seed: int) -> list[list[Part]]:
    """Draw each step's rows, so that every image is used once an epoch."""
    rows, rng = [rows_trained(source) for source in sources], np.random.default_rng(seed)
    return draw_steps(rows, _by_site(learner, sources), learner.plan.train, rng)


def _by_site(learner: Learner, sources: list[Source]) -> bool:
    return len(sources) == 1 or any(isinstance(layer, DomainBatchNorm2d) for layer in learner.model.modules())


def _poisson_step(units: list[list[np.ndarray]], rate: float) -> tuple[list[Part], list[int]]:
    """Draw a step's rows, unit after unit, and tell how many each of those units has. `units` is by site."""
    drawn = [[own[place] for place in poisson_sample(np.arange(len(own)), rate)] for own in units]
    parts = [(domain, np.concatenate(rows)) for domain, rows in enumerate(drawn) if rows]
    return parts, [len(rows) for site in drawn for rows in site]
