"""A round of local training: the only training loop in the package."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from fedwin.clients.learner import Learner
from fedwin.clients.sources import Source
from fedwin.configs.schema import TrainConfig
from fedwin.data import augment, augment_with_masks
from fedwin.federation.tensors import Tensors
from fedwin.nn import DomainBatchNorm2d, autoencoder_parameters, seed_layers
from fedwin.tasks import Criterion

PRECISIONS = {"auto": None, "float32": None, "bf16": torch.bfloat16, "fp16": torch.float16}

Part = tuple[int, np.ndarray]  # a site's number in its client, and rows of that site


def train_round(learner: Learner, sources: list[Source], banks: Tensors, number: int, seed: int) -> float:
    """Train the learner's model in place, and return the mean loss. `seed` decides every draw."""
    model, plan, device = learner.model, learner.plan, learner.device
    torch.manual_seed(seed)
    seed_layers(model, seed)
    generator = torch.Generator().manual_seed(seed)
    apart = len(sources) == 1 or any(isinstance(layer, DomainBatchNorm2d) for layer in model.modules())
    batches = _steps([source.train for source in sources], apart, plan.train, np.random.default_rng(seed))
    targets = [source.targets(learner.task) for source in sources]
    losses = [
        learner.task.loss(known[source.train], plan.train.balance, device)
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
    for step, parts in enumerate(batches):
        if apart and parts[0][0] != current:
            learner.turn_to(current := parts[0][0], layer_banks[current])
            learner.method.start_site(model)
        pixels = np.concatenate([sources[domain].images[rows] for domain, rows in parts])
        answers = torch.from_numpy(np.concatenate([targets[domain][rows] for domain, rows in parts]))
        if plan.data.masks:
            images, answers = augment_with_masks(pixels, answers, plan.data.augment, generator, device)
        else:
            images = augment(pixels, plan.data.augment, generator, device)
        task_loss = losses[parts[0][0]] if len(parts) == 1 else partial(_mixed_loss, losses, parts)
        criterion = Criterion(task_loss, learner.task.consistency, answers.to(device, non_blocking=True))
        with torch.autocast(device.type, precision, enabled=precision is not None):
            loss = learner.method.loss(model, images, criterion)
        scaler.scale(loss).backward()
        for optimiser in optimisers:
            scaler.unscale_(optimiser)
        if plan.train.clip:
            nn.utils.clip_grad_norm_(parameters, plan.train.clip, foreach=device.type != "mps")
        factor = rate_factor(plan.train, (number - 1 + step / len(batches)) / plan.rounds)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * factor
            scaler.step(optimiser)
        scaler.update()
        for parameter in parameters:
            parameter.grad = None
        total += loss.detach()
    return total.item() / max(len(batches), 1)


def _steps(
    rows: list[np.ndarray], apart: bool, keys: TrainConfig, rng: np.random.Generator
) -> list[list[Part]]:
    """DSBN needs pooled sites `apart`. Ordinary batch norm would learn to rely on that, so it gets a mix."""
    if apart:
        return [[part] for part in draw_batches(rows, keys, rng)]
    domains, joined = np.repeat(np.arange(len(rows)), [*map(len, rows)]), np.concatenate(rows)
    return [
        [(int(domain), joined[batch][domains[batch] == domain]) for domain in np.unique(domains[batch])]
        for _, batch in draw_batches([np.arange(len(joined))], keys, rng)
    ]


def _mixed_loss(
    losses: list[Callable[[Tensor, Tensor], Tensor]], parts: list[Part], logits: Tensor, targets: Tensor
) -> Tensor:
    """Each image under its own site's loss."""
    sizes = [len(rows) for _, rows in parts]
    pieces = zip(parts, logits.split(sizes), targets.split(sizes), strict=True)
    return torch.stack([len(own) * losses[part[0]](own, truth) for part, own, truth in pieces]).sum() / len(
        logits
    )


def draw_batches(rows: list[np.ndarray], keys: TrainConfig, rng: np.random.Generator) -> list[Part]:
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


def rate_factor(keys: TrainConfig, progress: float) -> float:
    """The share of the learning rate at `progress`, from 0 to 1, through the whole run."""
    if progress < keys.warmup:
        return progress / keys.warmup
    if keys.schedule == "cosine":
        return (1 + math.cos(math.pi * (progress - keys.warmup) / (1 - keys.warmup))) / 2
    return keys.decay ** sum(
        progress >= milestone for milestone in keys.milestones if keys.schedule == "step"
    )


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
            nesterov=keys.nesterov and keys.momentum > 0,
            foreach=True,
        )
    else:
        main = torch.optim.AdamW(
            rest, keys.lr, (keys.momentum, keys.beta2), weight_decay=keys.weight_decay, fused=True
        )
    return [main, torch.optim.Adam(autoencoders, keys.autoencoder_lr, fused=True)] if autoencoders else [main]
