"""Showing that two sites have a class name in common, to a server that can neither read nor guess names.

Each pair of sites agrees on a key by X25519. Under that key a name has a *mark*, which is the same at both
sites, and a *proof* from each. The server passes a proof on where two marks are equal.
"""

from dataclasses import dataclass

from cryptography.hazmat.primitives import hashes, hmac

from fedwin.data.labels import name_key
from fedwin.federation.secure.cohort import agreed, public_key

DIGITS = 16  # hexadecimal, of a mark and of a proof. A tag is the two, end to end
Tags = dict[str, list[str]]  # a site's for each other site, with its names in one secret order


@dataclass(frozen=True)
class Namer:
    """One site's part, from 32 secret random bytes. Its methods take the other sites' public keys."""

    secret: bytes
    names: list[str]

    @property
    def key(self) -> str:
        return public_key(self.secret)

    def tags(self, peers: dict[str, str]) -> Tags:
        names, own = sorted(self.names, key=lambda name: _keyed(self.secret, "order", name)), self.key
        pairs = dict(zip(peers, agreed(self.secret, peers.values()), strict=True))
        return {
            peer: [_keyed(pair, "mark", name) + _keyed(pair, own, name) for name in names]
            for peer, pair in pairs.items()
        }

    def proven(self, peers: dict[str, str], proofs: list[str]) -> list[str]:
        """The names for which there is a proof that another site has them. Its own proofs do not count."""
        keys, given = [key for key in peers.values() if key != self.key], set(proofs)
        pairs = dict(zip(keys, agreed(self.secret, keys), strict=True))
        return [
            name
            for name in self.names
            if any(_keyed(pair, key, name) in given for key, pair in pairs.items())
        ]


def proofs_for(site: str, tags: dict[str, Tags]) -> list[str | None]:
    """The server's part: for each of a site's names, another site's proof of it, or None."""
    found: dict[int, str | None] = {}
    for peer, own in tags[site].items():
        theirs = {tag[:DIGITS]: tag[DIGITS:] for tag in tags.get(peer, {}).get(site, [])}
        for place, tag in enumerate(own):
            found[place] = found.get(place) or theirs.get(tag[:DIGITS])
    return list(found.values())


def _keyed(key: bytes, purpose: str, name: str) -> str:
    code = hmac.HMAC(key, hashes.SHA256())
    code.update(f"{purpose} {name_key(name)}".encode(errors="surrogatepass"))
    return code.finalize().hex()[:DIGITS]
