"""The N x C arithmetic of DSBN and DCN between the CPU's sweeps, and its derivatives.

It is written out because autograd makes the default network's step about a tenth slower.

`moments` and `used` are as in `cpu_sweeps`. DCN works on pairs of an image and a row of the bank:

    sources [N * rows, 4, C]   the row's mean and variance as that image sees them, its scale and shift
    weights [N * rows, C]      w
    factors [2, N * rows, C]   the rescaler's output after its tanh, for the scale and for the shift

A rule lives for one pass. `forward` fills `used`. `backward` overwrites `d_used[:, :2]` with the gradient
of the images' own moments, and returns the gradients of its `parameters`.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from fedwin.nn.dsbn import DomainBatchNorm2d
from fedwin.nn.kernels.reference import Inference
from fedwin.nn.kernels.vectors import kernel
from fedwin.nn.statistics import LIMIT

FEW_PAIRS = 2


@kernel
def pool_batch(
    moments: ndarray,
    weight: ndarray,
    bias: ndarray,
    pixels: int,
    momentum: float,
    running_mean: ndarray,
    running_var: ndarray,
    used: ndarray,
) -> None:
    """DCN Eq. 4 from per-image moments; it also updates the running values."""
    images, _, channels = moments.shape
    for c in range(channels):
        mean = var = 0.0
        for n in range(images):
            mean += moments[n, 0, c]
        mean /= images
        for n in range(images):
            var += moments[n, 1, c] + (moments[n, 0, c] - mean) * (moments[n, 0, c] - mean)
        var /= images
        for n in range(images):
            used[n, 0, c], used[n, 1, c], used[n, 2, c], used[n, 3, c] = mean, var, weight[c], bias[c]
        running_mean[c] += momentum * (mean - running_mean[c])
        running_var[c] += momentum * (var * images * pixels / (images * pixels - 1) - running_var[c])


@kernel
def differentiate_batch(moments: ndarray, used: ndarray, d_used: ndarray, d_affine: ndarray) -> None:
    """Turn `d_used[:, :2]` into the gradient of per-image moments, and fill `d_affine` [2, C]."""
    images, _, channels = moments.shape
    for c in range(channels):
        d_mean = d_var = d_scale = d_shift = 0.0
        for n in range(images):
            d_mean += d_used[n, 0, c]
            d_var += d_used[n, 1, c]
            d_scale += d_used[n, 2, c]
            d_shift += d_used[n, 3, c]
        d_affine[0, c], d_affine[1, c] = d_scale, d_shift
        d_mean, d_var = d_mean / images, d_var / images
        for n in range(images):
            d_used[n, 0, c] = d_mean + 2 * d_var * (moments[n, 0, c] - used[n, 0, c])
            d_used[n, 1, c] = d_var


@kernel
def _clamp(value: float) -> float:
    return -LIMIT if value < -LIMIT else (LIMIT if value > LIMIT else value)


@kernel
def encoder_inputs(
    moments: ndarray, sources: ndarray, eps: float, scale_free: bool, distances: ndarray, features: ndarray
) -> None:
    """Eq. 8 in `distances` [1, pairs, C + 1], and the rescaler's `features` [2, pairs, 2C + 1].

    The last column is ones, for the bias.
    """
    pairs, _, channels = sources.shape
    for pair in range(pairs):
        n = pair // (pairs // len(moments))
        for c in range(channels):
            mean, var, bank_mean = moments[n, 0, c], moments[n, 1, c], sources[pair, 0, c]
            inverse = 1 / math.sqrt(sources[pair, 1, c] + eps)
            distance = abs(bank_mean * inverse - mean / math.sqrt(var + eps))
            if scale_free:
                distance, mean = _clamp(distance), _clamp((mean - bank_mean) * inverse)
                var = _clamp(np.float64(math.log(np.float32((var + eps) * inverse * inverse))))
            distances[0, pair, c] = distance
            features[0, pair, c], features[0, pair, channels + c] = var, sources[pair, 2, c]
            features[1, pair, c], features[1, pair, channels + c] = mean, sources[pair, 3, c]
        distances[0, pair, channels] = features[0, pair, 2 * channels] = features[1, pair, 2 * channels] = 1


@kernel
def autoencode(
    inputs: ndarray, encoder: ndarray, decoders: ndarray, hidden: ndarray, outputs: ndarray
) -> None:
    """An encoder, a ReLU and a decoder for each of `inputs`. For one or two pairs it beats a BLAS."""
    heads, pairs, features = inputs.shape
    units = encoder.shape[1]
    for head in range(heads):
        for pair in range(pairs):
            code, output = hidden[head, pair], outputs[head, pair]
            code[:], code[units], output[:] = 0, 1, 0
            for k in range(features):
                value = inputs[head, pair, k]
                for unit in range(units):
                    code[unit] += value * encoder[k, unit]
            for unit in range(units + 1):
                value = code[unit]
                if value <= 0:
                    code[unit] = 0
                else:
                    for c in range(len(output)):
                        output[c] += value * decoders[head, unit, c]


@kernel
def infer(moments: ndarray, sources: ndarray, weights: ndarray, factors: ndarray, used: ndarray) -> None:
    """Eq. 6, 7, 10 and 11. `weights` arrives as logits, and is overwritten with their sigmoid."""
    images, _, channels = moments.shape
    for pair in range(len(weights)):
        for c in range(channels):
            weights[pair, c] = 1 / (1 + math.exp(-weights[pair, c]))
    rows = len(sources) // images
    per_row = 1 / rows
    for n in range(images):
        for k in range(2):
            for c in range(channels):
                used[n, k, c] = used[n, k + 2, c] = 0
            for pair in range(n * rows, (n + 1) * rows):
                for c in range(channels):
                    w = weights[pair, c]
                    used[n, k, c] += per_row * (w * moments[n, k, c] + (1 - w) * sources[pair, k, c])
                    used[n, k + 2, c] += per_row * (1 + factors[k, pair, c]) * sources[pair, k + 2, c]


@kernel
def regress(used: ndarray, goal: ndarray, eps: float, scale_free: bool, d_error: ndarray) -> float:
    """Eq. 9 + Eq. 12 towards `goal` [4, C]; it fills `d_error` with the gradient of `used`."""
    images, _, channels = used.shape
    total, per_value = 0.0, 1 / (images * channels)
    for n in range(images):
        for k in range(4):
            for c in range(channels):
                error, slope = used[n, k, c] - goal[k, c], 1.0
                if scale_free and k < 2:
                    if k == 0:
                        slope = 1 / math.sqrt(goal[1, c] + eps)
                        error *= slope
                    else:
                        slope = 1 / (used[n, 1, c] + eps)
                        error = -math.log(np.float32((goal[1, c] + eps) * slope))
                    if abs(error) > LIMIT:
                        error, slope = LIMIT, 0.0
                total += error * error
                d_error[n, k, c] = 2 * per_value * error * slope
    return total * per_value


@kernel
def differentiate_inference(
    moments: ndarray,
    sources: ndarray,
    weights: ndarray,
    factors: ndarray,
    d_error: ndarray,
    error_weight: float,
    d_used: ndarray,
    d_outputs: ndarray,
    d_affine: ndarray,
) -> None:
    """Turn `d_used[:, :2]` into the gradient of the own moments, which the regression does not reach.

    It adds to `d_affine` [2, C] for the sources' scale and shift, and to `d_outputs` [3, pairs, C] for the
    three decoders' outputs before their sigmoid or tanh.
    """
    images, _, channels = moments.shape
    rows = len(sources) // images
    per_row = 1 / rows
    for n in range(images):
        for k in range(2):
            for c in range(channels):
                d_moment = per_row * (d_used[n, k, c] + error_weight * d_error[n, k, c])
                d_value = per_row * (d_used[n, k + 2, c] + error_weight * d_error[n, k + 2, c])
                own_weight = 0.0
                for pair in range(n * rows, (n + 1) * rows):
                    w, factor = weights[pair, c], factors[k, pair, c]
                    own_weight += w
                    d_outputs[0, pair, c] += d_moment * (moments[n, k, c] - sources[pair, k, c]) * w * (1 - w)
                    d_outputs[k + 1, pair, c] = d_value * sources[pair, k + 2, c] * (1 - factor * factor)
                    d_affine[k, c] += d_value * (1 + factor)
                d_used[n, k, c] *= per_row * own_weight


class Rule(Protocol):
    parameters: list[Tensor]
    error: float | None

    def forward(self, moments: ndarray, used: ndarray) -> None: ...

    def backward(
        self, moments: ndarray, used: ndarray, d_used: ndarray, error_weight: float
    ) -> Sequence[ndarray]: ...


def array(tensor: Tensor) -> ndarray:
    """A view of a tensor's values."""
    return tensor.numpy(force=True)


class Own:
    """Instance norm: DCN without a bank."""

    error: float | None = None

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.parameters = [weight, bias]

    def forward(self, moments: ndarray, used: ndarray) -> None:
        used[:, :2] = moments[:, :2]
        used[:, 2], used[:, 3] = map(array, self.parameters)

    def backward(
        self, moments: ndarray, used: ndarray, d_used: ndarray, error_weight: float
    ) -> Sequence[ndarray]:
        return list(d_used[:, 2:].sum(0).astype(np.float32))


class Batch:
    """DSBN in training."""

    error: float | None = None

    def __init__(self, layer: DomainBatchNorm2d, pixels: int) -> None:
        self.values = layer.current
        self.parameters: list[Tensor] = [self.values.weight, self.values.bias]
        self.pixels, self.momentum = pixels, float(layer.momentum)

    def forward(self, moments: ndarray, used: ndarray) -> None:
        running = array(self.values.running_mean), array(self.values.running_var)
        pool_batch(moments, *map(array, self.parameters), self.pixels, self.momentum, *running, used)

    def backward(
        self, moments: ndarray, used: ndarray, d_used: ndarray, error_weight: float
    ) -> Sequence[ndarray]:
        d_affine = np.empty((2, used.shape[2]), np.float32)
        differentiate_batch(moments, used, d_used, d_affine)
        return d_affine[0], d_affine[1]


def _operand(*shape: int) -> ndarray:
    """Memory aligned as torch's is: a BLAS may round differently at another alignment."""
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()


def _product(a: ndarray, b: ndarray) -> ndarray:
    """A matrix product, or a stack of them. NumPy's own would wake a second pool of threads."""
    return (torch.mm if a.ndim == 2 else torch.bmm)(torch.from_numpy(a), torch.from_numpy(b)).numpy()


class _Coder:
    """An encoder and a stack of decoders, each with its own inputs: [decoders, pairs, features + 1]."""

    def __init__(self, encoder: Tensor, decoders: Tensor, inputs: ndarray) -> None:
        heads, pairs, _ = inputs.shape
        self.inputs, self.shape = inputs.reshape(heads * pairs, -1), decoders.shape
        self.decoders = array(decoders).reshape(heads, *self.shape[-2:])
        self.hidden = _operand(heads, pairs, self.shape[-2])
        if pairs <= FEW_PAIRS:
            self.outputs = np.empty((heads, pairs, self.shape[-1]), np.float32)
            autoencode(inputs, array(encoder), self.decoders, self.hidden, self.outputs)
            return
        encoded = _product(self.inputs, array(encoder)).reshape(heads, pairs, -1)
        np.maximum(encoded, 0, out=self.hidden[:, :, :-1])
        self.hidden[:, :, -1] = 1
        self.outputs = _product(self.hidden, self.decoders)

    def backward(self, d_outputs: ndarray) -> tuple[ndarray, ndarray]:
        d_hidden = _product(d_outputs, self.decoders.transpose(0, 2, 1))
        d_hidden *= self.hidden > 0
        d_encoded = d_hidden.reshape(len(self.inputs), -1)[:, :-1]
        d_decoders = _product(self.hidden.transpose(0, 2, 1), d_outputs)
        return _product(self.inputs.T, d_encoded), d_decoders.reshape(self.shape)


class Inferred:
    """DCN with a bank and, given a target, its regression error."""

    def __init__(self, given: Inference) -> None:
        self.eps, self.scale_free = float(given.eps), bool(given.scale_free)
        self.bank, self.target = array(given.bank), given.target
        self.noise = None if given.noise is None else array(given.noise)
        self.affine = given.affine
        self.standardiser, self.rescaler = given.standardiser.matrices, given.rescaler.matrices
        self.parameters = [*self.affine, *self.standardiser, *self.rescaler]
        self.error: float | None = None

    def forward(self, moments: ndarray, used: ndarray) -> None:
        images, (rows, given, channels) = len(moments), self.bank.shape
        pairs = images * rows
        sources = np.empty((images, rows, 4, channels))
        sources[:, :, :given] = self.bank
        if self.affine:
            sources[:, :, 2], sources[:, :, 3] = map(array, self.affine)
        if self.noise is not None:
            sources[:, :, 0] += (self.noise[0] * np.sqrt(self.bank[:, 1].mean(0)))[:, None]
            sources[:, :, 1] *= np.exp(self.noise[1])[:, None]
        self.sources = sources.reshape(pairs, 4, channels)
        self.distances = _operand(1, pairs, channels + 1)
        features = _operand(2, pairs, 2 * channels + 1)
        encoder_inputs(moments, self.sources, self.eps, self.scale_free, self.distances, features)
        if self.standardiser:
            self.weigher = _Coder(self.standardiser[0], self.standardiser[1], self.distances)
            self.weights = self.weigher.outputs[0]
        else:
            self.weights = np.full((pairs, channels), -np.inf, np.float32)
        if self.rescaler:
            self.adjuster = _Coder(self.rescaler[0], self.rescaler[1], features)
            self.factors = np.tanh(self.adjuster.outputs)
        else:
            self.factors = np.zeros((2, pairs, channels), np.float32)
        infer(moments, self.sources, self.weights, self.factors, used)
        self.d_error = np.zeros(used.shape)
        if self.target:
            goal = np.array([*map(array, self.target)], np.float64)
            self.error = regress(used, goal, self.eps, self.scale_free, self.d_error)

    def backward(
        self, moments: ndarray, used: ndarray, d_used: ndarray, error_weight: float
    ) -> Sequence[ndarray]:
        d_outputs = _operand(3, *self.weights.shape)
        d_outputs[0] = 0
        d_affine = np.zeros((2, used.shape[2]), np.float32)
        saved = self.sources, self.weights, self.factors, self.d_error
        differentiate_inference(moments, *saved, error_weight, d_used, d_outputs, d_affine)
        gradients = [d_affine[0], d_affine[1]] if self.affine else []
        if self.standardiser:
            gradients += self.weigher.backward(d_outputs[:1])
        if self.rescaler:
            gradients += self.adjuster.backward(d_outputs[1:])
        return gradients

    def observed(self, moments: ndarray) -> list[Tensor]:
        """The own mean and variance, and w and the distance averaged over rows, each [N, C]."""
        shape = len(moments), len(self.bank), -1
        by_row = self.weights.reshape(shape), self.distances.reshape(shape)[:, :, :-1]
        values = moments[:, 0], moments[:, 1], *(part.sum(1) / len(self.bank) for part in by_row)
        return [torch.from_numpy(part.astype(np.float32)) for part in values]
