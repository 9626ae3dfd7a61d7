"""Numbers in fixed point, in which masks cancel exactly.

The many, a model's parameters, take 32 bits each. The few whose size nobody can bound, such as variances,
take 160, and lie end to end in one long integer. Masks are AES in counter mode: Flower's own generator
folds its seed to 32 bits, few enough to try them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

SHORT_SCALE, SHORT_LIMIT = 2.0**26, 31.0  # 31, and a thousand roundings, fit in 32 bits with a sign
LONG_SCALE, LONG_LIMIT, LONG_BYTES = 2.0**48, 2.0**100, 20
_HALF = 1 << (8 * LONG_BYTES - 1)
_BLOCK = 1 << 15  # numbers that stay in the cache while every mask is added

Mask = tuple[bytes, int]  # a key, and 1 to add its stream or -1 to subtract it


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
