"""Keys and X.509 certificates: a private CA, the server's certificate, and sites' key pairs."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedwin.errors import UserError
from fedwin.files import read_file
from fedwin.runtime.grpc.kits.folder import ip_of, read_secret

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey

AUTHORITY_DAYS = 3650
_AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedwin federation CA")])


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
