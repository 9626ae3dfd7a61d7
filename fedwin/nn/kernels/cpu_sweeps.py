"""The four sweeps over a feature map: two forwards and two backwards.

Each covers images `start` to `stop`. Maps are [images, pixels, C] in float32, with C >= 8: where eight
does not divide C, the last vector overlaps the one before. The small arrays are float64:

    moments [images, 4, C]   an image's own (mixed) mean and variance, its map's mean, its region's mean
    used    [images, 4, C]   the mean, variance, scale and shift that normalise it

There may be twice as many images as `x` holds, and then both halves read `x`. The lambdas in `share`
belong to the last images; those before them are not mixed.
"""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from fedwin.nn.kernels.vectors import WIDTH, kernel, load, multiply_add, prefetch, splat, store

# Sums run in registers over a chunk of pixels that fits the first-level cache, and in float64 over chunks.
# That order defeats the processor's prefetcher, so each chunk fetches the next.
CHUNK_VALUES = 2048
SMALLEST_CHUNK = 8
CHUNKS_PER_FLUSH = 32
WRITE_AHEAD = 512  # values; a store waits for its line to be read

CENTRE, SCALE, SHIFT, OFFSET, SLOPE = 0, 1, 2, 3, 5  # a table's rows; OFFSET + 1 and SLOPE + 1: in the region


@kernel
def _flush(partial: ndarray, sums: ndarray) -> None:
    """Add sums kept by vector to sums kept by channel, and clear them."""
    channels = sums.shape[1]
    whole, overlap = channels - channels % WIDTH, partial.shape[1] - channels
    for k in range(len(sums)):
        for c in range(whole):
            sums[k, c] += partial[k, c]
        for c in range(whole, channels):
            sums[k, c] += partial[k, c + overlap]
        for c in range(partial.shape[1]):
            partial[k, c] = 0


@kernel
def _tabulate(used: ndarray, i: int, eps: float, table: ndarray, row: int) -> None:
    """Image `i`'s map as `(x - centre) * scale + shift` in float32; the shift takes up the rounding."""
    for c in range(used.shape[2]):
        centre = np.float32(used[i, 0, c])
        scale = used[i, 2, c] / math.sqrt(used[i, 1, c] + eps)
        table[row + CENTRE, c] = centre
        table[row + SCALE, c] = scale
        table[row + SHIFT, c] = used[i, 3, c] + (centre - used[i, 0, c]) * scale


@kernel
def measure(
    start: int, stop: int, x: ndarray, region: ndarray, area: int, share: ndarray, moments: ndarray
) -> None:
    """Fill `moments`. Sums are taken about one pixel's value, so that a large mean cancels nothing."""
    _, pixels, channels = x.shape
    chunk, pivot = (
        max(SMALLEST_CHUNK, CHUNK_VALUES // channels),
        pixels // 2 + int(math.sqrt(pixels - 1)) // 2,
    )
    partial = np.zeros((4, (channels + WIDTH - 1) // WIDTH * WIDTH), np.float32)
    for i in range(start, stop):
        n, mixed = i % len(x), i - (len(moments) - len(share))
        sums = np.zeros((4, channels))
        for first in range(0, pixels, chunk):
            last, ahead = min(first + chunk, pixels), 0
            for block in range(0, channels, WIDTH):
                c = min(block, channels - WIDTH)
                origin = load(x, (n, pivot, c))
                total = squares = region_total = region_squares = splat(0)
                for p in range(first, last):
                    prefetch(x, (n, last, ahead))
                    ahead += WIDTH
                    value = load(x, (n, p, c)) - origin
                    total = total + value
                    squares = multiply_add(value, value, squares)
                    if mixed >= 0:
                        inside = value * splat(region[np.uint64(p)])
                        region_total = region_total + inside
                        region_squares = multiply_add(inside, inside, region_squares)
                store(partial, (0, block), load(partial, (0, block)) + total)
                store(partial, (1, block), load(partial, (1, block)) + squares)
                store(partial, (2, block), load(partial, (2, block)) + region_total)
                store(partial, (3, block), load(partial, (3, block)) + region_squares)
            if last == pixels or last % (chunk * CHUNKS_PER_FLUSH) == 0:
                _flush(partial, sums)
        per_pixel, per_area = 1 / pixels, 1 / area
        for c in range(channels):
            mean, region_mean = sums[0, c] * per_pixel, sums[2, c] * per_area
            var = abs(sums[1, c] * per_pixel - mean * mean)
            region_var = abs(sums[3, c] * per_area - region_mean * region_mean)
            weight = share[mixed, c] if mixed >= 0 else 0.0
            moments[i, 0, c] = x[n, pivot, c] + mean + weight * (region_mean - mean)
            moments[i, 1, c] = var + weight * (region_var - var)
            moments[i, 2, c] = x[n, pivot, c] + mean
            moments[i, 3, c] = x[n, pivot, c] + region_mean


@kernel
def apply(start: int, stop: int, x: ndarray, used: ndarray, eps: float, y: ndarray) -> None:
    """Fill `y` with the normalised maps."""
    _, pixels, channels = x.shape
    table = np.empty((3, channels), np.float32)
    for i in range(start, stop):
        n = i % len(x)
        _tabulate(used, i, eps, table, np.int64(0))
        for p in range(pixels):
            for block in range(0, channels, WIDTH):
                c = min(block, channels - WIDTH)
                centred = load(x, (n, p, c)) - load(table, (CENTRE, c))
                value = multiply_add(centred, load(table, (SCALE, c)), load(table, (SHIFT, c)))
                prefetch(y, (i, p, c + WRITE_AHEAD))
                store(y, (i, p, c), value)


@kernel
def differentiate_statistics(
    start: int, stop: int, x: ndarray, used: ndarray, eps: float, dy: ndarray, d_used: ndarray
) -> None:
    """Fill `d_used` with the gradient of `used`."""
    _, pixels, channels = x.shape
    chunk = max(SMALLEST_CHUNK, CHUNK_VALUES // channels)
    table = np.empty((3, channels), np.float32)
    partial = np.zeros((2, (channels + WIDTH - 1) // WIDTH * WIDTH), np.float32)
    for i in range(start, stop):
        n = i % len(x)
        _tabulate(used, i, eps, table, np.int64(0))
        sums = np.zeros((2, channels))
        for first in range(0, pixels, chunk):
            last, ahead = min(first + chunk, pixels), 0
            for block in range(0, channels, WIDTH):
                c = min(block, channels - WIDTH)
                centre = load(table, (CENTRE, c))
                total = products = splat(0)
                for p in range(first, last):
                    prefetch(x, (n, last, ahead))
                    prefetch(dy, (i, last, ahead))
                    ahead += WIDTH
                    centred, grad = load(x, (n, p, c)) - centre, load(dy, (i, p, c))
                    total = total + grad
                    products = multiply_add(grad, centred, products)
                store(partial, (0, block), load(partial, (0, block)) + total)
                store(partial, (1, block), load(partial, (1, block)) + products)
            if last == pixels or last % (chunk * CHUNKS_PER_FLUSH) == 0:
                _flush(partial, sums)
        for c in range(channels):
            inverse = 1 / math.sqrt(used[i, 1, c] + eps)
            d_scale = (sums[1, c] + (table[CENTRE, c] - used[i, 0, c]) * sums[0, c]) * inverse
            d_used[i, 0, c] = -sums[0, c] * used[i, 2, c] * inverse
            d_used[i, 1, c] = -0.5 * d_scale * used[i, 2, c] * inverse * inverse
            d_used[i, 2, c] = d_scale
            d_used[i, 3, c] = sums[0, c]


@kernel
def differentiate_input(
    start: int,
    stop: int,
    x: ndarray,
    region: ndarray,
    area: int,
    share: ndarray,
    moments: ndarray,
    used: ndarray,
    eps: float,
    dy: ndarray,
    d_own: ndarray,
    dx: ndarray,
) -> None:
    """Fill `dx`, given in `d_own[:, :2]` the gradient of each image's own mean and variance.

    That part of it is `offset + slope * (x - centre)`, with one pair inside the region and one outside.
    """
    _, pixels, channels = x.shape
    views, rows = len(dy) // len(x), SLOPE + 2
    table = np.empty((views * rows, channels), np.float32)
    per_pixel, per_area = 1 / pixels, 1 / area

    def part(n: int, i: int, p: int, c: int, row: int, inside: int) -> Any:
        centred, grad = load(x, (n, p, c)) - load(table, (row + CENTRE, c)), load(dy, (i, p, c))
        scale, slope = load(table, (row + SCALE, c)), load(table, (row + SLOPE + inside, c))
        return multiply_add(
            grad, scale, multiply_add(centred, slope, load(table, (row + OFFSET + inside, c)))
        )

    for n in range(start, stop):
        for view in range(views):
            i, row = n + view * len(x), view * rows
            mixed = i - (len(moments) - len(share))
            _tabulate(used, i, eps, table, row)
            for c in range(channels):
                weight = share[mixed, c] if mixed >= 0 else 0.0
                of_map, of_region = (1 - weight) * per_pixel, weight * per_area
                d_mean, slope, centre = d_own[i, 0, c], 2 * d_own[i, 1, c], table[row + CENTRE, c]
                offset = of_map * (d_mean + slope * (centre - moments[i, 2, c]))
                table[row + OFFSET, c] = offset
                table[row + OFFSET + 1, c] = offset + of_region * (
                    d_mean + slope * (centre - moments[i, 3, c])
                )
                table[row + SLOPE, c] = of_map * slope
                table[row + SLOPE + 1, c] = (of_map + of_region) * slope
        for p in range(pixels):
            inside = int(region[p] > 0)
            for block in range(0, channels, WIDTH):
                c = min(block, channels - WIDTH)
                value = part(n, n, p, c, 0, inside)
                if views == 2:
                    value = value + part(n, n + len(x), p, c, rows, inside)
                prefetch(dx, (n, p, c + WRITE_AHEAD))
                store(dx, (n, p, c), value)


@kernel
def normalise_each(
    start: int,
    stop: int,
    x: ndarray,
    region: ndarray,
    area: int,
    share: ndarray,
    moments: ndarray,
    used: ndarray,
    eps: float,
    weight: ndarray,
    bias: ndarray,
    y: ndarray,
) -> None:
    """WIN or instance norm: an image gets its second sweep while the first has left it in the cache."""
    for i in range(start, stop):
        measure(i, i + 1, x, region, area, share, moments)
        for c in range(len(weight)):
            used[i, 0, c], used[i, 1, c] = moments[i, 0, c], moments[i, 1, c]
            used[i, 2, c], used[i, 3, c] = weight[c], bias[c]
        apply(i, i + 1, x, used, eps, y)


@kernel
def differentiate_each(
    start: int,
    stop: int,
    x: ndarray,
    region: ndarray,
    area: int,
    share: ndarray,
    moments: ndarray,
    used: ndarray,
    eps: float,
    dy: ndarray,
    d_used: ndarray,
    dx: ndarray,
) -> None:
    """The backward pass of `normalise_each`, likewise image by image."""
    for i in range(start, stop):
        differentiate_statistics(i, i + 1, x, used, eps, dy, d_used)
        differentiate_input(i, i + 1, x, region, area, share, moments, used, eps, dy, d_used, dx)
