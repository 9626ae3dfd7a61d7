"""Keys and X.509 certificates, and the files that hold them: the CA's, the server's and the sites'."""

import ipaddress
import os
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    BestAvailableEncryption,
    Encoding,
    PrivateFormat,
    PublicFormat,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedwin.errors import UserError, os_errors
from fedwin.files import make_folder, owner_only, read_file, read_json, write_json

FORMAT = 1
DESCRIPTION = "kit.json"
_WHERE = {"server": "KITS/server", "site": "KITS/sites/<name>"}

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey

AUTHORITY_DAYS = 3650
_AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedwin federation CA")])


def describe_kit(folder: Path, kind: str, host: str, port: int, **more: str) -> None:
    write_json(folder / DESCRIPTION, {"format": FORMAT, "kind": kind, "host": host, "port": port, **more})


def read_description(folder: Path, kind: str, **types: type) -> dict[str, Any]:
    path = folder / DESCRIPTION
    values = read_json(path, FORMAT) if path.is_file() else {}
    if values.get("kind") != kind:
        raise UserError(f"{folder} is not a {kind}'s kit. Name {_WHERE[kind]}, which fedwin.provision makes.")
    for key, wanted in {"host": str, "port": int, **types}.items():
        if not isinstance(values.get(key), wanted):
            raise UserError(f"{path} is damaged: it has no {key}.")
    return values


def read_secret(path: Path) -> bytes:
    content = read_file(path)
    if os.name == "posix" and path.stat().st_mode & 0o077:
        raise UserError(f"Other users can read the key {path}. Run: chmod 600 {path}")
    return content


def write_secret(path: Path, content: bytes) -> None:
    """A new file that is its owner's alone from the start."""
    with os_errors(f"Cannot write {path}"):
        make_folder(path.parent)
        with open(path, "xb", opener=owner_only) as file:
            file.write(content)


def ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def new_key() -> PrivateKey:
    """P-256, whose signatures are checked fastest: in a secure round each site checks two of every other."""
    return ec.generate_private_key(ec.SECP256R1())


def private_bytes(key: PrivateKey, *, ssh: bool = False) -> bytes:
    """A site's key is in OpenSSH's format, which a stock SuperNode reads too."""
    form = PrivateFormat.OpenSSH if ssh else PrivateFormat.PKCS8
    return key.private_bytes(Encoding.PEM, form, serialization.NoEncryption())


def public_text(key: PublicKey) -> str:
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def fingerprint(key: PublicKey) -> str:
    """A key's SHA-256, for two people to compare."""
    return serialization.ssh_key_fingerprint(key, hashes.SHA256()).hex()


def read_private_key(path: Path, passphrase: bytes | None = None) -> PrivateKey:
    content = read_secret(path)
    try:
        if b"OPENSSH" in content:
            key: object = serialization.load_ssh_private_key(content, None)
        else:
            key = serialization.load_pem_private_key(content, passphrase)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, PrivateKey):
        raise UserError(f"{path} is not an ECDSA private key without a passphrase.")
    return key


def parse_public_key(text: bytes, source: Path) -> PublicKey:
    try:
        key: object = serialization.load_ssh_public_key(text.strip())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, PublicKey):
        raise UserError(f"{source} holds no ECDSA public key. fedwin.provision new_key=DIR makes one.")
    return key


def read_certificate(path: Path) -> x509.Certificate:
    content = read_file(path)
    try:
        return x509.load_pem_x509_certificate(content)
    except ValueError as error:
        raise UserError(f"{path} is damaged: it is not a certificate.") from error


def require_current(path: Path, remedy: str) -> None:
    certificate, now = read_certificate(path), datetime.now(UTC)
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if not start <= now <= end:
        raise UserError(
            f"{path} is valid from {start:%Y-%m-%d} to {end:%Y-%m-%d}, and this machine's clock says "
            f"{now:%Y-%m-%d}. Set the clock, or {remedy}."
        )


def authority_certificate(key: PrivateKey) -> bytes:
    usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)  # it only signs
    builder = (
        builder_for(_AUTHORITY, key.public_key(), key, AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
    )
    return builder.sign(key, hashes.SHA384()).public_bytes(Encoding.PEM)


def server_certificate(key: PublicKey, authority: PrivateKey, host: str, days: int) -> bytes:
    """It names the loopback address too, on which a stock SuperLink reaches itself."""
    names = [
        x509.IPAddress(address) if (address := ip_of(name)) else x509.DNSName(name)
        for name in dict.fromkeys([host, "127.0.0.1"])
    ]
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedwin server")])
    builder = (
        builder_for(subject, key, authority, days)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    return builder.sign(authority, hashes.SHA384()).public_bytes(Encoding.PEM)


def builder_for(
    subject: x509.Name, key: PublicKey, authority: PrivateKey, days: int
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(_AUTHORITY)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()), False)
    )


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
        key, encryption = new_key(), BestAvailableEncryption(self._passphrase(make=True))
        write_secret(self.key_file, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, encryption))
        return key

    @property
    def is_open(self) -> bool:
        """Whether the key is here, and needs no passphrase."""
        return os.access(self.key_file, os.R_OK) and b"ENCRYPTED" not in read_secret(self.key_file)

    def key(self) -> PrivateKey:
        if b"ENCRYPTED" not in read_secret(self.key_file):
            return read_private_key(self.key_file)
        passphrase = self._passphrase()
        try:
            return read_private_key(self.key_file, passphrase)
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
