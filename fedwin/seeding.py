"""Seeds keyed by what they are for, so that no result depends on the order of events."""

import hashlib
import json


def derive_seed(*key: str | int) -> int:
    """A 63-bit seed for a key such as (seed, site, round), the same in every process."""
    digest = hashlib.sha256(json.dumps(key).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1
