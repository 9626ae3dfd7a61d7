"""A round's batches. Everything about them is drawn at its start, and copied to the device once."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import combinations
from weakref import WeakKeyDictionary

import numpy as np
import torch
from PIL import Image

from fedwin.clients.sources import Source
from fedwin.clients.step import Batch
from fedwin.configs.data_schema import BLENDS, AugmentConfig
from fedwin.configs.plan import Plan
from fedwin.configs.schema import TrainConfig
from fedwin.data.augmentation import (
    CHOSEN,
    Transforms,
    draw_blend,
    draw_changes,
    rand_augmented,
    with_second_draw,
)
from fedwin.data.inputs import Part, TrainingRows, inputs_of
from fedwin.data.site import Site
from fedwin.devices import to_device
from fedwin.tasks import Task

_SIDE = re.compile(
    r"left|(?<!b)right|dext[er]|sinist|situs|link[es]|recht|gauche|droit|izquierd|derech|esquerd|direit|[左右]"
    r"|(?<![a-z])([lr](t|v|[ul][lq]|bbb)?|rml|od|os)(?![a-z])",  # as of ventricles, lobes and quadrants
    re.IGNORECASE,
)
_IMAGES_SEEN, _BANDS, _FEWEST = 256, 4, 4
_CLEAR = 4.0  # standard errors, which chance seldom reaches
_OPPOSITE = -0.8  # a cosine
_found: WeakKeyDictionary[Site, bool] = WeakKeyDictionary()  # so that a site's images are judged once a run


def settle_flip(
    plan: Plan, sites: Iterable[tuple[Site, np.ndarray, np.ndarray]], apart: bool = False
) -> AugmentConfig:
    """Decide `flip=auto` for these sites, their images and their training rows.

    Any structure may be one of a pair. With `apart`, no image may decide what is done to another.
    """
    data = plan.data
    if data.augment.flip != "auto":
        return data.augment
    unsafe = apart or data.masks or not inputs_of(data).may_mirror
    unsafe = unsafe or any(map(_SIDE.search, plan.classes)) or any(_shows_sides(*site) for site in sites)
    return replace(data.augment, flip=not unsafe)


def _shows_sides(site: Site, images: np.ndarray, rows: np.ndarray) -> bool:
    if site not in _found:
        _found[site] = _classes_lean(site, images, rows)
    return _found[site]


def _classes_lean(site: Site, images: np.ndarray, rows: np.ndarray) -> bool:
    """Whether two classes are brighter on opposite sides, so that a mirror makes one like the other."""
    rows = rows[:: len(rows) // _IMAGES_SEEN + 1]
    leans, table = np.array([_lean(images[row]) for row in rows]), site.table.iloc[rows]
    columns = site.findings or ["label"]
    groups = [leans[table[name].to_numpy() == value] for name in columns for value in set(table[name])]
    clear = [
        one.mean(0) / np.linalg.norm(one.mean(0))
        for one in groups
        if len(one) >= _FEWEST and (np.abs(one.mean(0)) * len(one) ** 0.5 > _CLEAR * one.std(0, ddof=1)).any()
    ]
    return any(one @ other < _OPPOSITE for one, other in combinations(clear, 2))


def _lean(image: np.ndarray) -> np.ndarray:
    """Each colour's mean in each cell of a coarse grid, less that in the cell opposite; then their sums."""
    cells = np.asarray(
        Image.fromarray(np.asarray(image)).resize((_BANDS, _BANDS), Image.Resampling.BOX), float
    )
    leans = (cells - cells[:, ::-1])[:, : _BANDS // 2]
    return np.r_[leans.ravel(), leans.sum((0, 1))]


def round_batches(
    plan: Plan,
    task: Task,
    sources: list[Source],
    steps: list[list[Part]],
    seed: int,
    device: torch.device,
    *,
    apart: bool,
) -> Iterator[Batch]:
    """Yield a batch for each of `steps`.

    With `apart`, as differential privacy needs, no image decides how another is mirrored or cut.
    """
    augment = settle_flip(plan, [(source.site, source.images, source.train) for source in sources], apart)
    transforms = Transforms(augment)
    sizes = [sum(len(rows) for _, rows in parts) for parts in steps]
    generator = torch.Generator().manual_seed(seed)
    changes = draw_changes(sum(sizes), augment, generator)
    if augment.twice:
        changes = with_second_draw(changes, augment, generator, plan.data.masks)
    chosen = changes[:, CHOSEN].split(sizes)
    priors = torch.stack([task.prior(one.targets(task)[one.train], plan.train.balance) for one in sources])
    changes, priors = to_device(changes, device), to_device(priors, device)
    sites = [
        TrainingRows(one.on(device, one.images), one.on(device, one.targets(task)), one.train)
        for one in sources
    ]
    batches = inputs_of(plan.data).training_batches(sites, steps, seed, device, apart)
    for step, (parts, (images, targets), own) in enumerate(
        zip(steps, batches, changes.split(sizes), strict=True)
    ):
        if augment.rand_augment:
            images = rand_augmented(images, chosen[step])
        images, masks = transforms(images, targets if plan.data.masks else None)
        blend = draw_blend(augment, *images.shape[1:3]).to(device) if augment.used(*BLENDS) else None
        if len(parts) == 1:
            prior = priors[parts[0][0]][None]
        else:
            prior = torch.cat([priors[site].expand(len(rows), -1) for site, rows in parts])
        yield Batch(images, targets if masks is None else masks, own, prior, blend)


def draw_steps(
    rows: list[np.ndarray], by_site: bool, keys: TrainConfig, rng: np.random.Generator
) -> list[list[Part]]:
    """Draw each step's rows. DSBN needs batches `by_site`; batch norm would learn to rely on that."""
    if by_site:
        return [[part] for part in draw_batches(rows, keys, rng)]
    domains, joined = np.repeat(np.arange(len(rows)), [*map(len, rows)]), np.concatenate(rows)
    return [
        [(int(domain), joined[batch][domains[batch] == domain]) for domain in np.unique(domains[batch])]
        for _, batch in draw_batches([np.arange(len(joined))], keys, rng)
    ]


def draw_batches(rows: list[np.ndarray], keys: TrainConfig, rng: np.random.Generator) -> list[Part]:
    """Draw (site, rows) for each step. A batch holds one site's images, and each is used once an epoch."""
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
    """Return the share of the learning rate at each step of round `number`."""
    return [rate_factor(plan.train, (number - 1 + step / steps) / plan.rounds) for step in range(steps)]


def rate_factor(keys: TrainConfig, progress: float) -> float:
    """Return the share of the learning rate at `progress`, from 0 to 1, through the whole run."""
    if progress < keys.warmup:
        return progress / keys.warmup
    if keys.schedule == "cosine":
        return (1 + math.cos(math.pi * (progress - keys.warmup) / (1 - keys.warmup))) / 2
    passed = sum(progress >= milestone for milestone in keys.milestones) if keys.schedule == "step" else 0
    return keys.decay**passed
