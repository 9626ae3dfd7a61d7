"""A round of local training: the only training loop in the package."""

import math

import numpy as np
import torch
from torch import nn

from fedwin.clients.learner import Learner
from fedwin.clients.sources import Source
from fedwin.configs.schema import TrainConfig
from fedwin.data import augment
from fedwin.nn import autoencoder_parameters, seed_layers
from fedwin.results.tensors import Tensors
from fedwin.tasks import Criterion

PRECISIONS = {"float32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def train_round(learner: Learner, sources: list[Source], banks: Tensors, number: int, seed: int) -> float:
    """Train the learner's model in place, and return the mean loss. `seed` decides every draw."""
    model, plan, device = learner.model, learner.plan, learner.device
    torch.manual_seed(seed)
    seed_layers(model, seed)
    generator = torch.Generator().manual_seed(seed)
    batches = draw_batches([source.train for source in sources], plan.train, np.random.default_rng(seed))
    targets = [torch.from_numpy(source.targets(learner.task)) for source in sources]
    losses = [
        learner.task.loss(known[source.train].to(device), plan.train.balance)
        for source, known in zip(sources, targets, strict=True)
    ]
    layer_banks = [learner.split_bank(banks.get(source.name)) for source in sources]
    optimisers = _optimisers(model, plan.train)
    parameters = list(model.parameters())
    precision = PRECISIONS[plan.train.precision]
    scaler = torch.amp.GradScaler(device.type, enabled=precision is torch.float16)
    total, current = torch.zeros((), device=device), None

    model.train()
    learner.method.start_round(model)
    for step, (domain, rows) in enumerate(batches):
        if domain != current:
            learner.turn_to(current := domain, layer_banks[domain])
        images = augment(sources[domain].images[rows], plan.data.augment, generator, device)
        batch_targets = targets[domain][rows].to(device, non_blocking=True)
        criterion = Criterion(losses[domain], learner.task.consistency, batch_targets)
        with torch.autocast(device.type, precision, enabled=precision is not None):
            loss = learner.method.loss(model, images, criterion)
        scaler.scale(loss).backward()
        for optimiser in optimisers:
            scaler.unscale_(optimiser)
        if plan.train.clip:
            nn.utils.clip_grad_norm_(parameters, plan.train.clip, foreach=device.type != "mps")
        factor = rate_factor(plan.train.schedule, (number - 1 + step / len(batches)) / plan.rounds)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * factor
            scaler.step(optimiser)
        scaler.update()
        for parameter in parameters:
            parameter.grad = None
        total += loss.detach()
    return total.item() / max(len(batches), 1)


def draw_batches(
    rows: list[np.ndarray], keys: TrainConfig, rng: np.random.Generator
) -> list[tuple[int, np.ndarray]]:
    """(site, rows) for each step. A batch holds one site's images, and every image is used once an epoch."""
    batches = []
    for _ in range(keys.epochs):
        # Near-equal sizes leave no tiny last batch. A lone image goes in twice, as batch norm needs two.
        epoch = [
            (domain, part if len(part) > 1 else part.repeat(2))
            for domain, own in enumerate(rows)
            if len(own)
            for part in np.array_split(rng.permutation(own), math.ceil(len(own) / keys.batch_size))
        ]
        batches += [epoch[index] for index in rng.permutation(len(epoch))]
    return batches


def rate_factor(schedule: str, progress: float) -> float:
    """The share of the learning rate at `progress`, from 0 to 1, through the whole run."""
    return (1 + math.cos(math.pi * progress)) / 2 if schedule == "cosine" else 1.0


def _optimisers(model: nn.Module, keys: TrainConfig) -> list[torch.optim.Optimizer]:
    """They start afresh each round: their moments would describe weights that averaging has replaced."""
    autoencoders = autoencoder_parameters(model)
    apart = set(map(id, autoencoders))
    rest = [parameter for parameter in model.parameters() if id(parameter) not in apart]
    main: torch.optim.Optimizer
    if keys.optimizer == "sgd":
        main = torch.optim.SGD(
            rest,
            keys.lr,
            keys.momentum,
            weight_decay=keys.weight_decay,
            nesterov=keys.momentum > 0,
            foreach=True,
        )
    else:
        main = torch.optim.AdamW(
            rest, keys.lr, (keys.momentum, 0.999), weight_decay=keys.weight_decay, fused=True
        )
    return [main, torch.optim.Adam(autoencoders, keys.autoencoder_lr, fused=True)] if autoencoders else [main]
