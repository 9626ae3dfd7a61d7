"""A contribution as fixed-point numbers in which masks cancel exactly, and their sum as a combination again.

The many, a model's parameters, take 32 bits each. The few whose size nobody can bound, such as variances,
take 160, and lie end to end in one long integer. Masks are AES in counter mode: Flower's own generator
folds its seed to 32 bits, few enough to try them all.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor, nn

from fedwin.federation.aggregators import Terms
from fedwin.federation.tensors import Tensors

SHORT_SCALE, SHORT_LIMIT = 2.0**26, 31.0  # 31, and a thousand roundings, fit in 32 bits with a sign
LONG_SCALE, LONG_LIMIT, LONG_BYTES = 2.0**48, 2.0**100, 20
_HALF = 1 << (8 * LONG_BYTES - 1)
_BLOCK = 1 << 15  # numbers that stay in the cache while every mask is added

Mask = tuple[bytes, int]  # a key, and 1 to add its stream or -1 to subtract it

MASKED = "masked"  # the one tensor of a reply's weights, and the one of its statistics
COUNTER = "num_batches_tracked"  # it counts steps, which follow from the settings and the count of images
LARGEST_STATISTIC = 2**18  # numbers in a buffer. A larger one is treated as a parameter is.


@dataclass
class Numbers:
    """A site's terms, or a sum of them, in fixed point. Its operations work in place."""

    short: np.ndarray  # int32, which wraps around
    long: int
    longs: int  # how many numbers `long` holds

    @classmethod
    def of(cls, short: np.ndarray, long: Sequence[float] | np.ndarray) -> "Numbers":
        """`short` is scaled already, and `long` is not."""
        scaled = np.rint(np.asarray(long, np.float64) * LONG_SCALE)
        return cls(short, _end_to_end(scaled.clip(min=0)) - _end_to_end((-scaled).clip(min=0)), len(long))

    @classmethod
    def read(cls, short: np.ndarray, long: bytes) -> "Numbers":
        return cls(short, int.from_bytes(long, "little"), len(long) // LONG_BYTES)

    def long_bytes(self, offset: int = 0) -> bytes:
        size = LONG_BYTES * self.longs
        return ((self.long + offset) & ((1 << 8 * size) - 1)).to_bytes(size, "little")

    def long_values(self) -> list[float]:
        lanes = self.long_bytes(_halves(self.longs))
        return [
            (int.from_bytes(lanes[start : start + LONG_BYTES], "little") - _HALF) / LONG_SCALE
            for start in range(0, len(lanes), LONG_BYTES)
        ]

    def add(self, other: "Numbers") -> None:
        self.short += other.short
        self.long += other.long

    def mask(self, masks: Sequence[Mask]) -> None:
        """Add each key's stream. A key is derived for one use, so every stream may start at zero.

        GCM is counter mode with a tag, which goes unused. OpenSSL runs it twice as fast as plain CTR.
        """
        streams = [(Cipher(algorithms.AES(key), modes.GCM(bytes(12))).encryptor(), by) for key, by in masks]
        for stream, sign in streams:
            self.long += sign * int.from_bytes(stream.update(bytes(LONG_BYTES * self.longs)), "little")
        zeros, buffer = memoryview(bytes(4 * _BLOCK)), bytearray(4 * _BLOCK + 16)
        noise = np.frombuffer(buffer, "<i4")
        for start in range(0, len(self.short), _BLOCK):
            block = self.short[start : start + _BLOCK]
            for stream, sign in streams:
                stream.update_into(zeros[: block.nbytes], buffer)
                (np.add if sign > 0 else np.subtract)(block, noise[: len(block)], out=block)


def _end_to_end(values: np.ndarray) -> int:
    """One integer with a lane for each of these whole numbers. Every step is exact in float64."""
    shifted = np.floor(values[:, None] / 2.0 ** np.arange(0, 8 * LONG_BYTES + 1, 32))
    return int.from_bytes((shifted[:, :-1] - shifted[:, 1:] * 2.0**32).astype("<u4").tobytes(), "little")


def _halves(count: int) -> int:
    return int.from_bytes(_HALF.to_bytes(LONG_BYTES, "little") * count, "little")


class OutOfRange(ValueError):
    """A number is too large to be masked. To clip it would change the model in silence."""


@dataclass(frozen=True)
class Layout:
    """The place of each tensor among the summed numbers. Both sides make it from what the server sent.

    Short numbers are each parameter's change and the method's terms. Long ones are a 1, which tells whether
    the masks have cancelled; running statistics; and a summary's moments.
    """

    changes: Tensors
    terms: Terms
    statistics: Tensors
    counters: Tensors
    moments: tuple[int, int]

    @classmethod
    def of(cls, model: nn.Module, shared: Tensors, terms: Terms, moments: tuple[int, int]) -> "Layout":
        """`shared` holds the weights that sites send back, as the round starts."""
        buffers = dict(model.named_buffers(remove_duplicate=False))
        changes: Tensors = {}
        statistics: Tensors = {}
        counters: Tensors = {}
        for name, tensor in sorted(shared.items()):
            if name.rpartition(".")[2] == COUNTER:
                counters[name] = tensor
            elif name in buffers and tensor.is_floating_point() and tensor.numel() <= LARGEST_STATISTIC:
                statistics[name] = tensor
            else:
                changes[name] = tensor
        ordered = {name: dict(sorted(terms[name].items())) for name in sorted(terms)}
        return cls(changes, ordered, statistics, counters, moments)

    @classmethod
    def of_sums(cls, size: int) -> "Layout":
        """For so many numbers that are simply added, as a summary's moments are."""
        return cls({}, {}, {}, {}, (1, size))

    @property
    def shorts(self) -> int:
        return sum(
            tensor.numel() for part in (self.changes, *self.terms.values()) for tensor in part.values()
        )

    @property
    def longs(self) -> int:
        return 1 + sum(map(torch.numel, self.statistics.values())) + self.moments[0] * self.moments[1]

    def encode(self, weights: Tensors, terms: Terms, moments: Tensor | None, fraction: float) -> Numbers:
        """All but the moments is multiplied by the site's `fraction` of the mean."""
        short, place = torch.empty(self.shorts, dtype=torch.int32), 0
        for name, values in self._short_values(weights, terms):
            _require_within(name, values, SHORT_LIMIT)
            scaled = values.mul_(fraction * SHORT_SCALE).round_().reshape(-1)
            short[place : place + len(scaled)] = scaled
            place += len(scaled)
        long = [torch.ones(1, dtype=torch.float64)]
        for name in self.statistics:
            _require_within(name, weights[name], LONG_LIMIT)
            long.append(weights[name].double().flatten() * fraction)
        moments = torch.zeros(self.moments) if moments is None else moments
        _require_within("the summary", moments, LONG_LIMIT)
        return Numbers.of(short.numpy(), torch.cat([*long, moments.flatten()]).numpy())

    def _short_values(self, weights: Tensors, terms: Terms) -> Iterator[tuple[str, Tensor]]:
        for name, start in self.changes.items():
            yield f"the change in {name}", weights[name].float() - start.float()
        for term, tensors in self.terms.items():
            for name in tensors:
                yield f"{term} of {name}", terms[term][name].to(torch.float32, copy=True)

    def decode(self, total: Numbers, fraction: float) -> tuple[Tensors, Terms, Tensor]:
        """The mean weights, less counters; the mean terms; and the summed moments.

        `fraction` is that of the sites in the `total`, together.
        """
        short = _Reader(torch.from_numpy(total.short), SHORT_SCALE * fraction)
        weights = {name: _as(short.take(start).add_(start), start) for name, start in self.changes.items()}
        terms = {
            term: {name: _as(short.take(like), like) for name, like in tensors.items()}
            for term, tensors in self.terms.items()
        }
        values = torch.tensor(total.long_values()[1:], dtype=torch.float64)
        long = _Reader(values, fraction)
        weights |= {name: _as(long.take(like), like) for name, like in self.statistics.items()}
        return weights, terms, values[long.place :].reshape(self.moments).clone()

    def fits(self, weights: Tensors, statistics: Tensors) -> bool:
        """Whether a reply's tensors are masked numbers of this layout."""
        found = [
            {name: (each.dtype, each.shape) for name, each in part.items()} for part in (weights, statistics)
        ]
        short = {MASKED: (torch.int32, (self.shorts,))} if self.shorts else {}
        return found == [short, {MASKED: (torch.uint8, (self.longs * LONG_BYTES,))}]


class _Reader:
    def __init__(self, values: Tensor, divisor: float) -> None:
        self.values, self.divisor, self.place = values, divisor, 0

    def take(self, like: Tensor) -> Tensor:
        start, self.place = self.place, self.place + like.numel()
        return (
            self.values[start : self.place].to(torch.float64, copy=True).div_(self.divisor).view(like.shape)
        )


def _as(values: Tensor, like: Tensor) -> Tensor:
    return (values if like.is_floating_point() else values.round()).to(like.dtype)


def _require_within(name: str, values: Tensor, limit: float) -> None:
    if values.numel():
        low, high = (bound.item() for bound in values.aminmax())
        if not -limit <= low <= high <= limit:
            raise OutOfRange(f"{name} reaches {max(-low, high):.3g}, and a masked number holds {limit:.3g}")


def as_tensors(numbers: Numbers) -> tuple[Tensors, Tensors]:
    """A reply's weights and statistics."""
    short = {MASKED: torch.from_numpy(numbers.short)} if len(numbers.short) else {}
    return short, {MASKED: as_tensor(numbers.long_bytes())}


def as_numbers(weights: Tensors, statistics: Tensors) -> Numbers:
    short = weights[MASKED].numpy() if weights else np.zeros(0, np.int32)
    return Numbers.read(short, statistics[MASKED].numpy().tobytes())


def as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def terms_counted(total: Numbers) -> float:
    """The sum of the leading 1s."""
    return int.from_bytes(total.long_bytes()[:LONG_BYTES], "little") / LONG_SCALE


def start_digest(kind: str, states: dict[str, int], weights: Tensors, bank: Tensors, terms: Terms) -> str:
    """The digest of all that a request gives a site to compute from, besides the settings and the round."""
    found = hashlib.sha256(json.dumps([kind, states], sort_keys=True).encode())
    for part, tensors in ((0, weights), (1, bank), *sorted(terms.items())):
        for name, tensor in sorted(tensors.items()):
            found.update(json.dumps([part, name, str(tensor.dtype), tensor.shape]).encode())
            found.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return found.hexdigest()
