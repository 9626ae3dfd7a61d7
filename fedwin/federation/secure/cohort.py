"""Sites know each other by their kits' keys, for which the federation's CA vouches."""

import functools
import hashlib
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedwin.federation.aggregators import capped
from fedwin.federation.secure.layout import Mask
from fedwin.federation.secure.messages import FEWEST_SITES, SAFE_SITES, Breach, Offer, Rules, TooFew
from fedwin.words import counted

SITE_KEY, AUTHORITY = "site.key", "ca.crt"  # in a site's folder, which is its kit
SITE_NAME = NameOID.USER_ID  # a common name holds 64 bytes at most
SITE_USAGE = ExtendedKeyUsageOID.CLIENT_AUTH  # the same CA signs the server's certificate, without this
_SCHEME = ec.ECDSA(hashes.SHA384())

AES_BYTES = 16
SPARE_NEIGHBOURS = 3  # on each side of a site: so many may drop out before the sum must begin again


def certified_key(name: str, certificate: str, authority: bytes) -> ec.EllipticCurvePublicKey:
    """The key of the site of that name, if the CA says so today."""
    found = _issued(name, certificate, authority)
    start, end, key = found.not_valid_before_utc, found.not_valid_after_utc, found.public_key()
    if not start <= datetime.now(UTC) <= end:
        raise Breach(f"the certificate of {name!r:.80} is valid from {start:%Y-%m-%d} to {end:%Y-%m-%d}")
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise Breach(f"the key of {name!r:.80} is not an ECDSA key")
    return key


@functools.lru_cache(maxsize=1024)
def _issued(name: str, certificate: str, authority: bytes) -> x509.Certificate:
    try:
        found = x509.load_pem_x509_certificate(certificate.encode())
        found.verify_directly_issued_by(x509.load_pem_x509_certificate(authority))
        usage = found.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.ExtensionNotFound) as error:
        raise Breach(f"{name!r:.80} has no certificate from this federation's CA") from error
    names = [part.value for part in found.subject.get_attributes_for_oid(SITE_NAME)]
    if SITE_USAGE not in usage or names != [name]:
        raise Breach(f"the certificate given for {name!r:.80} is not that site's")
    return found


def sign(key: ec.EllipticCurvePrivateKey, statement: bytes) -> str:
    return key.sign(statement, _SCHEME).hex()


def verify(name: str, key: ec.EllipticCurvePublicKey, signature: str, statement: bytes) -> None:
    try:
        key.verify(bytes.fromhex(signature), statement, _SCHEME)
    except InvalidSignature as error:
        raise Breach(f"the signature of {name!r:.80} is not for this run, round and attempt") from error


def threshold_of(sites: int) -> int:
    """Two thirds, and three if there are three. Above a half, no server gets both kinds of a site's share."""
    return max(FEWEST_SITES, min(sites, SAFE_SITES), -(-2 * sites // 3))


def digest(purpose: str, *parts: object) -> bytes:
    text = json.dumps(["fedwin secure aggregation 1", purpose, *parts], sort_keys=True)
    return hashlib.sha256(text.encode()).digest()


def context_of(run: str, number: int, plan: str, rules: Rules) -> str:
    """Every signature and every key of an attempt depends on it."""
    return digest("context", run, number, plan, rules.model_dump()).hex()


def offer_statement(context: str, offer: Offer) -> bytes:
    return digest("offer", context, vars(offer) | {"signature": ""})


def public_key(secret: bytes) -> str:
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw().hex()


def _derived(secret: bytes, use: bytes, keys: int = 1) -> bytes:
    return HKDF(hashes.SHA256(), AES_BYTES * keys, None, use).derive(secret)


def agreed(secret: bytes, publics: Iterable[str]) -> list[bytes]:
    """The secret that a private key has in common with each of these public ones."""
    key = X25519PrivateKey.from_private_bytes(secret)
    try:
        return [key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(peer))) for peer in publics]
    except ValueError as error:
        raise Breach("a key agrees on no secret") from error


@dataclass(frozen=True)
class Cohort:
    """The sites that offered keys for one attempt."""

    context: str
    rules: Rules
    offers: dict[str, Offer]

    @cached_property
    def id(self) -> str:
        """It holds each member's fresh keys, so no message of another attempt fits this one."""
        return digest("cohort", self.context, {name: vars(each) for name, each in self.offers.items()}).hex()

    @cached_property
    def least(self) -> int:
        """The strictest policy's floor."""
        return max((offer.least for offer in self.offers.values()), default=FEWEST_SITES)

    @property
    def threshold(self) -> int:
        return max(self.rules.threshold, threshold_of(len(self.offers)), self.least)

    @cached_property
    def shares(self) -> dict[str, float]:
        counts = {
            name: 1.0 if self.rules.equal_shares else float(self.offers[name].images)
            for name in sorted(self.offers)
        }
        return capped(counts, self.rules.max_share)

    def fraction(self, names: Collection[str]) -> float:
        return sum(self.shares[name] for name in sorted(names)) / sum(self.shares.values())

    @property
    def fewest_summaries(self) -> int:
        """A round can do without the rows of just two of its sites, while the probes need their sums."""
        if self.rules.subject == "probes":
            return self.least
        return max(self.least, min(self.rules.threshold, SAFE_SITES))

    def summarising(self, names: Collection[str]) -> list[str]:
        """Those of the sites that add a summary. Where too few have one, none does."""
        able = {name for name, offer in self.offers.items() if offer.summary}
        return sorted(able.intersection(names)) if len(able) >= self.fewest_summaries else []

    @cached_property
    def _circle(self) -> list[str]:
        return sorted(self.offers, key=lambda name: hashlib.sha256((self.id + name).encode()).digest())

    @property
    def _reach(self) -> int:
        return self.least // 2 + SPARE_NEIGHBOURS

    @property
    def is_sparse(self) -> bool:
        """Whether some sites are not neighbours."""
        return len(self.offers) > 2 * self._reach + 1

    def neighbours(self, name: str) -> set[str]:
        """The sites with which this one shares masks: the nearest on either side, in a circle of all."""
        circle, place = self._circle, self._circle.index(name)
        return {circle[(place + step) % len(circle)] for step in range(-self._reach, self._reach + 1)} - {
            name
        }

    def exposure(self, summed: Collection[str]) -> str | None:
        """Why a sum of these sites must not be unmasked, if it must not.

        While each stretch of `_reach` places in the circle keeps `least // 2` sites, it takes `least - 1`
        colluders or more to part the sum into smaller ones, as it does where all are neighbours.
        """
        if 0 < len(self.summarising(summed)) < self.fewest_summaries:
            return f"the sum would hold fewer than {self.fewest_summaries} summaries"
        gone = [name not in summed for name in self._circle * 2]
        stretches = (gone[place : place + self._reach] for place in range(len(self.offers)))
        if self.is_sparse and max(map(sum, stretches)) > SPARE_NEIGHBOURS:
            return "a site in the sum has lost too many of the neighbours whose masks hide it"
        return None

    def pair_notice(self, summed: Collection[str]) -> str | None:
        """What each learns of the other, if only two sites add to a sum."""
        if self.rules.subject == "probes":
            pair, what = (
                self.summarising(summed),
                "the probes, so each can work out the other's sums of features",
            )
        else:
            pair, what = (
                sorted(summed),
                "a round, so each can work out the other's weights and any row of a bank",
            )
        if len(pair) != FEWEST_SITES:
            return None
        return (
            f"Only two sites, {pair[0]} and {pair[1]}, are summed for {what}. The server learns only their "
            f"total. A site that will not have this sets min_summed_sites: {SAFE_SITES} in its policy."
        )

    def require(self, names: Collection[str], what: str) -> None:
        if len(set(names)) != len(names) or not self.offers.keys() >= set(names):
            raise Breach(f"the sites that {what} are not among those that offered keys, or are named twice")
        if len(names) < self.threshold:
            raise TooFew(f"{counted(len(names), 'site')} {what}, and the threshold is {self.threshold}")

    def confirmation(self, summed: Collection[str]) -> bytes:
        return digest("confirm", self.id, sorted(summed))

    def membership(self, summed: Collection[str]) -> str:
        """The digest of who is in a sum, and with which share."""
        shares = {name: self.shares[name] for name in summed}
        return digest("recipe", shares, self.summarising(summed)).hex()

    def seal_keys(self, secret: bytes, name: str) -> dict[str, tuple[bytes, bytes]]:
        """By peer: the key that seals what this site sends it, and the key that opens what it sends."""
        peers, use, keys = sorted(self.offers.keys() - {name}), digest("seal", self.id), {}
        for peer, common in zip(peers, agreed(secret, (self.offers[p].seal_key for p in peers)), strict=True):
            both = _derived(common, use, keys=2)
            upwards, downwards = both[:AES_BYTES], both[AES_BYTES:]
            keys[peer] = (upwards, downwards) if name < peer else (downwards, upwards)
        return keys

    def own_mask(self, seed: bytes, start: str) -> bytes:
        return _derived(seed, digest("own mask", self.id, start))

    def pair_masks(self, secret: bytes, name: str, among: Collection[str], start: str) -> list[Mask]:
        """A site's masks with its neighbours `among` these. Of two, one adds theirs and one subtracts it.

        They cancel only between sites that had the same `start`. A server that sent the others inputs with
        which they learn nothing would else get one site's update.
        """
        peers, use = sorted(self.neighbours(name).intersection(among)), digest("pair mask", self.id, start)
        common = agreed(secret, (self.offers[peer].mask_key for peer in peers))
        return [
            (_derived(each, use), 1 if name < peer else -1) for peer, each in zip(peers, common, strict=True)
        ]
