"""A site's kit: its name and key, the server's address, and the CA that vouches for the server."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from cryptography import x509

from fedwin.errors import UserError
from fedwin.files import read_file
from fedwin.runtime.grpc.kits import certificates
from fedwin.runtime.grpc.kits.expiry import ending
from fedwin.runtime.grpc.kits.folder import AUTHORITY, address_of, read_description

SITE_KEY, PUBLIC_KEY = "site.key", "site.pub"


@dataclass(frozen=True)
class SiteKit:
    folder: Path
    name: str
    address: str
    authority: bytes
    key: certificates.PrivateKey

    @classmethod
    def open(cls, folder: str | Path) -> "SiteKit":
        folder = Path(folder).expanduser().absolute()
        values = read_description(folder, "site", name=str)
        certificates.require_current(folder / AUTHORITY, "ask the coordinator for a renewed one")
        if not (folder / SITE_KEY).exists():
            raise UserError(
                f"{folder} has no {SITE_KEY}. Put there the key whose public half you handed over."
            )
        key = certificates.read_private_key(folder / SITE_KEY)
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
