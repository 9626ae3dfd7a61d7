"""A round's batches. Everything about them is drawn at its start, and copied to the device once."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedwin.clients.patch_batches import patch_batches
from fedwin.clients.sources import Source
from fedwin.clients.step import Batch
from fedwin.configs.data_schema import BLENDS
from fedwin.configs.plan import Plan
from fedwin.configs.schema import TrainConfig
from fedwin.data.sides import settle_flip
from fedwin.data.tensors import CHOSEN, draw_changes, rand_augmented, with_second_draw
from fedwin.data.transforms import Transforms, draw_blend
from fedwin.devices.rows import DeviceRows
from fedwin.tasks import Task

Part = tuple[int, np.ndarray]  # a site's number in its client, and rows of that site


def round_batches(
    plan: Plan,
    task: Task,
    sources: list[Source],
    steps: list[list[Part]],
    number: int,
    seed: int,
    device: torch.device,
) -> Iterator[Batch]:
    """A batch for each of `steps`, in round `number`."""
    augment = settle_flip(plan, [(source.site, source.images, source.train) for source in sources])
    transforms = Transforms(augment)
    sizes = [sum(len(rows) for _, rows in parts) for parts in steps]
    generator = torch.Generator().manual_seed(seed)
    changes = draw_changes(sum(sizes), augment, generator)
    if augment.twice:
        changes = with_second_draw(changes, augment, generator, plan.data.masks)
    chosen = changes[:, CHOSEN].split(sizes)
    rates = rate_factors(plan, number, len(steps))
    priors = [task.prior(source.targets(task)[source.train], plan.train.balance) for source in sources]
    changes, rate, prior = (
        part.to(device, non_blocking=True) for part in (changes, torch.tensor(rates), torch.stack(priors))
    )
    if plan.data.volumes.enabled:
        pixels, targets = patch_batches(plan, task, sources, steps, seed, device)
    else:
        pixels = _joined([source.on(device, source.images) for source in sources], steps)
        targets = _joined([source.on(device, source.targets(task)) for source in sources], steps)
    for step, (parts, images, answers, own) in enumerate(
        zip(steps, pixels, targets, changes.split(sizes), strict=True)
    ):
        if augment.rand_augment:
            images = rand_augmented(images, chosen[step])
        images, masks = transforms(images, answers if plan.data.masks else None)
        blend = draw_blend(augment, *images.shape[1:3]).to(device) if augment.used(*BLENDS) else None
        by_site = [prior[domain].expand(len(rows) if parts[1:] else 1, -1) for domain, rows in parts]
        yield Batch(images, answers if masks is None else masks, own, _end_to_end(by_site), rate[step], blend)


def _joined(arrays: list[DeviceRows], steps: list[list[Part]]) -> Iterator[Tensor]:
    """Each step's rows, from one array for each site."""
    by_site = [
        array.batches([rows for parts in steps for site, rows in parts if site == domain])
        for domain, array in enumerate(arrays)
    ]
    return (_end_to_end([next(by_site[domain]) for domain, _ in parts]) for parts in steps)


def _end_to_end(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces) if pieces[1:] else pieces[0]


def draw_steps(
    rows: list[np.ndarray], by_site: bool, keys: TrainConfig, rng: np.random.Generator
) -> list[list[Part]]:
    """DSBN needs pooled batches `by_site`. Batch norm would learn to rely on that, so it gets a mix."""
    if by_site:
        return [[part] for part in draw_batches(rows, keys, rng)]
    domains, joined = np.repeat(np.arange(len(rows)), [*map(len, rows)]), np.concatenate(rows)
    return [
        [(int(domain), joined[batch][domains[batch] == domain]) for domain in np.unique(domains[batch])]
        for _, batch in draw_batches([np.arange(len(joined))], keys, rng)
    ]


def draw_batches(rows: list[np.ndarray], keys: TrainConfig, rng: np.random.Generator) -> list[Part]:
    """(site, rows) for each step. A batch holds one site's images, and every image is used once an epoch."""
    batches = []
    for _ in range(keys.epochs):
        # Near-equal sizes make two shapes a site at most. A lone image goes in twice: batch norm needs two.
        epoch = [
            (domain, part if len(part) > 1 else part.repeat(2))
            for domain, own in enumerate(rows)
            if len(own)
            for part in np.array_split(rng.permutation(own), math.ceil(len(own) / keys.batch_size))
        ]
        batches += [epoch[index] for index in rng.permutation(len(epoch))]
    return batches


def rate_factors(plan: Plan, number: int, steps: int) -> list[float]:
    """The share of the learning rate at each step of round `number`."""
    return [rate_factor(plan.train, (number - 1 + step / steps) / plan.rounds) for step in range(steps)]


def rate_factor(keys: TrainConfig, progress: float) -> float:
    """The share of the learning rate at `progress`, from 0 to 1, through the whole run."""
    if progress < keys.warmup:
        return progress / keys.warmup
    if keys.schedule == "cosine":
        return (1 + math.cos(math.pi * (progress - keys.warmup) / (1 - keys.warmup))) / 2
    return keys.decay ** sum(
        progress >= milestone for milestone in keys.milestones if keys.schedule == "step"
    )
