"""The server's kit and a site's, by which they know each other, and warnings that a certificate ends."""

import logging
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.x509 import load_pem_x509_certificate

from fedwin.errors import UserError
from fedwin.federation.secure.cohort import AUTHORITY, SITE_KEY
from fedwin.files import read_file, read_json, write_json
from fedwin.runtime.grpc import keys
from fedwin.runtime.grpc.keys import FORMAT, address_of, ip_of, read_description
from fedwin.words import counted

logger = logging.getLogger(__name__)

NOTICE = timedelta(days=30)

CERTIFICATE, SERVER_KEY, REGISTRY = "server.crt", "server.key", "sites.json"

PUBLIC_KEY = "site.pub"


def ending(what: str, end: datetime, remedy: str, then: str = "no node can connect") -> str | None:
    """The warning that is due, if any."""
    left = end - datetime.now(UTC)
    if left > NOTICE:
        return None
    when = "ended" if left < timedelta(0) else f"ends in {counted(left.days, 'day')},"
    return f"{what} {when} on {end:%Y-%m-%d}, and {then} after that. {remedy}."


class Reminder:
    """For a process that runs for months: it logs each warning once a day."""

    def __init__(self) -> None:
        self._shown: dict[str, date] = {}

    def remind(self, warnings: list[str]) -> None:
        today = datetime.now(UTC).date()
        for text in warnings:
            if self._shown.get(text) != today:
                self._shown[text] = today
                logger.warning(text)


def site_endings(issued: dict[str, str]) -> list[str]:
    """Of the sites' certificates with which a run under secure aggregation began or was resumed."""
    remedy = "Run fedwin provision out=KITS renew=true, then stop and resume the run"
    ends = {
        name: load_pem_x509_certificate(text.encode()).not_valid_after_utc
        for name, text in issued.items()
        if text
    }
    found = (
        ending(f"The certificate of {name}", end, remedy, "the site cannot train")
        for name, end in ends.items()
    )
    return list(filter(None, found))


@dataclass(frozen=True)
class Registration:
    name: str
    key: keys.PublicKey
    revoked: bool = False


@dataclass(frozen=True)
class Registry:
    sites: list[Registration]

    @property
    def active(self) -> list[Registration]:
        return [site for site in self.sites if not site.revoked]

    @property
    def names(self) -> list[str]:
        return sorted(site.name for site in self.active)


@dataclass(frozen=True)
class ServerKit:
    folder: Path
    host: str
    port: int

    @classmethod
    def open(cls, folder: str | Path) -> "ServerKit":
        folder = Path(folder).expanduser()
        values = read_description(folder, "server")
        return cls(folder, values["host"], values["port"])

    @property
    def listen(self) -> str:
        """Every interface, unless the sites reach the server on loopback."""
        local = self.host == "localhost" or ((address := ip_of(self.host)) and address.is_loopback)
        return address_of(self.host if local else "0.0.0.0", self.port)

    def identity(self) -> tuple[bytes, bytes]:
        """The private key and the certificate, checked."""
        certificate, key = self.folder / CERTIFICATE, keys.read_private_key(self.folder / SERVER_KEY)
        keys.require_current(certificate, "run fedwin.provision out=KITS renew=true")
        if keys.read_certificate(certificate).public_key() != key.public_key():
            raise UserError(f"{certificate} is not the certificate of the key beside it. Copy the kit again.")
        return keys.private_bytes(key), read_file(certificate)

    def ends(self) -> dict[str, datetime]:
        """Of the server's certificate and the CA's, by file."""
        names = [name for name in (CERTIFICATE, AUTHORITY) if (self.folder / name).exists()]
        return {name: keys.read_certificate(self.folder / name).not_valid_after_utc for name in names}

    def endings(self) -> list[str]:
        """A warning for each of them that ends soon."""
        remedy = "Run fedwin provision out=KITS renew=true"
        found = (ending(str(self.folder / name), end, remedy) for name, end in self.ends().items())
        return list(filter(None, found))

    def registry(self) -> Registry:
        path = self.folder / REGISTRY
        try:
            sites = [
                Registration(
                    str(site["name"]),
                    keys.parse_public_key(site["key"].encode(), path),
                    site["revoked"],
                )
                for site in read_json(path, FORMAT)["sites"]
            ]
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged: each site needs a name, a key and `revoked`.") from error
        return Registry(sites)

    def store_registry(self, registry: Registry) -> None:
        sites = [
            {"name": site.name, "key": keys.public_text(site.key), "revoked": site.revoked}
            for site in registry.sites
        ]
        write_json(self.folder / REGISTRY, {"format": FORMAT, "sites": sites})


@dataclass(frozen=True)
class SiteKit:
    folder: Path
    name: str
    address: str
    authority: bytes
    key: keys.PrivateKey

    @classmethod
    def open(cls, folder: str | Path) -> "SiteKit":
        folder = Path(folder).expanduser().absolute()
        values = read_description(folder, "site", name=str)
        keys.require_current(folder / AUTHORITY, "ask the coordinator for a renewed one")
        if not (folder / SITE_KEY).exists():
            raise UserError(
                f"{folder} has no {SITE_KEY}. Put there the key whose public half you handed over."
            )
        key = keys.read_private_key(folder / SITE_KEY)
        address = address_of(values["host"], values["port"])
        return cls(folder, values["name"], address, read_file(folder / AUTHORITY), key)

    def endings(self, server_ends: datetime | None = None) -> list[str]:
        """A warning for the CA's certificate and for the server's, if they end soon."""
        ends = x509.load_pem_x509_certificate(self.authority).not_valid_after_utc
        remedy = "Ask the coordinator for a renewed one, and restart the node"
        found = [ending(str(self.folder / AUTHORITY), ends, remedy)]
        if server_ends:
            found.append(ending("The server's certificate", server_ends, "Ask the coordinator to renew it"))
        return list(filter(None, found))
