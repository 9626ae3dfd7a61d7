"""WIN's regions, as masks on a device.

Rectangles and blocks come from a table of draws made once, so that choosing one is a look-up by an index
that lives on the device. A region of under two pixels has no variance, and gives way to the whole map.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fedwin.devices import constant

GRID = 7
TABLE = 1 << 14  # regions of one kind for one size of map
POOL = 1 << 17  # places at which a run of values can start


@cache
def unit_windows(ratio: float) -> np.ndarray:
    """WIN Algorithm 1 in the unit square: [TABLE, 4] of top, bottom, left and right.

    Sizes and centres that could never reach the area `ratio` are not proposed. That keeps the distribution,
    and ends the loop quickly for any ratio.
    """
    rng, slack, found = np.random.default_rng(0), min(0.5, 1 - ratio), np.empty((0, 4))
    while len(found) < TABLE:
        half = np.sqrt(rng.uniform(ratio, 1, TABLE)) / 2
        y, x = 0.5 + rng.uniform(-slack, slack, (2, TABLE))
        boxes = np.stack([y - half, y + half, x - half, x + half], 1).clip(0, 1)
        found = np.concatenate([found, boxes[np.prod(boxes[:, 1::2] - boxes[:, ::2], 1) >= ratio]])
    return found[:TABLE]


def _boxes(kind: str, ratio: float, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Rectangles in pixels, and the regions' areas. A window is inside one (Eq. 6), and a mask outside."""
    if kind == "window":
        boxes = np.rint(unit_windows(ratio) * [height, height, width, width]).astype(int)
        areas = np.prod(boxes[:, 1::2] - boxes[:, ::2], 1)
    else:
        rows, columns = (round(math.sqrt(1 - ratio) * side) for side in (height, width))
        top, left = (
            np.random.default_rng(0).integers(0, [height - rows + 1, width - columns + 1], (TABLE, 2)).T
        )
        boxes = np.stack([top, top + rows, left, left + columns], 1)
        areas = np.full(TABLE, height * width - rows * columns)
    boxes[areas < 2] = (0, height, 0, width) if kind == "window" else 0
    return boxes, np.where(areas < 2, height * width, areas)


def _cell_of_pixel(height: int, width: int) -> np.ndarray:
    rows, columns = min(GRID, height), min(GRID, width)
    return (np.arange(height) * rows // height)[:, None] * columns + np.arange(width) * columns // width


def _blocks(ratio: float, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Cells of a grid, drawn without replacement (Eq. 7), and the regions' areas."""
    sizes = np.bincount(_cell_of_pixel(height, width).ravel())
    order = np.random.default_rng(0).permuted(np.tile(np.arange(len(sizes)), (TABLE, 1)), axis=1)
    cells = order < max(1, round(ratio * len(sizes)))
    cells[cells @ sizes < 2] = True
    return cells, cells @ sizes


@constant
def _table(kind: str, ratio: float, height: int, width: int) -> np.ndarray:
    """For each region its cells, or the rows and then the columns of its rectangle."""
    if kind == "block":
        return _blocks(ratio, height, width)[0]
    top, bottom, left, right = _boxes(kind, ratio, height, width)[0].T[:, :, None]
    y, x = np.arange(height), np.arange(width)
    return np.concatenate([(top <= y) & (y < bottom), (left <= x) & (x < right)], 1)


@constant
def _areas(kind: str, ratio: float, height: int, width: int) -> np.ndarray:
    drawn = _blocks(ratio, height, width) if kind == "block" else _boxes(kind, ratio, height, width)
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


def region(
    kind: str, ratio: float, height: int, width: int, row: Tensor, start: Tensor
) -> tuple[Tensor, Tensor]:
    """A mask [H, W] and its area [1], chosen by `row`, below TABLE, or for single pixels by `start`."""
    device, pixels = row.device, height * width
    if kind in ("window", "mask", "block"):
        area = _areas(device, kind, ratio, height, width).index_select(0, row)
        entry = _table(device, kind, ratio, height, width).index_select(0, row)
        if kind == "block":
            return entry.take(_cells(device, height, width)), area
        rows, columns = entry.split_with_sizes((height, width), 1)
        box = rows.t() & columns
        return box if kind == "window" else ~box, area
    if kind == "pixel" and (count := round(ratio * pixels)) > 1:
        mask = pooled(start, pixels, "random").argsort() < count
    else:
        mask, count = torch.ones(pixels, dtype=torch.bool, device=device), pixels
    return mask.view(height, width), torch.full((1,), count, dtype=torch.float32, device=device)
