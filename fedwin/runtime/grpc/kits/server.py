"""The server's kit: its certificate and key, and the registry that gives each site's key its name."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from fedwin.errors import UserError
from fedwin.files import read_file, write_json
from fedwin.runtime.grpc.kits import certificates
from fedwin.runtime.grpc.kits.expiry import ending
from fedwin.runtime.grpc.kits.folder import AUTHORITY, FORMAT, address_of, ip_of, read_description, read_json

CERTIFICATE, SERVER_KEY, REGISTRY = "server.crt", "server.key", "sites.json"


@dataclass(frozen=True)
class Registration:
    name: str
    key: certificates.PublicKey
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
        certificate, key = self.folder / CERTIFICATE, certificates.read_private_key(self.folder / SERVER_KEY)
        certificates.require_current(certificate, "run fedwin.provision out=KITS renew=true")
        if certificates.read_certificate(certificate).public_key() != key.public_key():
            raise UserError(f"{certificate} is not the certificate of the key beside it. Copy the kit again.")
        return certificates.private_bytes(key), read_file(certificate)

    def ends(self) -> dict[str, datetime]:
        """Of the server's certificate and the CA's, by file."""
        names = [name for name in (CERTIFICATE, AUTHORITY) if (self.folder / name).exists()]
        return {name: certificates.read_certificate(self.folder / name).not_valid_after_utc for name in names}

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
                    certificates.parse_public_key(site["key"].encode(), path),
                    site["revoked"],
                )
                for site in read_json(path)["sites"]
            ]
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged: each site needs a name, a key and `revoked`.") from error
        return Registry(sites)

    def store_registry(self, registry: Registry) -> None:
        sites = [
            {"name": site.name, "key": certificates.public_text(site.key), "revoked": site.revoked}
            for site in registry.sites
        ]
        write_json(self.folder / REGISTRY, {"format": FORMAT, "sites": sites})
