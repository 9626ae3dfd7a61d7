# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, and has none for a pointer of any type.
"""The sweeps over a feature map, and the arithmetic that ends each reduction.

A sweep's grid is (images, blocks of channels, spans of pixels); `stride_p` and `stride_c` describe either
memory format. Each span writes its own sums, so there are no atomics and results repeat exactly.
`affine_stride` is 0 for one scale and shift [C], and C for a pair per image.
"""

import triton
import triton.language as tl

BLOCK_PIXELS = tl.constexpr(32)
BLOCK_CHANNELS = tl.constexpr(32)


@triton.jit
def _place(channels):
    """This program's image, its channels, which of those exist, and their places in an [N, C] array."""
    n = tl.program_id(0).to(tl.int64)
    c = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    return n, c, c < channels, n * channels + c


@triton.jit
def _tile(step, n, c, pixels, channels, stride_p, stride_c, steps: tl.constexpr):
    """A step's pixels, their offsets in the map [pixels, channels], and which of those exist."""
    p = (tl.program_id(2) * steps + step) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    offsets = n * pixels * channels + (p[:, None] * stride_p + c[None, :] * stride_c)
    return p, offsets, (p < pixels)[:, None] & (c < channels)[None, :]


@triton.jit
def _row(pointers, real):
    return tl.load(pointers, real, 0.0).to(tl.float32)[None, :]


@triton.jit
def sum_moments(
    x, origin, region, sums, pixels, channels, stride_p, stride_c, mixed: tl.constexpr, steps: tl.constexpr
):
    """Sums [N, spans, 4, C] of values and squares, over the map and the region, about `origin` [N, C]."""
    n, c, real, own = _place(channels)
    about = _row(origin + own, real)
    total = tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), tl.float32)
    squares, region_total, region_squares = total, total, total
    for step in range(steps):
        p, offsets, valid = _tile(step, n, c, pixels, channels, stride_p, stride_c, steps)
        value = tl.where(valid, tl.load(x + offsets, valid, 0.0).to(tl.float32) - about, 0.0)
        total += value
        squares += value * value
        if mixed:
            inside = tl.where(tl.load(region + p, p < pixels, 0)[:, None] != 0, value, 0.0)
            region_total += inside
            region_squares += inside * inside
    out = sums + (n * tl.num_programs(2) + tl.program_id(2)) * 4 * channels + c
    tl.store(out, tl.sum(total, 0), real)
    tl.store(out + channels, tl.sum(squares, 0), real)
    tl.store(out + 2 * channels, tl.sum(region_total, 0), real)
    tl.store(out + 3 * channels, tl.sum(region_squares, 0), real)


@triton.jit
def finish_moments(sums, origin, share, mean, var, centres, per_pixel, area, channels, mixed: tl.constexpr):
    """From sums [N, 4, C]: own mean and variance, and `centres` [N, 2, C], the map's and region's mean."""
    n, c, real, own = _place(channels)
    about, row = tl.load(origin + own, real, 0.0), sums + n * 4 * channels + c
    map_mean = tl.load(row, real, 0.0) * per_pixel
    map_var = tl.abs(tl.load(row + channels, real, 0.0) * per_pixel - map_mean * map_mean)
    weight, region_mean, region_var = tl.zeros((BLOCK_CHANNELS,), tl.float32), map_mean, map_var
    if mixed:
        weight, per_area = tl.load(share + own, real, 0.0), 1 / tl.load(area)
        region_mean = tl.load(row + 2 * channels, real, 0.0) * per_area
        region_var = tl.abs(tl.load(row + 3 * channels, real, 0.0) * per_area - region_mean * region_mean)
    tl.store(mean + own, about + (map_mean + weight * (region_mean - map_mean)), real)
    tl.store(var + own, map_var + weight * (region_var - map_var), real)
    tl.store(centres + n * 2 * channels + c, about + map_mean, real)
    tl.store(centres + (n * 2 + 1) * channels + c, about + region_mean, real)


@triton.jit
def apply(
    x,
    mean,
    var,
    scale,
    shift,
    y,
    eps,
    affine_stride,
    pixels,
    channels,
    stride_p,
    stride_c,
    steps: tl.constexpr,
):
    """Fill `y` with the normalised maps."""
    n, c, real, own = _place(channels)
    centre, offset = _row(mean + own, real), _row(shift + n * affine_stride + c, real)
    factor = _row(scale + n * affine_stride + c, real) * tl.rsqrt(_row(var + own, real) + eps)
    for step in range(steps):
        _, offsets, valid = _tile(step, n, c, pixels, channels, stride_p, stride_c, steps)
        value = (tl.load(x + offsets, valid, 0.0).to(tl.float32) - centre) * factor + offset
        tl.store(y + offsets, value.to(y.dtype.element_ty), valid)


@triton.jit
def differentiate_statistics(
    x,
    dy,
    mean,
    var,
    scale,
    sums,
    eps,
    affine_stride,
    pixels,
    channels,
    stride_p,
    stride_c,
    steps: tl.constexpr,
):
    """Each span's part, [4, N, spans, C], of the gradient of the mean, variance, scale and shift."""
    n, c, real, own = _place(channels)
    centre = _row(mean + own, real)
    total = tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), tl.float32)
    products = total
    for step in range(steps):
        _, offsets, valid = _tile(step, n, c, pixels, channels, stride_p, stride_c, steps)
        grad = tl.load(dy + offsets, valid, 0.0).to(tl.float32)
        total += grad
        products += grad * (tl.load(x + offsets, valid, 0.0).to(tl.float32) - centre)
    inverse = tl.rsqrt(tl.load(var + own, real, 1.0) + eps)
    factor = tl.load(scale + n * affine_stride + c, real, 0.0).to(tl.float32) * inverse
    d_scale, d_shift = tl.sum(products, 0) * inverse, tl.sum(total, 0)
    out = sums + (n * tl.num_programs(2) + tl.program_id(2)) * channels + c
    plane = tl.num_programs(0).to(tl.int64) * tl.num_programs(2) * channels
    tl.store(out, -d_shift * factor, real)
    tl.store(out + plane, -0.5 * d_scale * factor * inverse, real)
    tl.store(out + 2 * plane, d_scale, real)
    tl.store(out + 3 * plane, d_shift, real)


@triton.jit
def differentiate_input(
    x,
    dy,
    var,
    scale,
    region,
    share,
    centres,
    d_mean,
    d_var,
    dx,
    eps,
    affine_stride,
    per_pixel,
    area,
    pixels,
    channels,
    stride_p,
    stride_c,
    direct: tl.constexpr,
    through_moments: tl.constexpr,
    mixed: tl.constexpr,
    steps: tl.constexpr,
):
    """Fill `dx` with the gradient that comes directly from `dy`, through the own moments, or both."""
    n, c, real, own = _place(channels)
    weight = tl.zeros((1, BLOCK_CHANNELS), tl.float32)
    if direct:
        factor = _row(scale + n * affine_stride + c, real) * tl.rsqrt(_row(var + own, real) + eps)
    if through_moments:
        offset, slope = _row(d_mean + own, real), 2 * _row(d_var + own, real)
        map_mean = _row(centres + n * 2 * channels + c, real)
        if mixed:
            weight, per_area = _row(share + own, real), 1 / tl.load(area)
            region_mean = _row(centres + (n * 2 + 1) * channels + c, real)
    for step in range(steps):
        p, offsets, valid = _tile(step, n, c, pixels, channels, stride_p, stride_c, steps)
        grad = tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), tl.float32)
        if direct:
            grad += tl.load(dy + offsets, valid, 0.0).to(tl.float32) * factor
        if through_moments:
            value = tl.load(x + offsets, valid, 0.0).to(tl.float32)
            grad += (1 - weight) * per_pixel * (offset + slope * (value - map_mean))
            if mixed:
                inside = tl.load(region + p, p < pixels, 0)[:, None] != 0
                grad += tl.where(inside, weight * per_area * (offset + slope * (value - region_mean)), 0.0)
        tl.store(dx + offsets, grad.to(dx.dtype.element_ty), valid)
