"""A contribution as numbers to be summed, and their sum as a combination again."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedwin.federation.aggregators import Terms
from fedwin.federation.secure.ring import (
    LONG_BYTES,
    LONG_LIMIT,
    LONG_SCALE,
    SHORT_LIMIT,
    SHORT_SCALE,
    Numbers,
)
from fedwin.federation.tensors import Tensors

MASKED = "masked"  # the one tensor of a reply's weights, and the one of its statistics
COUNTER = "num_batches_tracked"  # it counts steps, which follow from the settings and the count of images
LARGEST_STATISTIC = 2**18  # numbers in a buffer. A larger one is treated as a parameter is.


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
