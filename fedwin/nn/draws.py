"""A layer's random draws: WIN's regions and lambdas, and the bank's noise.

Boxes and blocks come from a table of draws made once, so that choosing one is a look-up by an index
that lives on the device. A region too small to have a sound variance gives way to the whole map.

They are made on the map's device, from a few whole numbers that live and advance there. So a step never
waits for the host, and a CUDA graph of it draws afresh at each replay.
"""

import math
import random
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedwin.devices import constant, is_gpu
from fedwin.nn.base import Window
from fedwin.nn.statistics import scale_shift_draws

GRID = 7
SMALLEST_WINDOW = 4  # pixels. Fewer can be nearly equal, and their variance then blows the others up
TABLE = 1 << 14  # regions of one kind for one size of map
POOL = 1 << 17  # places at which a run of values can start

Size = tuple[int, ...]  # of a map: (H, W) or (D, H, W)

_ROOT = {2: np.sqrt, 3: np.cbrt}  # from a share of the map to a share of each side


@cache
def unit_windows(ratio: float, axes: int = 2) -> np.ndarray:
    """WIN Algorithm 1 in the unit square or cube: [TABLE, 2 x axes], the start and end on each axis.

    Sizes and centres that could never reach the area `ratio` are not proposed. That keeps the distribution,
    and ends the loop quickly for any ratio.
    """
    rng, slack, found = np.random.default_rng(0), min(0.5, 1 - ratio), np.empty((0, 2 * axes))
    while len(found) < TABLE:
        half = _ROOT[axes](rng.uniform(ratio, 1, TABLE)) / 2
        centres = 0.5 + rng.uniform(-slack, slack, (axes, TABLE))
        boxes = np.stack([end for centre in centres for end in (centre - half, centre + half)], 1).clip(0, 1)
        found = np.concatenate([found, boxes[np.prod(boxes[:, 1::2] - boxes[:, ::2], 1) >= ratio]])
    return found[:TABLE]


def _boxes(kind: str, ratio: float, size: Size) -> tuple[np.ndarray, np.ndarray]:
    """Boxes in pixels, and the regions' areas. A window is inside one (Eq. 6), and a mask outside."""
    if kind == "window":
        boxes = np.rint(unit_windows(ratio, len(size)) * np.repeat(size, 2)).astype(int)
        areas = np.prod(boxes[:, 1::2] - boxes[:, ::2], 1)
    else:
        hole = np.rint(_ROOT[len(size)](1 - ratio) * np.array(size)).astype(int)
        starts = np.random.default_rng(0).integers(0, np.array(size) - hole + 1, (TABLE, len(size)))
        boxes = np.stack([starts, starts + hole], 2).reshape(TABLE, -1)
        areas = np.full(TABLE, math.prod(size) - hole.prod())
    small = areas < (SMALLEST_WINDOW if kind == "window" else 2)
    boxes[small] = [end for side in size for end in (0, side)] if kind == "window" else 0
    return boxes, np.where(small, math.prod(size), areas)


def _cell_of_pixel(size: Size) -> np.ndarray:
    grid = [min(GRID, side) for side in size]
    along = (np.arange(side) * cells // side for side, cells in zip(size, grid, strict=True))
    return np.ravel_multi_index(np.ix_(*along), grid)


def _blocks(ratio: float, size: Size) -> tuple[np.ndarray, np.ndarray]:
    """Cells of a grid, drawn without replacement (Eq. 7), and the regions' areas."""
    sizes = np.bincount(_cell_of_pixel(size).ravel())
    order = np.random.default_rng(0).permuted(np.tile(np.arange(len(sizes)), (TABLE, 1)), axis=1)
    cells = order < max(1, round(ratio * len(sizes)))
    cells[cells @ sizes < 2] = True
    return cells, cells @ sizes


@constant
def _table(kind: str, ratio: float, size: Size) -> np.ndarray:
    """For each region its cells, or what its box covers of each axis in turn."""
    if kind == "block":
        return _blocks(ratio, size)[0]
    ends = _boxes(kind, ratio, size)[0].T.reshape(len(size), 2, TABLE, 1)
    axes = zip(map(np.arange, size), ends, strict=True)
    return np.concatenate([(start <= place) & (place < stop) for place, (start, stop) in axes], 1)


@constant
def _areas(kind: str, ratio: float, size: Size) -> np.ndarray:
    drawn = _blocks(ratio, size) if kind == "block" else _boxes(kind, ratio, size)
    return drawn[1].astype(np.float32)


_cells = constant(_cell_of_pixel)
_range = constant(np.arange)


@constant
def _pool(distribution: str, parameters: tuple[float, ...], spare: int) -> np.ndarray:
    values = getattr(np.random.default_rng(spare), distribution)(*parameters, POOL + spare)
    values[np.abs(values) < 1e-12] = 0  # Beta(0.1, 0.1) reaches subnormal numbers, which are slow
    return values.astype(np.float32)


def pooled(start: Tensor, count: int, distribution: str, *parameters: float) -> Tensor:
    """`count` values of one of NumPy's distributions: those from `start`, below POOL, of a fixed pool."""
    pool = _pool(start.device, distribution, parameters, max(POOL, 1 << count.bit_length()))
    return pool.index_select(0, _range(start.device, count) + start)


def region(kind: str, ratio: float, size: Size, row: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
    """A mask of this size and its area [1], chosen by `row`, below TABLE, or for single pixels by `start`."""
    if len(size) == 3 and 1 in size:  # one slice is an image
        thin = size.index(1)
        mask, area = region(kind, ratio, size[:thin] + size[thin + 1 :], row, start)
        return mask.unsqueeze(thin), area
    device, pixels = row.device, math.prod(size)
    if kind in ("window", "mask", "block"):
        area = _areas(device, kind, ratio, size).index_select(0, row)
        entry = _table(device, kind, ratio, size).index_select(0, row)
        if kind == "block":
            return entry.take(_cells(device, size)), area
        *slices, rows, columns = entry.split_with_sizes(size, 1)
        box = rows.t() & columns
        if slices:
            box = slices[0].view(-1, 1, 1) & box
        return box if kind == "window" else ~box, area
    if kind == "pixel" and (count := round(ratio * pixels)) > 1:
        mask = pooled(start, pixels, "random").argsort() < count
    else:
        mask, count = torch.ones(pixels, dtype=torch.bool, device=device), pixels
    return mask.view(size), torch.full((1,), count, dtype=torch.float32, device=device)


MULTIPLIER, MODULUS = 48271, 2**31 - 1  # C++'s minstd_rand, whose products fit in 64 bits
RANGES = (TABLE, POOL, POOL)

_ranges = constant(lambda: np.array(RANGES))


class Mix(NamedTuple):
    """One step's perturbation: a region [H, W] of booleans, its area [1], and lambda [N, C].

    A volume's region has its slices end to end, [D x H, W], as the kernels see the volume.

    The last two fields serve ablations, which only the reference computes. `speckle`, [2, N, C],
    multiplies the region's mean and deviation.
    """

    region: Tensor
    area: Tensor
    share: Tensor
    moments: str = "both"
    speckle: Tensor | None = None

    @property
    def rare(self) -> bool:
        return self.moments != "both" or self.speckle is not None

    def after_unmixed(self) -> "Mix":
        """For twice the images, of which the first half is left alone."""
        speckle = None if self.speckle is None else self.speckle.repeat(1, 2, 1)
        return self._replace(share=torch.cat([torch.zeros_like(self.share), self.share]), speckle=speckle)


class Draws:
    """A stream of draws. Until it is seeded, it follows `torch.manual_seed`."""

    def __init__(self) -> None:
        self._state: Tensor | None = None

    @torch.inference_mode(False)
    def seed(self, seed: int) -> None:
        """In place, so that a graph follows."""
        state = torch.tensor(random.Random(seed).sample(range(1, MODULUS), len(RANGES)), device="cpu")
        if self._state is None:
            self._state = state
        else:
            self._state.copy_(state, non_blocking=is_gpu(self._state.device))

    def _next(self, device: torch.device) -> tuple[Tensor, ...]:
        """A number [1] below each of RANGES."""
        if self._state is None:
            numbers = torch.randint(MODULUS, (len(RANGES),), device=device)
        else:
            if self._state.device != device:
                with torch.inference_mode(False):
                    self._state = self._state.to(device)
            # Through `data`, since `torch.func` lets no function change a tensor from outside.
            numbers = self._state.data.mul_(MULTIPLIER).remainder_(MODULUS)
        return numbers.remainder(_ranges(device)).view(-1, 1).unbind()

    def mix(self, window: Window, images: int, x: Tensor) -> Mix:
        """One region for the map `x`, and a lambda for each of `images` and each channel."""
        row, start, other = self._next(x.device)
        channels = x.shape[1]
        if window.mix:
            share = pooled(start, images * channels, "beta", window.alpha, window.alpha)
        else:
            share = torch.ones(images * channels, dtype=torch.float32, device=x.device)
        speckle = None
        if window.region == "speckle":
            normal = pooled(other, 2 * images * channels, "standard_normal")
            speckle = 1 + window.noise * normal.view(2, images, channels)
        mask, area = region(window.region, window.ratio, tuple(x.shape[2:]), row, other)
        return Mix(mask.flatten(0, -2), area, share.view(images, channels), window.moments, speckle)

    def shift(self, strength: float, images: int, x: Tensor) -> Tensor:
        """As `draw_shift`, on the device of `x`."""
        _, start, other = self._next(x.device)
        normal = pooled(other, 2 * images * x.shape[1], "standard_normal")
        return scale_shift_draws(
            pooled(start, images, "random")[:, None], normal.view(2, images, -1), strength
        )
