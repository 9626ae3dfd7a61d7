"""Putting masks on and taking them off: a site's side of one attempt, and the server's last step.

Secrets are split by Shamir's scheme over a prime field. Flower's own finds the Lagrange weights anew for
each secret, which makes a round cubic in the sites.
"""

import functools
import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import BaseModel, ConfigDict

from fedwin.federation.secure.cohort import Cohort, certified_key, offer_statement, public_key, sign, verify
from fedwin.federation.secure.layout import Numbers, terms_counted
from fedwin.federation.secure.messages import Breach, Offer, Rules, TooFew

INDEX_BYTES = 4
SPARE_BYTES = 16  # by which the field is wider than a secret, so that shares which do not fit are found out
_PRIMES = {32: 2**255 - 19, 48: 2**384 - 2**128 - 2**96 + 2**32 - 1}  # by their size in bytes

SEED_BYTES, KEY_BYTES = 16, 32
SEED_SHARE_BYTES, KEY_SHARE_BYTES = 36, 52  # an index, and a value 16 bytes wider than the secret
SEALED_BYTES = SEED_SHARE_BYTES + KEY_SHARE_BYTES + 16
_NONCE = bytes(12)  # each key seals one message

Step = Literal["share", "mask", "confirm", "reveal", "done"]

Shares = Mapping[str, bytes]  # by the site whose secret it is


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


class Participant(BaseModel):
    """A site's secrets for one attempt. It belongs in memory: restored from a disk, it could mask twice."""

    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex", hide_input_in_errors=True)

    context: str
    rules: Rules
    offer: Offer
    mask_secret: bytes
    seal_secret: bytes
    seed: bytes
    next_step: Step = "share"
    offers: dict[str, Offer] = {}
    certificates: dict[str, str] = {}
    openers: dict[str, bytes] = {}  # by peer: the key to its sealed shares
    held: dict[str, bytes] = {}  # by site: a share of its seed, then one of its mask key
    start: str = ""  # the digest of all that it computed its terms from
    summed: list[str] = []

    @classmethod
    def join(
        cls,
        context: str,
        rules: Rules,
        key: ec.EllipticCurvePrivateKey,
        *,
        name: str,
        images: int,
        summary: bool,
        least: int,
    ) -> "Participant":
        mask, seal, seed = (secrets.token_bytes(size) for size in (KEY_BYTES, KEY_BYTES, SEED_BYTES))
        keys = {"mask_key": public_key(mask), "seal_key": public_key(seal)}
        offer = Offer(name=name, images=images, summary=summary, least=least, **keys)
        offer = offer.model_copy(update={"signature": sign(key, offer_statement(context, offer))})
        return cls(context=context, rules=rules, offer=offer, mask_secret=mask, seal_secret=seal, seed=seed)

    @property
    def name(self) -> str:
        return self.offer.name

    @property
    def cohort(self) -> Cohort:
        return Cohort(self.context, self.rules, self.offers)

    @property
    def recipe(self) -> str:
        """Two sums of one round differ, and their difference tells something, unless this is the same."""
        return self.cohort.membership(self.summed) + self.start

    def share(
        self, offers: list[Offer], certificates: Mapping[str, str], authority: bytes
    ) -> dict[str, bytes]:
        """Each peer's shares of this site's secrets, sealed for it."""
        self._take("share", then="mask")
        self.offers = {offer.name: offer for offer in offers}
        self.certificates = {name: certificates.get(name, "") for name in self.offers}
        if self.offers.get(self.name) != self.offer:
            raise Breach("the list of keys lacks this site's own")
        cohort, known = self.cohort, set()
        cohort.require([offer.name for offer in offers], "offered keys")
        for name, offer in self.offers.items():
            key = certified_key(name, self.certificates[name], authority)
            if (point := key.public_numbers().x) in known:
                raise Breach(f"{name!r:.80} has the key of another site")
            verify(name, key, offer.signature, offer_statement(self.context, offer))
            known.add(point)
        seeds, keys = (
            create_shares(each, cohort.threshold, len(offers)) for each in (self.seed, self.mask_secret)
        )
        shares = {name: seed + key for name, seed, key in zip(sorted(self.offers), seeds, keys, strict=True)}
        self.held = {self.name: shares.pop(self.name)}
        seals = cohort.seal_keys(self.seal_secret, self.name)
        self.openers = {peer: opener for peer, (_, opener) in seals.items()}
        return {peer: AESGCM(seals[peer][0]).encrypt(_NONCE, share, None) for peer, share in shares.items()}

    def receive(self, sealed: Mapping[str, bytes]) -> None:
        """Open the peers' shares. A peer that saw another list of keys sealed them with another key."""
        self._take("mask", then="mask")
        self.cohort.require([self.name, *sealed], "sent shares")
        self.held = {self.name: self.held[self.name]}
        for peer, content in sealed.items():
            try:
                self.held[peer] = AESGCM(self.openers[peer]).decrypt(_NONCE, content, None)
            except InvalidTag as error:
                raise Breach(f"the shares from {peer!r:.80} are not for this site and attempt") from error

    def mask(self, numbers: Numbers, start: str) -> None:
        """Mask `numbers` in place, and forget the secrets."""
        self._take("mask", then="confirm")
        cohort = self.cohort
        cohort.require(self.held, "sent shares")
        if cohort.is_sparse and not self.held.keys() >= cohort.neighbours(self.name):
            raise Breach("the shares of a neighbour are missing, on whose mask the other sites will count")
        pairs = cohort.pair_masks(self.mask_secret, self.name, self.held, start)
        numbers.mask([(cohort.own_mask(self.seed, start), 1), *pairs])
        self.mask_secret = self.seal_secret = self.seed = b""
        self.start, self.openers = start, {}

    def confirm(self, summed: list[str], key: ec.EllipticCurvePrivateKey) -> str:
        self._take("confirm", then="reveal")
        cohort = self.cohort
        cohort.require(summed, "are in the sum")
        if self.name not in summed or not self.held.keys() >= set(summed):
            raise Breach("the sum leaves this site out, or names one whose shares it never got")
        if cause := cohort.exposure(summed):
            raise TooFew(cause)
        self.summed = sorted(summed)
        return sign(key, cohort.confirmation(summed))

    def reveal(
        self, signatures: Mapping[str, str], authority: bytes
    ) -> tuple[dict[str, bytes], dict[str, bytes]]:
        """Shares of the summed sites' seeds, and of the others' mask keys: never both for one site."""
        self._take("reveal", then="done")
        held, self.held, cohort = self.held, {}, self.cohort
        cohort.require(signatures, "confirmed the sum")
        if not set(self.summed) >= signatures.keys():
            raise Breach("a site that is not in the sum has confirmed it")
        statement = cohort.confirmation(self.summed)
        for name, signature in signatures.items():
            verify(name, certified_key(name, self.certificates[name], authority), signature, statement)
        seeds = {name: held.pop(name)[:SEED_SHARE_BYTES] for name in self.summed}
        return seeds, {name: share[SEED_SHARE_BYTES:] for name, share in held.items()}

    def _take(self, step: Step, then: Step) -> None:
        if self.next_step != step:
            raise Breach(f"the step `{step}` is out of turn")
        self.next_step = then


def unmask(
    total: Numbers, cohort: Cohort, start: str, seeds: Sequence[Shares], mask_keys: Sequence[Shares]
) -> None:
    """Change the sum of the masked terms into the sum of the terms. Each holder gave one of `seeds`."""
    summed, needed = sorted(seeds[0]), cohort.threshold
    try:
        masks = [
            (cohort.own_mask(combine_shares([held[site] for held in seeds[:needed]]), start), -1)
            for site in summed
        ]
        for lost in mask_keys[0]:
            secret = combine_shares([held[lost] for held in mask_keys[:needed]])
            if public_key(secret) != cohort.offers[lost].mask_key:
                raise ValueError("another key")
            masks += cohort.pair_masks(secret, lost, summed, start)
    except ValueError as error:
        raise Breach("the sites' shares do not fit together") from error
    total.mask(masks)
    if terms_counted(total) != len(summed):
        raise Breach("the masks do not cancel")
