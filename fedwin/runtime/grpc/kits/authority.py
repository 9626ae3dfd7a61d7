"""The CA's key: encrypted among the kits, with its passphrase elsewhere, so no copy of them can sign."""

import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, Encoding, PrivateFormat

from fedwin.errors import UserError
from fedwin.runtime.grpc.kits import certificates
from fedwin.runtime.grpc.kits.certificates import PrivateKey
from fedwin.runtime.grpc.kits.folder import read_secret, write_secret


@dataclass(frozen=True)
class Authority:
    key_file: Path
    passphrase_file: Path

    @classmethod
    def of(cls, root: Path, passphrase_file: str | None) -> "Authority":
        """That of the kits in `root`. By default the passphrase is in the user's own data folder."""
        data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
        path = Path(passphrase_file or Path(data, "fedwin", "ca-passphrase")).expanduser()
        return cls(root / "authority" / "ca.key", path)

    def create(self) -> PrivateKey:
        """Make and store the key. A passphrase is made too, unless its file has one."""
        if self.passphrase_file.resolve().is_relative_to(self.key_file.parents[1].resolve()):
            raise UserError(
                f"{self.passphrase_file} would travel with the kits. Set passphrase_file= elsewhere."
            )
        key, encryption = certificates.new_key(), BestAvailableEncryption(self._passphrase(make=True))
        write_secret(self.key_file, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, encryption))
        return key

    @property
    def is_open(self) -> bool:
        """Whether the key is here, and needs no passphrase."""
        return os.access(self.key_file, os.R_OK) and b"ENCRYPTED" not in read_secret(self.key_file)

    def key(self) -> PrivateKey:
        if b"ENCRYPTED" not in read_secret(self.key_file):
            return certificates.read_private_key(self.key_file)
        passphrase = self._passphrase()
        try:
            return certificates.read_private_key(self.key_file, passphrase)
        except UserError as error:
            raise UserError(
                f"{self.passphrase_file} does not open {self.key_file}. Set passphrase_file= to the file "
                "with which the kits were made."
            ) from error

    def _passphrase(self, *, make: bool = False) -> bytes:
        try:
            if make and not os.path.lexists(self.passphrase_file):
                write_secret(self.passphrase_file, f"{secrets.token_hex(32)}\n".encode())
            if not (passphrase := read_secret(self.passphrase_file).strip()):
                raise UserError(f"{self.passphrase_file} is empty.")
        except UserError as error:
            raise UserError(f"{error}\nThe CA's key needs its passphrase: set passphrase_file=.") from error
        return passphrase
