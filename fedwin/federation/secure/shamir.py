"""Shamir's secret sharing over a prime field, for secrets of 16 or 32 bytes.

Flower's own finds the Lagrange weights anew for each secret, which makes a round cubic in the sites.
"""

import functools
import math
import secrets
from collections.abc import Sequence

INDEX_BYTES = 4
SPARE_BYTES = 16  # by which the field is wider than a secret, so that shares which do not fit are found out
_PRIMES = {32: 2**255 - 19, 48: 2**384 - 2**128 - 2**96 + 2**32 - 1}  # by their size in bytes


def create_shares(secret: bytes, threshold: int, count: int) -> list[bytes]:
    """`count` shares, of which any `threshold` give the secret. Each is an index and a value."""
    size = len(secret) + SPARE_BYTES
    prime = _PRIMES[size]
    coefficients = [*(secrets.randbelow(prime) for _ in range(threshold - 1)), int.from_bytes(secret)]
    shares = []
    for index in range(1, count + 1):
        value = 0
        for coefficient in coefficients:
            value = (value * index + coefficient) % prime
        shares.append(index.to_bytes(INDEX_BYTES) + value.to_bytes(size))
    return shares


def combine_shares(shares: Sequence[bytes]) -> bytes:
    """The secret of `threshold` shares. Raises `ValueError` if they do not fit together."""
    size = len(shares[0]) - INDEX_BYTES
    prime = _PRIMES[size]
    weights = _lagrange_weights(tuple(int.from_bytes(share[:INDEX_BYTES]) for share in shares), prime)
    values = (int.from_bytes(share[INDEX_BYTES:]) for share in shares)
    secret = sum(weight * value for weight, value in zip(weights, values, strict=True)) % prime
    if secret.bit_length() > 8 * (size - SPARE_BYTES):
        raise ValueError("the shares are not of one secret")
    return secret.to_bytes(size - SPARE_BYTES)


@functools.lru_cache(maxsize=4)
def _lagrange_weights(indices: tuple[int, ...], prime: int) -> list[int]:
    """What each share weighs in the polynomial's value at 0. All secrets of a round have the same holders."""
    if len(set(indices)) < len(indices):
        raise ValueError("two shares have one index")
    whole = math.prod(indices)
    divisors = (own * math.prod(other - own for other in indices if other != own) for own in indices)
    return [whole * pow(divisor, -1, prime) % prime for divisor in divisors]
