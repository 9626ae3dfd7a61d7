# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as part of a kernel's signature, and has none for a pointer of any type.
"""DCN's N x C arithmetic round its auto-encoders' matrix products, and its derivatives.

A grid is (images, blocks of channels), and a program goes through the bank's rows. The arrays are float32:

    bank    [N or 1, rows, 2 or 4, C]   `image_stride` is 0 if all images see the same; see `row_stride`
    scales, shifts                      what is rescaled: the bank's, or with `source_stride` 0 the layer's
    logits  [N, rows, C]                the standardiser's output, before its sigmoid
    factors [2, N, rows, C]             the rescaler's, before its tanh, for the scale and for the shift
"""

import triton
import triton.language as tl

from fedwin.nn import statistics

BLOCK = tl.constexpr(128)
LIMIT = tl.constexpr(statistics.LIMIT)


@triton.jit
def _place(channels):
    """This program's image, its channels, which of those exist, and the size of an [N, C] array."""
    c = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return tl.program_id(0), c, c < channels, tl.num_programs(0) * channels


@triton.jit
def _clamp(value):
    return tl.where(value > LIMIT, LIMIT, tl.where(value < -LIMIT, -LIMIT, value))


@triton.jit
def _outputs(logits, factors, pair, plane, real):
    """w, and what multiplies the scale and the shift: 1 + tanh(x) is 2 sigmoid(2x)."""
    weight = tl.zeros((BLOCK,), tl.float32)
    of_scale, of_shift = weight + 1, weight + 1
    if logits is not None:
        weight = tl.sigmoid(tl.load(logits + pair, real, 0.0))
    if factors is not None:
        of_scale = 2 * tl.sigmoid(2 * tl.load(factors + pair, real, 0.0))
        of_shift = 2 * tl.sigmoid(2 * tl.load(factors + plane + pair, real, 0.0))
    return weight, of_scale, of_shift


@triton.jit
def encoder_inputs(
    mean, var, bank, scales, shifts, distances, features, eps, channels, image_stride, row_stride,
    source_stride, rows: tl.constexpr, scale_free: tl.constexpr,
):  # fmt: skip
    """Eq. 8 in `distances` [N, rows, C + 1], and the rescaler's `features` [2, N, rows, 2C + 1].

    The last column is ones, for the bias.
    """
    n, c, real, _ = _place(channels)
    own_mean = tl.load(mean + n * channels + c, real, 0.0)
    own_var = tl.load(var + n * channels + c, real, 1.0)
    ones, first = tl.full((BLOCK,), 1.0, tl.float32), c == 0
    for r in range(rows):
        row = bank + n * image_stride + r * row_stride + c
        bank_mean, bank_var = tl.load(row, real, 0.0), tl.load(row + channels, real, 1.0) + eps
        distance = tl.abs(bank_mean * tl.rsqrt(bank_var) - own_mean * tl.rsqrt(own_var + eps))
        offset, spread = own_mean, own_var
        if scale_free:
            distance = _clamp(distance)
            offset = _clamp((own_mean - bank_mean) * tl.rsqrt(bank_var))
            spread = _clamp(tl.log((own_var + eps) / bank_var))
        out = distances + (n * rows + r) * (channels + 1) + c
        tl.store(out, distance, real)
        tl.store(out + channels, ones, first)
        out = features + (n * rows + r) * (2 * channels + 1) + c
        tl.store(out, spread, real)
        tl.store(out + channels, tl.load(scales + r * source_stride + c, real, 0.0), real)
        tl.store(out + 2 * channels, ones, first)
        out += tl.num_programs(0) * rows * (2 * channels + 1)
        tl.store(out, offset, real)
        tl.store(out + channels, tl.load(shifts + r * source_stride + c, real, 0.0), real)
        tl.store(out + 2 * channels, ones, first)


@triton.jit
def infer(
    mean, var, bank, scales, shifts, logits, factors, used, channels, image_stride, row_stride,
    source_stride, rows: tl.constexpr,
):  # fmt: skip
    """Eq. 6, 7, 10 and 11. `used` [5, N, C] gets the mean, variance, scale, shift and w."""
    n, c, real, plane = _place(channels)
    own = n * channels + c
    own_mean, own_var = tl.load(mean + own, real, 0.0), tl.load(var + own, real, 0.0)
    new_mean = tl.zeros((BLOCK,), tl.float32)
    new_var, scale, shift, weights = new_mean, new_mean, new_mean, new_mean
    for r in range(rows):
        row = bank + n * image_stride + r * row_stride + c
        w, of_scale, of_shift = _outputs(logits, factors, (n * rows + r) * channels + c, plane * rows, real)
        new_mean += w * own_mean + (1 - w) * tl.load(row, real, 0.0)
        new_var += w * own_var + (1 - w) * tl.load(row + channels, real, 0.0)
        scale += of_scale * tl.load(scales + r * source_stride + c, real, 0.0)
        shift += of_shift * tl.load(shifts + r * source_stride + c, real, 0.0)
        weights += w
    tl.store(used + own, new_mean / rows, real)
    tl.store(used + plane + own, new_var / rows, real)
    tl.store(used + 2 * plane + own, scale / rows, real)
    tl.store(used + 3 * plane + own, shift / rows, real)
    tl.store(used + 4 * plane + own, weights / rows, real)


@triton.jit
def regress(
    used, goal_mean, goal_var, goal_scale, goal_shift, errors, eps, channels, scale_free: tl.constexpr
):
    """`errors` [5, N, C] gets the gradient of `used[:4]` and the terms, for Eq. 9 + 12 as a mean."""
    n, c, real, plane = _place(channels)
    own = n * channels + c
    var, wanted_var = tl.load(used + plane + own, real, 1.0), tl.load(goal_var + c, real, 1.0)
    of_mean = tl.load(used + own, real, 0.0) - tl.load(goal_mean + c, real, 0.0)
    of_var = var - wanted_var
    of_scale = tl.load(used + 2 * plane + own, real, 0.0) - tl.load(goal_scale + c, real, 0.0)
    of_shift = tl.load(used + 3 * plane + own, real, 0.0) - tl.load(goal_shift + c, real, 0.0)
    d_mean, d_var = of_mean, of_var
    if scale_free:
        inverse = tl.rsqrt(wanted_var + eps)
        of_mean, of_var = of_mean * inverse, tl.log((var + eps) / (wanted_var + eps))
        d_mean = tl.where(tl.abs(of_mean) > LIMIT, 0.0, of_mean * inverse)
        d_var = tl.where(tl.abs(of_var) > LIMIT, 0.0, of_var / (var + eps))
        of_mean, of_var = _clamp(of_mean), _clamp(of_var)
    tl.store(errors + own, 2 * d_mean / plane, real)
    tl.store(errors + plane + own, 2 * d_var / plane, real)
    tl.store(errors + 2 * plane + own, 2 * of_scale / plane, real)
    tl.store(errors + 3 * plane + own, 2 * of_shift / plane, real)
    squares = of_mean * of_mean + of_var * of_var + of_scale * of_scale + of_shift * of_shift
    tl.store(errors + 4 * plane + own, squares / plane, real)


@triton.jit
def differentiate_inference(
    mean, var, bank, scales, shifts, logits, factors, d_mean, d_var, d_scale, d_shift, errors, d_error,
    d_inputs, d_logits, d_factors, channels, image_stride, row_stride, source_stride, rows: tl.constexpr,
):  # fmt: skip
    """`d_inputs` [4, N, C] gets the gradient of the own moments, which the regression does not reach,
    and each image's part of that of the layer's scale and shift.
    """
    n, c, real, plane = _place(channels)
    own = n * channels + c
    own_mean, own_var = tl.load(mean + own, real, 0.0), tl.load(var + own, real, 0.0)
    task_mean, task_var = tl.load(d_mean + own, real, 0.0) / rows, tl.load(d_var + own, real, 0.0) / rows
    to_scale, to_shift = tl.load(d_scale + own, real, 0.0) / rows, tl.load(d_shift + own, real, 0.0) / rows
    to_mean, to_var = task_mean, task_var
    if errors is not None:
        strength = tl.load(d_error) / rows
        to_mean += strength * tl.load(errors + own, real, 0.0)
        to_var += strength * tl.load(errors + plane + own, real, 0.0)
        to_scale += strength * tl.load(errors + 2 * plane + own, real, 0.0)
        to_shift += strength * tl.load(errors + 3 * plane + own, real, 0.0)
    weights = tl.zeros((BLOCK,), tl.float32)
    of_scales, of_shifts = weights, weights
    for r in range(rows):
        row, pair = bank + n * image_stride + r * row_stride + c, (n * rows + r) * channels + c
        w, of_scale, of_shift = _outputs(logits, factors, pair, plane * rows, real)
        weights += w
        of_scales += of_scale
        of_shifts += of_shift
        if logits is not None:
            d_w = to_mean * (own_mean - tl.load(row, real, 0.0))
            d_w += to_var * (own_var - tl.load(row + channels, real, 0.0))
            tl.store(d_logits + pair, d_w * w * (1 - w), real)
        if factors is not None:
            scale = tl.load(scales + r * source_stride + c, real, 0.0)
            shift = tl.load(shifts + r * source_stride + c, real, 0.0)
            tl.store(d_factors + pair, to_scale * scale * of_scale * (2 - of_scale), real)
            tl.store(d_factors + plane * rows + pair, to_shift * shift * of_shift * (2 - of_shift), real)
    tl.store(d_inputs + own, task_mean * weights, real)
    tl.store(d_inputs + plane + own, task_var * weights, real)
    tl.store(d_inputs + 2 * plane + own, to_scale * of_scales, real)
    tl.store(d_inputs + 3 * plane + own, to_shift * of_shifts, real)
