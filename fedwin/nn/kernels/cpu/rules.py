"""How each view gets from per-image moments to the statistics it uses, and back, without autograd.

A rule lives for one pass. `forward` fills `used`. `backward` overwrites `d_used[:, :2]` with the gradient
of the images' own moments, and returns the gradients of its `parameters`.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from fedwin.nn.dsbn import DomainBatchNorm2d
from fedwin.nn.kernels.cpu import arithmetic
from fedwin.nn.kernels.inference import Inference

FEW_PAIRS = 2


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
        arithmetic.pool_batch(
            moments, *map(array, self.parameters), self.pixels, self.momentum, *running, used
        )

    def backward(
        self, moments: ndarray, used: ndarray, d_used: ndarray, error_weight: float
    ) -> Sequence[ndarray]:
        d_affine = np.empty((2, used.shape[2]), np.float32)
        arithmetic.differentiate_batch(moments, used, d_used, d_affine)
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
            arithmetic.autoencode(inputs, array(encoder), self.decoders, self.hidden, self.outputs)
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
        arithmetic.encoder_inputs(moments, self.sources, self.eps, self.scale_free, self.distances, features)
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
        arithmetic.infer(moments, self.sources, self.weights, self.factors, used)
        self.d_error = np.zeros(used.shape)
        if self.target:
            goal = np.array([*map(array, self.target)], np.float64)
            self.error = arithmetic.regress(used, goal, self.eps, self.scale_free, self.d_error)

    def backward(
        self, moments: ndarray, used: ndarray, d_used: ndarray, error_weight: float
    ) -> Sequence[ndarray]:
        d_outputs = _operand(3, *self.weights.shape)
        d_outputs[0] = 0
        d_affine = np.zeros((2, used.shape[2]), np.float32)
        saved = self.sources, self.weights, self.factors, self.d_error
        arithmetic.differentiate_inference(moments, *saved, error_weight, d_used, d_outputs, d_affine)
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
